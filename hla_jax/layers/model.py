"""The whole model, as a Flax NNX module."""

import dataclasses
import math
import weakref
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

import pallas_kernels as pk
from hla_jax.config import ModelConfig
from hla_jax.errors import ConfigError, PromptError
from hla_jax.forks import require_unforked
from hla_jax.layers import program_cache
from hla_jax.layers.cache_spec import CacheSpec
from hla_jax.layers.executor import Executor
from hla_jax.layers.layer import Layer
from hla_jax.layers.residuals import output_port
from hla_jax.layers.stage import StageContext
from hla_jax.layers.vision import Tower
from hla_jax.layers.weights import weight
from pallas_kernels.backends import row_multiple
from sharding.degrees import Degrees
from sharding.mesh import DeviceMesh


class Model(nnx.Module):
    """A new model holds only the shapes of its weights, so one of any size can be built."""

    def __init__(self, config: ModelConfig, backend: str = "auto", dtype: DTypeLike = "float32") -> None:
        self.config, self.backend, self.dtype = config, backend, jnp.dtype(dtype).name
        self.mesh: DeviceMesh | None = None
        self.programs = program_cache.shared_by(config, backend, self.dtype)
        table = (config.vocab_size, "vocab"), (config.width, "embed")
        self.embedding = weight(*table)
        self.layers = nnx.List(Layer(layer, config) for layer in config.layers)
        self.output_port = output_port(config)
        if not config.tied_head:
            self.head = weight(*table)
        if config.vision:
            self.vision = Tower(config.vision, config.width)

    def __call__(self, ids: Int[Array, "batch tokens"]) -> Float[Array, "batch tokens vocab"]:
        """Computes the logits of text, without a cache. Under `jit`, an id out of range gives NaN."""
        require_unforked()
        if isinstance(self.layers[0].mixer_port.gain.get_value(), jax.ShapeDtypeStruct):
            raise ConfigError("this model's layers are not in memory; with stream=True, use llm.logits")
        ids, stages = self._checked(ids), self.stage_contexts(split=True)
        (batch, tokens), stage = ids.shape, stages[0]
        sequences = pk.Sequences.whole(batch, tokens)
        page_size = self.page_tokens(stage.own_rows(tokens - 1) + 1)
        executor = Executor(self, scratch=CacheSpec(batch, batch, page_size, self.dtype))
        rows = jnp.pad(ids.ravel(), (0, -ids.size % (self.mesh.parts("experts") if self.mesh else 1)))

        carry, _ = executor.embed(stage, rows, sequences)
        for previous, stage in zip([stages[0], *stages], stages, strict=False):
            carry = executor.run_stage(
                stage, stage.receive(carry, previous), [None] * len(self.layers), sequences
            )
        hidden = executor.final_norm(stage, carry, sequences).hidden
        return executor.logits(hidden, None, np.int32(ids.size))[: ids.size].reshape(batch, tokens, -1)

    @property
    def output_matrix(self) -> nnx.Param:
        return self.embedding if self.config.tied_head else self.head

    @property
    def stages(self) -> list[int]:
        """The pipeline stage of each layer."""
        count = self.mesh.degrees.pp if self.mesh else 1
        return [stage for stage in range(count) for _ in self.layers_of_stage(stage)]

    def layers_of_stage(self, stage: int) -> range:
        return self.mesh.degrees.runs(len(self.layers))[stage] if self.mesh else range(len(self.layers))

    def stage_contexts(self, split: bool) -> list[StageContext]:
        """Returns each pipeline stage's context. With `split`, a stage's devices share out the tokens."""
        shared = weakref.proxy(self.programs), self.backend, self.dtype
        if not self.mesh:
            return [StageContext(*shared)]
        return [StageContext(*shared, self.mesh, n, split) for n in range(self.mesh.degrees.pp)]

    def page_tokens(self, on_each_device: int) -> int:
        return page_tokens(self.config, on_each_device, self.mesh.degrees if self.mesh else None)

    def describe_cache(self, spec: CacheSpec) -> list[Any]:
        """Returns the shapes of each layer's cache."""
        specs = [
            dataclasses.replace(spec, stage=stage.devices, lanes=row_multiple(self.backend))
            for stage in self.stage_contexts(split=False)
        ]
        pairs = zip(self.layers, self.stages, strict=True)
        return [layer.mixer.describe_cache(specs[stage]) for layer, stage in pairs]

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


def page_tokens(config: ModelConfig, on_each_device: int, mesh: Degrees | None) -> int:
    """Counts the tokens in one page, rounded up to whole selection blocks on each device of the mesh."""
    groups = [each.blocks.tokens for each in config.indexers if each.blocks]
    groups += [each.pool.tokens for each in config.indexers if each.pool and mesh]
    return (on_each_device + -on_each_device % math.lcm(*groups)) * (mesh.parts("tokens") if mesh else 1)
