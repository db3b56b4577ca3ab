"""Finds the compiled kernels, one library per instruction set, and calls into them."""

import ctypes
import enum
import functools
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

import pallas_kernels.cpu
from pallas_kernels.scaled_rows import ScaledPool


class Dot(enum.IntEnum):
    """An instruction for dot products, in the order of `DotKind` in dot_products.h."""

    FLOAT32 = 0
    BFLOAT16 = enum.auto()
    SCALAR_BFLOAT16 = enum.auto()
    VNNI = enum.auto()
    MADDUBS = enum.auto()
    SDOT = enum.auto()
    SCALAR_INT8 = enum.auto()


class InstructionSet(NamedTuple):
    """A compiled library, and the instructions with which it multiplies INT8 and BF16."""

    file: str
    int8: Dot = Dot.FLOAT32
    bfloat16: Dot = Dot.FLOAT32


INSTRUCTION_SETS = {  # slowest first
    "scalar": InstructionSet("portable", Dot.SCALAR_INT8, Dot.SCALAR_BFLOAT16),  # stand-ins, for tests
    "portable": InstructionSet("portable"),
    "dotprod": InstructionSet("portable", Dot.SDOT),
    "avx2": InstructionSet("avx2", Dot.MADDUBS),
    "avx2-vnni": InstructionSet("avx2", Dot.VNNI),
    "avx512": InstructionSet("avx512", Dot.MADDUBS),
    "avx512-vnni": InstructionSet("avx512", Dot.VNNI),
    "avx512-bf16": InstructionSet("avx512", Dot.VNNI, Dot.BFLOAT16),
}


class Library:
    """The kernels for one instruction set."""

    def __init__(self, name: str, path: Path) -> None:
        self.name, self.instructions = name, INSTRUCTION_SETS[name]
        self.symbols = ctypes.CDLL(str(path))
        self._registered: set[str] = set()

    def call(
        self,
        kernel: str,
        results: Any,
        *arguments: Any,
        aliases: dict[int, int] | None = None,
        **attributes: float | int | tuple[int, ...],
    ) -> Any:
        """Calls a kernel. `aliases` maps arguments to the results that overwrite them."""
        target = f"hla_{kernel}_{self.name}"
        if target not in self._registered:
            handler = jax.ffi.pycapsule(getattr(self.symbols, f"hla_{kernel}"))
            jax.ffi.register_ffi_target(target, handler, platform="cpu")
            self._registered.add(target)
        call = jax.ffi.ffi_call(target, results, vmap_method="sequential", input_output_aliases=aliases)
        return call(*arguments, **typed_attributes(attributes))


def typed_attributes(attributes: dict[str, Any]) -> dict[str, Any]:
    """Gives attributes the types that the kernels take: float32, and otherwise int64."""
    return {
        key: np.float32(value) if isinstance(value, float) else np.array(value, np.int64)[()]
        for key, value in attributes.items()
    }


@functools.cache
def _open_all() -> tuple[dict[str, Library], str]:
    # In an editable install the package spans two folders, the sources and the build's results.
    files = {
        path.stem.removeprefix("kernels_"): path
        for folder in pallas_kernels.cpu.__path__
        for path in Path(folder).glob("kernels_*.so")
    }
    if "portable" not in files:
        return {}, "the package was installed without a C++ compiler"
    try:
        cpu_has = Library("portable", files["portable"]).symbols.hla_cpu_has
        cpu_has.restype = ctypes.c_bool
        built = {name: files[each.file] for name, each in INSTRUCTION_SETS.items() if each.file in files}
        return {name: Library(name, path) for name, path in built.items() if cpu_has(name.encode())}, ""
    except OSError as error:
        return {}, f"its library does not load ({error})"


def libraries() -> dict[str, Library]:
    """The libraries that this CPU can run, slowest first."""
    return _open_all()[0]


def skip_reason() -> str:
    """Returns why no library is available, or an empty string if one is."""
    return _open_all()[1]


def fastest_library() -> Library | None:
    return next(reversed(libraries().values()), None)


def floats(*shape: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, jnp.float32)


def stored_like(dtype: DTypeLike, *shape: int) -> jax.ShapeDtypeStruct:
    """Describes a result that is wanted in `dtype`. The kernels write BF16 or float32."""
    return jax.ShapeDtypeStruct(shape, jnp.bfloat16 if dtype == jnp.bfloat16 else jnp.float32)


def as_float32(*arrays: jax.Array) -> list[jax.Array]:
    return [array.astype(jnp.float32) for array in arrays]


def as_stored(*arrays: jax.Array | None) -> list[jax.Array]:
    """Leaves BF16, which the kernels read, and makes anything else float32. None becomes an empty array."""
    present = (jnp.zeros(0) if array is None else array for array in arrays)
    return [a if a.dtype == jnp.bfloat16 else a.astype(jnp.float32) for a in present]


def scaled_layout(pool: Any) -> list[np.ndarray]:
    """Returns a kernel's last argument, which it takes only with a scaled pool."""
    return [np.array([pool.dtype.width, pool.dtype.split], np.int32)] if isinstance(pool, ScaledPool) else []


def used_rows(rows: jax.Array) -> jax.Array:
    """Turns a row count into the boundaries of one sequence, `[0, rows]`."""
    return rows * jnp.arange(2, dtype=jnp.int32)
