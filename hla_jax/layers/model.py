"""The whole model."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int

import pallas_kernels as pk
from hla_jax.config import ModelConfig
from hla_jax.errors import PromptError
from hla_jax.layers.layer import PHASES, Layer
from hla_jax.layers.residuals import output_port
from hla_jax.layers.step import (
    ALL_FINITE,
    BAD_EMBEDDING,
    BAD_IMAGE,
    CacheSize,
    Flow,
    Step,
    between_layers,
    finite_rows,
)
from hla_jax.layers.vision import Tower
from hla_jax.layers.weights import stored, weight


class Model(nnx.Module):
    """A new one holds descriptions of its weights, and no arrays, so any size can be built."""

    def __init__(self, config: ModelConfig, backend: str = "auto", dtype: DTypeLike = "float32") -> None:
        self.config, self.backend, self.dtype = config, backend, jnp.dtype(dtype).name
        table = (config.vocab_size, "vocab"), (config.width, "embed")
        self.embedding = weight(*table)
        self.layers = nnx.List(Layer(layer, config) for layer in config.layers)
        self.output_port = output_port(config)
        if not config.tied_head:
            self.head = weight(*table)
        if config.vision:
            self.vision = Tower(config.vision, config.width)

    @property
    def output_matrix(self) -> nnx.Param:
        return self.embedding if self.config.tied_head else self.head

    def describe_cache(self, size: CacheSize) -> list[Any]:
        """For each layer, the shapes of all that it keeps about sequences."""
        return [layer.mixer.describe_cache(size) for layer in self.layers]

    def __call__(self, ids: Int[Array, "batch tokens"]) -> Float[Array, "batch tokens vocab"]:
        """Logits of text, without a cache. Under `jit`, an id out of range gives NaN instead of an error."""
        ids = self._checked(ids)
        batch, tokens = ids.shape
        step = Step(pk.Sequences.whole(batch, tokens), self.backend, self.dtype)
        depth = 2 * len(self.layers)
        flow = embed(stored(self.embedding), self.output_port, ids.ravel(), depth)
        for index, shapes in enumerate(self.describe_cache(CacheSize(batch, batch, tokens, self.dtype))):
            cache = jax.tree.map(jnp.zeros_like, shapes)
            for phase in PHASES:
                new, cache = self.layers[index].run(phase, flow, cache, index, step)
                flow = flow | new
            flow = between_layers(flow)
        hidden = self.output_port.read(flow["stream"], depth, step)
        return step.project(hidden, self.output_matrix, jnp.float32).reshape(batch, tokens, -1)

    def _checked(self, ids: Array) -> Array:
        try:
            given = ids if isinstance(ids, jax.core.Tracer) else np.asarray(ids)
        except ValueError:
            raise PromptError("ids must be integers [batch, tokens], with rows of one length") from None
        if given.ndim != 2 or given.size == 0 or given.dtype.kind not in "iu":
            raise PromptError(f"ids must be integers [batch, tokens], not {given.dtype} {list(given.shape)}")
        size = self.config.vocab_size
        if isinstance(given, np.ndarray) and (outside := given[(given < 0) | (given >= size)]).size:
            raise PromptError(f"token id {outside[0]} is outside the vocabulary of {size}")
        return jnp.asarray(given, jnp.int32)


class Features(NamedTuple):
    """What replaces the embedding of the tokens that belong to images."""

    rows: Float[Array, "tokens width"]
    given: Bool[Array, " tokens"]


def embed(
    table: Array, ends: Any, ids: Int[Array, " tokens"], total_depth: int, features: Features | None = None
) -> Flow:
    """The flow into the first layer."""
    rows = table.at[ids].get(mode="fill", wrap_negative_indices=False).astype(jnp.float32)
    source = jnp.full(len(ids), BAD_EMBEDDING)
    if features is not None:
        rows = jnp.where(features.given[:, None], features.rows, rows)
        source = jnp.where(features.given, BAD_IMAGE, source)
    first_bad = jnp.where(finite_rows(rows), ALL_FINITE, source).astype(jnp.int32)
    return {"stream": ends.start(rows, total_depth), "first_bad": first_bad}
