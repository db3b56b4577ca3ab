"""Lists the tensors and files that a saved model has, in each format."""

import functools
import json
import logging
import math
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from hla_jax.checkpoint.declaration import declaring_float32, unquantised
from hla_jax.checkpoint.description import StoredPiece, describe_module, describe_storage
from hla_jax.checkpoint.live import live_tensors
from hla_jax.checkpoint.lora_modules import Adapted, Factors
from hla_jax.checkpoint.merging import Update, merged_tensor
from hla_jax.checkpoint.origin import Origin
from hla_jax.checkpoint.shards import Contents, StoredTensor, header_for, index_for, tensors_in
from hla_jax.errors import CheckpointError
from hla_jax.families.layout import Tensor
from hla_jax.families.quantised.modelopt import SETTINGS_FILE
from hla_jax.families.quantised.modelslim import DESCRIPTION, relabelled
from hla_jax.families.quantised.scheme import first_tensors
from hla_jax.families.release import Release
from hla_jax.files import decode_text, parse_object
from hla_jax.layers.model import Model
from hla_jax.layers.quantised import QuantisedWeight

_Stored = Mapping[str, tuple[Any, list[StoredPiece]]]  # each weight and its pieces, by path
_log = logging.getLogger("hla_jax")


class Snapshot(NamedTuple):
    contents: Contents
    """Its tensors are read from the devices only as they are written."""
    files: dict[str, bytes]


def as_held(origin: Origin, model: Model) -> Snapshot:
    """Returns the weights in the formats in which the model holds them, without any adapter."""
    loaded = tensors_in(Path(), origin.headers)
    return _snapshot(origin, loaded, _live_tensors(origin, model, loaded))


def as_released(origin: Origin, model: Model, adapted: Adapted) -> Snapshot:
    """Returns a checkpoint for other programs, with the adapter merged in float32."""
    loaded = tensors_in(Path(), origin.headers)
    weights = {
        prefix + path: (weight, list(pieces))
        for prefix, release, _ in _modules(origin, model)
        for path, weight, pieces in describe_storage(release, describe_module(release, loaded), loaded)
    }
    merged = {slot.path for module, _ in adapted for slot in module.slots}
    decoded = _decoded(weights, merged, mixes_formats=DESCRIPTION in origin.files)
    tensors = _live_tensors(origin, model, loaded, decoded)
    for name, updates in _updates(weights, adapted).items():
        tensors[name] = merged_tensor(tensors[name], updates)
    contents, files = _snapshot(origin, loaded, tensors)

    config = before = _json(files, "config.json")
    if decoded and DESCRIPTION not in files:
        config, files = unquantised(config), {name: x for name, x in files.items() if name != SETTINGS_FILE}
    # `transformers` would round the weights to the dtype that the config declares.
    if any(_needs_float32(tensor, loaded.get(name)) for name, tensor in tensors.items()):
        config = declaring_float32(config)
    changed = {} if config == before else {"config.json": json.dumps(config, indent=2).encode()}
    return Snapshot(contents, files | changed)


def _modules(origin: Origin, model: Model) -> list[tuple[str, Release, Any]]:
    """Lists the modules that are saved, each with a prefix that keeps its weights' paths apart."""
    return [("", origin.release, model), *([("mtp.", *origin.mtp)] if origin.mtp else [])]


def _live_tensors(
    origin: Origin, model: Model, loaded: Mapping[str, StoredTensor], decoded: Collection[str] = ()
) -> dict[str, StoredTensor]:
    tensors: dict[str, StoredTensor] = {}
    for prefix, release, module in _modules(origin, model):
        own = {path.removeprefix(prefix) for path in decoded if path.startswith(prefix)}
        tensors |= live_tensors(release, module, loaded, origin.calibration, own)
    return tensors


def _updates(weights: _Stored, adapted: Adapted) -> dict[str, list[Update]]:
    """Returns the adapter's updates by the name of the tensor that they change."""
    updates: dict[str, list[Update]] = {}
    for module, factors in adapted:
        (path, _, _, expert), start = module.slots[0], 0
        piece = (pieces := weights[path][1])[0].piece
        if expert is not None:  # the stack has a piece for each expert, or is one piece
            piece = pieces[expert].piece if piece.place else piece
            start = (piece.start or 0) + (0 if piece.place else expert * math.prod(module.shape))
            if piece.view:
                raise CheckpointError(f'{piece.tensor.name} cannot take its adapter; use format="orbax"')
        updates.setdefault(piece.tensor.name, []).append(
            Update(functools.partial(Factors, *factors), start=start)
        )
    return updates


def _decoded(weights: _Stored, merged: Collection[str], mixes_formats: bool) -> set[str]:
    """Chooses the quantised weights to write as floats.

    Other programs go by the config, so one such weight makes it all of them, unless each tensor is labelled.
    """
    quantised = {path for path, (_, stored) in weights.items() if stored[0].scheme}
    floats = {
        path for path in quantised if path in merged or not isinstance(weights[path][0], QuantisedWeight)
    }
    if not floats or mixes_formats:
        return floats
    name = weights[min(floats)][1][0].piece.tensor.name
    _log.warning("%s cannot be written packed, so all quantised matrices are written in float32.", name)
    return quantised


def _needs_float32(tensor: StoredTensor, loaded: StoredTensor | None) -> bool:
    is_matrix = len(tensor.shape) == 2 and tensor.name.endswith(".weight")
    is_widened = loaded is None or loaded.dtype != "F32"
    return (
        tensor.dtype == "F32" and "scale" not in tensor.name.rpartition(".")[2] and (is_matrix or is_widened)
    )


def _snapshot(origin: Origin, loaded: Mapping[str, StoredTensor], live: dict[str, StoredTensor]) -> Snapshot:
    """Assigns tensors to their original shards. The headers are reused if no dtype has changed."""
    if all(name in live and live[name].dtype == tensor.dtype for name, tensor in loaded.items()):
        return Snapshot(Contents(origin.headers, origin.index_file, live), origin.files)
    shards: dict[str, list[Tensor]] = {}
    for name, tensor in live.items():
        file = next(loaded[each] for each in first_tensors(name) if each in loaded).file.as_posix()
        shards.setdefault(file, []).append(Tensor(name, tensor.shape, tensor.dtype))
    index = None if origin.index_file is None else index_for(shards)
    contents = Contents({file: header_for(tensors) for file, tensors in shards.items()}, index, live)
    if DESCRIPTION not in origin.files:
        return Snapshot(contents, origin.files)
    labels = relabelled(_json(origin.files, DESCRIPTION), {name: x.dtype for name, x in live.items()})
    return Snapshot(contents, origin.files | {DESCRIPTION: json.dumps(labels, indent=2).encode()})


def _json(files: Mapping[str, bytes], name: str) -> dict[str, Any]:
    return parse_object(decode_text(files[name], name, CheckpointError), name)
