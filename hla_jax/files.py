"""Reads text and JSON files in the encodings that editors use, and writes files atomically."""

import codecs
import contextlib
import errno
import io
import itertools
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO, TextIO

from hla_jax.errors import CapacityError, CheckpointError, ConfigError, HlaError, PromptError, brief

MAX_TEXT_MIB = 256


def expanded(path: str | os.PathLike[str]) -> Path:
    """Expands a leading `~`. Unlike `Path.expanduser`, it does not raise on an unknown user."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def refuse_lfs_pointer(path: object, start: bytes) -> None:
    if start.removeprefix(codecs.BOM_UTF8).startswith(b"version https://git-lfs"):
        raise CheckpointError(f"{path} is a Git LFS pointer, not the file itself; run `git lfs pull` there")


def _default_encoding(start: bytes) -> str:
    return "utf-16" if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"


def decode_text(data: bytes, name: object, error: type[HlaError]) -> str:
    """Decodes UTF-8, or UTF-16 with a byte-order mark, and normalises line endings."""
    try:
        text = data.decode(_default_encoding(data))
    except UnicodeDecodeError as cause:
        raise error(f"{name} is not UTF-8 text (byte {cause.start}); save it as UTF-8") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


@contextlib.contextmanager
def decoding(data: io.BufferedReader, name: object, encoding: str | None) -> Iterator[TextIO]:
    """Yields a file as text in the user's `encoding`, or by default as `decode_text` reads it."""
    option = "--encoding (encoding= in Python)"
    try:
        text = io.TextIOWrapper(data, encoding or _default_encoding(data.peek(2)))
    except (LookupError, TypeError, ValueError):
        raise ConfigError(f"{option} must be a name such as windows-1252, not {brief(encoding)}") from None
    try:
        yield text
    except UnicodeError:
        advice = f"give its encoding with {option}, such as windows-1252, gb18030 or utf-16-le"
        raise PromptError(f"{name} is not {encoding or 'UTF-8'} text; {advice}") from None
    finally:
        text.close()


def read_all(file: BinaryIO, name: object, error: type[HlaError]) -> str:
    data = b"".join(itertools.islice(iter(lambda: file.read(1 << 20), b""), MAX_TEXT_MIB + 1))
    if len(data) > MAX_TEXT_MIB << 20:
        raise error(f"{name} is larger than the {MAX_TEXT_MIB} MiB allowed for text")
    refuse_lfs_pointer(name, data[:64])
    return decode_text(data, name, error)


def read_text(path: Path, error: type[HlaError] = CheckpointError) -> str:
    try:
        with path.open("rb") as file:
            return read_all(file, path, error)
    except OSError as cause:
        raise error(f"cannot read {path}: {cause.strerror}") from None


def read_encoded_text(path: Path, encoding: str | None) -> str:
    """Like `read_text`, for a caller that has an `encoding` option, which its error then names."""
    try:
        with path.open("rb") as data, decoding(data, path, encoding) as file:
            refuse_lfs_pointer(path, data.peek(64))
            size = os.fstat(data.fileno()).st_size  # 0 for a pipe, whose characters are counted instead
            text = file.read((MAX_TEXT_MIB << 20) + 1) if size <= MAX_TEXT_MIB << 20 else ""
    except OSError as cause:
        raise PromptError(f"cannot read {path}: {cause.strerror}") from None
    if max(size, len(text)) > MAX_TEXT_MIB << 20:
        raise PromptError(f"{path} is larger than the {MAX_TEXT_MIB} MiB allowed for text")
    return text


def make_folder(path: Path) -> None:
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as cause:
        raise CheckpointError(f"cannot make the folder {path}: {cause.strerror}") from None


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Yields a file that replaces `path` once it is complete and synced. Concurrent writers take turns."""
    partial = path.parent / f"{path.name}.partial"
    try:
        with _open_locked(partial) as file:
            try:
                yield file
                file.flush()
                os.fsync(file.fileno())
                partial.replace(path)
            except BaseException:
                with contextlib.suppress(OSError):
                    partial.unlink()
                raise
    except OSError as cause:
        raise writing_error(path, cause) from None


def writing_error(path: Path, cause: OSError, advice: str = "") -> HlaError:
    error = CapacityError if cause.errno in (errno.ENOSPC, errno.EDQUOT) else CheckpointError
    return error(f"cannot write {path}: {cause.strerror or cause}{advice}")


def _open_locked(path: Path) -> BinaryIO:
    while True:
        file = os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT, 0o666), "wb")
        with contextlib.suppress(ImportError, OSError):  # not every system has locks
            import fcntl

            fcntl.flock(file, fcntl.LOCK_EX)
        with contextlib.suppress(FileNotFoundError):
            if os.path.samestat(os.fstat(file.fileno()), path.stat()):  # else the last writer has moved it
                file.truncate()
                return file
        file.close()


def parse_object(text: str | bytes, name: object) -> dict[str, Any]:
    try:
        parsed = json.loads(text)
    except (ValueError, RecursionError) as cause:
        raise CheckpointError(f"{name} is not valid JSON: {cause}") from None
    if not isinstance(parsed, dict):
        raise CheckpointError(f"{name} must hold a JSON object, not a {type(parsed).__name__}")
    return parsed


def read_json(path: Path) -> dict[str, Any]:
    return parse_object(read_text(path), path)


def read_optional_json(path: Path) -> dict[str, Any]:
    return read_json(path) if path.exists() else {}
