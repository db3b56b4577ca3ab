"""Builds a checkpoint beside its destination, and renames it into place once it is complete."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from itertools import permutations
from pathlib import Path
from typing import Any, BinaryIO

from hla_jax.checkpoint import bucket, disk
from hla_jax.errors import CapacityError, CheckpointError, ConfigError, brief
from hla_jax.files import expanded, writing_error
from hla_jax.memory import format_bytes

PARTIAL = ".hla-partial"
_MAX_LINK_HOPS = 40


class Destination:
    """A context manager that locks the destination. The checkpoint is written into `draft`."""

    def __init__(self, path: str | os.PathLike[str], source: Path, force: bool) -> None:
        if _url_of(path):
            raise ConfigError(f"the destination must be a local folder, not {brief(path)}")
        self.path = Path(os.path.realpath(expanded(path)))  # `Path.resolve` raises on a loop of links
        self._source, self._force = source, force
        self._work = Path(f"{self.path}{PARTIAL}")
        self.draft, self._old, self._stamp = (self._work / name for name in ("new", "old", "source"))

    def __enter__(self) -> "Destination":
        with self.writing():
            self._refuse_unsafe_path()
            if not self._work.exists():
                self._refuse_existing()
            self._lock = self._take_lock()
            try:
                if os.path.lexists(self._old) and not os.path.lexists(self.path):
                    self._old.rename(self.path)  # an earlier run was killed between its two moves
                disk.remove(self._old)
                self._refuse_existing()
            except BaseException:
                self.__exit__()
                raise
        return self

    def __exit__(self, *_: object) -> None:
        with self._lock, contextlib.suppress(OSError):
            if not self._has_progress():
                for path in (self.draft, self._stamp, self._work / "lock"):
                    disk.remove(path)
                self._work.rmdir()

    def begin(self, size: int, stamp: bytes = b"") -> None:
        """Prepares a draft of about `size` bytes. An earlier draft is kept only if its stamp matches."""
        with self.writing():
            if not (stamp and self._stamp.is_file() and self._stamp.read_bytes() == stamp):
                disk.remove(self._stamp)
                disk.remove(self.draft)
                disk.write_file(self._stamp, stamp)
            self.draft.mkdir(exist_ok=True)
            _require_room(self.draft, size - disk.tree_bytes(self.draft), self.path)

    def has_other_draft(self, stamp: bytes) -> bool:
        """Whether `begin` would discard an earlier run's work."""
        return self._has_progress() and disk.read_bytes(self._stamp) != stamp

    def publish(self) -> None:
        with self.writing():
            self._refuse_existing()
            if self._force and os.path.lexists(self.path):
                self.path.rename(self._old)
            try:
                self.draft.rename(self.path)
            except BaseException:
                if os.path.lexists(self._old) and not os.path.lexists(self.path):
                    self._old.rename(self.path)
                raise
            disk.flush(self.path.parent)
        try:
            disk.remove(self._old)
        except OSError as cause:
            raise CheckpointError(
                f"{self.path} is written, but what it replaced is left in {self._old}: {cause.strerror}"
            ) from None

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        """Turns an `OSError` into this library's error."""
        try:
            yield
        except OSError as cause:
            advice = f". What is done is kept in {self._work}, and the same command goes on from there"
            raise writing_error(self.path, cause, advice if self._has_progress() else "") from cause

    def _has_progress(self) -> bool:
        with contextlib.suppress(OSError):
            return self._stamp.stat().st_size > 0 and any(self.draft.iterdir())
        return False

    def _take_lock(self) -> BinaryIO:
        """Takes a file lock, which the system releases if this process is killed."""
        import fcntl  # imported late, so that Windows, which lacks it, can still load models

        self._work.mkdir(parents=True, exist_ok=True)
        lock = (path := self._work / "lock").open("ab")
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if os.path.samestat(os.fstat(lock.fileno()), path.stat()):  # else its holder has just removed it
                return lock
        except (BlockingIOError, FileNotFoundError):
            pass
        lock.close()
        raise CheckpointError(f"another conversion or save is writing {self.path}")

    def _refuse_existing(self) -> None:
        is_empty = self.path.is_dir() and not any(self.path.iterdir())
        if os.path.lexists(self.path) and not is_empty and not self._force:
            raise CheckpointError(f"{self.path} exists; --force (or force=True) replaces it")

    def _refuse_unsafe_path(self) -> None:
        for kept in _source_paths(self._source):
            if _is_within(self.path, kept) or any(_is_within(kept, ours) for ours in (self.path, self._work)):
                raise CheckpointError(
                    f"{self.path} overlaps the source, at {kept}; name a folder apart from it"
                )
        if self._work.is_symlink():
            raise CheckpointError(f"{self._work} is a link, and that name is needed for the unfinished copy")
        if os.path.ismount(self.path):
            raise CheckpointError(f"{self.path} is a mount point; name a folder inside it")
        for name, folder in (("current", "."), ("home", os.path.expanduser("~"))):  # noqa: PTH111
            with contextlib.suppress(FileNotFoundError):  # the current folder may be deleted
                if _is_within(Path(os.path.realpath(folder)), self.path):
                    raise CheckpointError(f"{self.path} is or holds the {name} folder; name a new one")


