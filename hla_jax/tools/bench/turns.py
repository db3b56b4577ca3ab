"""Times the first token of each turn of a conversation with long replies, with prefix caching on and off."""

import random
import statistics
import time
from pathlib import Path
from typing import Any, NamedTuple

import hla_jax
from hla_jax.evaluation.filler import filler
from hla_jax.tools.bench.settings import Say, Settings

TURNS, REPLY_TOKENS, _QUESTION_TOKENS = 10, 1000, 64
TEMPLATES = {"keeps the turn": True, "drops its ending": False}
_ENDING = "<think>\n\n</think>\n\n"  # Qwen3.5's prompts end so, and its next turn leaves it out


class _Turn(NamedTuple):
    prompt_tokens: int
    computed_tokens: int
    seconds: float
    seconds_off: float
    is_same: bool


def measure_turns(settings: Settings, folder: Path, say: Say) -> dict[str, Any]:
    on, off = (
        hla_jax.load("demo", backend=settings.backend, engine=hla_jax.EngineConfig(prefix_cache=prefix_cache))
        for prefix_cache in (True, False)
    )
    say("warming up")
    on.warm_up()
    off.warm_up()
    question_tokens, templates = settings.prompt_tokens or _QUESTION_TOKENS, {}
    for name, keeps_ending in TEMPLATES.items():
        say(f"a template that {name}")
        rounds = [_conversation(on, off, question_tokens, keeps_ending) for _ in range(settings.rounds)]
        templates[name] = list(map(_summary, zip(*rounds, strict=True)))
    return {"reply_tokens": REPLY_TOKENS, "templates": templates}


def _conversation(on: hla_jax.LLM, off: hla_jax.LLM, question_tokens: int, keeps_ending: bool) -> list[_Turn]:
    """Builds the turns from ids, since a reply that ignores its stop token is no text to render again."""
    encode = on.engine.prompts.require_tokenizer("this benchmark").encode
    rng, history, turns = random.Random(0), list[int](), []
    on.clear_prefixes()
    for _ in range(TURNS):
        history += encode(f"\nuser\n{filler(rng, question_tokens)}\nassistant\n")
        prompt = history + encode(_ENDING)
        seconds, reply = _first_token(on, prompt, REPLY_TOKENS)
        seconds_off, first = _first_token(off, prompt, 1)
        is_same = first.tokens == reply.tokens[:1]
        turns.append(_Turn(len(prompt), len(prompt) - reply.cached_tokens, seconds, seconds_off, is_same))
        history = (prompt if keeps_ending else history) + reply.tokens
    return turns


def _first_token(llm: hla_jax.LLM, prompt: list[int], tokens: int) -> tuple[float, hla_jax.Completion]:
    """Returns the seconds to the first token, and the whole reply."""
    images = llm.engine.prompts.image_format
    banned = {images.placeholder_id: -100.0} if images else None  # the next prompt could not hold it
    start, seconds = time.perf_counter(), 0.0
    llm.engine.submit(prompt, max_new_tokens=tokens, ignore_eos=True, logit_bias=banned)
    while True:
        for event in llm.engine.step():
            seconds = seconds or time.perf_counter() - start
            if event.error:
                raise event.error
            if event.completion:
                return seconds, event.completion


def _summary(rounds: tuple[_Turn, ...]) -> dict[str, Any]:
    return {
        "prompt_tokens": rounds[0].prompt_tokens,
        "computed_tokens": max(each.computed_tokens for each in rounds),
        "seconds": statistics.median(each.seconds for each in rounds),
        "seconds_off": statistics.median(each.seconds_off for each in rounds),
        "same_first_token": all(each.is_same for each in rounds),
    }
