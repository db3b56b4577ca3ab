"""Writes pieces, and reads each back before it counts as written."""

import contextlib
import zlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from hla_jax.checkpoint import disk
from hla_jax.checkpoint.orbax.arrays import SavedArray, checksum, chunks_of, save_arrays
from hla_jax.checkpoint.orbax.manifest import (
    ArrayRecord,
    PieceRecord,
    data_bytes,
    piece_folder,
    record_path,
    well_formed,
)
from hla_jax.checkpoint.orbax.pieces import Stack
from hla_jax.checkpoint.regions import box_of, within
from hla_jax.errors import CheckpointError


def write_piece(folder: Path, number: int, stacks: Sequence[Stack], values: Sequence[np.ndarray]) -> int:
    """Writes a piece and then its record, and returns the record's checksum."""
    piece = piece_folder(folder, number)
    piece.parent.mkdir(exist_ok=True)
    for left_over in piece.parent.glob(f"{piece.name}.*"):
        disk.remove(left_over)
    disk.remove(piece)
    arrays = {f"stack_{nth}": array for nth, array in enumerate(values)}
    save_arrays(piece, arrays)
    disk.flush_tree(piece)
    records = {}
    for stack, (key, array) in zip(stacks, arrays.items(), strict=True):
        chunk, whole = SavedArray(piece, key).chunk, box_of((), array.shape)
        sums = [checksum(array[within(box, whole)]) for box in chunks_of(array.shape, chunk)]
        records[key] = ArrayRecord(_names(stack), stack.rows.start, list(array.shape), list(chunk), sums)
        if not _reads_back(piece, key, records[key]):
            raise CheckpointError(f"{stack.tensors[0].name} in {piece} does not read back as it was written")
    return disk.write_file(record_path(folder, number), PieceRecord(data_bytes(piece), records).encode())


def finished_piece(folder: Path, number: int, stacks: Sequence[Stack]) -> int | None:
    """Returns the record's checksum if an earlier run wrote this piece and it is still intact."""
    path, piece = record_path(folder, number), piece_folder(folder, number)
    with contextlib.suppress(OSError, CheckpointError), well_formed(path):
        record = PieceRecord.decode(data := path.read_bytes())
        held = [(each.tensors, each.first_row, each.shape[1]) for each in record.arrays.values()]
        planned = [(_names(stack), stack.rows.start, len(stack.rows)) for stack in stacks]
        as_planned = held == planned and record.size == data_bytes(piece)
        if as_planned and all(_reads_back(piece, key, each) for key, each in record.arrays.items()):
            return zlib.crc32(data)
    return None


def _names(stack: Stack) -> list[str]:
    return [tensor.name for tensor in stack.tensors]


def _reads_back(piece: Path, key: str, record: ArrayRecord) -> bool:
    saved = SavedArray(piece, key)
    sums = list(map(checksum, saved.read(chunks_of(saved.shape, saved.chunk))))
    return (list(saved.shape), list(saved.chunk), sums) == (record.shape, record.chunk, record.crc32)
