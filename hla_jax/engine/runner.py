"""Computes steps. Prefill, continued prefill, decode and any mix of them are the same call."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Float, Int

import pallas_kernels as pk
from hla_jax.cache.pools import reserve_cache
from hla_jax.engine import executables
from hla_jax.engine.executables import Flat
from hla_jax.engine.images import ImageEncoder
from hla_jax.engine.sampling import Choice, Chosen, choose
from hla_jax.engine.scheduler import Chunk
from hla_jax.layers.layer import PHASES
from hla_jax.layers.model import Features, Model
from hla_jax.layers.step import CacheSize, Flow, between_layers
from hla_jax.layers.weights import stored
from pallas_kernels.backends import LOOP_FREE

HEAD_ROWS = (1, 16, 64)


class _Run(NamedTuple):
    execute: Callable[..., tuple[Flow, list[Any]]]
    layers: slice
    first_layer: Array
    ends_layer: bool


def token_buckets(step_tokens: int) -> list[int]:
    """The sizes to which a step is padded."""
    sizes = itertools.chain((1, 4, 16, 64), (256 << doublings for doublings in itertools.count()))
    return [*itertools.takewhile(lambda size: size < step_tokens, sizes), step_tokens]


def _fitting(sizes: Sequence[int], count: int) -> int:
    return next(size for size in sizes if size >= count)


def _sampler(backend: str) -> Callable[[Array, Sequence[Choice]], list[Chosen]]:
    if backend != LOOP_FREE:
        return choose
    from hla_jax.engine import host_sampling

    return host_sampling.choose


class Runner:
    def __init__(
        self,
        model: Model,
        size: CacheSize,
        step_tokens: int,
        image_cache_bytes: int = 0,
        phases_per_run: int = len(PHASES),
    ) -> None:
        self.model, self._size, self._buckets = model, size, token_buckets(step_tokens)
        self.caches = reserve_cache(model, size)
        self.choose = _sampler(model.backend)
        self.images = ImageEncoder(model, image_cache_bytes) if model.config.vision else None
        self._layers = [Flat.of(layer) for layer in model.layers]
        self._port, self._depth = Flat.of(model.output_port), 2 * len(model.layers)
        self._runs = self._plan(phases_per_run, keep_all=False)
        self._traced_runs: list[_Run] = []

    def forward(
        self, chunks: Sequence[Chunk], observe: Callable[[int, Flow], None] | None = None, least_rows: int = 1
    ) -> tuple[Float[Array, "rows width"], Int[Array, " rows"]]:
        """Advances the chunks. Gives each row's input to the head, and its first layer not finite.

        With `observe`, the step is cut after every phase, and it is shown each layer's flow.
        """
        if observe and not self._traced_runs:
            self._traced_runs = self._plan(1, keep_all=True)
        layers, (ids, sequences) = list(self.model.layers), self._pack(chunks, least_rows)
        flow, sequences = self._begin(ids, sequences, self._features(chunks, len(ids)))
        for run in self._traced_runs if observe else self._runs:
            carried = {name: flow.pop(name) for name in between_layers(flow)}
            weights = list(map(Flat.leaves, self._layers[run.layers], layers[run.layers]))
            added, self.caches[run.layers] = run.execute(
                carried, self.caches[run.layers], flow, weights, run.first_layer, sequences
            )
            flow = added if run.layers.stop > run.layers.start + 1 else flow | added
            if run.ends_layer:
                if observe:
                    observe(run.layers.start, flow)
                flow = between_layers(flow)
        port, port_weights = self._port.structure, self._port.leaves(self.model.output_port)
        arithmetic = self.model.backend, self.model.dtype
        hidden = executables.end(port, self._depth, *arithmetic, port_weights, flow["stream"], sequences)
        return hidden, flow["first_bad"]

    def logits(self, hidden: Float[Array, "rows width"], rows: Sequence[int]) -> Float[Array, "padded vocab"]:
        """The logits of at most `HEAD_ROWS[-1]` rows."""
        padded = np.zeros(_fitting(HEAD_ROWS, len(rows)), np.int32)
        padded[: len(rows)] = rows
        matrix = stored(self.model.output_matrix)
        return executables.head(self.model.backend, matrix, hidden, padded, np.int32(len(rows)))

    def recurrent_state(self, layer: int, slot: int) -> Float[np.ndarray, "heads key value"]:
        states = self.caches[layer].recurrent
        # Indexing on the device is a dynamic slice, which the loop-free backend may not use.
        return np.array((np.asarray(states) if self.model.backend == LOOP_FREE else states)[slot])

    def warm_up(self) -> None:
        """Compiles every shape of step, by running steps that are all padding."""
        for bucket in self._buckets:
            hidden, _ = self.forward([], least_rows=bucket)
            if self.images:
                self._begin(*self._pack([], bucket), self._no_features(bucket))
            for count in HEAD_ROWS[: HEAD_ROWS.index(_fitting(HEAD_ROWS, min(bucket, HEAD_ROWS[-1]))) + 1]:
                logits = self.logits(hidden, [0] * count)
                self.choose(logits, [Choice()])
                self.choose(logits, [Choice(temperature=1.0)])

    def replace_cache(self) -> None:
        """After an interrupted step, which may have consumed some arrays and not stored their heirs."""
        self.caches = []
        self.caches = reserve_cache(self.model, self._size)

    def _begin(
        self, ids: np.ndarray, sequences: pk.Sequences, features: Features | None
    ) -> tuple[Flow, pk.Sequences]:
        weights = self._port.leaves(self.model.output_port), stored(self.model.embedding)
        static = self._port.structure, self._depth, self.model.backend
        return executables.begin(*static, *weights, ids, sequences, features)

    def _no_features(self, rows: int) -> Any:
        return Features._make((np.zeros((rows, self.model.config.width), np.float32), np.zeros(rows, bool)))

    def _features(self, chunks: Sequence[Chunk], rows: int) -> Features | None:
        """The parts of pictures that lie in this step. None if it is all text."""
        features = None
        for chunk in chunks:
            for span in chunk.request.images:
                start, stop = max(span.start, chunk.start), min(span.stop, chunk.stop)
                if start < stop and self.images:
                    whole = self.images.features(span.picture, counted=start == span.start)
                    features = features or self._no_features(rows)
                    place = slice(chunk.row + start - chunk.start, chunk.row + stop - chunk.start)
                    features.rows[place], features.given[place] = (
                        whole[start - span.start : stop - span.start],
                        True,
                    )
        return features

    def _plan(self, phases_per_run: int, keep_all: bool) -> list[_Run]:
        runs = executables.cut_into_runs(len(self._layers), phases_per_run)
        numbers = jax.device_put([np.int32(run[0].layer) for run in runs])
        plan = []
        for run, number in zip(runs, numbers, strict=True):
            shape = tuple((self._layers[layer].structure, phases) for layer, phases in run)
            execute = executables.run_of_phases(shape, self.model.backend, self.model.dtype, keep_all)
            plan.append(
                _Run(
                    execute, slice(run[0].layer, run[-1].layer + 1), number, run[-1].phases[-1] == PHASES[-1]
                )
            )
        return plan

    def _pack(self, chunks: Sequence[Chunk], least_rows: int) -> tuple[np.ndarray, pk.Sequences]:
        used = chunks[-1].rows.stop if chunks else 0
        bucket = _fitting(self._buckets, max(used, least_rows))
        count = min(bucket, self._size.slots)
        ids, boundaries = np.zeros(bucket, np.int32), np.full(count + 1, used, np.int32)
        past, slots = np.zeros(count, np.int32), np.zeros(count, np.int32)
        table = np.zeros((count, self._table_width(chunks)), np.int32)
        for index, chunk in enumerate(chunks):
            ids[chunk.rows] = chunk.request.tokens[chunk.start : chunk.stop]
            boundaries[index], past[index], slots[index] = chunk.row, chunk.start, chunk.holding.slot
            table[index, : len(chunk.holding.pages)] = chunk.holding.pages
        return ids, pk.Sequences._make((boundaries, past, slots, table))

    def _table_width(self, chunks: Sequence[Chunk]) -> int:
        page_size = self._size.page_size
        width = min(self._size.pages, -(-self.model.config.max_positions // page_size))
        if self.model.backend != "reference":
            return width
        # The definition reads every position that a table can name, so it gets a narrow one.
        needed = max([-(-256 // page_size), *(len(chunk.holding.pages) for chunk in chunks)])
        return min(width, 1 << (needed - 1).bit_length())
