"""Packs examples into rows of one length, and makes each step's batch."""

import dataclasses
import functools
import hashlib
import heapq
import itertools
from collections.abc import Sequence
from typing import Self

import jax
import numpy as np
from jaxtyping import Array, Float, Int

from hla_jax.errors import ConfigError, PromptError, require_integer
from hla_jax.prompts.inputs import Span
from hla_jax.training.examples import Example
from hla_jax.training.images import ImageBatch, ImageLayout

DEFAULT_LENGTH, _ROW_MULTIPLE = 1024, 16


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Batch:
    """Rows of packed examples. It is a pytree, and all batches of one `Batches` have the same shapes."""

    ids: Int[Array | np.ndarray, "rows tokens"]
    segment_ids: Int[Array | np.ndarray, "rows tokens"]
    """Numbers a row's examples from 1. Padding has 0."""
    targets: Int[Array | np.ndarray, "rows tokens"]
    """The token that follows each one."""
    weights: Float[Array | np.ndarray, "rows tokens"]
    """Each target's share of the loss. They add up to 1 over a step, so microbatches' losses just add."""
    token_weights: Float[Array | np.ndarray, "rows tokens"]
    """The same for a loss on every token that is not padding, such as the indexer's."""
    max_segments: int = dataclasses.field(metadata={"static": True})
    images: ImageBatch | None = None

    def split(self, count: int) -> Self:
        """Adds a first axis of `count` microbatches, for `accumulate`."""
        if count < 1 or len(self.ids) % count:
            raise ConfigError(f"{len(self.ids)} rows cannot be split into {count} equal microbatches")
        return jax.tree.map(lambda x: x.reshape(count, -1, *x.shape[1:]), self)


class Batches:
    """An endless stream of batches. `batches[step]` depends on nothing but its arguments and the step.

    sequence_length: the most tokens in a row. By default 1,024, or the longest example's if that is more.
    batch_size: the rows in a batch. Each epoch takes every row once, in an order drawn from `seed`.
    packing: whether examples share rows. They never see each other.
    """

    def __init__(
        self,
        examples: Sequence[Example],
        sequence_length: int | None = None,
        batch_size: int = 1,
        *,
        packing: bool = True,
        seed: int = 0,
    ) -> None:
        if not examples or not all(isinstance(each, Example) for each in examples):
            raise PromptError("Batches takes the list that read_examples returns")
        longest = max(len(each.ids) for each in examples)
        limit = max(longest, DEFAULT_LENGTH) if sequence_length is None else sequence_length
        require_integer("sequence_length", limit, longest)
        require_integer("batch_size", batch_size, 1)
        require_integer("seed", seed, 0)
        self._batch_size = batch_size
        shuffled = [examples[at] for at in np.random.default_rng(seed).permutation(len(examples))]
        self.rows = _packed(shuffled, limit) if packing else [[each] for each in shuffled]
        """The examples of each row."""
        fullest = max(sum(len(each.ids) for each in row) for row in self.rows)
        self._tokens = min(limit, fullest + -fullest % _ROW_MULTIPLE)
        self._max_segments = max(
            len(row) + (sum(len(x.ids) for x in row) < self._tokens) for row in self.rows
        )
        self._image_layout = ImageLayout.of([_spans(row) for row in self.rows])
        self._order = functools.lru_cache(2)(functools.partial(_order, seed, len(self.rows)))

    @property
    def steps_per_epoch(self) -> int:
        return -(-len(self.rows) // self._batch_size)

    def __getitem__(self, step: int) -> Batch:
        require_integer("step", step, 0)
        places = (divmod(step * self._batch_size + nth, len(self.rows)) for nth in range(self._batch_size))
        rows = [self.rows[self._order(epoch)[place]] for epoch, place in places]
        ids, segment_ids, targets = np.zeros((3, len(rows), self._tokens), np.int32)
        learnt = np.zeros(ids.shape, bool)
        for row, examples in enumerate(rows):
            start = 0
            for number, (own, mask, _) in enumerate(examples, 1):
                stop = start + len(own)
                ids[row, start:stop], segment_ids[row, start:stop] = own, number
                targets[row, start : stop - 1], learnt[row, start : stop - 1] = own[1:], mask[1:]
                start = stop
        weights, token_weights = (np.float32(1 / x.sum()) * x for x in (learnt, segment_ids > 0))
        layout = self._image_layout
        images = layout.batch(list(map(_spans, rows)), self._tokens) if layout else None
        return Batch(ids, segment_ids, targets, weights, token_weights, self._max_segments, images)


def examples_digest(examples: Sequence[Example]) -> str:
    digest = hashlib.sha256()
    for ids, mask, images in examples:
        parts = len(ids).to_bytes(8, "little"), ids.astype("<i4").tobytes(), mask.tobytes()
        digest.update(b"".join([*parts, *(span.picture.digest for span in images)]))
    return digest.hexdigest()[:16]


def _spans(row: Sequence[Example]) -> list[Span]:
    """Lists a row's images, with their places in the row."""
    starts = itertools.accumulate((len(each.ids) for each in row), initial=0)
    pairs = zip(starts, row, strict=False)
    return [Span(start + span.start, span.picture) for start, each in pairs for span in each.images]


def _order(seed: int, rows: int, epoch: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch]).permutation(rows)


def _packed(examples: Sequence[Example], limit: int) -> list[list[Example]]:
    """Puts each example, the longest first, into the emptiest row, so that the rows come out about equal.

    Rows are added until all fit. Opening them one by one would leave the last nearly empty.
    """
    ordered = sorted(examples, key=lambda each: -len(each.ids))
    count = -(-sum(len(each.ids) for each in ordered) // limit)
    while True:
        rows: list[list[Example]] = [[] for _ in range(count)]
        sizes, left_over = [(0, row) for row in range(count)], 0
        for example in ordered:
            size, row = sizes[0]
            if size + len(example.ids) > limit:
                left_over += len(example.ids)
            else:
                rows[row].append(example)
                heapq.heapreplace(sizes, (size + len(example.ids), row))
        if not left_over:
            return rows
        count += -(-left_over // limit)
