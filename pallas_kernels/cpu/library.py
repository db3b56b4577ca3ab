"""Finds the compiled kernels, one library per instruction set, and calls into them."""

import ctypes
import functools
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import pallas_kernels.cpu

INSTRUCTION_SETS = ("portable", "avx2", "avx512")


class Library:
    """The kernels compiled for one instruction set."""

    def __init__(self, name: str, path: Path) -> None:
        self.name = name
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
        typed = {
            key: np.float32(value) if isinstance(value, float) else np.array(value, np.int64)[()]
            for key, value in attributes.items()
        }
        call = jax.ffi.ffi_call(target, results, vmap_method="sequential", input_output_aliases=aliases)
        return call(*arguments, **typed)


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
        level = Library("portable", files["portable"]).symbols.hla_vector_level()
        usable = [name for name in INSTRUCTION_SETS[: level + 1] if name in files]
        return {name: Library(name, files[name]) for name in usable}, ""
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


def as_float32(*arrays: jax.Array) -> list[jax.Array]:
    return [array.astype(jnp.float32) for array in arrays]


def as_stored(*arrays: jax.Array) -> list[jax.Array]:
    """Leaves BF16 as it is, since the kernels read it, and makes anything else float32."""
    return [a if a.dtype == jnp.bfloat16 else a.astype(jnp.float32) for a in arrays]


def used_rows(rows: jax.Array) -> jax.Array:
    """Turns a row count into the boundaries of one sequence, `[0, rows]`."""
    return rows * jnp.arange(2, dtype=jnp.int32)
