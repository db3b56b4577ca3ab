"""Measures this CPU's memory bandwidth and peak FLOP/s, the roofline for benchmarks."""

import functools
import os
import time
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels.backends import native_library
from pallas_kernels.cpu.library import Dot, floats

_ITEMS = 32 * (os.cpu_count() or 1)


def memory_bandwidth(size: int = 1 << 30) -> float:
    """Bytes per second that all threads read from `size` bytes, in the best pattern tried."""
    # NumPy asks for huge pages, as it does for loaded weights. JAX does not copy an aligned array.
    memory = np.ones(size // 4 + 16, np.float32)
    data = jax.device_put(memory[-memory.ctypes.data % 64 // 4 :][: size // 4])
    read = functools.partial(native_library("native").call, "read_memory", floats(_ITEMS))
    return size / min(best_seconds(functools.partial(read, streams=n), data) for n in (1, 2, 4, 8))


def arithmetic_rate(
    multiply_adds: int = 1 << 33, operands: str = "float32", backend: str = "native"
) -> float:
    """Operations per second on all threads, a multiply-add counting as two.

    The `operands` are "float32", "bfloat16" or "int8". Without an instruction for them, float32's serves.
    """
    count, library = multiply_adds // _ITEMS, native_library(backend)
    dot = Dot.FLOAT32 if operands == "float32" else getattr(library.instructions, operands)
    run = functools.partial(library.call, "multiply_add", floats(_ITEMS), count=count, dot=dot)
    return 2 * count * _ITEMS / best_seconds(run, jnp.float32(0.5))


def best_seconds(function: Callable[[jax.Array], jax.Array], argument: jax.Array) -> float:
    """Jits a function, and returns its shortest time in a second of calls."""
    compiled = jax.jit(function)
    seconds: list[float] = []
    while len(seconds) < 8 or sum(seconds) < 1:  # a shared machine has slow spells
        start = time.perf_counter()
        compiled(argument).block_until_ready()
        seconds.append(time.perf_counter() - start)
    return min(seconds)