class BucketDestination:
    """A `Destination` in object storage. The draft is a temporary local folder, which `publish` uploads."""

    def __init__(self, url: Any, source: Path, force: bool) -> None:
        self.path, self._source, self._force = url, bucket.bucket_path(source), force

    def __enter__(self) -> "BucketDestination":
        if len(self.path.parts) <= 3:
            raise CheckpointError(f"{self.path} is a whole bucket; name a folder inside it")
        if self._source and any(a == b or a in b.parents for a, b in permutations([self._source, self.path])):
            raise CheckpointError(
                f"{self.path} overlaps the source, at {self._source}; name a folder apart from it"
            )
        self._refuse_existing()
        self._work = tempfile.TemporaryDirectory(prefix="hla-bucket-")
        self.draft = Path(self._work.name)
        return self

    def __exit__(self, *_: object) -> None:
        self._work.cleanup()

    def begin(self, size: int, stamp: bytes = b"") -> None:
        _require_room(self.draft, size, f"a copy of {self.path} in {self.draft.parent} (TMPDIR)")

    def publish(self) -> None:
        self._refuse_existing()
        with bucket.storage_errors(self.path, "write"):
            if not bucket.is_empty(self.path):
                self.path.rmtree()
            try:
                bucket.upload(self.draft, self.path)
            except BaseException:
                with contextlib.suppress(Exception):  # the first failure is the one to report
                    self.path.rmtree()
                raise

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as cause:
            raise writing_error(self.path, cause) from cause

    def _refuse_existing(self) -> None:
        with bucket.storage_errors(self.path, "write"):
            if not bucket.is_empty(self.path) and not self._force:
                raise CheckpointError(f"{self.path} exists; --force (or force=True) replaces it")


def destination_at(
    path: str | os.PathLike[str], source: Path, force: bool
) -> Destination | BucketDestination:
    url = _url_of(path)
    return BucketDestination(url, source, force) if url else Destination(path, source, force)


def _url_of(path: str | os.PathLike[str]) -> Any:
    if not isinstance(path, str | os.PathLike) or not str(path).strip() or "\0" in str(path):
        raise ConfigError(f"the destination must be a folder's path, not {brief(path)}")
    return bucket.bucket_path(path)


def _require_room(folder: Path, needed: int, name: object) -> None:
    total, _, free = shutil.disk_usage(folder)
    if total and needed > free:  # some network file systems report no size
        raise CapacityError(
            f"not enough disk space for {name}: {format_bytes(needed)} needed, {format_bytes(free)} free"
        )


def _source_paths(source: Path) -> Iterator[Path]:
    """Yields the source folder, its entry in Hugging Face's cache, and every hop of each symlink in it."""
    yield (folder := Path(os.path.realpath(source)))
    if folder.parent.name == "snapshots" and folder.parent.parent.name.startswith("models--"):
        yield folder.parent.parent
    for path in folder.rglob("*"):
        for _ in range(_MAX_LINK_HOPS):
            if not path.is_symlink():
                break
            path = path.parent / path.readlink()
            yield from (Path(os.path.realpath(path)), Path(os.path.realpath(path.parent)) / path.name)


def _is_within(inner: Path, outer: Path) -> bool:
    """Compares inodes, since names differ across bind mounts and on case-insensitive file systems."""
    for place in (inner, *inner.parents):
        with contextlib.suppress(OSError):
            if place.samefile(outer):
                return True
    return False
