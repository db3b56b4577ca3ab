"""Runs the vision tower, and caches image features by content hash."""

import itertools
import math
import operator
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float

from hla_jax import memory
from hla_jax.config import VisionConfig
from hla_jax.layers.batch import ForwardBatch
from hla_jax.layers.executor import Flattener
from hla_jax.layers.model import Model
from hla_jax.prompts.pictures import Picture


def patch_buckets(config: VisionConfig) -> Iterator[int]:
    """Yields the padded patch counts. Large ones are closely spaced, since padding takes memory."""
    large = (size << doublings for doublings in itertools.count() for size in (1024, 1536))
    return (tokens * config.merge**2 for tokens in itertools.chain((16, 64, 256, 512), large))


def padded_patches(picture: Picture) -> int:
    return next(size for size in patch_buckets(picture.format.vision) if size >= math.prod(picture.grid))


def working_bytes(picture: Picture) -> int:
    """Estimates the vision tower's peak activation memory."""
    config = picture.format.vision
    widest = max(8 * config.heads * config.head_width, 3 * config.mlp.width)
    values = 2 * config.patch_values + 4 * config.width + widest
    return 4 * values * padded_patches(picture)


def require_room_for(picture: Picture) -> None:
    what = f"the vision tower on {math.prod(picture.grid):,} patches"
    memory.require_room(what, working_bytes(picture), memory.device_bytes(), "scale the image down")


def _apply(
    structure: Any, backend: str, dtype: str, weights: Sequence[Array], rows: Array, *inputs: Array
) -> Any:
    return jax.tree.unflatten(structure, weights)(*inputs, ForwardBatch.of_rows(rows, backend, dtype))


class ImageEncoder:
    """Encodes one image at a time, so its features do not depend on others. All blocks share one program."""

    def __init__(self, model: Model, cache_bytes: int) -> None:
        self.encoded = self.hits = 0
        self._model, self._cache_bytes = model, cache_bytes
        self._apply = model.programs.jit(_apply, static=3)
        self._flatteners = [Flattener.of(part) for part in self._parts()]
        self._cache: OrderedDict[bytes, np.ndarray] = OrderedDict()
        self._cached_for: list[Array] = []
        self._in_progress: dict[bytes, Iterator[np.ndarray | None]] = {}  # at most one
        self._unread: set[bytes] = set()

    def features(
        self, picture: Picture, scope: bytes = b"", counted: bool = True
    ) -> Float[np.ndarray, "tokens width"]:
        self._notice_new_weights()
        if (key := scope + picture.digest) not in self._cache and key not in self._in_progress:
            self._in_progress.clear()  # its request may be gone
        while key not in self._cache:
            self.advance(picture, scope)
        self._cache.move_to_end(key)
        self.hits += counted and key not in self._unread
        self._unread.discard(key)
        return self._cache[key]

    def is_encoded(self, picture: Picture, scope: bytes) -> bool:
        return scope + picture.digest in self._cache

    def advance(self, picture: Picture, scope: bytes) -> None:
        """Runs one part of the tower, on the image in progress or else on `picture`."""
        self._notice_new_weights()
        # Popped first, so that an interrupt leaves no dead generator behind.
        key, parts = (self._in_progress or {scope + picture.digest: self._encode(picture)}).popitem()
        if (features := next(parts)) is None:
            self._in_progress[key] = parts
            return
        self._cache[key] = features
        self._unread.add(key)
        self.encoded += 1
        size = sum(features.nbytes for features in self._cache.values())
        # The newest entry stays whatever its size, since the next step may need the rest of it.
        while size > self._cache_bytes and len(self._cache) > 1:
            oldest, features = self._cache.popitem(last=False)
            size -= features.nbytes
            self._unread.discard(oldest)

    def warm_up(self, max_patches: int) -> None:
        """Compiles without running, which would take the memory of the largest picture."""
        if not self._is_here:
            return
        config, weights = self._model.vision.embedding.config, self._weights()
        grid, values = np.zeros(3, np.int32), config.patch_values

        def compiled(part: int, *inputs: Any) -> Any:
            traced = self._apply.trace(*self._arguments(part, weights, 0), *inputs)
            traced.lower().compile()
            # Weights on a mesh give results with a sharding, for which JAX compiles again.
            placed = weights[part][0].sharding if self._model.mesh else None
            return jax.tree.map(
                lambda out: jax.ShapeDtypeStruct(out.shape, out.dtype, sharding=placed), traced.out_info
            )

        for size in patch_buckets(config):
            x, angles = compiled(0, jax.ShapeDtypeStruct((size, values), np.float32), grid)
            if config.layers:
                compiled(1, x, angles)
            compiled(-1, x, grid)
            if size >= max_patches:
                return

    def _notice_new_weights(self) -> None:
        leaves = [leaf for part in map(Flattener.leaves, self._flatteners, self._parts()) for leaf in part]
        if not self._cached_for or any(map(operator.is_not, leaves, self._cached_for)):
            self._cache, self._in_progress, self._unread = OrderedDict(), {}, set()
            self._cached_for = leaves

    def _encode(self, picture: Picture) -> Iterator[np.ndarray | None]:
        """Yields None between the parts of the tower, and then the features."""
        if not self._is_here:  # no device of this process reads them, but it must keep in step
            yield from [None] * (len(self._parts()) - 1)
            yield np.zeros((picture.tokens, self._model.config.width), np.float32)
            return
        weights, rows, grid = self._weights(), math.prod(picture.grid), np.array(picture.grid, np.int32)
        pixels = np.pad(picture.patches(), [(0, padded_patches(picture) - rows), (0, 0)])
        x, angles = self._apply(*self._arguments(0, weights, rows), pixels, grid)
        del pixels
        for block in range(1, len(weights) - 1):
            yield None
            # Waiting lets Ctrl-C in, and keeps queued blocks from each holding memory.
            x = self._apply(*self._arguments(block, weights, rows), x, angles).block_until_ready()
        yield None
        yield np.asarray(self._apply(*self._arguments(-1, weights, rows), x, grid))[: picture.tokens].copy()

    @property
    def _is_here(self) -> bool:
        return not self._model.mesh or bool(self._model.mesh.whole.local_devices)

    def _parts(self) -> list[nnx.Module]:
        tower = self._model.vision
        return [tower.embedding, *tower.blocks, tower.merger]

    def _weights(self) -> list[list[Array]]:
        """On a mesh, each process uses the copy on its first device."""
        weights = list(map(Flattener.leaves, self._flatteners, self._parts()))
        if not self._model.mesh:
            return weights
        return jax.tree.map(lambda leaf: jnp.asarray(leaf).addressable_data(0), weights)

    def _arguments(self, part: int, weights: list[list[Array]], rows: int) -> tuple[Any, ...]:
        model = self._model
        return self._flatteners[part].structure, model.backend, model.dtype, weights[part], np.int32(rows)
