"""What a family says about a checkpoint: the architecture, and where each weight is stored."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from hla_jax.config import ModelConfig

Shape = tuple[int, ...]


class Tensor(NamedTuple):
    """A tensor as released. The dtype is safetensors' name for it."""

    name: str
    shape: Shape
    dtype: str
    other_names: tuple[str, ...] = ()
    other_shapes: Callable[[Shape], bool] | None = None


class Piece(NamedTuple):
    """`weight[place]` holds the values of `view(tensor)`, in the same order.

    `view` must not copy, so that the same piece can also write a checkpoint.
    """

    tensor: Tensor
    place: tuple[int, ...] = ()
    view: Callable[[np.ndarray], np.ndarray] | None = None


@dataclass(frozen=True)
class Release:
    family: str
    config: ModelConfig
    pieces: Callable[[str, Shape], Iterator[Piece]]
    """From a weight's dotted path and shape."""
    stop_ids: tuple[int, ...] = ()
    unused: Mapping[str, tuple[Tensor, ...]] = field(default_factory=dict)
    """Parts that we leave unused: the prefix of their names, and their tensors as released."""
