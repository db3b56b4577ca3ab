"""Times SmolLM2's replies with and without the n-gram draft, beside `transformers`' prompt lookup."""

import contextlib
import functools
import operator
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import hla_jax
from hla_jax.engine.speculation.ngram import NgramDraft
from hla_jax.tools.bench.contenders import import_transformers
from hla_jax.tools.bench.draft_tasks import TASKS, Task
from hla_jax.tools.bench.settings import Say, Settings
from hla_jax.tools.bench.speed import SMOLLM2, TRANSFORMERS, skip_reason
from hla_jax.tools.bench.workers import Worker

PLAIN, PEER = "plain", "transformers"
_REPLY_FACTOR = 3  # times --decode-tokens, which by default leaves room for a whole copy
_DRAFT_TOKENS = NgramDraft.default_tokens, 3
_WARM_UP_TOKENS = 8


class Decoded(NamedTuple):
    replies: list[list[int]]
    tokens_per_second: float
    """From the moment at which every reply has its first token."""
    drafted: int | None = None
    accepted: int | None = None


def measure_speculation(
    settings: Settings, folder: Path, say: Say, tasks: Mapping[str, Task] = TASKS
) -> dict[str, Any]:
    reply_tokens = _REPLY_FACTOR * settings.decode_tokens
    load = functools.partial(hla_jax.load, SMOLLM2, "float32", settings.backend, progress=False)
    models = {PLAIN: load()} | {f"ngram {n}": load(draft="ngram", draft_tokens=n) for n in _DRAFT_TOKENS}
    skipped = {PEER: why} if (why := skip_reason(TRANSFORMERS[0], settings)) else {}
    tokenizer, report = models[PLAIN].tokenizer, {}
    assert tokenizer
    with contextlib.ExitStack() as stack:
        peer = None if skipped else stack.enter_context(Worker(folder / "workers.log", PromptLookup))
        for name, task in tasks.items():
            say(name)
            prompts = [tokenizer.encode_chat([{"role": "user", "content": each}]) for each in task.questions]
            options = {"temperature": task.temperature, "seed": 0, "max_new_tokens": reply_tokens}
            ours = {who: functools.partial(decode, llm, prompts, **options) for who, llm in models.items()}
            for turn in ours.values():  # compiles
                turn()
            # It drafts for only one sequence, and would sample another text.
            has_peer = len(prompts) == 1 and not task.temperature
            theirs = _turns_of(peer, prompts[0], reply_tokens) if peer and has_peer else {}
            rounds = [{who: turn() for who, turn in (ours | theirs).items()} for _ in range(settings.rounds)]
            report[name] = {
                "reply": tokenizer.decode(rounds[0][PLAIN].replies[0]),
                "contenders": {
                    who: _summary(rounds, who, PLAIN if who in ours else PEER) for who in rounds[0]
                },
            }
    return {"tasks": report, "skipped": skipped}


def decode(llm: hla_jax.LLM, prompts: Sequence[list[int]], **options: Any) -> Decoded:
    llm.clear_prefixes()  # so that every round takes the same steps
    before = llm.stats
    requests = llm.engine.continuations([llm.engine.prompts.read(prompt, ()) for prompt in prompts], options)
    replies = {each: list[int]() for each in llm.engine.submit_requests(requests)}
    progress = []
    while llm.engine.busy:
        for event in llm.engine.step():
            if event.error:
                raise event.error
            replies[event.request_id] += event.tokens
        if all(replies.values()):
            progress.append((time.perf_counter(), sum(map(len, replies.values()))))
    drafted = llm.stats.drafted_tokens - before.drafted_tokens
    accepted = llm.stats.accepted_tokens - before.accepted_tokens
    return Decoded(list(replies.values()), _rate(progress), drafted, accepted)


def _rate(progress: Sequence[tuple[float, int]]) -> float:
    """Takes pairs of a time and the tokens so far, and returns tokens per second from the first pair on."""
    (start, first), (end, last) = progress[0], max(progress, key=operator.itemgetter(1))
    return (last - first) / (end - start)


def _summary(rounds: Sequence[Mapping[str, Decoded]], who: str, baseline: str) -> dict[str, Any]:
    speeds = [each[who].tokens_per_second for each in rounds]
    speed_ups = [each[who].tokens_per_second / each[baseline].tokens_per_second for each in rounds]
    return {
        "tokens_per_second": statistics.median(speeds),
        "speed_up": statistics.median(speed_ups),
        "same_tokens": all(each[who].replies == rounds[0][PLAIN].replies for each in rounds),
        "tokens": sum(map(len, rounds[0][who].replies)),
        "drafted": rounds[0][who].drafted,
        "accepted": rounds[0][who].accepted,
        "rounds": speeds,
    }


def _turns_of(peer: Worker, prompt: list[int], reply_tokens: int) -> dict[str, Callable[[], Decoded]]:
    most = NgramDraft.default_tokens
    peer.call(PromptLookup.decode, prompt, _WARM_UP_TOKENS, most)
    return {
        who: functools.partial(peer.call, PromptLookup.decode, prompt, reply_tokens, count)
        for who, count in {PEER: None, f"{PEER}, lookup {most}": most}.items()
    }


class PromptLookup:
    """Runs `transformers`' greedy `generate`. It is also the streamer that notes when tokens arrive."""

    def __init__(self) -> None:
        self._torch, transformers = import_transformers()
        self._model = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype="float32").eval()
        self._progress: list[tuple[float, int]] = []

    def decode(self, prompt: list[int], reply_tokens: int, draft_tokens: int | None) -> Decoded:
        ids, self._progress = self._torch.tensor([prompt]), []
        options = {"max_new_tokens": reply_tokens, "prompt_lookup_num_tokens": draft_tokens}
        mask = self._torch.ones_like(ids)
        whole = self._model.generate(ids, attention_mask=mask, do_sample=False, streamer=self, **options)
        return Decoded([whole[0, len(prompt) :].tolist()], _rate(self._progress[1:]))  # the prompt is first

    def put(self, ids: Any) -> None:
        earlier = self._progress[-1][1] if self._progress else 0
        self._progress.append((time.perf_counter(), earlier + ids.numel()))

    def end(self) -> None:
        """A streamer must have this."""
