"""Computes steps. Prefill, continued prefill, decode and any mix of them are the same call."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np
from jaxtyping import Array, Float

import pallas_kernels as pk
from hla_jax.engine import executables
from hla_jax.engine.executables import Flat
from hla_jax.engine.images import ImageEncoder
from hla_jax.engine.paging import HostBatchMetadata, Pager
from hla_jax.engine.sampling import SamplingMetadata, choose
from hla_jax.engine.scheduler import Chunk
from hla_jax.engine.storage import Storage
from hla_jax.layers.feeding import Feed
from hla_jax.layers.latent_attention import selection_in
from hla_jax.layers.layer import PHASES, READ
from hla_jax.layers.model import Model
from hla_jax.layers.parts import Features, Outcome
from hla_jax.layers.site import Site
from hla_jax.layers.step import Flow, between_layers
from sharding import partition_spec

HEAD_ROWS = (1, 16, 64)
OUTSIDE = -1  # for an observer: the number of what comes before and after the layers


class Observer(Protocol):
    def feed(self, layer: int, rows: int) -> Feed | None:
        """On the host, for a step of so many rows."""

    def see(self, layer: int, flow: Flow, fetch: Callable[[Array], np.ndarray]) -> None:
        """A layer's flow at its end, with a function that brings one of its values to the host."""


class Run(NamedTuple):
    execute: Callable[..., tuple[Flow, list[Any]]]
    layers: slice
    first_layer: Array
    starts_layer: bool
    ends_layer: bool
    read: Callable[..., tuple[Flow, list[Any]]] | None
    """If it starts with attention over tiers: one pass of that."""


class _Stage(NamedTuple):
    site: Site
    layers: range
    runs: list[Run]


def token_buckets(step_tokens: int) -> list[int]:
    """The sizes to which a step is padded."""
    sizes = itertools.chain((1, 4, 16, 64), (256 << doublings for doublings in itertools.count()))
    return [*itertools.takewhile(lambda size: size < step_tokens, sizes), step_tokens]


def most_unsplit(step_tokens: int, sequences: int) -> int:
    """A step that might be all decoding is not split over devices: its sequences' states would travel."""
    return _fitting(token_buckets(step_tokens), min(sequences, step_tokens))


def _fitting(sizes: Sequence[int], count: int) -> int:
    return next(size for size in sizes if size >= count)


