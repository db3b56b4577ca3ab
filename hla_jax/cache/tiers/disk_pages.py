"""One layer's pages in a file that lasts as long as its engine."""

import contextlib
import os
import tempfile
import weakref
import zlib
from pathlib import Path

import numpy as np

from hla_jax.errors import CapacityError, CheckpointError, ConfigError, HlaError
from hla_jax.files import expanded

FORMAT = 1
_START, _END = "pages-", f".hla-cache-{FORMAT}"


class LostPages(Exception):
    """Part of the cache is lost. `error` is raised to the caller if recomputing does not help."""

    def __init__(self, error: HlaError) -> None:
        self.error = error


def file_name(own: str) -> str:
    """Names a file that `prepared_folder` removes if it is left behind."""
    return _START + own + _END


def prepared_folder(path: str | os.PathLike[str]) -> Path:
    """Creates the folder, checks that it is writable, and removes the files of killed engines."""
    folder = expanded(path).absolute()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except (OSError, ValueError) as cause:
        reason = getattr(cause, "strerror", cause)
        raise ConfigError(f"disk_dir {folder} cannot be written: {reason}") from None
    for file in folder.glob(file_name("*")):
        with contextlib.suppress(OSError), file.open("rb") as opened:
            _lock(opened.fileno())
            file.unlink()
    return folder


def _lock(descriptor: int) -> None:
    import fcntl  # imported here, since Windows has no fcntl

    fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)


def _remove(descriptor: int, path: Path) -> None:
    os.close(descriptor)
    with contextlib.suppress(OSError):
        path.unlink()


class DiskPages:
    """Stores each page at its index in the file. Checksums stay in memory, so a stale page fails too."""

    def __init__(self, folder: Path, pages: int) -> None:
        self._folder, self._checksums = folder, np.zeros(pages, np.uint32)
        self._descriptor, self._path = -1, folder

    def write(self, page: int, content: np.ndarray) -> None:
        data = content.reshape(-1).view(np.uint8)
        try:
            if self._descriptor < 0:
                self._open()
            done = 0
            while done < len(data):
                done += os.pwrite(self._descriptor, data[done:].data, page * len(data) + done)
        except OSError as cause:
            reason = f"{cause.strerror}; make room there, or choose another disk_dir"
            raise CapacityError(f"cannot write the cache to {self._folder}: {reason}") from None
        self._checksums[page] = zlib.crc32(data.data)

    def read(self, page: int, into: np.ndarray) -> None:
        data = into.reshape(-1).view(np.uint8)
        try:
            if os.preadv(self._descriptor, [data.data], page * len(data)) != len(data):
                problem = "it is missing"
            elif zlib.crc32(data.data) != self._checksums[page]:
                problem = "its checksum fails"
            else:
                return
        except OSError as cause:
            problem = str(cause.strerror)
        raise CheckpointError(f"cannot read page {page} of the cache in {self._path}: {problem}")

    def _open(self) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)
        self._descriptor, name = tempfile.mkstemp(_END, _START, self._folder)
        self._path = Path(name)
        weakref.finalize(self, _remove, self._descriptor, self._path)
        # If another engine removes the file as stale, the open descriptor still works.
        with contextlib.suppress(OSError):
            _lock(self._descriptor)
