"""One call of `Model`: a pass over `[batch, tokens]` that keeps no cache, and that JAX can transform."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from hla_jax.errors import ConfigError, PromptError, brief
from hla_jax.forks import require_unforked
from hla_jax.layers import programs
from hla_jax.layers.cache_spec import page_multiple
from hla_jax.layers.executor import Executor, Flattener
from hla_jax.layers.hook_blocks import active_hooks
from hla_jax.layers.hook_runner import HookedRows, HookRunner, require_outside_hook
from hla_jax.layers.packing import PackedBatch, integer_array
from hla_jax.layers.precision_warning import warn_of_narrow_gradients
from hla_jax.layers.programs import ImageFeatures
from sharding.degrees import Degrees


class ImagePatches(NamedTuple):
    """One image or clip as the vision tower takes it, and the tokens whose embeddings it replaces."""

    pixels: Float[Any, "patches values"]
    grid: Int[Any, "3"]
    """Frames, rows and columns of patches."""
    row: Int[Any, ""]
    columns: Int[Any, " tokens"]


class ForwardPass:
    """It takes the arguments of `Model.__call__`."""

    def __init__(
        self,
        model: Any,
        ids: Any,
        embeddings: Any = None,
        segment_ids: Any = None,
        max_segments: int | None = None,
        remat: bool = False,
    ) -> None:
        require_unforked()
        if isinstance(model.layers[0].mixer_port.gain.get_value(), jax.ShapeDtypeStruct):
            raise ConfigError("this model's layers are not in memory; with stream=True, use llm.logits")
        if (ids is None) == (embeddings is None):
            raise PromptError("give either ids or embeddings")
        warn_of_narrow_gradients(model)
        # Copies of a scratch cache along `attn_tp` take less memory than the queries of all heads would.
        self._stages = [
            dataclasses.replace(each, page_axis="tokens") for each in model.stage_contexts(split=True)
        ]
        self._model, degrees = model, model.mesh.degrees if model.mesh else Degrees()
        if embeddings is None:
            ids = _checked_ids(ids, model.config.vocab_size)
        else:
            embeddings = checked_activations("embeddings", embeddings, model.config.width)
            ids = jnp.zeros(embeddings.shape[:2], jnp.int32)

        def page_tokens(tokens: int) -> int:
            multiple = page_multiple(model.config.indexers, bool(model.mesh)) * degrees.parts("tokens")
            return tokens + -tokens % multiple

        sizes = page_tokens, model.dtype, degrees.dp, degrees.rank_devices
        self.packed = PackedBatch.of(ids.shape, segment_ids, max_segments, *sizes)
        self._ids, self._embeddings = jax.tree.map(self.packed.flatten, (ids, embeddings))
        self._executor, self._hooks = Executor(model, self.packed.scratch, remat), self._hook_runner()

    def embeddings(self) -> Float[Array, "rows width"]:
        return self._executor.embeddings(self._stages[0], self._ids, self.packed.sequences)

    def hidden(self, images: Sequence[ImagePatches]) -> Float[Array, "rows width"]:
        executor, stages, sequences, hooks = self._executor, self._stages, self.packed.sequences, self._hooks
        carry, _ = executor.embed(stages[0], self._ids, sequences, self._features(images), hooks=hooks)
        for previous, stage in zip([stages[0], *stages], stages, strict=False):
            caches = [None] * len(self._model.layers)
            carry = executor.run_stage(stage, stage.receive(carry, previous), caches, sequences, hooks=hooks)
        return executor.final_norm(stages[-1], carry, sequences, hooks).hidden

    def logits(self, hidden: Float[Array, "rows width"]) -> Float[Array, "batch tokens vocab"]:
        logits = self._executor.logits(hidden, None, np.int32(self.packed.used_rows))
        logits = self._hooks.apply(self._stages[-1], "logits", logits) if self._hooks else logits
        return self.packed.unflatten(logits)

    def _features(self, images: Sequence[ImagePatches]) -> ImageFeatures | None:
        """Returns the rows that do not come from the embedding table."""
        if not isinstance(images, list | tuple) or not all(isinstance(each, ImagePatches) for each in images):
            raise PromptError(f"images must come from llm.model_inputs(prompt, images), not {brief(images)}")
        model, stage, rows = self._model, self._stages[0], self._embeddings
        if rows is None and not images:
            return None
        if images and not model.config.vision:
            raise PromptError("images were given, but this model takes text only")
        given = jnp.full(len(self._ids), rows is not None)
        rows = jnp.zeros((len(given), model.config.width)) if rows is None else rows.astype(jnp.float32)
        for image in images:
            tower = Flattener.of(model.vision)
            weights = tower.leaves(model.vision)
            if len(self._stages) > 1:  # the tower is on the devices of all stages
                weights = stage.put(jax.tree.map(lambda x: x.addressable_data(0), weights))
            arguments = stage, tower.structure, weights, image.pixels, image.grid
            features = programs.jitted(stage, programs.tower)(*arguments)[: len(image.columns)]
            places, fits = self._places(image)
            rows, given = rows.at[places].set(features.astype(jnp.float32)), given.at[places].set(True)
            rows, given = jnp.where(fits, rows, jnp.nan), given | ~fits
        return ImageFeatures(rows, given)

    def _places(self, image: ImagePatches) -> tuple[Int[Array, " tokens"], Bool[Array, ""]]:
        """Returns the rows of an image's tokens, and whether the batch has them all."""
        batch, tokens = self.packed.positions.shape
        fits = (image.row < batch) & (image.columns.max() < tokens)
        if not isinstance(fits, jax.core.Tracer) and not fits:
            raise PromptError(
                f"an image reaches token {image.columns.max()} of row {image.row}, outside the ids' "
                f"{[batch, tokens]}; shorten or split the prompts before llm.model_inputs"
            )
        return self.packed.first_row(image.row) + image.columns, fits

    def _hook_runner(self) -> HookRunner | None:
        if not (hooks := active_hooks(self._model)):
            return None
        require_outside_hook(hooks)
        (batch, tokens), positions = self.packed.positions.shape, self.packed.positions
        starts, has_gaps = self.packed.first_row(np.arange(batch)), self.packed.used_rows > batch * tokens
        used = (starts[:, None] + np.arange(tokens)).ravel() if has_gaps else slice(0, batch * tokens)
        whole = HookedRows(hooks, used, positions.ravel(), np.arange(batch).repeat(tokens))
        rows = [
            HookedRows(hooks, slice(start, start + tokens), positions[row], np.full(tokens, row))
            for row, start in enumerate(starts.tolist())
        ]
        return HookRunner([whole], rows, jnp)


def checked_activations(name: str, x: Any, width: int) -> Float[Array, "batch tokens width"]:
    is_array = isinstance(x, jax.Array | np.ndarray)
    if not (
        is_array and x.ndim == 3 and x.size and x.shape[2] == width and jnp.issubdtype(x.dtype, jnp.floating)
    ):
        given = f"{x.dtype} {list(x.shape)}" if is_array else brief(x)
        raise PromptError(f"{name} must be an array of floats [batch, tokens, {width}], not {given}")
    return jnp.asarray(x)


def _checked_ids(ids: Any, vocab_size: int) -> Int[Array, "batch tokens"]:
    given = integer_array("ids", ids)
    if isinstance(given, np.ndarray) and (outside := given[(given < 0) | (given >= vocab_size)]).size:
        raise PromptError(f"token id {outside[0]} is outside the vocabulary of {vocab_size}")
    return jnp.asarray(given, jnp.int32)
