"""Times a round that verifies 4 tokens of a hybrid model, against what its bytes of weights predict."""

import functools
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

import hla_jax
from hla_jax.engine.speculation.draft import DraftStep
from hla_jax.families import presets
from hla_jax.tools.bench import work
from hla_jax.tools.bench.settings import Say, Settings
from hla_jax.tools.bench.speculation import decode
from hla_jax.tools.bench.weights import write_weights

VERIFIED, _PROMPT_TOKENS = 4, 1024


class _KnownText(hla_jax.Draft):
    """Is always right, so that every round commits all its rows, which costs the most."""

    def __init__(self, text: list[int]) -> None:
        self._text = text

    def propose(self, step: DraftStep) -> Sequence[Sequence[int]]:
        return [self._text[len(each.tokens) : len(each.tokens) + each.count] for each in step.sequences]


def measure_verification(
    settings: Settings, folder: Path, say: Say, config: dict[str, Any] | None = None
) -> dict[str, Any]:
    say("writing the weights")
    vocab_size = write_weights(config or presets.kimi_linear_cut(), folder).config.vocab_size
    prompt = (
        np.random.default_rng(0).integers(vocab_size, size=settings.prompt_tokens or _PROMPT_TOKENS).tolist()
    )
    tokens = settings.decode_tokens + -settings.decode_tokens % VERIFIED
    options: dict[str, Any] = {"max_new_tokens": 1 + tokens, "ignore_eos": True}
    load = functools.partial(hla_jax.load, folder, "float32", settings.backend, progress=False)
    plain = load()
    reply = plain.generate(prompt, **options).tokens
    drafting = load(draft=_KnownText(prompt + reply), draft_tokens=VERIFIED - 1)

    say("timing")
    rounds = [
        [decode(llm, [prompt], **options) for llm in (plain, drafting)] for _ in range(settings.rounds + 1)
    ][1:]  # the first round compiles
    seconds = [(1 / one.tokens_per_second, VERIFIED / many.tokens_per_second) for one, many in rounds]
    experts = distinct_experts(plain, prompt + reply[:-1], tokens)
    step_bytes, round_bytes = work.weight_bytes(plain.model), work.weight_bytes(plain.model, experts)
    cost = statistics.median(whole / step for step, whole in seconds)
    return {
        "tokens": VERIFIED,
        "step": {"seconds": statistics.median(step for step, _ in seconds), "bytes": step_bytes},
        "round": {"seconds": statistics.median(whole for _, whole in seconds), "bytes": round_bytes},
        "distinct_experts": statistics.mean(experts.values()),
        "cost": cost,
        "predicted": round_bytes / step_bytes,
        "ratio": cost * step_bytes / round_bytes,
        "same_tokens": all(each.replies == [reply] for pair in rounds for each in pair),
        "accepted_share": statistics.mean(many.accepted or 0 for _, many in rounds)
        / (tokens - tokens // VERIFIED),
        "rounds": seconds,
    }


def distinct_experts(llm: hla_jax.LLM, text: list[int], tokens: int) -> dict[int, float]:
    """Returns, by layer, the mean count of experts to which a round routes in the text's last `tokens`."""
    routed = llm.capture(text, "layers.*.expert_ids", positions=slice(-tokens, None))
    return {
        int(name.split(".")[1]): statistics.mean(
            len(set(each)) for each in np.reshape(ids, (tokens // VERIFIED, -1)).tolist()
        )
        for name, ids in routed.items()
    }
