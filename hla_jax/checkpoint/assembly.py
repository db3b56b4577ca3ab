"""Assembles any rectangular slice of a weight, reading only the stored values that it needs."""

import numpy as np

from hla_jax.checkpoint.planning import Part, PlannedWeight
from hla_jax.checkpoint.regions import Box, box_of, format_ranges, overlap, shape_of, within
from hla_jax.checkpoint.shards import DTYPES


def fill(array: np.ndarray, box: Box, weight: PlannedWeight) -> None:
    """Fills `array` with the weight's values in `box`, and with zeros past the weight's edges."""
    shape = weight.variable.get_value().shape
    for axis, (indices, size) in enumerate(zip(box, shape, strict=True)):
        array.swapaxes(0, axis)[max(0, size - indices.start) :] = 0
    for part in weight.parts:
        covered = box_of(part.piece.place, shape)
        if wanted := overlap(covered, box):
            _fill_from(part, array[within(wanted, box)], wanted, covered)


def _fill_from(part: Part, target: np.ndarray, wanted: Box, covered: Box) -> None:
    piece, stored = part
    if piece.view:
        stored.read_into(whole := np.empty(stored.shape, DTYPES[stored.dtype]))
        target[...] = piece.view(whole).reshape(shape_of(covered))[within(wanted, covered)]
        return
    runs = format_ranges(wanted, covered, piece.start or 0)
    if DTYPES[stored.dtype] == target.dtype and target.flags.c_contiguous:
        stored.read_into(target, runs)
    else:
        stored.read_into(values := np.empty(target.shape, DTYPES[stored.dtype]), runs)
        target[...] = values
