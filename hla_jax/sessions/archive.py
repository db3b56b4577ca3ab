"""A saved session: one ZIP file, without compression. docs/long-context.md describes it."""

import contextlib
import itertools
import json
import math
import os
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from hla_jax.errors import CheckpointError, ConfigError, HlaError, brief
from hla_jax.files import expanded, make_folder, parse_object, replacing
from pallas_kernels.scaled_rows import CODE_DTYPES

MANIFEST, DEFAULT_NAME = "session.json", "session.zip"
_FORMAT = 1
_SCALED_FORMAT = 2  # only scaled rows need it, so older releases read all other sessions
_MAX_MANIFEST_BYTES = 16 << 20
_DAMAGE_ERRORS = zipfile.BadZipFile, zlib.error, EOFError, KeyError, RuntimeError, TypeError, ValueError

Piece = tuple[str, np.ndarray]  # a ZIP member's name, and its next values


def file_at(path: Any) -> Path:
    if not isinstance(path, str | os.PathLike) or not str(path).strip() or "\0" in str(path):
        raise ConfigError(f"a session needs a file's path, not {brief(path)}")
    path = Path(os.path.realpath(expanded(path)))  # `Path.resolve` raises on a loop of links
    return path / DEFAULT_NAME if os.path.isdir(path) else path  # noqa: PTH112


def write_archive(path: Path, manifest: Mapping[str, Any], pieces: Iterable[Piece]) -> None:
    _refuse_other_file(path)
    make_folder(path.parent)
    with replacing(path) as file, zipfile.ZipFile(file, "w") as archive:
        version = _SCALED_FORMAT if "cache_dtype" in manifest else _FORMAT
        archive.writestr(MANIFEST, json.dumps({"format": version, **manifest}, indent=2))
        for name, own in itertools.groupby(pieces, key=lambda piece: piece[0]):
            with archive.open(name, "w", force_zip64=True) as member:
                for _, values in own:
                    member.write(np.ascontiguousarray(values).reshape(-1).view(np.uint8).data)


def _refuse_other_file(path: Path) -> None:
    """Refuses to overwrite anything but a session. Only the header counts, so a damaged one is replaced."""
    if not os.path.lexists(path):
        return
    with contextlib.suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                start = file.read(30 + len(MANIFEST))  # a member's name follows 30 bytes of header
            if not start or start.endswith(MANIFEST.encode()):
                return
    raise CheckpointError(f"{path} exists and is not a saved session; remove it, or name another file")


class Archive:
    def __init__(self, file: zipfile.ZipFile, path: Path) -> None:
        self._file = file
        with file.open(MANIFEST) as member:
            self.manifest = parse_object(member.read(_MAX_MANIFEST_BYTES), path)
        if (version := self.manifest.get("format")) not in (_FORMAT, _SCALED_FORMAT):
            found = f"{path} is a session in format {brief(version)}"
            raise CheckpointError(f"{found}, and this hla-jax reads formats {_FORMAT} and {_SCALED_FORMAT}")
        self.cache_dtype: str | None = self.manifest["cache_dtype"] if version == _SCALED_FORMAT else None
        if version == _SCALED_FORMAT and self.cache_dtype not in tuple(CODE_DTYPES):
            raise ValueError(f"its cache_dtype is {brief(self.cache_dtype)}")

    def __contains__(self, name: str) -> bool:
        return name in self._file.namelist()

    def array(self, name: str, shape: tuple[int, ...], dtype: Any) -> np.ndarray:
        (whole,) = self.pieces(name, [shape[0]], shape[1:], dtype)
        return whole

    def pieces(self, name: str, counts: list[int], row: tuple[int, ...], dtype: Any) -> Iterator[np.ndarray]:
        """Yields a member in pieces of `counts` rows. Its checksum is verified with the last piece."""
        row_bytes = math.prod(row) * np.dtype(dtype).itemsize
        if not counts:
            return
        if (size := self._file.getinfo(name).file_size) != sum(counts) * row_bytes:
            raise ValueError(f"{name} has {size:,} bytes, not {sum(counts) * row_bytes:,}")
        with self._file.open(name) as member:
            for count in counts:
                yield np.frombuffer(member.read(count * row_bytes), dtype).reshape(count, *row)


@contextlib.contextmanager
def opened(path: Path) -> Iterator[Archive]:
    """Opens a saved session, and reports errors in reading or parsing it as `CheckpointError`."""
    try:
        with zipfile.ZipFile(path) as file:
            yield Archive(file, path)
    except HlaError:
        raise
    except OSError as cause:
        raise CheckpointError(f"cannot read the session {path}: {cause.strerror or cause}") from None
    except _DAMAGE_ERRORS as cause:
        raise CheckpointError(f"{path} is damaged, or is not a saved session: {cause}") from None
