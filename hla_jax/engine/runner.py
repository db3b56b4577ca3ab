"""Computes steps. Prefill, chunked prefill, decode and any mix of them are the same call."""

import itertools
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Float, Int

import pallas_kernels as pk
from hla_jax.engine import hooking
from hla_jax.engine.buckets import HEAD_ROWS, fitting, max_unsplit, sequence_buckets, token_buckets
from hla_jax.engine.expert_load import ExpertLoad
from hla_jax.engine.images import ImageEncoder
from hla_jax.engine.offloading import Offloader
from hla_jax.engine.options import EngineConfig
from hla_jax.engine.processor_table import ProcessorTable
from hla_jax.engine.scheduler import Chunk
from hla_jax.engine.speculation.backoff import DraftBudget
from hla_jax.engine.speculation.commit import StepDrafts
from hla_jax.engine.step_ends import StepEnds
from hla_jax.engine.storage import Storage
from hla_jax.engine.streaming import ExpertStreamer, WeightReader
from hla_jax.layers.executor import LAYER_BY_LAYER, Executor, Grouping, Observer
from hla_jax.layers.hook_runner import HookRunner
from hla_jax.layers.model import Model
from hla_jax.layers.programs import Carry, ImageFeatures, LayerRecord, StepOutput
from hla_jax.layers.stage import BY_RANK, StageContext
from pallas_kernels.backends import is_native

_SMALL_LAYER_BYTES, _MAX_LAYERS, _FEWEST_GROUPS = 64 << 20, 8, 4
_LEAST_OVERLAPPED_BYTES = 32 << 20  # a smaller model's step is over before the host has dispatched it
_LEAST_SCANNED = 2048  # fewer tokens' activations are less to send than the scan's states
_DECODE_DISPATCHES = 8  # for each stage, on an accelerator or a mesh
_first_ids = jax.jit(lambda ids, count: ids[:count], static_argnums=1)


class PaddedShape(NamedTuple):
    """What decides the programs of a step. Every rank is padded to it."""

    rows: int
    sequences: int
    is_decode: bool = False
    """Whether each sequence has one token."""
    drafting: int = 0
    """The most sequences that have drafts."""


class LayersOutput(NamedTuple):
    """A step after its last layer."""

    shape: PaddedShape
    stage: StageContext
    carry: Carry
    sequences: pk.Sequences
    hooks: HookRunner | None
    records: Mapping[int, LayerRecord]
    drafts: StepDrafts | None
    """None unless the step has drafts and the model has recurrent state."""


def is_host_bound(model: Model) -> bool:
    """Whether dispatches and transfers are dear beside a decode step's work: on an accelerator or a mesh."""
    return bool(model.mesh) or jax.default_backend() != "cpu"


def decode_grouping(model: Model) -> Grouping:
    """Leaves dispatches for the two ends of a step, and for what the stages of a pipeline pass on."""
    # A first or last stage has one end, the stream and the next ids. Between processes, the results too.
    others = 2 if model.stages[-1] == 0 else 3 + (jax.process_count() > 1)
    return Grouping(most_runs=_DECODE_DISPATCHES - others)


