"""Puts a benchmark's checkpoint into its temporary folder."""

import shutil
from pathlib import Path
from typing import Any

from hla_jax import memory
from hla_jax.checkpoint.description import expected_tensors
from hla_jax.checkpoint.shards import tensor_bytes
from hla_jax.checkpoint.source import open_source
from hla_jax.checkpoint.synthetic import write_random
from hla_jax.errors import CapacityError
from hla_jax.families import Release, read_release
from hla_jax.files import read_json


def checkpoint_bytes(release: Release) -> int:
    return sum(map(tensor_bytes, expected_tensors(release).values()))


def write_weights(model: dict[str, Any] | str, folder: Path, copies: int = 1) -> Release:
    """Writes random weights for a config, or copies a source's. The disk must have room for `copies`."""
    if isinstance(model, dict):
        _require_room(release := read_release(model), folder, copies)
        write_random(folder, model)
        return release
    with open_source(model) as source:
        _require_room(release := read_release(read_json(source.folder / "config.json")), folder, copies)
        source.fetch_weights()
        shutil.copytree(source.folder, folder, dirs_exist_ok=True)
    return release


def _require_room(release: Release, folder: Path, copies: int) -> None:
    size = checkpoint_bytes(release)
    memory.require_room("this benchmark's weights", size, memory.host_bytes())
    if shutil.disk_usage(folder).free < size * copies:
        raise CapacityError(
            f"{folder} has no room for weights of {memory.format_bytes(size)}; choose another --folder"
        )
