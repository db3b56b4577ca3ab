"""The disk cache of compiled kernels. A damaged entry, or one of another format, is compiled again."""

import contextlib
import hashlib
import os
import tempfile
import zipfile
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

FORMAT_VERSION = 1


class Entry(NamedTuple):
    hivm: str
    binary: bytes | None


def folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "hla-jax/ascend"


def key(texts: Sequence[str], programs: Sequence[str | None]) -> str:
    """Hashes all inputs of a compilation. A program is identified by its path, size and mtime."""
    stamps = [(path, Path(path).stat().st_size, Path(path).stat().st_mtime_ns) for path in programs if path]
    return f"v{FORMAT_VERSION}-" + hashlib.sha256(repr((texts, stamps)).encode()).hexdigest()


def read(key: str) -> Entry | None:
    try:
        with zipfile.ZipFile(folder() / f"{key}.zip") as archive:  # a zip file has checksums
            binary = archive.read("binary")
            return Entry(archive.read("hivm").decode(), binary or None)
    except (OSError, RuntimeError, KeyError, ValueError, EOFError, zipfile.BadZipFile, zlib.error):
        return None


def write(key: str, entry: Entry) -> None:
    """Stores an entry atomically, or does nothing if the cache cannot be written."""
    with contextlib.suppress(OSError, RuntimeError):
        folder().mkdir(mode=0o700, parents=True, exist_ok=True)  # private, as it holds machine code
        with tempfile.TemporaryDirectory(dir=folder()) as scratch:
            with zipfile.ZipFile(staged := Path(scratch) / "entry", "w", zipfile.ZIP_DEFLATED) as archive:
                archive.writestr("hivm", entry.hivm)
                archive.writestr("binary", entry.binary or b"")
            staged.replace(folder() / f"{key}.zip")
