"""An Orbax checkpoint's metadata: a record for each piece, the safetensors headers, and the manifest."""

import contextlib
import json
import zlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from hla_jax.checkpoint.adapter_config import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from hla_jax.checkpoint.disk import read_bytes, write_file
from hla_jax.checkpoint.shards import Contents, escapes_folder
from hla_jax.errors import CheckpointError, brief, is_integer
from hla_jax.files import read_json, read_optional_json

MANIFEST = "hla_manifest.json"
PIECES, HEADERS = "pieces", "headers"
FORMAT = 1
_INDEX = f"{HEADERS}/index.json"
_ADAPTER, _ADAPTER_FILES = "adapter_crc32", (ADAPTER_CONFIG, ADAPTER_WEIGHTS)


class ArrayRecord(NamedTuple):
    tensors: list[str]
    first_row: int
    shape: list[int]
    chunk: list[int]
    crc32: Any  # one for each chunk


class PieceRecord(NamedTuple):
    size: int  # bytes in the files that hold its arrays
    arrays: dict[str, ArrayRecord]

    def encode(self) -> bytes:
        arrays = {key: array._asdict() for key, array in self.arrays.items()}
        return json.dumps({"size": self.size, "arrays": arrays}).encode()

    @classmethod
    def decode(cls, data: bytes) -> "PieceRecord":
        record = json.loads(data)
        return cls(record["size"], {key: ArrayRecord(**array) for key, array in record["arrays"].items()})


class Manifest(NamedTuple):
    headers: dict[str, bytes]
    index_file: bytes | None
    pieces: list[PieceRecord]


def piece_folder(folder: Path, number: int) -> Path:
    return folder / PIECES / f"{number:05d}"


def record_path(folder: Path, number: int) -> Path:
    return piece_folder(folder, number).with_suffix(".json")


def data_bytes(piece: Path) -> int:
    return sum(file.stat().st_size for pattern in ("*.ocdbt", "d/*") for file in piece.rglob(pattern))


def write_manifest(
    folder: Path,
    contents: Contents,
    record_checksums: Sequence[int],
    adapter: Mapping[str, bytes] | None = None,
) -> None:
    """Writes the headers and the manifest, which makes the folder a checkpoint.

    `adapter` has PEFT's files, which go beside it. A reader that does not know their entry merges them.
    """
    shards = [
        {"name": name, "header_crc32": write_file(_header_path(folder, number), header)}
        for number, (name, header) in enumerate(contents.headers.items())
    ]
    index = None if contents.index_file is None else write_file(folder / _INDEX, contents.index_file)
    manifest = {"format": FORMAT, "shards": shards, "index_crc32": index, "piece_crc32": record_checksums}
    if adapter:
        manifest[_ADAPTER] = [zlib.crc32(adapter[name]) for name in _ADAPTER_FILES]
    write_file(folder / MANIFEST, json.dumps(manifest, indent=1).encode())


def read_manifest(folder: Path) -> Manifest:
    """Reads the manifest. Files are named by number, so it cannot point outside the folder."""
    manifest = read_json(path := folder / MANIFEST)
    version: Any = manifest.get("format")
    if not is_integer(version) or version < 1:
        raise CheckpointError(f"{path} is damaged: its format is {brief(version)}, not a version number")
    if version > FORMAT:
        raise CheckpointError(
            f"{folder} is in format {version}, and this hla-jax reads up to format {FORMAT}; upgrade hla-jax"
        )
    with well_formed(path):
        headers = {}
        for number, shard in enumerate(manifest["shards"]):
            if escapes_folder(name := shard["name"]):
                raise CheckpointError(f"{path} points outside its folder, at {name!r}")
            headers[name] = _read_verified(_header_path(folder, number), shard["header_crc32"])
        index = None if (crc := manifest["index_crc32"]) is None else _read_verified(folder / _INDEX, crc)
        if _ADAPTER in manifest:
            for name, crc in zip(_ADAPTER_FILES, manifest[_ADAPTER], strict=True):
                _read_verified(folder / name, crc)
        pieces = [
            PieceRecord.decode(_read_verified(record_path(folder, number), crc))
            for number, crc in enumerate(manifest["piece_crc32"])
        ]
    return Manifest(headers, index, pieces)


def has_saved_adapter(folder: Path) -> bool:
    """Whether this is the checkpoint of a model that had a LoRA adapter when it was saved."""
    return _ADAPTER in read_optional_json(folder / MANIFEST)


@contextlib.contextmanager
def well_formed(path: Path) -> Iterator[None]:
    try:
        yield
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError, RecursionError) as cause:
        problem = f"it lacks {cause}" if isinstance(cause, KeyError) else cause
        raise CheckpointError(f"{path} is damaged: {problem}") from None


def _header_path(folder: Path, number: int) -> Path:
    return folder / HEADERS / f"{number:05d}.json"


def _read_verified(path: Path, crc: int) -> bytes:
    if zlib.crc32(data := read_bytes(path)) != crc:
        raise CheckpointError(f"{path} is damaged: it does not match its checksum in {MANIFEST}")
    return data
