"""Writes a model's current weights as an Orbax checkpoint."""

import contextlib
import json
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from hla_jax.checkpoint import disk
from hla_jax.checkpoint.adapter_config import ADAPTER_CONFIG
from hla_jax.checkpoint.destination import destination_at
from hla_jax.checkpoint.live import live_tensors
from hla_jax.checkpoint.orbax.manifest import MANIFEST, write_manifest
from hla_jax.checkpoint.orbax.pieces import plan_pieces
from hla_jax.checkpoint.orbax.writer import write_piece
from hla_jax.checkpoint.planning import PlannedWeight
from hla_jax.checkpoint.progress import progress_bar
from hla_jax.checkpoint.quantised import read_calibration
from hla_jax.checkpoint.shards import Contents, StoredTensor, header_for, index_for, tensors_in
from hla_jax.checkpoint.source import read_small_files, write_small_files
from hla_jax.config import ModelConfig
from hla_jax.errors import CapacityError, CheckpointError, ConfigError
from hla_jax.families.layout import Tensor
from hla_jax.families.quantised.modelslim import DESCRIPTION, relabelled
from hla_jax.families.quantised.scheme import first_tensors
from hla_jax.families.release import Release
from hla_jax.files import decode_text, parse_object
from hla_jax.layers.model import Model

_ERRORS = CheckpointError, CapacityError, ConfigError
_MESSAGE_BYTES = 16384


class Origin(NamedTuple):
    """What a model remembers of its checkpoint, so that it can be saved even if that is deleted."""

    release: Release
    folder: Path
    files: dict[str, bytes]
    headers: dict[str, bytes]
    index_file: bytes | None
    whole: ModelConfig  # with all layers
    partial: bool  # some layers were left on the disk
    stamps: list[tuple[int, int]]  # size and mtime of the shards or manifest, which change with the weights
    calibration: dict[str, np.ndarray]  # small tensors of quantised matrices, such as their inputs' scales


def origin_of(
    release: Release,
    folder: Path,
    contents: Contents,
    whole: ModelConfig,
    partial: bool,
    place: Path | None = None,
    plan: Sequence[PlannedWeight] = (),
) -> Origin:
    """`place` is the checkpoint's own path, if `folder` is a temporary copy."""
    paths = sorted([*folder.glob("*.safetensors"), *folder.glob(MANIFEST)])
    stats = (path.stat() for path in paths if path.exists())
    stamps = [(each.st_size, each.st_mtime_ns) for each in stats]
    if (adapter := folder / ADAPTER_CONFIG).exists():  # its scales change the merged weights
        stamps.append((adapter.stat().st_size, disk.file_checksum(adapter)))
    headers, index_file, _ = contents
    files = read_small_files(folder)
    calibration = {} if partial else read_calibration(part.stored for each in plan for part in each.parts)
    place = place or folder.resolve()
    return Origin(release, place, files, headers, index_file, whole, partial, stamps, calibration)


def save_model(origin: Origin, model: Model, path: str | os.PathLike[str], force: bool) -> None:
    """Saves the model. Every process calls this; the first writes, and all return or raise alike."""
    if origin.partial:
        raise ConfigError("a model that was loaded with layers or stream cannot be saved; use `hla convert`")
    loaded = tensors_in(Path(), origin.headers)
    contents = _as_shards(origin, loaded, live_tensors(origin.release, model, loaded, origin.calibration))
    total = sum(tensor.size for tensor in contents.tensors.values())
    target = destination_at(path, origin.folder, force)
    checksums: list[int] = []

    def on_first(action: Callable[..., Any], *arguments: Any) -> Any:
        result = error = None
        try:
            if jax.process_index() == 0:
                with target.writing():
                    result = action(*arguments)
        except Exception as cause:  # the others would wait for ever
            error = cause
        raise_everywhere(error)
        return result

    with contextlib.ExitStack() as held:
        on_first(held.enter_context, target)
        on_first(target.begin, total)
        with progress_bar("Saving", total, False if jax.process_index() else None) as advance:
            for number, stacks in enumerate(plan_pieces(contents.tensors.values())):
                checksums.append(
                    on_first(write_piece, target.draft, number, stacks, [stack.read() for stack in stacks])
                )
                advance(sum(stack.size for stack in stacks))
        on_first(write_small_files, target.draft, _small_files(origin, contents))
        on_first(write_manifest, target.draft, contents, checksums)
        on_first(target.publish)


def _as_shards(origin: Origin, loaded: Mapping[str, StoredTensor], live: dict[str, StoredTensor]) -> Contents:
    """Assigns tensors to their original shards. The headers are reused if no dtype has changed."""
    if all(name in live and live[name].dtype == tensor.dtype for name, tensor in loaded.items()):
        return Contents(origin.headers, origin.index_file, live)
    shards: dict[str, list[Tensor]] = {}
    for name, tensor in live.items():
        file = next(loaded[each] for each in first_tensors(name) if each in loaded).file.as_posix()
        shards.setdefault(file, []).append(Tensor(name, tensor.shape, tensor.dtype))
    index = None if origin.index_file is None else index_for(shards)
    return Contents({file: header_for(tensors) for file, tensors in shards.items()}, index, live)


def _small_files(origin: Origin, contents: Contents) -> dict[str, bytes]:
    """Returns the files as they were at `load`, but with any description made to list the saved tensors."""
    if DESCRIPTION not in origin.files or contents.headers is origin.headers:
        return origin.files
    loaded = parse_object(decode_text(origin.files[DESCRIPTION], DESCRIPTION, CheckpointError), DESCRIPTION)
    saved = relabelled(loaded, {name: tensor.dtype for name, tensor in contents.tensors.items()})
    return origin.files | {DESCRIPTION: json.dumps(saved, indent=2).encode()}


def raise_everywhere(error: Exception | None) -> None:
    """Raises the first process's error, if it has one, in every process."""
    if jax.process_count() > 1:
        from jax.experimental import multihost_utils

        kind = _ERRORS.index(type(error)) if type(error) in _ERRORS else 0
        text = json.dumps(error and [kind, str(error)[: _MESSAGE_BYTES // 16]]).ljust(_MESSAGE_BYTES)
        received = multihost_utils.broadcast_one_to_all(np.frombuffer(text.encode(), np.uint8))
        if not error and (failure := json.loads(np.asarray(received, np.uint8).tobytes())):
            error = _ERRORS[failure[0]](failure[1])
    if error:
        raise error
