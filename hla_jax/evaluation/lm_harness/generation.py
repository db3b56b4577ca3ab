"""Answers the harness's requests for generated text."""

import collections
import functools
import itertools
import logging
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from lm_eval.api.instance import Instance

from hla_jax.evaluation.journal import Row, digest
from hla_jax.evaluation.lm_harness.options import generation_options, seed_of_run, with_temperature
from hla_jax.evaluation.lm_harness.prompts import image_digests
from hla_jax.evaluation.lm_harness.run import Run
from hla_jax.evaluation.reasoning import REASONING_TOKENS
from hla_jax.evaluation.replies import generate_replies
from hla_jax.prompts.inputs import PreparedPrompt
from hla_jax.prompts.kimi_chat import CLOSE

_log = logging.getLogger("hla_jax")


class _Sample(NamedTuple):
    request: Instance
    options: dict[str, Any]
    reasons: bool
    """Whether the reply starts as reasoning."""
    seed: int


def generated_rows(run: Run, requests: Sequence[Instance]) -> list[Row]:
    samples = _samples_by_key(run, requests)
    greedy = (sample.request for sample in samples.values() if not sample.options["temperature"])
    if any(request.args[1].get("do_sample") for request in greedy):
        _log.warning("do_sample has no effect at the task's temperature of 0; give a higher one.")
    rows = run.journal.stream(samples, functools.partial(_compute, run))
    run.count_losses(requests, rows)
    return [_without_tags(run, request, row) for request, row in zip(requests, rows, strict=True)]


def _samples_by_key(run: Run, requests: Sequence[Instance]) -> dict[str, _Sample]:
    """A request that comes again, as with `repeats`, is another sample, with its own key and seed."""
    run_seed = seed_of_run()
    repeats: collections.Counter[str] = collections.Counter()
    samples = {}
    for request in requests:
        context, given = request.args[0], with_temperature(request.args[1])
        options = generation_options(given, request.task_name)
        reasons = run.prompts.leads_to_reasoning(context)
        contents = [context, given, *image_digests(run.prompts.pictures(request))]
        if reasons:  # earlier releases saved the reasoning as the reply, so those results must not be found
            contents.append("answer")
        request_key = digest(contents)
        repeats[request_key] += 1
        key = digest([request_key, repeats[request_key]])
        samples[key] = _Sample(request, options, reasons, (int(key, 16) + run_seed) % 2**64)
    return samples


def _compute(run: Run, samples: Mapping[str, _Sample]) -> Iterator[dict[str, Row]]:
    truncated: dict[str, bool] = {}

    def prepared(key: str) -> tuple[str, PreparedPrompt, int]:
        request, options, reasons, seed = samples[key]
        pictures = run.prompts.pictures(request)
        context = run.prompts.context(request, len(pictures))
        ids = run.prompts.encode(context, pictures) or [run.prompts.prefix_id]
        room = run.max_length - options["max_new_tokens"]
        tokens, truncated[key] = run.fitted(request, ids, pictures, room)
        return key, PreparedPrompt(tokens, run.prompts.reply_parser(context, ids, reasons)), seed

    for options, keys in itertools.groupby(samples, lambda key: _engine_options(samples[key])):
        for replies in generate_replies(run.llm, map(prepared, keys), options):
            yield {key: _row(run, samples[key], reply, truncated[key]) for key, reply in replies.items()}


def _engine_options(sample: _Sample) -> dict[str, Any]:
    limit = sample.options["max_new_tokens"]
    return sample.options | {"max_new_tokens": limit + REASONING_TOKENS if sample.reasons else limit}


def _row(run: Run, sample: _Sample, reply: Row, truncated: bool) -> Row:
    tokenizer, limit = run.prompts.tokenizer, sample.options["max_new_tokens"]
    # Reasoning has room of its own, and the task's limit still holds for the answer.
    if sample.reasons and len(answer := tokenizer.encode(reply["output"])) > limit:
        reply = reply | {"output": tokenizer.decode(answer[:limit]), "cut": True}
    run.cache(sample.request, reply["output"])
    return run.labels(sample.request) | reply | {"truncated": truncated}


def _without_tags(run: Run, request: Instance, row: Row) -> Row:
    """Earlier releases, whose rows lack `cut`, left the closing tags of Kimi's chat format in the reply."""
    if "cut" in row or not run.prompts.is_chat(request.args[0]):
        return row
    return row | {"output": row["output"].partition(CLOSE)[0]}
