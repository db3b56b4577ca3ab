"""Writes a model's current weights: as an Orbax checkpoint, as safetensors, or as a PEFT adapter."""

import contextlib
import json
import logging
import os
import zlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from hla_jax.checkpoint import disk
from hla_jax.checkpoint.adapter_files import adapter_files
from hla_jax.checkpoint.conversion import shard_bytes
from hla_jax.checkpoint.destination import destination_at
from hla_jax.checkpoint.lora_factors import adapted_modules
from hla_jax.checkpoint.lora_modules import Adapted
from hla_jax.checkpoint.orbax.manifest import write_manifest
from hla_jax.checkpoint.orbax.pieces import plan_pieces
from hla_jax.checkpoint.orbax.writer import write_piece
from hla_jax.checkpoint.origin import Origin, vectors_checksum
from hla_jax.checkpoint.progress import Advance, progress_bar
from hla_jax.checkpoint.shards import Contents, parse_header
from hla_jax.checkpoint.snapshot import Snapshot, as_held, as_released
from hla_jax.checkpoint.source import write_small_files
from hla_jax.errors import CapacityError, CheckpointError, ConfigError, brief
from hla_jax.families.names import STACKED_EXPERTS
from hla_jax.layers.model import Model
from sharding import host_channel

FORMATS = "orbax", "safetensors", "peft"
_ERRORS = CheckpointError, CapacityError, ConfigError
_log = logging.getLogger("hla_jax")

OnFirst = Callable[..., Any]
"""Calls a function with the further arguments, in the first process only."""


def save_model(
    origin: Origin, model: Model, path: str | os.PathLike[str], force: bool, format: str = "orbax"
) -> None:
    """Saves the model. Every process calls this; the first writes, and all return or raise alike."""
    if not isinstance(format, str) or (format := format.strip().lower()) not in FORMATS:
        raise ConfigError(f"format must be {', '.join(FORMATS[:-1])} or {FORMATS[-1]}, not {brief(format)}")
    if not isinstance(force, bool | np.bool_ | int):  # a format in its place would replace the folder
        raise ConfigError(f"force must be True or False, not {brief(force)}; a format is given as format=")
    if origin.partial:
        raise ConfigError("a model that was loaded with layers or stream cannot be saved; use `hla convert`")
    target, adapted = destination_at(path, origin.folder, force), adapted_modules(origin.release, model)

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

    adapter = (
        adapter_files(origin.release, adapted, origin.name) if adapted and format != "safetensors" else {}
    )
    contents, files = _snapshot(origin, model, adapted, format)
    total = sum(tensor.size for tensor in contents.tensors.values())
    with contextlib.ExitStack() as held:
        on_first(held.enter_context, target)
        on_first(target.begin, total + sum(map(len, adapter.values())))
        draft = on_first(lambda: target.draft) or Path()  # only the first process has one
        with progress_bar("Saving", total, False if jax.process_index() else None) as advance:
            if format == "orbax":
                _write_pieces(draft, contents, adapter, on_first, advance)
            elif format == "safetensors":
                _write_shards(draft, contents, on_first, advance)
        on_first(write_small_files, draft, files | adapter)
        on_first(target.publish)


def _snapshot(origin: Origin, model: Model, adapted: Adapted, format: str) -> Snapshot:
    if format != "peft":
        return as_held(origin, model) if format == "orbax" else as_released(origin, model, adapted)
    if origin.merged:
        reason = f"the part that changes {origin.merged[0]} was merged into the weights by `load`"
        raise ConfigError(f'the adapter cannot be saved alone: {reason}. Use "orbax" or "safetensors"')
    if not adapted:
        raise ConfigError('the model has no LoRA adapter to save; use format="orbax" or "safetensors"')
    if origin.vectors_crc32 not in (None, vectors_checksum(model)):
        _log.warning(
            'Weights outside the adapter have changed, and format="peft" leaves them out. '
            'To keep them, save as "orbax" or "safetensors" too.'
        )
    layout = origin.release.modules or origin.release.layouts[0]
    has_experts = any(module.slots[0].expert is not None for module, _ in adapted)
    if has_experts and STACKED_EXPERTS.items() <= layout.layer.items():
        _log.warning(
            "`transformers` stacks this model's routed experts, so PEFT will leave out their factors. "
            '`load` reads them; for other programs, save as "safetensors".'
        )
    return Snapshot(Contents({}, None, {}), {})


def _write_pieces(
    draft: Path, contents: Contents, adapter: Mapping[str, bytes], on_first: OnFirst, advance: Advance
) -> None:
    checksums = []
    for number, stacks in enumerate(plan_pieces(contents.tensors.values())):
        checksums.append(on_first(write_piece, draft, number, stacks, [stack.read() for stack in stacks]))
        advance(sum(stack.size for stack in stacks))
    on_first(write_manifest, draft, contents, checksums, adapter)


def _write_shards(draft: Path, contents: Contents, on_first: OnFirst, advance: Advance) -> None:
    """Writes part by part, since every process has to join in reading each."""
    for name, header in contents.headers.items():
        tensors, crc = [contents.tensors[each.name] for each in parse_header(Path(name), header)], 0
        for part in shard_bytes(header, tensors, advance):
            on_first(disk.append, draft / name, part)
            crc = zlib.crc32(part, crc)
        on_first(disk.verify, draft / name, crc)
    if contents.index_file is not None:
        on_first(write_small_files, draft, {contents.index_name: contents.index_file})


def raise_everywhere(error: Exception | None) -> None:
    """Raises the first process's error, if it has one, in every process."""
    if jax.process_count() > 1:
        kind = _ERRORS.index(type(error)) if type(error) in _ERRORS else 0
        first, *_ = host_channel.all_gather(json.dumps(error and [kind, str(error)]).encode())
        if not error and (failure := json.loads(first)):
            error = _ERRORS[failure[0]](failure[1])
    if error:
        raise error
