"""Reads weights straight into the buffers that JAX then uses."""

import math
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
from rich import progress as bars
from rich.console import Console

from hla_jax.checkpoint.description import Planned
from hla_jax.checkpoint.shards import DTYPES, Stored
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
    for piece, stored in weight.parts:
        target = array[piece.place]
        if piece.view is None and DTYPES[stored.dtype] == weight.dtype:
            stored.read_into(target)
        else:
            whole = np.empty(stored.shape, DTYPES[stored.dtype])
            stored.read_into(whole)
            target[...] = (piece.view(whole) if piece.view else whole).reshape(target.shape)
        _refuse_invalid_scales(stored, target)
        advance(target.nbytes)
    return array


def _refuse_invalid_scales(stored: Stored, values: np.ndarray) -> None:
    if stored.dtype == "U8" and stored.name.endswith("scale") and values.max() == 255:
        raise CheckpointError(f"{stored.name} in {stored.file} is invalid: scale byte 255 stands for NaN")


def aligned_empty(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    size = math.prod(shape) * dtype.itemsize
    memory = np.empty(size + _ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % _ALIGNMENT
    return memory[start : start + size].view(dtype).reshape(shape)
