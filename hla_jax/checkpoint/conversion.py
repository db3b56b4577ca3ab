"""Streams a checkpoint from one format into another, and resumes an interrupted run."""

import functools
import hashlib
import logging
import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from hla_jax.checkpoint import disk
from hla_jax.checkpoint.adapter_config import ADAPTER_CONFIG, ADAPTER_WEIGHTS, read_adapter_config
from hla_jax.checkpoint.declaration import read_declaration
from hla_jax.checkpoint.description import describe_model
from hla_jax.checkpoint.destination import BucketDestination, Destination, destination_at
from hla_jax.checkpoint.formats import read_contents, read_model_contents
from hla_jax.checkpoint.orbax.manifest import FORMAT, MANIFEST, PIECES, write_manifest
from hla_jax.checkpoint.orbax.pieces import plan_pieces, split_rows
from hla_jax.checkpoint.orbax.writer import finished_piece, write_piece
from hla_jax.checkpoint.planning import plan_weights
from hla_jax.checkpoint.progress import Advance, progress_bar
from hla_jax.checkpoint.shards import INDEX, Contents, StoredTensor, parse_header
from hla_jax.checkpoint.source import Source, open_source, read_small_files, write_small_files
from hla_jax.errors import CheckpointError, ConfigError, brief

FORMATS = ("orbax", "safetensors")
_log = logging.getLogger("hla_jax")


class Converted(NamedTuple):
    destination: Path
    format: str
    tensors: int
    tensor_bytes: int
    resumed_bytes: int  # written by an earlier run


def convert(
    source: str | os.PathLike[str],
    destination: str | os.PathLike[str],
    to: str = "orbax",
    force: bool = False,
    progress: bool | None = None,
) -> Converted:
    if (to := to.strip().lower()) not in FORMATS:
        raise ConfigError(f"--to must be {' or '.join(FORMATS)}, not {brief(to)}")
    with (
        open_source(source) as opened,
        destination_at(destination, opened.url or opened.folder, force) as target,
    ):
        contents, files = _checked_contents(opened), read_small_files(opened.folder) | opened.read_rotation()
        total, count = sum(tensor.size for tensor in contents.tensors.values()), len(contents.tensors)
        stamp = functools.partial(fingerprint, opened.folder, contents, files, to)
        resumed = write_draft(target, contents, files, to, stamp, "Converting", progress)
        del contents, stamp  # for 500,000 tensors, they are most of the memory in use
        read_contents(target.draft)
        target.publish()
    return Converted(target.path, to, count, total, resumed)


def write_draft(
    target: Destination | BucketDestination,
    contents: Contents,
    files: Mapping[str, bytes],
    to: str,
    stamp_source: Callable[[], bytes],
    label: str,
    progress: bool | None,
) -> int:
    """Writes a checkpoint into the destination's draft. Returns the bytes that an earlier run had written."""
    total = sum(tensor.size for tensor in contents.tensors.values())
    target.begin(total, stamp := stamp_source())
    with target.writing(), progress_bar(label, total, progress) as advance:
        write = _write_orbax if to == "orbax" else _write_safetensors
        resumed = write(target.draft, contents, files, advance)
    if stamp_source() != stamp:
        target.begin(0)
        raise CheckpointError(f"the source of {target.path} changed while it was read; convert it again")
    return resumed


def _checked_contents(source: Source) -> Contents:
    """Lists the tensors, and checks them against the config. An unsupported config only warns."""
    folder, declaration = source.folder, read_declaration(source.config_path())
    lora = read_adapter_config(folder)
    try:
        release = declaration.release()
    except ConfigError as problem:
        if lora:
            raise ConfigError(
                f"the adapter in {folder} cannot be merged into this model: {problem}"
            ) from None
        if not declaration.is_draft:  # which only its target can check
            _log.warning("The tensors are converted as they are, but will not load: %s", problem)
        source.fetch_weights()
        return read_contents(folder)
    source.fetch_weights()
    contents = read_model_contents(folder, release, lora)
    plan_weights(release, describe_model(release, found=contents.tensors), contents.tensors, folder)
    return contents


def fingerprint(folder: Path, contents: Contents, files: Mapping[str, bytes], to: str) -> bytes:
    """Returns a digest that changes with the source's files, even if their mtimes are restored."""
    digest = hashlib.sha256(f"{to} {FORMAT}".encode())
    for name, data in (*files.items(), *contents.headers.items(), (INDEX, contents.index_file or b"")):
        digest.update(f"{name!r} {len(data)} ".encode() + data)
    names = *contents.headers, MANIFEST, ADAPTER_CONFIG, ADAPTER_WEIGHTS
    weights = [folder / name for name in names] + sorted((folder / PIECES).glob("*"))
    for status in (path.stat() for path in weights if path.exists()):
        digest.update(f"{status.st_ino} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns} ".encode())
    return digest.hexdigest().encode()


def _write_orbax(folder: Path, contents: Contents, files: Mapping[str, bytes], advance: Advance) -> int:
    checksums, resumed = [], 0
    for number, stacks in enumerate(plan_pieces(contents.tensors.values())):
        size = sum(stack.size for stack in stacks)
        if (crc := finished_piece(folder, number, stacks)) is None:
            crc = write_piece(folder, number, stacks, [stack.read() for stack in stacks])
        else:
            resumed += size
        checksums.append(crc)
        advance(size)
    write_small_files(folder, files)
    write_manifest(folder, contents, checksums)
    return resumed


def _write_safetensors(folder: Path, contents: Contents, files: Mapping[str, bytes], advance: Advance) -> int:
    resumed = 0
    for name, header in contents.headers.items():
        path = folder / name
        tensors = [contents.tensors[each.name] for each in parse_header(path, header)]
        size = sum(tensor.size for tensor in tensors)
        if _file_matches(path, 8 + len(header) + size, shard_bytes(header, tensors, lambda _: None)):
            resumed += size
            advance(size)
        else:
            disk.write_file(path, shard_bytes(header, tensors, advance))
    if contents.index_file is not None:
        disk.write_file(folder / contents.index_name, contents.index_file)
    write_small_files(folder, files)
    return resumed


def shard_bytes(header: bytes, tensors: list[StoredTensor], advance: Advance) -> Iterator[memoryview]:
    yield memoryview(len(header).to_bytes(8, "little") + header)
    for cut in (cut for tensor in tensors for cut in split_rows(tensor)):
        yield cut.read().reshape(-1).view(np.uint8).data
        advance(cut.size)


def _file_matches(path: Path, size: int, parts: Iterator[memoryview]) -> bool:
    return path.is_file() and path.stat().st_size == size and disk.crc32(parts) == disk.file_checksum(path)
