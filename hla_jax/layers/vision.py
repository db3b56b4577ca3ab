"""The vision tower, from the patches of one image or clip to the features of its tokens.

Patches come frame by frame, then in the order of the tokens that they merge into. Rows past the
grid's are padding.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int

from hla_jax.config import GatedProjectorConfig, GeluMlpConfig, GeluProjectorConfig, VisionConfig
from hla_jax.layers.batch import ForwardBatch
from hla_jax.layers.feed_forward import Mlp
from hla_jax.layers.registry import implements, module_for
from hla_jax.layers.weights import operand, weight, weight_if
from pallas_kernels.cache.rotary import rotate

Grid = Int[Array, "3"]
"""Frames, rows and columns of patches."""
Patches = Float[Array, "patches width"]
Angles = Float[Array, "patches pairs"]


@implements(GeluMlpConfig)
class GeluMlp(nnx.Module):
    def __init__(self, config: GeluMlpConfig, width: int, eps: float) -> None:
        embed, hidden = (width, None), (config.width, None)
        self.up, self.down = weight(hidden, embed), weight(embed, hidden)

    def __call__(self, x: Patches, batch: ForwardBatch) -> Patches:
        return batch.linear(jax.nn.gelu(batch.linear(x, self.up), approximate=True), self.down, jnp.float32)


@implements(GeluProjectorConfig)
class GeluProjector(nnx.Module):
    def __init__(self, config: GeluProjectorConfig, inputs: int, outputs: int) -> None:
        self.eps = config.eps
        merged, text = (inputs, None), (outputs, None)
        self.up, self.down, self.gain = weight(merged, merged), weight(text, merged), weight(text)
        self.rotation = weight_if(config.rotated, text, text)

    def __call__(self, x: Float[Array, "tokens merged"], batch: ForwardBatch) -> Float[Array, "tokens text"]:
        hidden = jax.nn.gelu(batch.linear(x, self.up), approximate=False)
        features = batch.rms_norm(batch.linear(hidden, self.down, jnp.float32), self.gain, self.eps)
        return features if self.rotation is None else batch.linear(features, self.rotation)


@implements(GatedProjectorConfig)
class GatedProjector(nnx.Module):
    def __init__(self, config: GatedProjectorConfig, inputs: int, outputs: int) -> None:
        text = (outputs, None)
        self.merge, self.merge_bias = weight(text, (inputs, None)), weight(text)
        self.mix, self.gain, self.bias = weight(text, text), weight(text), weight(text)
        self.mlp = Mlp(config.mlp, outputs, 0)

    def __call__(self, x: Float[Array, "tokens merged"], batch: ForwardBatch) -> Float[Array, "tokens text"]:
        mixed = batch.linear(batch.linear(x, self.merge, bias=self.merge_bias), self.mix)
        return self.mlp(
            jax.nn.gelu(batch.layer_norm(mixed, self.gain, self.bias, 1e-5), approximate=False), batch
        )


class Block(nnx.Module):
    def __init__(self, config: VisionConfig) -> None:
        self.config = config
        embed, heads = (config.width, None), config.heads * config.head_width
        self.attention_gain, self.mlp_gain = weight(embed), weight(embed)
        self.qkv = weight((3 * heads, None), embed)
        self.qkv_bias = weight_if(config.attention_bias, (3 * heads, None))
        self.query_gain, self.key_gain = (
            weight_if(config.head_norm, (config.head_width, None)) for _ in range(2)
        )
        self.output, self.output_bias = weight(embed, (heads, None)), weight_if(config.attention_bias, embed)
        self.mlp = module_for(config.mlp)(config.mlp, config.width, config.eps)

    def __call__(self, x: Patches, angles: Angles, batch: ForwardBatch) -> Patches:
        eps = self.config.eps
        x += self._attend(batch.rms_norm(x, self.attention_gain, eps, dtype=batch.dtype), angles, batch)
        return x + self.mlp(batch.rms_norm(x, self.mlp_gain, eps, dtype=batch.dtype), batch)

    def _attend(self, x: Patches, angles: Angles, batch: ForwardBatch) -> Patches:
        config, width = self.config, self.config.head_width
        q, k, v = jnp.split(
            batch.linear(x, self.qkv, bias=self.qkv_bias).reshape(len(x), -1, width), 3, axis=1
        )
        if config.head_norm:
            q = batch.rms_norm(q, self.query_gain, config.eps)
            k = batch.rms_norm(k, self.key_gain, config.eps)
        q, k = (rotate(heads, angles, interleaved=config.interleaved_rotary) for heads in (q, k))
        page = jnp.concatenate([k, v], axis=-1)[None]
        options: dict[str, Any] = {"scale": width**-0.5, "values": (width, 2 * width), "causal": False}
        out = batch.attention(q, page, **options)
        return batch.linear(out.reshape(len(x), -1), self.output, jnp.float32, self.output_bias)


class PatchEmbedding(nnx.Module):
    def __init__(self, config: VisionConfig) -> None:
        self.config = config
        embed = (config.width, None)
        self.matrix = weight(embed, (config.patch_values, None))
        self.bias = weight_if(config.patch_bias, embed)
        if config.position_grid:
            self.positions = weight(*((side, None) for side in config.position_grid), embed)

    def __call__(
        self, pixels: Float[Array, "patches values"], grid: Grid, batch: ForwardBatch
    ) -> tuple[Patches, Angles]:
        config, side = self.config, self.config.merge
        frame, place = jnp.divmod(jnp.arange(len(pixels)), grid[1] * grid[2])
        token, corner = jnp.divmod(place, side**2)
        row = token // (grid[2] // side) * side + corner // side
        column = token % (grid[2] // side) * side + corner % side
        x = batch.linear(pixels.astype(batch.dtype), self.matrix, jnp.float32, self.bias)
        if config.position_grid:
            x += self._position(row, column, grid)
        if config.clip_frames > 1:
            phases = frame[:, None] * _frequencies(10000.0, config.width // 2)
            x += jnp.where(grid[0] > 1, jnp.concatenate([jnp.sin(phases), jnp.cos(phases)], axis=1), 0)
        rows, columns = (
            at[:, None] * _frequencies(config.rotary_base, config.head_width // 4) for at in (row, column)
        )
        angles = (
            jnp.stack([columns, rows], axis=2)
            if config.interleaved_rotary
            else jnp.stack([rows, columns], axis=1)
        )
        return x, angles.reshape(len(x), -1)

    def _position(self, row: Array, column: Array, grid: Grid) -> Patches:
        """Resamples the learnt position embedding: bilinear, with half-pixel centres and no antialiasing."""
        table = operand(self.positions)

        def neighbours(index: Array, count: Array, side: int) -> tuple[tuple[Array, Array], ...]:
            source = jnp.clip((index + 0.5) * (side / count) - 0.5, 0, side - 1)
            low = source.astype(jnp.int32)
            return (low, 1 - (source - low)), (jnp.minimum(low + 1, side - 1), source - low)

        corners = [
            (row_share * column_share)[:, None] * table[near_row, near_column]
            for near_row, row_share in neighbours(row, grid[1], table.shape[0])
            for near_column, column_share in neighbours(column, grid[2], table.shape[1])
        ]
        return sum(corners[1:], corners[0])


def _frequencies(base: float, count: int) -> Array:
    return jnp.asarray(base ** (-np.arange(count) / count), jnp.float32)


class Merger(nnx.Module):
    def __init__(self, config: VisionConfig, text_width: int) -> None:
        self.config = config
        self.gain = weight((config.width, None))
        self.projector = module_for(config.projector)(
            config.projector, config.merge**2 * config.width, text_width
        )

    def __call__(self, x: Patches, grid: Grid, batch: ForwardBatch) -> Float[Array, "tokens text"]:
        config = self.config
        x = batch.rms_norm(x, self.gain, config.eps).reshape(-1, config.merge**2 * config.width)
        tokens = grid[1] * grid[2] // config.merge**2
        # Padding is zero after the norm, so frames past the last add nothing.
        frames = (
            x.at[frame * tokens + jnp.arange(len(x))].get(mode="fill", fill_value=0)
            for frame in range(1, config.clip_frames)
        )
        mean = sum(frames, x) / grid[0]
        return self.projector(
            mean.astype(batch.dtype), ForwardBatch.of_rows(tokens, batch.backend, batch.dtype)
        )


class Tower(nnx.Module):
    """The whole tower. The engine calls its parts one by one, so that it can decode between them."""

    def __init__(self, config: VisionConfig, text_width: int) -> None:
        self.embedding = PatchEmbedding(config)
        self.blocks = nnx.List(Block(config) for _ in range(config.layers))
        self.merger = Merger(config, text_width)

    def __call__(self, pixels: Array, grid: Grid, batch: ForwardBatch) -> Float[Array, "tokens text"]:
        x, angles = self.embedding(pixels, grid, batch)
        for block in self.blocks:
            x = block(x, angles, batch)
        return self.merger(x, grid, batch)
