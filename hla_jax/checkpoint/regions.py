"""Rectangular slices of arrays (boxes), and the contiguous runs of values that they cover."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from hla_jax.families.layout import Shape

Box = tuple[range, ...]  # the indices along each axis


def box_of(index: Sequence[int | slice], shape: Shape) -> Box:
    """Returns the box that `array[index]` covers. No axis is dropped."""
    whole = (*index, *[slice(None)] * (len(shape) - len(index)))
    return tuple(
        range(size)[at] if isinstance(at, slice) else range(at, at + 1)
        for at, size in zip(whole, shape, strict=True)
    )


def shape_of(box: Box) -> Shape:
    return tuple(map(len, box))


def overlap(one: Box, other: Box) -> Box | None:
    both = tuple(range(max(a.start, b.start), min(a.stop, b.stop)) for a, b in zip(one, other, strict=True))
    return both if all(both) else None


def within(inner: Box, outer: Box) -> tuple[slice, ...]:
    """Returns the index of `inner` in an array that holds `outer`."""
    return tuple(slice(a.start - b.start, a.stop - b.start) for a, b in zip(inner, outer, strict=True))


class Runs(NamedTuple):
    """Contiguous runs of equal length in a flattened tensor, in order."""

    starts: np.ndarray
    length: int


def format_ranges(inner: Box, outer: Box, first: int = 0) -> Runs:
    """Returns the fewest runs that cover `inner`, if `outer` is stored row-major from flat index `first`."""
    cut = max((axis for axis in range(len(outer)) if inner[axis] != outer[axis]), default=-1)
    starts, length = np.array([first]), math.prod(shape_of(inner)[max(cut, 0) :])
    for axis, at in enumerate(within(inner, outer)[: cut + 1]):
        indices = np.arange(at.start, at.start + 1 if axis == cut else at.stop)
        starts = np.add.outer(starts, indices * math.prod(shape_of(outer)[axis + 1 :])).reshape(-1)
    return Runs(starts, length)


def boxes_of(outer: Box, run: range) -> Iterator[Box]:
    """Yields, in order, the fewest boxes that cover the flat indices `run` of `outer`."""
    start, stop = max(run.start, 0), min(run.stop, math.prod(shape_of(outer)))
    inner = math.prod(shape_of(outer[1:]))
    while start < stop:
        index, offset = divmod(start, inner)
        if whole := 0 if offset else (stop - start) // inner:
            yield outer[0][index : index + whole], *outer[1:]
        else:
            for rest in boxes_of(outer[1:], range(offset, offset + stop - start)):
                yield outer[0][index : index + 1], *rest
        start = (index + max(whole, 1)) * inner
