"""A mixer and a decoder layer as ordinary Flax modules on `[batch, tokens, width]`, for your own models."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

import pallas_kernels as pk
from hla_jax.config import LayerConfig, MixerConfig, ModelConfig
from hla_jax.engine.options import arithmetic_dtype
from hla_jax.errors import ConfigError, brief, require_above, require_integer
from hla_jax.layers.batch import ForwardBatch
from hla_jax.layers.cache_spec import CacheSpec, page_multiple
from hla_jax.layers.forward_pass import checked_activations
from hla_jax.layers.initialisers import initialise
from hla_jax.layers.layer import Layer
from hla_jax.layers.packing import PackedBatch
from hla_jax.layers.registry import module_for
from hla_jax.layers.stream import ResidualStream

__all__ = ["DecoderLayer", "Mixer"]
Activations = Float[Array, "batch tokens width"]


class _Standalone(nnx.Module):
    def __init__(self, config: MixerConfig, width: int, eps: float, backend: str, dtype: DTypeLike) -> None:
        if not isinstance(config, MixerConfig):
            raise ConfigError(f"a mixer's config is a class such as KdaConfig, not {brief(config)}")
        if config.reuses_selection:
            raise ConfigError("a mixer that reuses another's selection works only inside a whole model")
        require_integer("width", width, 1)
        require_above("eps", eps, 0)
        self.width, self.backend = width, pk.resolve_backend(backend)
        self.dtype = arithmetic_dtype(dtype, on_cpu=jax.default_backend() == "cpu")
        self._page_multiple = page_multiple([config.indexer] if config.indexer else [], on_mesh=False)

    def _run(self, apply: Callable[..., Array], part: Any, x: Any, *segments: Any) -> Activations:
        x = checked_activations("x", x, self.width)
        segment_ids, max_segments = segments
        packed = PackedBatch.of(x.shape, segment_ids, max_segments, self._page_tokens, self.dtype)
        rows = apply(self.backend, packed.scratch, part, x.reshape(-1, self.width), packed.sequences)
        return packed.unflatten(rows)

    def _page_tokens(self, tokens: int) -> int:
        return tokens + -tokens % self._page_multiple


class Mixer(_Standalone):
    """Causal KDA, MLA with or without DSA, or attention, as its config says. It has no norm or residual."""

    def __init__(
        self,
        config: MixerConfig,
        width: int,
        *,
        rngs: nnx.Rngs,
        eps: float = 1e-6,
        backend: str = "auto",
        dtype: DTypeLike = "float32",
    ) -> None:
        super().__init__(config, width, eps, backend, dtype)
        self.mixer = module_for(config)(config, width, eps)
        initialise(self.mixer, _seed_from(rngs))

    def __call__(
        self,
        x: Activations,
        segment_ids: Int[Array, "batch tokens"] | None = None,
        max_segments: int | None = None,
    ) -> Activations:
        """Returns float32. A new sequence starts wherever `segment_ids` changes, as in `llm.model`."""
        return self._run(_apply_mixer, self.mixer, x, segment_ids, max_segments)


class DecoderLayer(_Standalone):
    """A mixer and then an MLP or MoE, each after an RMSNorm and inside a plain residual connection."""

    def __init__(
        self,
        config: LayerConfig,
        width: int,
        *,
        rngs: nnx.Rngs,
        eps: float = 1e-6,
        backend: str = "auto",
        dtype: DTypeLike = "float32",
    ) -> None:
        if not isinstance(config, LayerConfig):
            raise ConfigError(f"config must be a LayerConfig, not {brief(config)}")
        super().__init__(config.mixer, width, eps, backend, dtype)
        self.layer = Layer(
            config, ModelConfig(vocab_size=0, width=width, eps=eps, layers=(), max_positions=0)
        )
        initialise(self.layer, _seed_from(rngs))

    def __call__(
        self,
        x: Activations,
        segment_ids: Int[Array, "batch tokens"] | None = None,
        max_segments: int | None = None,
    ) -> Activations:
        """Returns the float32 residual stream after the layer. The arguments are those of `Mixer`."""
        return self._run(_apply_layer, self.layer, x, segment_ids, max_segments)


def _seed_from(rngs: nnx.Rngs) -> int:
    if not isinstance(rngs, nnx.Rngs):
        raise ConfigError(f"rngs must be an nnx.Rngs, such as nnx.Rngs(0), not {brief(rngs)}")
    if isinstance(bits := jax.random.bits(rngs.params()), jax.core.Tracer):
        raise ConfigError(
            "weights are drawn on the host, so build this module outside jit, vmap and eval_shape"
        )
    return int(bits)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _apply_mixer(backend: str, scratch: CacheSpec, mixer: Any, x: Array, sequences: pk.Sequences) -> Array:
    cache = jax.tree.map(jnp.zeros_like, mixer.describe_cache(scratch))
    return mixer(x.astype(scratch.dtype), cache, ForwardBatch(sequences, backend, scratch.dtype))[0]


@functools.partial(jax.jit, static_argnums=(0, 1))
def _apply_layer(backend: str, scratch: CacheSpec, layer: Any, x: Array, sequences: pk.Sequences) -> Array:
    cache = jax.tree.map(jnp.zeros_like, layer.mixer.describe_cache(scratch))
    stream = ResidualStream(x.astype(jnp.float32)[None], 0)
    return layer(stream, cache, ForwardBatch(sequences, backend, scratch.dtype))[0].sums[0]
