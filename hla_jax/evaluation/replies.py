"""Generates many replies, and hands each over as it ends, so that a long one holds up no others."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from hla_jax.engine.requests import Generation
from hla_jax.evaluation.journal import Row
from hla_jax.llm import LLM
from hla_jax.prompts.inputs import PreparedPrompt

# The batch drains only at the end of a queue, so a queue is as long as a modest memory allows.
_BATCHES_PER_QUEUE, _QUEUE_BYTES, _BYTES_PER_TOKEN = 64, 1 << 30, 50


def generate_replies(
    llm: LLM, prompts: Iterable[tuple[str, PreparedPrompt, int]], options: Mapping[str, Any]
) -> Iterator[dict[str, Row]]:
    """Takes (key, prompt, seed), and yields the replies that each step ends, by their keys."""
    queue: dict[str, Generation] = {}
    size = 0
    for key, prompt, seed in prompts:
        (queue[key],) = llm.engine.generations([prompt], {**options, "seed": seed})
        size += _BYTES_PER_TOKEN * len(prompt.tokens.ids)
        size += sum(span.picture.pixels.nbytes for span in prompt.tokens.images)
        if len(queue) >= _BATCHES_PER_QUEUE * llm.engine.config.max_sequences or size >= _QUEUE_BYTES:
            yield from _drain(llm, queue)
            queue, size = {}, 0
    if queue:
        yield from _drain(llm, queue)


def _drain(llm: LLM, queue: dict[str, Generation]) -> Iterator[dict[str, Row]]:
    with contextlib.closing(llm.engine.steps(list(queue.values()))) as steps:
        for _ in steps:
            if ended := [key for key, request in queue.items() if request.done and not request.error]:
                yield {key: _row(queue.pop(key)) for key in ended}
    if queue:  # another caller's steps ended them
        yield {key: _row(request) for key, request in queue.items()}


def _row(request: Generation) -> Row:
    reply = request.completion()
    row = {"output": reply.text, "tokens": len(reply.tokens), "cut": reply.finish_reason == "length"}
    return row | ({"reasoning": reply.reasoning} if reply.reasoning else {})