class Runner:
    def __init__(
        self,
        model: Model,
        storage: Storage,
        step_tokens: int,
        image_cache_bytes: int,
        phases_per_run: int | None = None,
    ) -> None:
        self.model, self._size = model, storage.size
        self._phases_per_run = self._phases_for_one_token = phases_per_run or len(PHASES)
        if not (phases_per_run or model.mesh or storage.tiered) and model.backend.startswith("native"):
            self._phases_for_one_token *= executables.layers_per_dispatch(model.layers)
        self.storage, self._pager = storage, Pager(storage)
        self._buckets = token_buckets(step_tokens)
        self._most_unsplit = most_unsplit(step_tokens, self._size.slots)
        if model.mesh:
            devices = model.mesh.parts("experts")
            self._buckets = sorted({n + -n % devices * (n > self._most_unsplit) for n in self._buckets})
        self.choose = choose
        self.images = ImageEncoder(model, image_cache_bytes) if model.config.vision else None
        self._layers = [Flat.of(layer) for layer in model.layers]
        self._port, self._depth = Flat.of(model.output_port), model.config.depth
        self._table, self._head = Flat.of(model.embedding), Flat.of(model.output_matrix)
        self._sites = model.sites(split=False)
        self.experts_streamed = 0
        self._tied_copy: tuple[Array, Array] | None = None
        self._plans: dict[tuple[bool, bool, int], list[_Stage]] = {}

    def through_stages(
        self, chunks: Sequence[Chunk], observer: Observer | None = None, least_rows: int = 1
    ) -> Iterator[Outcome | None]:
        """Advances the chunks. It queues one stage's work for each item, and the last is the outcome.

        With an `observer`, the step is cut after every phase.
        """
        ids, packed = self._pack(chunks, least_rows)
        stages = self._plan(len(ids), traced=observer is not None)
        site = stages[0].site
        flow, sequences = self._begin(ids, packed, self._features(chunks, len(ids)))
        if observer:
            observer.see(
                OUTSIDE, {"embedded": executables.embedded(site, self._port.structure, flow)}, site.fetch_rows
            )
        where = HostBatchMetadata(packed, len(ids), self._size.page_size) if self.storage.tiered else None
        for stage in stages:
            if stage.site != site:
                yield None
                flow, sequences, site = stage.site.take_over(flow, site), stage.site.put(packed), stage.site
            self._prepare(chunks, stage.layers)
            caches = self.storage.caches
            for run in stage.runs:
                if run.read and where:
                    flow["attended"] = self._attended(run, flow, site, where)
                carried = {name: flow.pop(name) for name in between_layers(flow)}
                if observer and run.starts_layer and (feed := observer.feed(run.layers.start, len(ids))):
                    flow["feed"] = jax.tree.map(site.put_rows, feed)
                weights = self._weights(run, flow, sequences)
                added, caches[run.layers] = run.execute(
                    carried, caches[run.layers], flow, weights, run.first_layer, sequences
                )
                flow = added if run.layers.stop > run.layers.start + 1 else flow | added
                if run.ends_layer:
                    if observer:
                        observer.see(run.layers.start, flow, site.fetch_rows)
                    flow = between_layers(flow)
            for chunk in chunks:  # now, since the next step may reach this stage before this one ends
                if chunk.snapshot is not None:
                    chunk.snapshot.update(self.storage.snapshot(chunk.allocation.slot, stage.layers))
        port = self._port.leaves(self.model.output_port)
        yield executables.end(site, self._port.structure, self._depth, port, flow, sequences)

    def forward(self, chunks: Sequence[Chunk], least_rows: int = 1) -> Outcome:
        return next(filter(None, self.through_stages(chunks, least_rows=least_rows)))

    def fetch(self, array: Array) -> np.ndarray:
        """To the host of every process."""
        return self._sites[-1].fetch(array)

    def logits(self, hidden: Float[Array, "rows width"], rows: Sequence[int]) -> Float[Array, "padded vocab"]:
        """The logits of at most `HEAD_ROWS[-1]` rows, on one device of every process."""
        padded, site = np.zeros(_fitting(HEAD_ROWS, len(rows)), np.int32), self._sites[-1]
        padded[: len(rows)] = rows
        arrays = self._head_weights(), hidden, *self._told(site, (padded, np.int32(len(rows))))
        return site.local(executables.head(site, self._head.structure, *arrays))

    def recurrent_state(self, layer: int, slot: int) -> Float[np.ndarray, "heads key value"]:
        states = self.storage.caches[layer].recurrent
        if self.model.mesh:
            return np.array(self.fetch(states)[slot])
        return np.array(states[slot])

    def warm_up(self) -> None:
        """Compiles every shape of step, by running steps that are all padding."""
        for bucket in self._buckets:
            hidden, first_bad, load = self.forward([], least_rows=bucket)
            jax.tree.map(self.fetch, (first_bad, load))
            if self.images:
                self._begin(*self._pack([], bucket), self._no_features(bucket))
            for count in HEAD_ROWS[: HEAD_ROWS.index(_fitting(HEAD_ROWS, min(bucket, HEAD_ROWS[-1]))) + 1]:
                logits = self.logits(hidden, [0] * count)
                self.choose(logits, [SamplingMetadata()])
                self.choose(logits, [SamplingMetadata(temperature=1.0)])
        self.storage.warm_up(slot=0, page=0)

    def _prepare(self, chunks: Sequence[Chunk], layers: range) -> None:
        """For those that go on from a prefix or a session."""
        for chunk in chunks:
            if chunk.state:
                self.storage.restore(chunk.allocation.slot, chunk.state, layers)
            if chunk.original is not None:
                nth, rows = divmod(chunk.start, self._size.page_size)
                self.storage.copy_page(chunk.original, chunk.allocation.pages[nth], rows, layers)

    def _attended(self, run: Run, flow: Flow, site: Site, where: HostBatchMetadata) -> Any:
        layer, caches, weights = run.layers.start, self.storage.caches, self._layer_weights(run)[:1]
        own = slice(layer, layer + 1)

        def one_pass(given: Flow, buffer: pk.Sequences) -> Any:
            assert run.read
            carried, given = {"first_bad": flow["first_bad"]}, given | {"projected": flow["projected"]}
            added, caches[own] = run.read(carried, caches[own], given, weights, run.first_layer, buffer)
            flow["first_bad"] = added["first_bad"]
            return added["attended"]

        selection = selection_in(flow, self.model.config.layers[layer].mixer)
        return self._pager.attended(layer, flow.pop("new_rows"), selection, site, where, one_pass)

    def _weights(self, run: Run, flow: Flow, sequences: pk.Sequences) -> list[list[Any]]:
        return self._layer_weights(run)

    def _layer_weights(self, run: Run) -> list[list[Any]]:
        return [self._layers[at].leaves(self.model.layers[at]) for at in range(len(self._layers))[run.layers]]

    def _begin(
        self, ids: np.ndarray, sequences: pk.Sequences, features: Features | None
    ) -> tuple[Flow, pk.Sequences]:
        site = self._plan(len(ids), traced=False)[0].site
        static = site, self._port.structure, self._depth, self._table.structure
        told = self._told(site, (ids, sequences, features))
        return executables.begin(*static, self._table.leaves(self.model.embedding), *told)

    def _told(self, site: Site, arrays: Any) -> Any:
        """One device takes the host's arrays as they are, which is quicker."""
        return site.put(arrays) if site.mesh else arrays

    def _head_weights(self) -> list[Array]:
        """A head that is the embedding needs a copy on the last stage."""
        weights, (first, *_), last = self._head.leaves(self.model.output_matrix), self._sites, self._sites[-1]
        if first is last or not self.model.config.tied_head:
            return weights
        if not self._tied_copy or self._tied_copy[0] is not weights[0]:
            self._tied_copy = (
                weights[0],
                last.take_over(weights[0], first, partition_spec(("vocab", "embed"))),
            )
        return [self._tied_copy[1]]

    def _no_features(self, rows: int) -> Any:
        return Features._make((np.zeros((rows, self.model.config.width), np.float32), np.zeros(rows, bool)))

    def _features(self, chunks: Sequence[Chunk], rows: int) -> Features | None:
        """The parts of pictures that lie in this step. None if it is all text."""
        features = None
        for chunk in chunks:
            for span in chunk.request.images:
                start, stop = max(span.start, chunk.start), min(span.stop, chunk.stop)
                if start < stop and self.images:
                    whole = self.images.features(
                        span.picture, chunk.request.scope, counted=start == span.start
                    )
                    features = features or self._no_features(rows)
                    place = slice(chunk.row + start - chunk.start, chunk.row + stop - chunk.start)
                    features.rows[place], features.given[place] = (
                        whole[start - span.start : stop - span.start],
                        True,
                    )
        return features

    def _plan(self, rows: int, traced: bool) -> list[_Stage]:
        split = self.model.mesh is not None and rows > self._most_unsplit
        phases = 1 if traced else self._phases_for_one_token if rows == 1 else self._phases_per_run
        if (key := (split, traced, phases)) not in self._plans:
            self._plans[key] = [self._stage(site, traced, phases) for site in self.model.sites(split)]
        return self._plans[key]

    def _stage(self, site: Site, traced: bool, phases_per_run: int) -> _Stage:
        stages = self.model.stages
        first = stages.index(site.stage)
        layers = range(first, first + stages.count(site.stage))
        runs = executables.cut_into_runs(layers, phases_per_run, self.storage.tiered)
        plan = []
        numbers = [np.int32(self.model.config.first_layer + run[0].layer) for run in runs]
        for run, number in zip(runs, site.put(numbers), strict=True):
            shape = tuple((self._layers[layer].structure, phases) for layer, phases in run)
            covered = slice(run[0].layer, run[-1].layer + 1)
            edges = run[0].phases[0] == PHASES[0], run[-1].phases[-1] == PHASES[-1]
            read = None
            if run[0].layer in self.storage.tiered and run[0].phases[0] == "attend":
                read = executables.run_of_phases(((shape[0][0], (READ,)),), site, False)
            plan.append(Run(executables.run_of_phases(shape, site, traced), covered, number, *edges, read))
        return _Stage(site, layers, plan)

    def _pack(self, chunks: Sequence[Chunk], least_rows: int) -> tuple[np.ndarray, pk.Sequences]:
        used = chunks[-1].rows.stop if chunks else 0
        bucket = _fitting(self._buckets, max(used, least_rows))
        count = min(bucket, self._size.slots)
        ids, boundaries = np.zeros(bucket, np.int32), np.full(count + 1, used, np.int32)
        past, slots = np.zeros(count, np.int32), np.zeros(count, np.int32)
        table = np.zeros((count, self._table_width(chunks)), np.int32)
        for index, chunk in enumerate(chunks):
            ids[chunk.rows] = chunk.request.tokens[chunk.start : chunk.stop]
            boundaries[index], past[index], slots[index] = chunk.row, chunk.start, chunk.allocation.slot
            table[index, : len(chunk.allocation.pages)] = chunk.allocation.pages
        return ids, pk.Sequences._make((boundaries, past, slots, table))

    def _table_width(self, chunks: Sequence[Chunk]) -> int:
        page_size = self._size.page_size
        width = min(self._size.pages, -(-self.model.config.max_positions // page_size))
        if self.model.backend != "reference":
            return width
        # The definition reads every position that a table can name, so it gets a narrow one.
        needed = max([-(-256 // page_size), *(len(chunk.allocation.pages) for chunk in chunks)])
        return min(width, 1 << (needed - 1).bit_length())
