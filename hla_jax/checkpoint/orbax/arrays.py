"""Calls into Orbax, which writes a piece, and TensorStore, which reads single chunks.

Both are slow to import, so they are imported late.
"""

import asyncio
import collections
import contextlib
import logging
import os
import re
import time
import uuid
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from hla_jax.checkpoint.regions import Box
from hla_jax.families.layout import Shape

CHUNK_BYTES = 1 << 20
_READS_AHEAD = 16
_QUIET_SECONDS = 0.25


def save_arrays(folder: Path, arrays: Mapping[str, np.ndarray]) -> None:
    """Saves one Orbax checkpoint from this process alone. No chunk spans the first axis."""
    with without_logs(), _quiet_after_failure(folder.parent), _as_os_errors():
        import orbax.checkpoint as ocp

        process = jax.process_index()
        alone = ocp.options.MultiprocessingOptions(
            primary_host=process, active_processes={process}, barrier_sync_key_prefix=uuid.uuid4().hex
        )
        registry = ocp.type_handlers.create_type_handler_registry((np.ndarray, _numpy_handler()))
        handler = ocp.PyTreeCheckpointHandler(
            use_compression=False, multiprocessing_options=alone, type_handler_registry=registry
        )
        chunks = dict.fromkeys(arrays, ocp.SaveArgs(chunk_byte_size=CHUNK_BYTES, shard_axes=(0,)))
        with ocp.Checkpointer(handler, multiprocessing_options=alone) as checkpointer:
            checkpointer.save(folder, args=ocp.args.PyTreeSave(dict(arrays), save_args=chunks))


def _numpy_handler() -> Any:
    import orbax.checkpoint as ocp

    class WaitingHandler(ocp.type_handlers.NumpyHandler):
        """Waits for every write. Orbax's handler raises at the first failure, while others still write."""

        async def serialize(self, values: Any, infos: Any, args: Any = None) -> list[Any]:
            commits: list[Any] = []
            for value, info, arg in zip(values, infos, args, strict=True):
                commits += await super().serialize([value], [info], [arg])
            waits = (asyncio.to_thread(commit.result) for commit in commits)
            for outcome in await asyncio.gather(*waits, return_exceptions=True):
                if isinstance(outcome, BaseException):
                    raise outcome
            return []

    return WaitingHandler(deepcopy_host_arrays=False)


class SavedArray:
    """One array of a piece, opened for reading. Any fault in its files raises `OSError`."""

    def __init__(self, folder: Path, key: str) -> None:
        import tensorstore

        base = {"driver": "file", "path": f"{folder.resolve()}/"}
        spec = {"driver": "zarr", "kvstore": {"driver": "ocdbt", "base": base, "path": f"{key}/"}}
        with _as_os_errors():
            store: Any = tensorstore.open(spec, read=True).result()
        self._store = store
        self.shape: Shape = store.shape
        self.dtype: np.dtype = store.dtype.numpy_dtype
        self.chunk: Shape = store.chunk_layout.read_chunk.shape

    def read(self, boxes: Iterable[Box]) -> Iterator[np.ndarray]:
        """Yields each box's values, and prefetches a few to keep the disk busy."""
        ahead: collections.deque[Any] = collections.deque()
        with _as_os_errors():
            for box in boxes:
                ahead.append(self._store[tuple(slice(at.start, at.stop) for at in box)].read())
                if len(ahead) > _READS_AHEAD:
                    yield ahead.popleft().result()
            while ahead:
                yield ahead.popleft().result()


def chunk_grid(shape: Sequence[int], chunk: Sequence[int]) -> Shape:
    return tuple(-(-size // side) for size, side in zip(shape, chunk, strict=True))


def chunk_at(place: Sequence[int], shape: Sequence[int], chunk: Sequence[int]) -> Box:
    axes = zip(place, shape, chunk, strict=True)
    return tuple(range(size)[nth * side : (nth + 1) * side] for nth, size, side in axes)


def chunks_of(shape: Shape, chunk: Shape) -> Iterator[Box]:
    """Yields an array's chunks in the order of their checksums."""
    return (chunk_at(place, shape, chunk) for place in np.ndindex(chunk_grid(shape, chunk)))


def checksum(values: np.ndarray) -> int:
    return zlib.crc32(np.ascontiguousarray(values).view(np.uint8).data)


@contextlib.contextmanager
def _as_os_errors() -> Iterator[None]:
    """TensorStore raises `ValueError`, with the system's error number deep in a long message."""
    try:
        yield
    except ValueError as cause:
        if number := re.search(r"OS error (\d+)|os_error_code='(\d+)'", str(cause)):
            code = int(number[1] or number[2])
            raise OSError(code, os.strerror(code)) from cause
        raise OSError(None, re.split(r" \[\w+=|\n", str(cause))[0][-300:]) from cause


@contextlib.contextmanager
def _quiet_after_failure(folder: Path) -> Iterator[None]:
    """Holds back an error until no new files appear in the folder.

    TensorStore reports a failed chunk while it still writes others, and has no way to wait for those. They
    would create the folder again after the caller has removed it.
    """
    try:
        yield
    except OSError:
        before = None
        while before != (now := list(os.walk(folder))):
            before = now
            time.sleep(_QUIET_SECONDS)
        raise


@contextlib.contextmanager
def without_logs() -> Iterator[None]:
    """Orbax logs through absl, which would set up the root logger if that has no handler."""
    logging.root.addHandler(handler := logging.NullHandler())
    try:
        yield
    finally:
        logging.root.removeHandler(handler)
