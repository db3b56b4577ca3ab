"""Maps a model's weights to the tensors of a checkpoint."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from hla_jax.config import ModelConfig
from hla_jax.errors import ConfigError

Shape = tuple[int, ...]


class Tensor(NamedTuple):
    """A tensor as released. `dtype` is the safetensors name, such as "BF16"."""

    name: str
    shape: Shape
    dtype: str
    other_shapes: Callable[[Shape], bool] | None = None

    def has_shape(self, shape: Shape) -> bool:
        """Whether a file may store the tensor in this shape."""
        return shape == self.shape or bool(self.other_shapes and self.other_shapes(shape))


class Piece(NamedTuple):
    """Says that `weight[place]` holds a tensor's values, in row-major order.

    It holds all of them, or those of `view(tensor)`, or as many as fit from flat index `start` on. A view
    must not copy, so that the same piece can also write a checkpoint.
    """

    tensor: Tensor
    place: tuple[int | slice, ...] = ()
    view: Callable[[np.ndarray], np.ndarray] | None = None
    start: int | None = None


class Wanted(NamedTuple):
    """Describes the weight whose tensors a rule must find."""

    shape: Shape
    part: Any
    """The config of the weight's mixer, feed-forward part or vision tower."""
    tensor: Callable[[str, Shape], Tensor]
    """Makes a `Tensor` from a shape and a name, spelled as in the rule's table."""


Rule = str | Callable[[Wanted], Iterable[Piece]]
"""A tensor's name, if it has the weight's shape (`{expert}` means one per expert), or a function."""


def reshaped(name: str, shape: Callable[[Wanted], Shape]) -> Rule:
    """Returns the rule for a tensor that holds the weight's values, in order, in another shape."""
    return lambda wanted: [Piece(wanted.tensor(name, shape(wanted)))]


@dataclass(frozen=True)
class Layout:
    outer: Mapping[str, Rule]
    """Rules for weights outside the layers, by dotted path. `{}` stands for a number in path and name."""
    layer_prefix: str
    """The prefix of the names in `layer`, with `{}` for the layer's number."""
    layer: Mapping[str, Rule]
    """Rules by path within a layer, where each part is named by its config's `kind`."""
    dtype: str = "BF16"
    float32: tuple[str, ...] = ()
    """Suffixes of the tensors that are float32 whatever `dtype` is. Loading uses the files' dtypes."""

    def pieces(self, config: ModelConfig, path: str, shape: Shape) -> Iterator[Piece]:
        number = match[1] if (match := re.search(r"\.(\d+)\.", path)) else ""
        part: Any = config.vision
        if path.startswith("layers."):
            owner, name = path.split(".", 3)[2:]
            part = getattr(config.layers[int(number)], owner, None)
            rules, prefix, key = self.layer, self.layer_prefix, f"{part.kind if part else owner}.{name}"
            number = str(config.first_layer + int(number))
        else:
            rules, prefix, key = self.outer, "", path.replace(f".{number}.", ".{}.")
        if key not in rules:
            raise ConfigError(f"the family's layout has no rule for the weight {key!r}")

        def tensor(name: str, shape: Shape) -> Tensor:
            name = (prefix + name).replace("{}", number)
            return Tensor(name, shape, "F32" if name.endswith(self.float32) else self.dtype)

        rule, wanted = rules[key], Wanted(shape, part, tensor)
        return _named(rule, wanted) if isinstance(rule, str) else iter(rule(wanted))


def _named(name: str, wanted: Wanted) -> Iterator[Piece]:
    if "{expert}" not in name:
        yield Piece(wanted.tensor(name, wanted.shape))
        return
    pattern, shape, dtype, _ = wanted.tensor(name, wanted.shape[1:])
    for expert in range(wanted.shape[0]):
        yield Piece(Tensor(pattern.replace("{expert}", str(expert)), shape, dtype), (expert,))
