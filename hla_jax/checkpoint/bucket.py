"""Copies checkpoints from and to object storage, such as `gs://`, through `etils.epath`."""

import contextlib
import fnmatch
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from etils import epath

from hla_jax.checkpoint.adapter_config import ADAPTER_CONFIG
from hla_jax.checkpoint.shards import escapes_folder
from hla_jax.errors import CapacityError, CheckpointError, HlaError, failure_text
from hla_jax.memory import format_bytes

_URL = re.compile(r"(gs|s3):/+(.*)", re.DOTALL)  # `pathlib` turns the two slashes into one
_TRANSFERS = 8
_BLOCK_BYTES = 16 << 20


def bucket_path(path: str | os.PathLike[str]) -> Any:
    """Returns the `epath.Path` of a URL, or None for a local path."""
    if url := _URL.fullmatch(text := os.fspath(path).strip()):
        if not url[2]:
            raise CheckpointError(f"{text} names no bucket")
        return epath.Path(f"{url[1]}://{url[2]}")
    if re.match(r"[a-zA-Z][a-zA-Z0-9+.-]+://", text):
        raise CheckpointError(f"{text} is a URL, and only gs:// and s3:// are supported")
    return None


@contextlib.contextmanager
def storage_errors(url: Any, verb: str) -> Iterator[None]:
    """Turns a storage client's errors into a `CheckpointError` that names the URL."""
    try:
        yield
    except HlaError:
        raise
    except Exception as cause:  # the storage clients' errors share no base
        raise CheckpointError(f"cannot {verb} {url}: {failure_text(cause)[:300]}") from cause


@contextlib.contextmanager
def local_copy(url: Any) -> Iterator[Path]:
    """Yields an empty temporary folder for a bucket's files. Errors name the URL in its place."""
    with storage_errors(url, "read"):
        if not url.is_dir():
            raise CheckpointError(f"there is no folder {url}")
    with tempfile.TemporaryDirectory(prefix="hla-bucket-") as folder:
        try:
            yield Path(folder)
        except HlaError as error:
            error.args = tuple(str(each).replace(folder, str(url)) for each in error.args)
            raise


def fetch(url: Any, folder: Path, patterns: Iterable[str]) -> None:
    """Copies the files and folders whose names match the first part of a pattern, and keeps their times."""
    starts = {pattern.partition("/")[0] for pattern in patterns}
    with storage_errors(url, "read"):
        entries = [each for each in _children(url) if any(fnmatch.fnmatchcase(each.name, s) for s in starts)]
        files = [file for entry in entries if not (folder / entry.name).exists() for file in _files(entry)]
        stats = dict(zip(files, _in_parallel(lambda file: file.stat(), files), strict=True))
        size, free = sum(stat.length for stat in stats.values()), shutil.disk_usage(folder).free
        if size > free:
            raise CapacityError(
                f"not enough disk space in {folder.parent} for a copy of {url}: {format_bytes(size)} needed, "
                f"{format_bytes(free)} free. Set TMPDIR to a larger disk, or mount the bucket"
            )

        def get(file: Any) -> None:
            if escapes_folder(name := "/".join(file.parts[len(url.parts) :])):
                raise CheckpointError(f"{url} has a file outside its folder, {name!r}")
            _copy(file, folder / name)
            os.utime(folder / name, (stats[file].mtime, stats[file].mtime))

        _in_parallel(get, files)


def upload(folder: Path, url: Any) -> None:
    """Copies a checkpoint to `url`. The config goes last, since nothing loads without it."""
    names = [path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()]

    def put(name: str) -> None:
        _copy(folder / name, url / name)
        if (url / name).stat().length != (folder / name).stat().st_size:
            raise CheckpointError(f"{url / name} does not have the size that was written")

    last = "config.json" if "config.json" in names else ADAPTER_CONFIG
    _in_parallel(put, [name for name in names if name != last])
    put(last)


def is_empty(url: Any) -> bool:
    return not url.exists() or (url.is_dir() and not _children(url))


def _children(url: Any) -> list[Any]:
    return [child for child in url.iterdir() if child != url]  # a folder's placeholder lists as itself


def _files(entry: Any) -> list[Any]:
    return [file for child in _children(entry) for file in _files(child)] if entry.is_dir() else [entry]


def _copy(source: Any, target: Any) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    with source.open("rb") as reader, target.open("wb") as writer:
        shutil.copyfileobj(reader, writer, _BLOCK_BYTES)


def _in_parallel(work: Callable[[Any], Any], items: Sequence[Any]) -> list[Any]:
    pool = ThreadPoolExecutor(_TRANSFERS)
    try:
        return list(pool.map(work, items))
    finally:
        pool.shutdown(cancel_futures=True)
