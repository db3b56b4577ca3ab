"""What a model remembers of its checkpoint, so that it can be saved even if that is deleted."""

import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
from flax import nnx

from hla_jax.checkpoint import disk
from hla_jax.checkpoint.adapter_config import ADAPTER_CONFIG
from hla_jax.checkpoint.orbax.manifest import MANIFEST
from hla_jax.checkpoint.planning import PlannedWeight
from hla_jax.checkpoint.quantised import read_calibration
from hla_jax.checkpoint.shards import Contents
from hla_jax.checkpoint.source import read_small_files
from hla_jax.config import ModelConfig
from hla_jax.families.release import DraftRelease, Release
from hla_jax.layers.draft_model import DraftModel
from hla_jax.layers.model import Model
from hla_jax.layers.weights import named_weights


class LoadedMtp(NamedTuple):
    release: DraftRelease
    module: DraftModel


class Origin(NamedTuple):
    release: Release
    folder: Path
    files: dict[str, bytes]
    headers: dict[str, bytes]
    index_file: bytes | None
    whole: ModelConfig  # with all layers
    partial: bool  # some layers were left on the disk
    stamps: list[tuple[int, int]]  # size and mtime of the shards or manifest, which change with the weights
    calibration: dict[str, np.ndarray]  # small tensors of quantised matrices, such as their inputs' scales
    name: str | None = None  # the Hugging Face id or the folder, which a saved adapter names as its base
    merged: Sequence[str] = ()  # the tensors that `adapter=` has changed in place
    vectors_crc32: int | None = None  # see `vectors_checksum`
    mtp: LoadedMtp | None = None  # saved with the model, if it was loaded as its draft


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
    headers, index_file, _ = contents
    files = read_small_files(folder)
    calibration = {} if partial else read_calibration(part.stored for each in plan for part in each.parts)
    place = place or folder.resolve()
    return Origin(release, place, files, headers, index_file, whole, partial, stamps_of(folder), calibration)


def vectors_checksum(model: Model) -> int:
    """Checksums this process's part of the norms' weights and the biases, whatever their dtype.

    They are few and training moves them, so this is a cheap sign that the base of an adapter has changed.
    """
    crc, weights = 0, dict(named_weights(model))
    for path in sorted(weights):
        is_base = type(weights[path]) is nnx.Param
        if (
            is_base
            and isinstance(value := weights[path].get_value(), jax.Array | np.ndarray)
            and value.ndim == 1
        ):
            parts = (
                [each.data for each in value.addressable_shards] if isinstance(value, jax.Array) else [value]
            )
            for part in parts:
                crc = zlib.crc32(np.asarray(part).astype(np.float32).tobytes(), crc)
    return crc


def stamps_of(folder: Path) -> list[tuple[int, int]]:
    paths = sorted([*folder.glob("*.safetensors"), *folder.glob(MANIFEST)])
    stats = (path.stat() for path in paths if path.exists())
    stamps = [(each.st_size, each.st_mtime_ns) for each in stats]
    if (adapter := folder / ADAPTER_CONFIG).exists():  # its scales change the merged weights
        stamps.append((adapter.stat().st_size, disk.file_checksum(adapter)))
    return stamps
