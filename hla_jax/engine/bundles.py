"""Joins small arrays into one, since a transfer costs the host as much for a few bytes as for many."""

import dataclasses
import itertools
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Int


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Bundle:
    """A tree of booleans and 32-bit arrays, on the host or traced. It is a pytree with a single leaf."""

    words: Int[Any, "ranks words"]
    structure: Any = dataclasses.field(metadata={"static": True})
    shapes: tuple[jax.ShapeDtypeStruct, ...] = dataclasses.field(metadata={"static": True})
    """Those of one rank's arrays."""

    @classmethod
    def of(cls, tree: Any, ranks: int = 1) -> Self:
        """Each array has the rows of one data-parallel rank after another."""
        arrays, structure = jax.tree.flatten(tree)
        xp = np if isinstance(arrays[0], np.ndarray) else jnp
        words = [x.astype(np.int32) if x.dtype == bool else x.view(np.int32) for x in arrays]
        shapes = tuple(jax.ShapeDtypeStruct((len(x) // ranks, *x.shape[1:]), x.dtype) for x in arrays)
        return cls(xp.concatenate([x.reshape(ranks, -1) for x in words], axis=1), structure, shapes)

    def with_words(self, words: Int[Any, "ranks words"]) -> Self:
        return dataclasses.replace(self, words=words)

    def opened(self) -> Any:
        edges = itertools.pairwise([0, *itertools.accumulate(shape.size for shape in self.shapes)])
        arrays = []
        for (start, stop), shape in zip(edges, self.shapes, strict=True):
            words = self.words[:, start:stop].reshape(-1, *shape.shape[1:])
            arrays.append(words != 0 if shape.dtype == bool else words.view(shape.dtype))
        return jax.tree.unflatten(self.structure, arrays)
