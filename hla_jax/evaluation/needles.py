"""Needle in a haystack: a pass key hidden in a long text, at several lengths and depths."""

import os
import random
import re
from collections.abc import Sequence
from typing import Any

from hla_jax.errors import ConfigError, brief, is_number, require_integer
from hla_jax.evaluation import retrieval
from hla_jax.evaluation.filler import filler
from hla_jax.evaluation.journal import Journal, Output, Row, digest
from hla_jax.evaluation.results import Evaluation, finished
from hla_jax.evaluation.texts import read_prose
from hla_jax.llm import LLM
from hla_jax.prompts.tokenizer import Tokenizer

LENGTHS, DEPTHS, SHORTEST = (1024, 4096, 16384), (0.0, 0.25, 0.5, 0.75, 1.0), 96
ANSWER_TOKENS, _GENERATED_CHARACTERS = 12, 1 << 18


def needle(
    llm: LLM,
    lengths: Sequence[int] | None = None,
    depths: Sequence[float] = DEPTHS,
    trials: int = 2,
    *,
    haystack: str | os.PathLike[str] | None = None,
    seed: int = 0,
    output: Output = None,
    encoding: str | None = None,
) -> Evaluation:
    """Tests pass key retrieval. A key is found if it is the first number in the greedy continuation.

    lengths: prompt lengths in tokens. By default, those of 1,024, 4,096 and 16,384 that fit.
    depths: the key's positions, from 0 at the start to 1 at the end.
    haystack: a text file, which is repeated if it is too short. By default, generated prose.
    encoding: that of the haystack, if it is not UTF-8.
    """
    longest = llm.context_limit - ANSWER_TOKENS
    tokenizer = llm.engine.prompts.require_tokenizer("a needle grid")
    lengths = [each for each in LENGTHS if each <= longest] or [longest] if lengths is None else lengths
    require_grid(lengths, depths, trials, seed, longest)
    text = haystack_text(haystack, seed, encoding)
    hay = tokenizer.encode(text)

    def compute(cells: list[tuple[int, float, int]]) -> list[Row]:
        ((length, depth, trial),) = cells
        rng = random.Random(f"{seed} {length} {depth} {trial}")
        key = retrieval.pass_key(rng)
        prompt, _ = needle_prompt(tokenizer, hay, key, length, depth, rng.randrange(len(hay)))
        reply = llm.generate(prompt, max_new_tokens=ANSWER_TOKENS).text
        cell = {"length": length, "depth": depth, "trial": trial}
        return [{**cell, "answer": key, "output": reply, "correct": is_found(key, reply)}]

    lengths, depths = sorted(set(map(int, lengths))), sorted(set(map(float, depths)))
    grid = {"lengths": lengths, "depths": depths, "trials": int(trials), "seed": int(seed)}
    with Journal(output, llm, {"kind": "needle", **grid, "haystack": digest(text)}) as journal:
        cells = [(length, depth, trial) for length in lengths for depth in depths for trial in range(trials)]
        rows = journal.results({str(cell): cell for cell in cells}, compute, 1)
        accuracy = sum(row["correct"] for row in rows) / len(rows)
        return finished(journal, {"accuracy": accuracy, "keys": len(rows)}, rows)


def haystack_text(file: str | os.PathLike[str] | None, seed: int, encoding: str | None = None) -> str:
    if file is not None:
        return read_prose(file, encoding)
    if encoding is not None:
        raise ConfigError("--encoding (encoding=) has no effect without --haystack (haystack=)")
    return filler(random.Random(int(seed)), _GENERATED_CHARACTERS)


def is_found(key: str, reply: str) -> bool:
    return re.findall(r"\d+", reply)[:1] == [key]


def require_numbers(name: str, values: Any) -> None:
    if isinstance(values, str) or not hasattr(values, "__len__") or not 0 < len(values) <= 100:
        raise ConfigError(f"{name} must be a list of 1 to 100 numbers, not {brief(values)}")


def require_grid(lengths: Any, depths: Any, trials: int, seed: int, longest: int) -> None:
    require_numbers("lengths", lengths)
    require_numbers("depths", depths)
    for length in lengths:
        require_integer("a length", length, SHORTEST, longest)
    if bad := [depth for depth in depths if not is_number(depth) or not 0 <= depth <= 1]:
        raise ConfigError(f"a depth must be from 0 to 1, not {brief(bad[0])}")
    require_integer("trials", trials, 1, 1000)
    require_integer("seed", seed, 0)


def needle_prompt(
    tokenizer: Tokenizer, hay: list[int], key: str, length: int, depth: float, start: int = 0
) -> tuple[list[int], range]:
    """Returns a prompt of exactly `length` tokens, filled from `hay[start:]`, and the needle's positions."""
    hidden = tokenizer.encode(f" {retrieval.NEEDLE.format(key)} ")
    question = tokenizer.encode(f"\n{retrieval.QUESTION} {retrieval.ANSWER_START}")
    room = length - len(tokenizer.start_ids + hidden + question)
    text = (hay * ((start + room) // len(hay) + 1))[start : start + room]
    before = tokenizer.start_ids + text[: round(depth * room)]
    return before + hidden + text[round(depth * room) :] + question, range(len(before), len(before + hidden))
