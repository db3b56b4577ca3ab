"""`hla convert`."""

import ctypes
import platform
import time
from typing import Annotated

import typer

from hla_jax.checkpoint import conversion
from hla_jax.cli.options import Source
from hla_jax.cli.terminal import AsJson, show_json, show_text
from hla_jax.memory import format_bytes

_M_ARENA_MAX = -8


def convert(
    source: Source,
    destination: Annotated[str, typer.Argument(help="The folder to make.")],
    to: Annotated[str, typer.Option(help="orbax, or safetensors for the released files.")] = "orbax",
    force: Annotated[
        bool, typer.Option("--force", help="Replace the destination, once the new one is whole.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Convert a checkpoint to Orbax, or back. If interrupted, the same command resumes."""
    _share_one_heap()
    start = time.perf_counter()
    done = conversion.convert(source, destination, to, force)
    seconds = time.perf_counter() - start
    if as_json:
        show_json(done._asdict() | {"destination": str(done.destination), "seconds": seconds})
        return
    resumed = f" An earlier run had written {format_bytes(done.resumed_bytes)}." if done.resumed_bytes else ""
    show_text(
        f"Wrote and verified {done.tensors:,} tensors, {format_bytes(done.tensor_bytes)}, as {done.format} "
        f"in {done.destination}, in {seconds:,.1f} s.{resumed}\n"
    )


def _share_one_heap() -> None:
    """Limits glibc to one malloc arena. With one for each of Orbax's threads, memory use would double."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 1)
