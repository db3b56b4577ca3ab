"""Answers the harness's requests for log-likelihoods."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from lm_eval import utils
from lm_eval.api.instance import Instance

from hla_jax.errors import ConfigError, PromptError
from hla_jax.evaluation.journal import Row, digest
from hla_jax.evaluation.likelihoods import likelihoods
from hla_jax.evaluation.lm_harness.prompts import image_digests, media_of, origin_of
from hla_jax.evaluation.lm_harness.run import Run
from hla_jax.prompts.pictures import Picture

_BATCH = 64
TokenRequest = tuple[tuple[str, str] | None, list[int], list[int]]
"""A context and its continuation as texts, if there are any, and then each of them as ids."""


class _Pair(NamedTuple):
    request: Instance
    context: list[int]
    continuation: list[int]
    images: tuple[str, ...] = ()
    """Their digests. The pixels are read again for each batch, since a task's may not fit in memory."""
    is_whole: bool = False
    """Whether it is all of its request and depends on no other, so that the harness may cache it alone."""

    @property
    def key(self) -> str:
        return digest([self.context, self.continuation, *self.images])


def choice_rows(run: Run, requests: Sequence[Instance]) -> list[Row]:
    """Returns a row for each request. Those of one document and context are one question's choices."""
    questions: dict[tuple[object, ...], list[int]] = {}
    for nth, request in enumerate(requests):
        images = id(media_of(request).get("visual"))  # a document's requests share one object
        questions.setdefault((request.task_name, request.doc_id, request.args[0], images), []).append(nth)
    pairs: dict[int, _Pair] = {}
    for members in questions.values():
        pairs.update(zip(members, _choices(run, [requests[nth] for nth in members]), strict=True))
    rows = _rows(run, [pairs[nth] for nth in range(len(requests))])
    run.count_losses(requests, rows)
    return rows


def token_rows(run: Run, requests: Sequence[TokenRequest]) -> list[Row]:
    pairs = []
    for texts, context, continuation in requests:
        if not continuation:
            raise PromptError("a continuation has no tokens; `loglikelihood` scores one that merges away")
        request = Instance("loglikelihood", {}, texts or ("", ""), 0)
        pairs.append(_Pair(request, context or [run.prompts.prefix_id], continuation, is_whole=bool(texts)))
    return _rows(run, pairs)


def rolling_totals(run: Run, requests: Sequence[Instance]) -> list[float]:
    """Returns the log-likelihood of each whole text, summed over the harness's windows."""
    texts = [list(_windows(run, request)) for request in requests]
    rows = iter(_rows(run, list(itertools.chain.from_iterable(texts))))
    return [sum(next(rows)["log_likelihood"] for _ in windows) for windows in texts]


def _choices(run: Run, requests: Sequence[Instance]) -> Iterator[_Pair]:
    if run.prompts.thinking and run.prompts.leads_to_reasoning(requests[0].args[0]):
        raise ConfigError(
            f"{origin_of(requests[0])} is scored by likelihood, which leaves no place for reasoning; "
            "run that task without thinking"
        )
    pictures = run.prompts.pictures(requests[0])
    text, images = run.prompts.context(requests[0], len(pictures)), image_digests(pictures)
    context, choices, merged = run.prompts.split_choices(text, [each.args[1] for each in requests], pictures)
    for request, choice in zip(requests, choices, strict=True):
        yield _Pair(request, context, choice, images, is_whole=not merged)


def _windows(run: Run, request: Instance) -> Iterator[_Pair]:
    ids = run.prompts.encode(request.args[0])
    for window in utils.get_rolling_token_windows(ids, run.prompts.prefix_id, run.max_length, 1):
        yield _Pair(request, *utils.make_disjoint_window(window))


def _rows(run: Run, pairs: Sequence[_Pair]) -> list[Row]:
    keys = [pair.key for pair in pairs]
    distinct: dict[str, _Pair] = {}
    for key, pair in zip(keys, pairs, strict=True):
        distinct.setdefault(key, pair)
    found = run.journal.results(distinct, functools.partial(_compute, run), _BATCH)
    rows = dict(zip(distinct, found, strict=True))
    return [rows[key] for key in keys]


def _compute(run: Run, pairs: list[_Pair]) -> list[Row]:
    pictures_of: dict[tuple[str, ...], list[Picture]] = {}
    inputs, rows = [], []
    for pair in pairs:
        if pair.images not in pictures_of:
            pictures_of[pair.images] = run.prompts.pictures(pair.request)
        room = run.max_length - len(pair.continuation) + 1  # its last token is no input
        context, truncated = run.fitted(pair.request, pair.context, pictures_of[pair.images], room)
        inputs.append((context, pair.continuation))
        choice = {"choice": pair.request.args[1]} if len(pair.request.args) > 1 else {}
        rows.append(run.labels(pair.request) | choice | {"truncated": truncated})
    for pair, row, (total, greedy) in zip(pairs, rows, likelihoods(run.llm, inputs), strict=True):
        row |= {"log_likelihood": total, "greedy": greedy}
        if pair.is_whole:
            run.cache(pair.request, (total, greedy))
    return rows
