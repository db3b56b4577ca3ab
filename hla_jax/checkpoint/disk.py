"""Durable file operations: a write is on the disk, not only in the page cache, once it returns."""

import os
import shutil
import zlib
from collections.abc import Iterable
from pathlib import Path

from hla_jax.errors import CheckpointError

_BLOCK_BYTES = 8 << 20


def read_bytes(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as cause:
        raise CheckpointError(f"cannot read {path}: {cause.strerror}") from None


def write_file(path: Path, data: bytes | Iterable[bytes | memoryview]) -> int:
    """Writes a file, verifies it by reading it back, and returns its CRC-32."""
    path.parent.mkdir(parents=True, exist_ok=True)
    crc = 0
    with path.open("wb") as file:
        for part in [data] if isinstance(data, bytes) else data:
            file.write(part)
            crc = zlib.crc32(part, crc)
    verify(path, crc)
    return crc


def append(path: Path, data: bytes | memoryview) -> None:
    """Adds to a file, which is durable only after `verify`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("ab") as file:
        file.write(data)


def verify(path: Path, crc: int) -> None:
    flush(path)
    flush(path.parent)
    if file_checksum(path) != crc:
        raise CheckpointError(f"{path} does not read back as it was written")


def crc32(parts: Iterable[bytes | memoryview]) -> int:
    crc = 0
    for part in parts:
        crc = zlib.crc32(part, crc)
    return crc


def file_checksum(path: Path) -> int:
    with path.open("rb") as file:
        return crc32(iter(lambda: file.read(_BLOCK_BYTES), b""))


def flush(path: Path) -> None:
    """Syncs a file or folder, and evicts it from the page cache if possible, so checks read the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
        if hasattr(os, "posix_fadvise"):
            os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
    finally:
        os.close(descriptor)


def flush_tree(folder: Path) -> None:
    for path in (*folder.rglob("*"), folder):
        flush(path)


def tree_bytes(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def remove(path: Path) -> None:
    """Removes a file, link or folder if it exists. Links are not followed."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
