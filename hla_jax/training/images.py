"""The images of a batch, padded to one shape so that a training step compiles once."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from hla_jax.config import VisionConfig
from hla_jax.layers import programs
from hla_jax.layers.model import Model
from hla_jax.prompts.inputs import Span


class ImageBatch(NamedTuple):
    pixels: Float[Array | np.ndarray, "rows images patches values"]
    grids: Int[Array | np.ndarray, "rows images 3"]
    sources: Int[Array | np.ndarray, "rows tokens"]
    """For each token, its place among the features of its row's images, or -1 for text."""


class ImageLayout(NamedTuple):
    """Room for the most images in any row, each of the largest size."""

    vision: VisionConfig
    images: int
    patches: int

    @classmethod
    def of(cls, rows: Sequence[Sequence[Span]]) -> "ImageLayout | None":
        if not (pictures := [span.picture for row in rows for span in row]):
            return None
        patches = max(math.prod(picture.grid) for picture in pictures)
        return cls(pictures[0].format.vision, max(map(len, rows)), patches)

    def batch(self, rows: Sequence[Sequence[Span]], tokens: int) -> ImageBatch:
        merge = self.vision.merge
        pixels = np.zeros((len(rows), self.images, self.patches, self.vision.patch_values), np.float32)
        grids = np.tile(np.int32([1, merge, merge]), (len(rows), self.images, 1))  # type: ignore[arg-type]
        sources = np.full((len(rows), tokens), -1, np.int32)
        for row, spans in enumerate(rows):
            for nth, (start, picture) in enumerate(spans):
                pixels[row, nth, : math.prod(picture.grid)], grids[row, nth] = picture.patches(), picture.grid
                first = nth * self.patches // merge**2
                sources[row, start : start + picture.tokens] = first + np.arange(picture.tokens)
        return ImageBatch(pixels, grids, sources)


def embed_with_images(
    model: Model, ids: Int[Array | np.ndarray, "rows tokens"], images: ImageBatch
) -> Float[Array, "rows tokens width"]:
    """Runs the vision tower on one image at a time, and puts its features among the embeddings of `ids`."""
    (weights, structure), stage = jax.tree.flatten(model.vision), model.stage_contexts(split=True)[0]

    @jax.checkpoint
    def features_of(image: tuple[Array, Array]) -> Array:
        return programs.jitted(stage, programs.tower)(stage, structure, weights, *image)

    pixels, grids = (jnp.reshape(x, (-1, *x.shape[2:])) for x in (images.pixels, images.grids))
    features = lax.map(features_of, (pixels, grids)).reshape(len(ids), -1, model.config.width)
    sources = jnp.asarray(images.sources)[..., None]
    return jnp.where(
        sources < 0, model.embed(jnp.asarray(ids)), jnp.take_along_axis(features, sources, axis=1)
    )
