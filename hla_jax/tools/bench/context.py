"""Times the demo model on 1K to 1M tokens, with exact and block-first DSA selection."""

import contextlib
import random
import statistics
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import hla_jax
from hla_jax.errors import require_integer
from hla_jax.evaluation import retrieval
from hla_jax.evaluation.filler import filler
from hla_jax.evaluation.needles import is_found, needle_prompt
from hla_jax.tools.bench.decoding import Decoding, time_interleaved
from hla_jax.tools.bench.peak_memory import peak_memory
from hla_jax.tools.bench.settings import Say, Settings
from hla_jax.tools.bench.workers import Worker

SHORTEST, LONGEST, BASE = 2**10, 2**20, 2**14
EXACT, BLOCK_FIRST, OUTLIERS = "exact", "block-first", "block-first, outliers"
SELECTIONS: dict[str, dict[str, Any]] = {
    EXACT: {},
    BLOCK_FIRST: {"top_k_blocks": 16},
    OUTLIERS: {"top_k_blocks": 8, "block_tokens": 256, "block_outliers": 16},
}
KEYS, PAIRS = 100, retrieval.pairs(random.Random(0), 20)
_QUESTION_TOKENS, _REPLY_ROOM, _ANSWER_TOKENS, _TURN = 448, 64, 7, 64


class Reader:
    """Keeps sessions for the last document read and for that of `BASE` tokens."""

    def __init__(self, backend: str, longest: int, settings: dict[str, Any]) -> None:
        room = longest + BASE + 4 * SHORTEST
        engine = hla_jax.EngineConfig(device_tokens=room, prefix_cache=False, **settings)
        self._llm = hla_jax.load("demo", backend=backend, engine=engine)
        self._llm.warm_up()
        self._sessions: dict[int, hla_jax.Session] = {}
        self._haystack = list(filler(random.Random(0), LONGEST).encode())

    def read(self, length: int) -> float:
        """Returns the time to first token. `length` includes room for a question and a reply."""
        self._sessions = {each: self._sessions[each] for each in self._sessions if each == BASE != length}
        document = self._haystack[: length - _QUESTION_TOKENS - _REPLY_ROOM]
        for nth, (key, value) in enumerate(PAIRS.items()):
            pair, place = f" {key}={value} ".encode(), nth * len(document) // len(PAIRS)
            document[place : place + len(pair)] = pair
        start = time.perf_counter()
        self._sessions[length] = self._llm.session().append(document)
        self._sessions[length].fork().generate(self._question(0)[0], max_new_tokens=1)
        return time.perf_counter() - start

    def found(self, length: int, keys: int) -> list[bool]:
        session, questions = self._sessions[length], map(self._question, range(keys))
        return [
            is_found(key, session.fork().generate(ids, max_new_tokens=_ANSWER_TOKENS).text)
            for ids, key in questions
        ]

    def looked_up(self, length: int) -> int:
        """Counts the key-value pairs recalled. They are evenly spaced from the document's start."""
        ask = (self._sessions[length].fork().generate(f" {key}=", max_new_tokens=3) for key in PAIRS)
        return sum(reply.text == value for reply, value in zip(ask, PAIRS.values(), strict=True))

    def decode(self, rounds: int) -> dict[str, float]:
        """Returns seconds per token for each document, in alternation."""
        seconds: dict[str, list[float]] = {}
        for number in range(rounds):
            text = self._question(number)[0]
            decodings = {
                str(length): Decoding(self._llm.engine, each.tokens[:-1], each.state.cache, text)
                for length, each in self._sessions.items()
            }
            for name, decoding in decodings.items():  # one at a time, or they would share steps
                seconds.setdefault(name, []).extend(time_interleaved({name: decoding}, _TURN).values())
        return {name: statistics.median(each) for name, each in seconds.items()}

    def peak_bytes(self) -> int:
        return peak_memory()

    def _question(self, number: int) -> tuple[list[int], str]:
        """Returns a prompt and its pass key, which is in the first half, beyond the KDA state's reach."""
        rng, tokenizer = random.Random(number), self._llm.engine.prompts.require_tokenizer("the benchmark")
        key, depth, start = retrieval.pass_key(rng), rng.random() / 2, rng.randrange(LONGEST // 2)
        haystack = self._haystack[start : start + _QUESTION_TOKENS]
        return needle_prompt(tokenizer, haystack, key, _QUESTION_TOKENS, depth)[0], key


def require_longest(tokens: int | None) -> None:
    require_integer("--prompt-tokens for context", tokens or LONGEST, SHORTEST, LONGEST)


def measure_context(settings: Settings, folder: Path, say: Say) -> dict[str, Any]:
    backend, longest, rounds = settings.backend, settings.prompt_tokens or LONGEST, settings.rounds
    lengths = [length for power in range(6) if (length := SHORTEST * 4**power) < longest] + [longest]
    rows: dict[str, list[dict[str, Any]]] = {name: [] for name in SELECTIONS}
    with contextlib.ExitStack() as stack:
        workers = {
            name: stack.enter_context(Worker(folder / "workers.log", Reader, backend, longest, options))
            for name, options in SELECTIONS.items()
        }
        for length in lengths:
            for name, worker in workers.items():
                say(f"{length:,} tokens: {name}")
                rows[name].append(_measure(worker, length, rounds))
    knee_at = {name: knees(own) for name, own in rows.items()}
    return {"keys": KEYS, "pairs": len(PAIRS), "selections": rows, "knees": knee_at}


def _measure(worker: Worker, length: int, rounds: int) -> dict[str, Any]:
    reads = rounds if length <= 4 * BASE else 1
    first = statistics.median(worker.call(Reader.read, length) for _ in range(reads))
    decode = worker.call(Reader.decode, rounds)
    return {
        "tokens": length,
        "first_token_seconds": first,
        "prefill": (length - _REPLY_ROOM) / first,
        "token_seconds": decode[str(length)],
        "to_base": decode[str(length)] / decode[str(BASE)] if str(BASE) in decode else None,
        "found": sum(worker.call(Reader.found, length, KEYS)),
        "looked_up": worker.call(Reader.looked_up, length),
        "peak_bytes": worker.call(Reader.peak_bytes),
    }


def knees(rows: Sequence[dict[str, Any]]) -> dict[str, int | None]:
    """Finds, for prefill and decode, the first length where a token costs over twice its least so far."""
    costs = {
        "first_token_seconds": [row["first_token_seconds"] / row["tokens"] for row in rows],
        "token_seconds": [row["token_seconds"] for row in rows],
    }
    return {
        name: next((rows[n]["tokens"] for n in range(1, len(rows)) if cost[n] > 2 * min(cost[:n])), None)
        for name, cost in costs.items()
    }
