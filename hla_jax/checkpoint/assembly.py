"""Assembles any rectangular slice of a weight, reading only the stored values that it needs."""

import math

import ml_dtypes
import numpy as np

from hla_jax.checkpoint.planning import Part, PlannedWeight
from hla_jax.checkpoint.regions import Box, Runs, box_of, format_ranges, overlap, shape_of, within
from hla_jax.checkpoint.shards import DTYPES, FP8, StoredTensor
from hla_jax.errors import CheckpointError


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
    piece, stored, scales = part
    if piece.view:
        whole = _read_runs(part, Runs(np.array([0]), math.prod(stored.shape))).reshape(stored.shape)
        target[...] = piece.view(whole).reshape(shape_of(covered))[within(wanted, covered)]
        return
    runs = format_ranges(wanted, covered, piece.start or 0)
    if not scales and DTYPES[stored.dtype] == target.dtype and target.flags.c_contiguous:
        stored.read_into(target, runs)
        _refuse_nan_codes(stored, target)
    else:
        target[...] = _read_runs(part, runs).reshape(target.shape)


def _read_runs(part: Part, runs: Runs) -> np.ndarray:
    """Reads `[runs, length]` values, dequantised if the part has FP8 scales."""
    codes = np.empty((len(runs.starts), runs.length), DTYPES[part.stored.dtype])
    part.stored.read_into(codes, runs)
    _refuse_nan_codes(part.stored, codes)
    if not part.scales:
        return codes
    stored, block = part.scales
    stored.read_into(scales := np.empty(stored.shape, DTYPES[stored.dtype]))
    values = codes.view(ml_dtypes.float8_e4m3fn).astype(np.float32)
    for run, start in zip(values, runs.starts, strict=True):
        run *= _scale_of_each(scales, block, part.stored.shape, start, runs.length)
    return values


def _scale_of_each(
    scales: np.ndarray, block: tuple[int, int], shape: tuple[int, ...], first: int, count: int
) -> np.ndarray:
    """Returns the block scale of each of `count` FP8 values, from flat index `first` on."""
    rows, columns = shape[-2:]
    matrix, row = np.divmod(np.arange(first // columns, -(-(first + count) // columns)), rows)
    by_row = scales.reshape(-1, *scales.shape[-2:])[matrix, row // block[0]].astype(np.float32)
    return by_row[:, np.arange(columns) // block[1]].reshape(-1)[first % columns :][:count]


def _refuse_nan_codes(stored: StoredTensor, values: np.ndarray) -> None:
    if stored.dtype == "U8" and stored.name.endswith("scale") and values.max() == 255:
        raise CheckpointError(f"{stored.name} in {stored.file} is invalid: scale byte 255 stands for NaN")
    if stored.dtype == FP8 and (values.max() == 255 or values.view(np.int8).max() == 127):
        raise CheckpointError(f"{stored.name} in {stored.file} is invalid: it holds an FP8 code for NaN")
