"""Reads weights straight into the buffers that JAX then uses."""

import math
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import jax
import ml_dtypes
import numpy as np
from rich import progress as bars
from rich.console import Console

from hla_jax.checkpoint.planning import Planned
from hla_jax.checkpoint.shards import DTYPES, FP8, Stored
from hla_jax.errors import CheckpointError

_ALIGNMENT = 64  # on a CPU, JAX adopts a buffer with this alignment and copies any other
_BATCH_BYTES = 64 << 20
_READERS = 4
_WORTH_A_BAR = 256 << 20


def read_weights(plan: Sequence[Planned], progress: bool | None) -> None:
    """Fills the planned weights. By default, only a large checkpoint shows a progress bar."""
    total = sum(weight.size for weight in plan)
    columns = "Loading weights", bars.BarColumn(), bars.DownloadColumn(), bars.TransferSpeedColumn()
    shown = total >= _WORTH_A_BAR if progress is None else progress
    readers = ThreadPoolExecutor(_READERS)
    try:
        with bars.Progress(*columns, console=Console(stderr=True), disable=not shown) as bar:
            task = bar.add_task("", total=total)
            list(
                readers.map(lambda batch: _read(batch, lambda size: bar.advance(task, size)), _batches(plan))
            )
    finally:
        readers.shutdown(cancel_futures=True)


def _batches(plan: Sequence[Planned]) -> Iterator[Sequence[Planned]]:
    start = size = 0
    for end, weight in enumerate(plan, 1):
        size += weight.size
        if size >= _BATCH_BYTES or end == len(plan):
            yield plan[start:end]
            start, size = end, 0


def _read(batch: Sequence[Planned], advance: Callable[[int], None]) -> None:
    arrays = jax.device_put([_assemble(weight, advance) for weight in batch])
    for weight, array in zip(batch, jax.block_until_ready(arrays), strict=True):
        weight.variable.set_value(array)


def _assemble(weight: Planned, advance: Callable[[int], None]) -> np.ndarray:
    array = aligned_empty(weight.variable.get_value().shape, weight.dtype)
    for piece, stored, scales in weight.parts:
        target = array[piece.place]
        if piece.view is None and DTYPES[stored.dtype] == weight.dtype and target.flags.c_contiguous:
            stored.read_into(target, piece.start or 0)
            _refuse_nan_codes(stored, target)
        else:
            whole = _widened(stored, *scales) if scales else _whole(stored)
            values = whole if piece.start is None else whole.reshape(-1)[piece.start :][: target.size]
            target[...] = (piece.view(values) if piece.view else values).reshape(target.shape)
        advance(target.nbytes)
    return array


def _whole(stored: Stored) -> np.ndarray:
    values = np.empty(stored.shape, DTYPES[stored.dtype])
    stored.read_into(values)
    _refuse_nan_codes(stored, values)
    return values


def _widened(codes: Stored, scales: Stored, block: tuple[int, int]) -> np.ndarray:
    rows, columns = (np.arange(size) // side for size, side in zip(codes.shape[-2:], block, strict=True))
    values = _whole(codes).view(ml_dtypes.float8_e4m3fn).astype(np.float32)
    values *= _whole(scales).astype(np.float32)[..., columns][..., rows, :]
    return values


def _refuse_nan_codes(stored: Stored, values: np.ndarray) -> None:
    if stored.dtype == "U8" and stored.name.endswith("scale") and values.max() == 255:
        raise CheckpointError(f"{stored.name} in {stored.file} is invalid: scale byte 255 stands for NaN")
    if stored.dtype == FP8 and (values.max() == 255 or values.view(np.int8).max() == 127):
        raise CheckpointError(f"{stored.name} in {stored.file} is invalid: it holds an FP8 code for NaN")


def aligned_empty(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    size = math.prod(shape) * dtype.itemsize
    memory = np.empty(size + _ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % _ALIGNMENT
    return memory[start : start + size].view(dtype).reshape(shape)
