"""A record of what each layer computed."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, cast

import jax
import numpy as np
from jaxtyping import Float, Int

from hla_jax.config import HyperConnections, ModelConfig
from hla_jax.engine.requests import Logits
from hla_jax.engine.runner import ModelRunner
from hla_jax.engine.scheduler import Chunk
from hla_jax.layers.hooks import Patch
from hla_jax.prompts.inputs import Tokens


@dataclass(frozen=True, repr=False)
class LayerTrace:
    """The values at one layer's hook points. Those that the layer does not have are None."""

    attn_in: Float[np.ndarray, "tokens width"]
    attn_out: Float[np.ndarray, "tokens width"]
    ffn_in: Float[np.ndarray, "tokens width"]
    ffn_out: Float[np.ndarray, "tokens width"]
    hidden: Float[np.ndarray, "tokens *streams width"]
    """The residual stream after the layer. Attention residuals restart it; hyper-connections have several."""
    expert_ids: Int[np.ndarray, "tokens active"] | None = None
    """The routed experts, in ascending order."""
    expert_weights: Float[np.ndarray, "tokens active"] | None = None
    index_ids: Int[np.ndarray, "tokens top_k"] | None = None
    """The positions that DSA selected, ascending and padded with -1."""
    kda_state: Float[np.ndarray, "heads key value"] | None = None
    """The recurrent state after the last token."""

    def __repr__(self) -> str:
        shapes = (f"{name}={list(array.shape)}" for name, array in vars(self).items() if array is not None)
        return f"LayerTrace({', '.join(shapes)})"


@dataclass(frozen=True, repr=False)
class Trace:
    tokens: list[int]
    layers: list[LayerTrace]
    final_hidden: Float[np.ndarray, "tokens width"]
    logits: Float[np.ndarray, "tokens vocab"]
    embedded: Float[np.ndarray, "tokens width"]
    """The first layer's input, with the features of images."""

    def __repr__(self) -> str:
        return f"Trace({len(self.tokens)} tokens, {len(self.layers)} layers)"


RECORDED = tuple(field.name for field in dataclasses.fields(LayerTrace))


def trace_bytes(config: ModelConfig, tokens: int) -> int:
    per_token, states = config.vocab_size + 2 * config.width, 0
    sums = config.residuals.streams if isinstance(config.residuals, HyperConnections) else 1
    for layer in config.layers:
        per_token += (4 + sums) * config.width + 2 * layer.feed_forward.active
        per_token += layer.mixer.indexer.most_selected if layer.mixer.indexer else 0
        states += math.prod(layer.mixer.state_shape or [0])
    return 4 * (tokens * per_token + states)


class TraceRequest(Logits):
    """A request that records the values at hook points, and may replace them."""

    recorded: frozenset[str] = frozenset((*RECORDED, "embedded", "final_hidden"))
    """The names of the points. One inside a layer is recorded in every layer that has it."""

    def __init__(self, prompt: Tokens, config: ModelConfig, patches: Mapping[str, np.ndarray] = {}) -> None:
        """`patches` replace the values of all the tokens, by names such as "layers.3.attn_in"."""
        super().__init__(prompt, config.vocab_size)
        self._config, self.patches = config, patches
        self.arrays: dict[str, Any] = {}
        """The model's own values before any patch, by the same names."""

    def record(self, point: str, values: np.ndarray, start: int) -> None:
        """Keeps the rows of a chunk that begins at position `start`."""
        if point not in self.arrays:
            dtype = np.int32 if point.endswith("_ids") else np.float32
            self.arrays[point] = np.empty((len(self.tokens), *values.shape[1:]), dtype)
        self.arrays[point][start : start + len(values)] = values

    def result(self) -> Trace:
        layers, selection = [], None
        for number, config in zip(self._config.numbers, self._config.layers, strict=True):
            fields = in_layer(self.arrays, number)
            selection = fields.get("index_ids", selection)
            if config.mixer.reuses_selection:
                fields["index_ids"] = selection
            layers.append(LayerTrace(**fields))
        return Trace(self.tokens, layers, self.arrays["final_hidden"], self.logits, self.arrays["embedded"])


def in_layer(arrays: Mapping[str, Any], number: int | None) -> dict[str, Any]:
    """Picks the entries of one layer, without their prefix. None picks those outside the layers."""
    prefix = _prefix(number)
    return {key.removeprefix(prefix): x for key, x in arrays.items() if key.rpartition(".")[0] == prefix[:-1]}


def _prefix(number: int | None) -> str:
    return "" if number is None else f"layers.{number}."


@dataclass(frozen=True)
class Tracer:
    """The `Observer` of a step, for those of its chunks that are traced."""

    runner: ModelRunner
    chunks: list[tuple[Chunk, TraceRequest]]

    @classmethod
    def of(cls, runner: ModelRunner, chunks: Sequence[Chunk]) -> "Tracer | None":
        traced = [(chunk, chunk.request) for chunk in chunks if isinstance(chunk.request, TraceRequest)]
        return cls(runner, traced) if traced else None

    @property
    def names(self) -> frozenset[str]:
        return frozenset().union(*(request.recorded for _, request in self.chunks))

    def patch(self, layer: int | None, rows: int) -> Patch | None:
        """Returns a layer's replacement values. A step's requests must all patch the same points, or none."""
        values, patched = dict[str, Any](), np.zeros(rows, bool)
        for chunk, request in self.chunks:
            for name, whole in in_layer(request.patches, self._number(layer)).items():
                values.setdefault(name, np.zeros((rows, *whole.shape[1:]), whole.dtype))
                values[name][chunk.rows], patched[chunk.rows] = whole[chunk.start : chunk.stop], True
        return Patch(values, cast(Any, patched)) if values else None

    def receive(self, layer: int | None, values: Mapping[str, np.ndarray]) -> None:
        prefix = _prefix(self._number(layer))
        for chunk, request in self.chunks:
            for name in request.recorded & values.keys():
                request.record(prefix + name, values[name][chunk.rows], chunk.start)
            if layer is not None and chunk.stop == len(request.tokens) and "kda_state" in request.recorded:
                state = self._recurrent_state(chunk, layer)
                if state is not None:
                    request.arrays[prefix + "kda_state"] = state

    def _recurrent_state(self, chunk: Chunk, layer: int) -> np.ndarray | None:
        storage = self.runner.storage
        leaves, structure = jax.tree.flatten(storage.caches[layer])
        numbered = jax.tree.unflatten(structure, range(len(leaves)))
        nth: Any = self.runner.model.layers[layer].mixer.recurrent_state(numbered)
        if nth is None:
            return None
        snapshot = storage.snapshot(chunk.rank, chunk.allocation.slot, [layer])
        return np.array(storage.read_state(chunk.rank, layer, nth, snapshot))

    def _number(self, layer: int | None) -> int | None:
        return None if layer is None else self.runner.model.config.first_layer + layer