def layers_per_dispatch(layers: Sequence[Any]) -> int:
    """Returns how many layers one program should run when decoding one token.

    A small layer takes little longer than its dispatch, so a deep model groups them if their kinds repeat.
    """
    if max(sum(x.nbytes for x in jax.tree.leaves(layer)) for layer in layers) > _SMALL_LAYER_BYTES:
        return 1
    kinds = list(map(jax.tree.structure, layers))
    counts = range(1, min(_MAX_LAYERS, len(kinds) // _FEWEST_GROUPS) + 1)
    return max((n for n in counts if kinds == kinds[:n] * (len(kinds) // n)), default=1)


class ModelRunner:
    """Packs the scheduler's chunks into a batch, and takes that through the model."""

    def __init__(
        self,
        model: Model,
        storage: Storage,
        options: EngineConfig,
        reader: WeightReader | None,
        budget: DraftBudget | None = None,
        taps: Mapping[int, frozenset[str]] = {},
    ) -> None:
        self.model, self.storage, self._size, self._taps = model, storage, storage.size, taps
        self.executor, self.budget = Executor(model, taps=taps), budget
        self.most_drafting = budget.most_drafting(self._size.slots) if budget else 0
        self._most_verified = budget.most_verified(self._size.slots) if budget else 0
        self.experts = ExpertLoad(model, options)
        self.streamer = ExpertStreamer(reader) if reader else None
        self._offloader = Offloader(storage, self.streamer) if reader or storage.tiered else None
        self.images = ImageEncoder(model, options.image_cache_bytes) if model.config.vision else None
        self.buckets = token_buckets(options.step_tokens)
        self._max_unsplit = max_unsplit(options.step_tokens, max(self._size.slots, self._most_verified))
        self.ranks, self._lone_bucket = 1, 0
        if model.mesh:
            self.ranks, devices = model.mesh.degrees.dp, model.mesh.degrees.rank_devices
            self.buckets = sorted({n + -n % devices * (n > self._max_unsplit) for n in self.buckets})
            # A full step of one prompt on each rank has programs of its own, in which KDA takes the scan.
            has_scan = model.mesh.parts("tokens") > 1 and storage.snapshot_bytes and self._size.slots > 1
            self._lone_bucket = self.buckets[-1] if has_scan and self.buckets[-1] >= _LEAST_SCANNED else 0
        self._stages = {split: model.stage_contexts(split) for split in (False, True)}
        self.last_stage = self._stages[False][-1]
        self.ends = StepEnds(model, self.executor) if is_host_bound(model) else None
        self.processors = ProcessorTable(self.last_stage, self._size.slots, model.config.vocab_size)
        can_group = not (self.ends or self._offloader) and is_native(model.backend)
        self._group_for_one_token = layers_per_dispatch(model.layers) if can_group else 1
        weight_bytes = sum(x.nbytes for x in jax.tree.leaves(model) if isinstance(x, jax.Array))
        is_large = weight_bytes >= _LEAST_OVERLAPPED_BYTES
        wanted = is_large if options.async_scheduling is None else options.async_scheduling
        self.can_run_ahead = wanted and not self._offloader

    def laid_out(self, chunks: list[Chunk]) -> list[Chunk]:
        """Counts the rows of the scheduler's chunks across the ranks, as `execute` needs them."""
        if self.ranks == 1:
            return chunks
        bucket = self._bucket(chunks)
        return [chunk._replace(row=chunk.rank * bucket + chunk.row) for chunk in chunks]

    def shapes(self) -> list[PaddedShape]:
        """Lists the shapes of step that have programs of their own."""
        shapes = [PaddedShape(rows, min(rows, self._size.slots)) for rows in self.buckets]
        most = fitting(self.buckets, min(self._size.slots, self.buckets[-1]))
        decode = [shape._replace(is_decode=True) for shape in shapes if shape.rows <= most]
        lone = [PaddedShape(self._lone_bucket, 1)] if self._lone_bucket else []
        others = [shape for shape in shapes if shape.rows > (1 if self.ends else most)]
        drafting = sequence_buckets(self.most_drafting) if self.budget else []
        fewest = [1, *(count + 1 for count in drafting)][: len(drafting)]
        verifying = [self._with_drafts(rows, n) for rows in self.buckets for n in fewest if 2 * n <= rows]
        return [*decode, *others, *lone, *dict.fromkeys(verifying)]

    def execute(
        self,
        chunks: Sequence[Chunk],
        observer: Observer | None = None,
        input_ids: Int[Array, " rows"] | None = None,
        shape: PaddedShape | None = None,
    ) -> Iterator[LayersOutput | None]:
        """Dispatches one pipeline stage per iteration. It yields None between stages, and then the output.

        `input_ids` has the tokens of a decode step, if the host does not know them yet.
        """
        shape = shape or self._shape(chunks)
        ids, packed = self.pack(chunks, shape.rows, shape.sequences, with_ids=input_ids is None)
        drafts, records = self._drafts(chunks, shape), dict[int, LayerRecord]()
        stages, hooks = self._stages_for(shape), hooking.runner_for(chunks)
        if input_ids is not None:
            ids = input_ids if len(input_ids) == len(ids) else _first_ids(input_ids, len(ids))
            ids = stages[0].receive(ids, stages[-1], BY_RANK)
        features, grouping = self._image_features(chunks, len(ids)), self._grouping(shape)
        carry, sequences = self._embed(stages[0], ids, packed, features, observer, hooks)
        dispatch = self._offloader.dispatcher(packed, len(ids)) if self._offloader else None
        for stage in stages:
            if stage.index:
                yield None
                carry, sequences = stage.receive(carry, stages[stage.index - 1]), stage.put_by_rank(packed)
            layers = self.model.layers_of_stage(stage.index)
            self._restore(chunks, [*layers, *self.storage.draft_layers] if stage is stages[-1] else layers)
            carry, copies = self.experts.lend(stage, carry), self.experts.copies(stage)
            drafted = stage.put_by_rank(drafts.rows) if drafts else None
            options = grouping, observer, dispatch, hooks, copies, drafted, records
            carry = self.executor.run_stage(stage, carry, self.storage.caches, sequences, *options)
            carry = self.experts.take_back(stage, carry)
            for chunk in chunks:  # now, since the next step may reach this stage before this one ends
                if chunk.snapshot is not None:
                    chunk.snapshot.update(self.storage.snapshot(chunk.rank, chunk.allocation.slot, layers))
        yield LayersOutput(shape, stages[-1], carry, sequences, hooks, records, drafts)

    def final_norm(self, output: LayersOutput) -> StepOutput:
        return self.executor.final_norm(output.stage, output.carry, output.sequences, output.hooks)

    def notice_new_structure(self) -> None:
        """Flattens the model anew, after some of its weights have been put into another format."""
        self.executor = Executor(self.model, taps=self._taps)
        self.ends = self.ends and StepEnds(self.model, self.executor)
        self.experts.notice_new_structure()
        if self._group_for_one_token > 1:
            self._group_for_one_token = layers_per_dispatch(self.model.layers)

    def fetch(self, array: Array) -> np.ndarray:
        """Copies an array to the host of every process."""
        return self.last_stage.fetch(array)

    def logits(self, hidden: Float[Array, "rows width"], rows: Sequence[int]) -> Float[Array, "padded vocab"]:
        """Computes the logits of at most `HEAD_ROWS[-1]` rows, on one device of every process."""
        padded, stage = np.zeros(fitting(HEAD_ROWS, len(rows)), np.int32), self.last_stage
        padded[: len(rows)] = rows
        picked, used = stage.replicated_args((padded, np.int32(len(rows))))
        # Once a step has waited for drafts, later ones would find their inputs ready, and never run ahead.
        asynchronous = bool(self.budget and self.can_run_ahead and not self.ends and len(padded) == 1)
        return stage.local(self.executor.logits(hidden, picked, used, asynchronous))

    def head(self, hidden: Float[np.ndarray, "rows width"]) -> Float[np.ndarray, "rows vocab"]:
        """Runs `logits` on all the rows of an array on the host."""
        return np.asarray(self.logits(self.last_stage.put(hidden), range(len(hidden))))

    def warm_up_image_rows(self, shape: PaddedShape) -> None:
        ids, packed = self.pack([], shape.rows, shape.sequences)
        self._embed(self._stages_for(shape)[0], ids, packed, self._no_features(len(ids)))

    def _stages_for(self, shape: PaddedShape) -> list[StageContext]:
        return self._stages[shape.rows > self._max_unsplit]

    def _grouping(self, shape: PaddedShape) -> Grouping:
        verifies = shape.drafting and self._is_small(shape.rows)
        if self.ends and (shape.is_decode or verifies) and not self._offloader:
            return decode_grouping(self.model)
        return Grouping(self._group_for_one_token) if shape.rows == 1 or verifies else LAYER_BY_LAYER

    def _is_small(self, bucket: int) -> bool:
        """Whether anchors and drafts alone can make a step of this size."""
        return bucket <= fitting(self.buckets, self._most_verified)

    def _with_drafts(self, rows: int, drafting: int) -> PaddedShape:
        """A larger step has prompts too, so it can afford to be padded to the most sequences with drafts."""
        if self._is_small(rows):
            drafting = min(rows // 2, fitting(sequence_buckets(self.most_drafting), drafting))
            return PaddedShape(rows, min(rows, self._size.slots), drafting=drafting)
        # With a single sequence, KDA would take the scan, which cannot defer.
        return PaddedShape(rows, max(2, min(rows, self._size.slots)), drafting=self.most_drafting)

    def sampled_rows(self, shape: PaddedShape) -> int:
        """Bounds the rows of each rank from which a step samples one token each."""
        return min(shape.rows, shape.sequences + self._drafted_rows(shape))

    def _drafted_rows(self, shape: PaddedShape) -> int:
        return self.budget.drafted_rows(shape.drafting, shape.rows) if self.budget else 0

    def _drafts(self, chunks: Sequence[Chunk], shape: PaddedShape) -> StepDrafts | None:
        if not (shape.drafting and self.storage.model_has_state):
            return None
        return StepDrafts(
            chunks, self.ranks, shape.rows, shape.sequences, shape.drafting, self._drafted_rows(shape)
        )

    def _embed(
        self,
        stage: StageContext,
        ids: np.ndarray,
        packed: pk.Sequences,
        features: ImageFeatures | None,
        observer: Observer | None = None,
        hooks: HookRunner | None = None,
    ) -> tuple[Carry, pk.Sequences]:
        if self.ends and not (features or observer or hooks):
            return self.ends.begin(stage, ids, packed)
        ids, packed, features = stage.args_by_rank((ids, packed, features))
        return self.executor.embed(stage, ids, packed, features, observer, hooks)

    def _restore(self, chunks: Sequence[Chunk], layers: Sequence[int]) -> None:
        """Loads the state, and copies the shared page, of chunks that continue a prefix or a session."""
        for chunk in chunks:
            if chunk.state:
                self.storage.restore(chunk.rank, chunk.allocation.slot, chunk.state, layers)
            if chunk.copy_from is not None:
                nth, rows = divmod(chunk.start, self._size.page_size)
                self.storage.copy_page(chunk.rank, chunk.copy_from, chunk.allocation.pages[nth], rows, layers)

    def _no_features(self, rows: int) -> Any:
        width = self.model.config.width
        return ImageFeatures._make((np.zeros((rows, width), np.float32), np.zeros(rows, bool)))

    def _image_features(self, chunks: Sequence[Chunk], rows: int) -> ImageFeatures | None:
        """Collects the parts of images that lie in this step. Returns None if it is all text."""
        features = None
        for chunk in chunks:
            for span in chunk.request.images:
                start, stop = max(span.start, chunk.start), min(span.stop, chunk.stop)
                if start < stop and self.images:
                    scope = chunk.sequence.params.scope
                    whole = self.images.features(span.picture, scope, counted=start == span.start)
                    features = features or self._no_features(rows)
                    place = slice(chunk.row + start - chunk.start, chunk.row + stop - chunk.start)
                    features.rows[place] = whole[start - span.start : stop - span.start]
                    features.is_image[place] = True
        return features

    def _bucket(self, chunks: Sequence[Chunk]) -> int:
        """Returns the rows of each rank, which are padded alike."""
        tokens = Counter[int]()
        for chunk in chunks:
            tokens[chunk.rank] += chunk.length
        return fitting(self.buckets, max(tokens.values(), default=1))

    def _shape(self, chunks: Sequence[Chunk]) -> PaddedShape:
        rows, is_decode = self._bucket(chunks), all(chunk.length == 1 for chunk in chunks)
        if drafting := Counter(chunk.rank for chunk in chunks if chunk.drafts):
            return self._with_drafts(rows, max(drafting.values()))
        if rows == self._lone_bucket and len({chunk.rank for chunk in chunks}) == len(chunks):
            return PaddedShape(rows, 1)
        return PaddedShape(rows, min(rows, self._size.slots), is_decode)

    def pack(
        self, chunks: Sequence[Chunk], bucket: int, count: int, with_ids: bool = True
    ) -> tuple[Any, pk.Sequences]:
        """Returns the `bucket` ids and the `count` sequences of each rank, one rank after another."""
        ranks = self.ranks
        ids, boundaries = np.zeros(ranks * bucket, np.int32), np.zeros((ranks, count + 1), np.int32)
        past, slots = np.zeros(ranks * count, np.int32), np.zeros(ranks * count, np.int32)
        table = np.zeros((ranks * count, self._table_width(chunks)), np.int32)
        for rank, own in itertools.groupby(chunks, key=lambda chunk: chunk.rank):
            for nth, chunk in enumerate(own):
                if with_ids:
                    ids[chunk.rows] = [*chunk.request.tokens[chunk.start : chunk.stop], *chunk.drafts]
                boundaries[rank, nth + 1 :], index = chunk.rows.stop - rank * bucket, rank * count + nth
                past[index], slots[index] = chunk.start, chunk.allocation.slot
                table[index, : len(chunk.allocation.pages)] = chunk.allocation.pages
        return ids, pk.Sequences._make((boundaries.ravel(), past, slots, table))

    def _table_width(self, chunks: Sequence[Chunk]) -> int:
        page_size = self._size.page_size
        width = min(self._size.pages, -(-self.model.config.max_positions // page_size))
        if self.model.backend != "reference":
            return width
        # The reference backend reads every position that a page table can name, so it gets a narrow one.
        needed = max([-(-256 // page_size), *(len(chunk.allocation.pages) for chunk in chunks)])
        return min(width, 1 << (needed - 1).bit_length())
