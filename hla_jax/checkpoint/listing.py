"""Decides which safetensors files in a folder are the checkpoint. Earlier saves leave others behind."""

import logging
import os
import re
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

import numpy as np

from hla_jax.checkpoint.disk import read_bytes
from hla_jax.checkpoint.orbax.pieces import split_rows
from hla_jax.checkpoint.shards import (
    Contents,
    StoredTensor,
    add_tensors,
    escapes_folder,
    file_names,
    index_for,
    parse_header,
    read_header,
    weight_map,
)
from hla_jax.errors import CheckpointError
from hla_jax.files import read_json

NameTest = Callable[[str], bool]
_STALE_INDEX = "If {} is left from an earlier save, delete it"
_log = logging.getLogger("hla_jax")


class NoWeightsError(CheckpointError):
    """A folder has no weights in a format that we read."""


def read_index(folder: Path) -> dict[str, str] | None:
    """Maps tensor names to files, if the folder has an index."""
    if not os.path.lexists(index := folder / file_names(folder).index_file):
        return None
    places = weight_map(read_json(index), index)
    for file in set(places.values()):
        if escapes_folder(file):
            raise CheckpointError(f"{index} points outside its folder, at {file!r}")
    return places


def filter_index(places: dict[str, str], wanted: NameTest | None) -> dict[str, str]:
    """Keeps the index entries of the shards that hold a `wanted` tensor, or of all shards for None."""
    files = {file for name, file in places.items() if not wanted or wanted(name)}
    return {name: file for name, file in places.items() if file in files}


def read_shards(folder: Path, wanted: NameTest | None = None, needed: NameTest = bool) -> Contents:
    """Lists a checkpoint's tensors, and checks that its shards are complete.

    Shards with no `wanted` tensor may be absent, and the index may list absent tensors that are not `needed`.
    """
    if (whole := read_index(folder)) is None:
        return _without_index(folder)
    names = file_names(folder)
    places, single, index = filter_index(whole, wanted), folder / names.single, names.index_file
    files, listed = ({folder / file for file in set(each.values())} for each in (places, whole))
    if absent := sorted(file for file in files if not file.is_file()):
        if single.is_file():
            _log.warning("%s is ignored, since %s is absent. Loading %s.", index, absent[0].name, single)
            return _without_index(folder)
        advice = f". {_STALE_INDEX.format(index)}" if set(folder.glob(names.any_shard)) - listed else ""
        raise CheckpointError(f"the shard {absent[0]} is absent{advice}")
    if not files:
        return _without_index(folder)
    headers, _, found = _read_files(folder, files)
    if single.is_file() and single not in listed and not _holds_same(single, found):
        raise CheckpointError(
            f"{folder} has two different sets of weights: {names.single}, and the shards in {index}. "
            "One is left from an earlier save: delete either that file or the index"
        )
    if found.keys() == places.keys():
        return Contents(headers, read_bytes(folder / index), found)
    for name in places:
        if name not in found and needed(name) and listed != {single}:
            raise CheckpointError(
                f"{name} is missing from {folder / places[name]}, where {index} puts it. "
                + _STALE_INDEX.format(index)
            )
    # As in `transformers`, the shards' own lists of tensors count.
    shards = {name: parse_header(folder / name, header) for name, header in headers.items()}
    return Contents(headers, index_for(shards), found)


def _without_index(folder: Path) -> Contents:
    """Beside model.safetensors, numbered shards and other copies of its tensors are from other saves."""
    names = file_names(folder)
    files = set(folder.glob(names.any_shard))
    if (single := folder / names.single) in files and len(files) > 1:
        held = _tensors_of(single).keys()
        others = (file for file in files - {single} if not re.search(r"-\d+-of-\d+", file.name))
        files = {single, *(file for file in others if held.isdisjoint(_tensors_of(file)))}
    if not files:
        unread = [*folder.glob("pytorch_model*.bin"), *folder.glob("consolidated*")]
        advice = f". {min(unread).name} is not read; save the model again with transformers" if unread else ""
        raise NoWeightsError(
            f"{folder} has no weights: neither {names.single} nor an {names.index_file} that lists any"
            + advice
        )
    return _read_files(folder, files)


def _read_files(folder: Path, files: Iterable[Path]) -> Contents:
    headers: dict[str, bytes] = {}
    found: dict[str, StoredTensor] = {}
    for file in sorted(files):
        headers[file.relative_to(folder).as_posix()], tensors = read_header(file)
        add_tensors(found, tensors)
    return Contents(headers, None, found)


def _tensors_of(file: Path) -> dict[str, StoredTensor]:
    return {tensor.name: tensor for tensor in read_header(file)[1]}


def _holds_same(file: Path, tensors: Mapping[str, StoredTensor]) -> bool:
    """Whether the file holds these tensors, bit for bit. It stops at the first difference."""
    held = _tensors_of(file)

    def is_same(ours: StoredTensor, theirs: StoredTensor | None) -> bool:
        return (
            theirs is not None
            and (ours.shape, ours.dtype, ours.size) == (theirs.shape, theirs.dtype, theirs.size)
            and all(
                np.array_equal(one.read().view(np.uint8), other.read().view(np.uint8))
                for one, other in zip(split_rows(ours), split_rows(theirs), strict=True)
            )
        )

    return all(is_same(tensor, held.get(name)) for name, tensor in tensors.items())
