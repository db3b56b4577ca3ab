"""A record of what each layer computed."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, cast

import numpy as np
from jaxtyping import Array, Float, Int

import pallas_kernels as pk
from hla_jax.config import HyperConnections, KdaConfig, LatentAttentionConfig, ModelConfig, MoeConfig
from hla_jax.engine.requests import Logits
from hla_jax.engine.runner import OUTSIDE, Runner
from hla_jax.engine.scheduler import Chunk
from hla_jax.layers.feeding import Feed
from hla_jax.layers.step import Flow
from hla_jax.prompts.inputs import Tokens


@dataclass(frozen=True, repr=False)
class LayerTrace:
    """What a layer does not have is None."""

    attn_in: Float[np.ndarray, "tokens width"]
    attn_out: Float[np.ndarray, "tokens width"]
    ffn_in: Float[np.ndarray, "tokens width"]
    ffn_out: Float[np.ndarray, "tokens width"]
    hidden: Float[np.ndarray, "tokens *streams width"]
    """The running sum after the layer. Attention residuals restart it, and hyper-connections have several."""
    expert_ids: Int[np.ndarray, "tokens active"] | None = None
    """Ascending."""
    expert_weights: Float[np.ndarray, "tokens active"] | None = None
    index_ids: Int[np.ndarray, "tokens top_k"] | None = None
    """Ascending, padded with -1."""
    kda_state: Float[np.ndarray, "heads key value"] | None = None
    """After the last token."""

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
        per_token += (4 + sums) * config.width
        per_token += 2 * layer.feed_forward.active if isinstance(layer.feed_forward, MoeConfig) else 0
        if isinstance(layer.mixer, KdaConfig):
            states += layer.mixer.heads * layer.mixer.key_width * layer.mixer.value_width
        elif isinstance(layer.mixer, LatentAttentionConfig) and layer.mixer.indexer:
            per_token += layer.mixer.indexer.most_selected
    return 4 * (tokens * per_token + states)


class Tracing(Logits):
    recorded: tuple[str, ...] = (*RECORDED, "embedded", "final_hidden")

    def __init__(self, prompt: Tokens, config: ModelConfig) -> None:
        super().__init__(prompt, config.vocab_size)
        self._config = config
        self.arrays: list[dict[str, Any]] = [{} for _ in range(len(config.layers) + 1)]

    def record(self, layer: int, step: dict[str, np.ndarray], rows: slice, start: int) -> None:
        """Keeps this request's `rows` of a step, from position `start` on."""
        arrays = self.arrays[layer]
        for name in step.keys() & self.recorded:
            values = step[name][rows]
            if name not in arrays:
                dtype = np.int32 if name.endswith("_ids") else np.float32
                arrays[name] = np.empty((len(self.tokens), *values.shape[1:]), dtype)
            arrays[name][start : start + len(values)] = values

    def fed(self, layer: int) -> Mapping[str, np.ndarray]:
        """What a layer is to go on from in place of its own values, for all the tokens."""
        return {}

    def record_state(self, layer: int, state: np.ndarray) -> None:
        self.arrays[layer]["kda_state"] = state

    def result(self) -> Trace:
        layers, selection = [], None
        for config, arrays in zip(self._config.layers, self.arrays, strict=False):
            selection = arrays.get("index_ids", selection)
            reuses = isinstance(config.mixer, LatentAttentionConfig) and config.mixer.reuses_selection
            layer = LayerTrace(**arrays)
            layers.append(dataclasses.replace(layer, index_ids=selection) if reuses else layer)
        return Trace(
            self.tokens,
            layers,
            self.arrays[OUTSIDE]["final_hidden"],
            self.logits,
            self.arrays[OUTSIDE]["embedded"],
        )


@dataclass(frozen=True)
class Tracer:
    """Observes a step for those of its chunks that are traced."""

    runner: Runner
    chunks: list[tuple[Chunk, Tracing]]

    @classmethod
    def of(cls, runner: Runner, chunks: Sequence[Chunk]) -> "Tracer | None":
        traced = [(chunk, chunk.request) for chunk in chunks if isinstance(chunk.request, Tracing)]
        return cls(runner, traced) if traced else None

    def feed(self, layer: int, rows: int) -> Feed | None:
        """No two requests of a step may be fed different sets of values."""
        values, fed_rows = dict[str, np.ndarray](), np.zeros(rows, bool)
        for chunk, request in self.chunks:
            for name, whole in request.fed(layer).items():
                values.setdefault(name, np.zeros((rows, *whole.shape[1:]), whole.dtype))
                values[name][chunk.rows], fed_rows[chunk.rows] = whole[chunk.start : chunk.stop], True
        return Feed(values, cast(Any, fed_rows)) if values else None

    def see(self, layer: int, flow: Flow, fetch: Callable[[Array], np.ndarray]) -> None:
        wanted = {name for _, request in self.chunks for name in request.recorded}
        values = {name: fetch(flow[name]) for name in sorted(wanted & flow.keys())}
        for chunk, request in self.chunks:
            request.record(layer, values, chunk.rows, chunk.start)
            is_last = chunk.stop == len(request.tokens)
            if is_last and layer != OUTSIDE and isinstance(self.runner.storage.caches[layer], pk.KdaState):
                request.record_state(layer, self.runner.recurrent_state(layer, chunk.allocation.slot))
