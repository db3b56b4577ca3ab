"""The whole model, as a Flax NNX module."""

import dataclasses
import weakref
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from hla_jax.config import ModelConfig
from hla_jax.errors import PromptError, brief
from hla_jax.layers import program_cache
from hla_jax.layers.cache_spec import CacheSpec, page_axis, page_multiple
from hla_jax.layers.executor import Executor
from hla_jax.layers.forward_pass import ForwardPass, ImagePatches
from hla_jax.layers.hook_blocks import HookBlock, OpenBlocks
from hla_jax.layers.hook_points import checked_hooks
from hla_jax.layers.layer import Layer
from hla_jax.layers.residuals import output_port
from hla_jax.layers.stage import StageContext
from hla_jax.layers.user_hooks import HookFunction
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
        self.hook_blocks = OpenBlocks()
        table = (config.vocab_size, "vocab"), (config.width, "embed")
        self.embedding = weight(*table)
        self.layers = nnx.List(Layer(layer, config) for layer in config.layers)
        self.output_port = output_port(config)
        if not config.tied_head:
            self.head = weight(*table)
        if config.vision:
            self.vision = Tower(config.vision, config.width)

    def __call__(
        self,
        ids: Int[Array, "batch tokens"] | None = None,
        *,
        embeddings: Float[Array, "batch tokens width"] | None = None,
        segment_ids: Int[Array, "batch tokens"] | None = None,
        max_segments: int | None = None,
        images: Sequence[ImagePatches] = (),
        remat: bool = False,
    ) -> Float[Array, "batch tokens vocab"]:
        """Computes logits without a cache. Under `jit`, an id out of range gives NaN.

        embeddings: the first layer's input, in place of `ids`.
        segment_ids: packs several sequences into a row. One starts wherever the id changes.
        max_segments: the most sequences in a row. It is needed if `segment_ids` is traced.
        images: from `LLM.model_inputs`. Their features replace the embeddings of their tokens.
        remat: whether a backward pass computes each layer's activations again, so that they are not kept.
        """
        forward = ForwardPass(self, ids, embeddings, segment_ids, max_segments, remat)
        return forward.logits(forward.hidden(images))

    def hidden_states(
        self,
        ids: Int[Array, "batch tokens"] | None = None,
        *,
        embeddings: Float[Array, "batch tokens width"] | None = None,
        segment_ids: Int[Array, "batch tokens"] | None = None,
        max_segments: int | None = None,
        images: Sequence[ImagePatches] = (),
        remat: bool = False,
    ) -> Float[Array, "batch tokens width"]:
        """Runs the model as a call does, but stops at the head's input."""
        forward = ForwardPass(self, ids, embeddings, segment_ids, max_segments, remat)
        return forward.packed.unflatten(forward.hidden(images))

    def embed(self, ids: Int[Array, "batch tokens"]) -> Float[Array, "batch tokens width"]:
        """Looks up the float32 embeddings of `ids`."""
        forward = ForwardPass(self, ids)
        return forward.packed.unflatten(forward.embeddings())

    def logits(self, hidden: Float[Array, "*batch width"]) -> Float[Array, "*batch vocab"]:
        """Applies the head to `hidden_states`, or to some of them. No hook runs."""
        if getattr(hidden, "shape", ())[-1:] != (width := self.config.width,):
            raise PromptError(
                f"hidden must be an array [..., {width}], not {brief(getattr(hidden, 'shape', hidden))}"
            )
        rows = hidden.reshape(-1, hidden.shape[-1]).astype(self.dtype)
        return Executor(self).logits(rows, None, np.int32(len(rows))).reshape(*hidden.shape[:-1], -1)

    def hooks(self, functions: Mapping[str, HookFunction]) -> AbstractContextManager[None]:
        """Runs functions at hook points, in this thread's calls inside a `with` block. See `LLM.hooks`."""
        return HookBlock(self, checked_hooks(self.config, functions))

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
        """Returns each pipeline stage's context. With `split`, a rank's devices share out its tokens."""
        shared = weakref.proxy(self.programs), self.backend, self.dtype
        if not self.mesh:
            return [StageContext(*shared)]
        rows = page_axis(self.config, self.mesh.degrees)
        return [StageContext(*shared, self.mesh, n, split, rows) for n in range(self.mesh.degrees.pp)]

    def page_tokens(self, on_each_device: int) -> int:
        return page_tokens(self.config, on_each_device, self.mesh.degrees if self.mesh else None)

    def describe_cache(self, spec: CacheSpec) -> list[Any]:
        """Returns the shapes of each layer's cache."""
        spec = dataclasses.replace(spec, lanes=row_multiple(self.backend))
        specs = [stage.cache_spec(spec) for stage in self.stage_contexts(split=False)]
        pairs = zip(self.layers, self.stages, strict=True)
        return [layer.mixer.describe_cache(specs[stage]) for layer, stage in pairs]


def page_tokens(config: ModelConfig, on_each_device: int, mesh: Degrees | None) -> int:
    """Counts the tokens in one page, rounded up to whole selection blocks on each device of the mesh."""
    multiple = page_multiple(config.indexers, on_mesh=mesh is not None)
    return (on_each_device + -on_each_device % multiple) * (
        mesh.parts(page_axis(config, mesh)) if mesh else 1
    )
