"""The routines that move or repeat elements, and compute nothing."""

from collections.abc import Callable
from typing import Any

import numpy as np

from pallas_kernels.ascend.simulator.errors import SimulationError
from pallas_kernels.ascend.simulator.memory import Bits
from pallas_kernels.ascend.simulator.routines import TYPE, Library, Routine

LIBRARY = Library()

_NO_PADDING, _PAD_WITH_VALUE = 0, 2


def _assign(value: Any, target: np.ndarray) -> None:
    target[...] = value


def _assign_bits(value: Any, target: Bits) -> None:
    target.write(value.read() if isinstance(value, Bits) else value)


@LIBRARY.named(rf"load_gm_to_ubuf_\dd_{TYPE}")
def _load() -> Routine:
    def load(array: np.ndarray, target: np.ndarray, padding: int, value: Any, left: int) -> None:
        if padding not in (_NO_PADDING, _PAD_WITH_VALUE):
            raise SimulationError(f"unknown padding mode {padding}")
        target[...] = array
        if left and padding and target.size:
            buffer: Any = target.base
            start = target.ctypes.data - buffer.ctypes.data - left * target.strides[-1]
            np.ndarray((*target.shape[:-1], left), target.dtype, buffer, start, target.strides).fill(value)

    return Routine(load, 5)


@LIBRARY.named(rf"store_ubuf_to_gm_\dd_{TYPE}")
def _store() -> Routine:
    def store(value: np.ndarray, target: np.ndarray, atomic: int) -> None:
        if atomic:
            raise SimulationError(f"unknown atomic store of kind {atomic}")
        target[...] = value

    return Routine(store, 3)


@LIBRARY.named(rf"copy_ubuf_to_ubuf_\dd_({TYPE})")
def _copy(element: str) -> Routine:
    assign: Callable[[Any, Any], None] = _assign_bits if element == "bool" else _assign

    def copy(value: Any, target: Any, padding: int = _NO_PADDING) -> None:
        if padding != _NO_PADDING:
            raise SimulationError(f"unknown padding mode {padding} in a copy")
        assign(value, target)

    return Routine(copy, 3)


@LIBRARY.named(rf"(?:broadcast(?:_[a-z]+_axis_(?:un|unknown_)?align)?|set_l1)_\dd_({TYPE})")
@LIBRARY.named(rf"broadcast_scalar_({TYPE})_to_\dd")
@LIBRARY.named(rf"deinterleave_channel_0_from_n_channels_\dd_({TYPE})")  # the source's stride skips the rest
def _repeat(element: str) -> Routine:
    return Routine(_assign_bits if element == "bool" else _assign, 2)


@LIBRARY.named(rf"deinterleave_channel_([01])_from_2_channels_1d_{TYPE}")
def _deinterleave(channel: str) -> Routine:
    return Routine(lambda pairs, target: _assign(pairs[int(channel) :: 2], target), 2)


@LIBRARY.named(rf"interleave_1d_{TYPE}")
def _interleave() -> Routine:
    return Routine(lambda even, odd, target: _assign(np.stack([even, odd], -1).ravel(), target), 3)


@LIBRARY.named(rf"transpose_[23]d_with_last_axis_{TYPE}")
def _transpose() -> Routine:
    return Routine(lambda value, target: _assign(value.T, target), 2)


@LIBRARY.named(rf"transpose_3d_without_last_axis_{TYPE}")
def _swap_leading_axes() -> Routine:
    return Routine(lambda value, target: _assign(value.swapaxes(0, 1), target), 2)


@LIBRARY.named(rf"arange_1d_{TYPE}")
def _arange() -> Routine:
    return Routine(lambda target, start, step: _assign(start + step * np.arange(len(target)), target), 3)
