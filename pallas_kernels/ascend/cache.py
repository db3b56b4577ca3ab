"""Compiled kernels on disk. An entry that is damaged, or of another format, is compiled again."""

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
    """Of everything that decides the result. A program counts by its place, size and date."""
    stamps = [(path, Path(path).stat().st_size, Path(path).stat().st_mtime_ns) for path in programs if path]
    return f"v{FORMAT_VERSION}-" + hashlib.sha256(repr((texts, stamps)).encode()).hexdigest()


def read(key: str) -> Entry | None:
    try:
        with zipfile.ZipFile(folder() / f"{key}.zip") as archive:  # which has checksums
            binary = archive.read("binary")
            return Entry(archive.read("hivm").decode(), binary or None)
    except (OSError, RuntimeError, KeyError, ValueError, EOFError, zipfile.BadZipFile, zlib.error):
        return None


def write(key: str, entry: Entry) -> None:
    """Does nothing if there is nowhere to write."""
    with contextlib.suppress(OSError, RuntimeError):
        folder().mkdir(mode=0o700, parents=True, exist_ok=True)  # machine code: for this user alone
        with tempfile.TemporaryDirectory(dir=folder()) as scratch:
            with zipfile.ZipFile(whole := Path(scratch) / "entry", "w", zipfile.ZIP_DEFLATED) as archive:
                archive.writestr("hivm", entry.hivm)
                archive.writestr("binary", entry.binary or b"")
            whole.replace(folder() / f"{key}.zip")
