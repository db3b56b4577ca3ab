"""Reads a model's config and its list of tensors from the files available, without the weights."""

import collections
import gzip
import math
import os
import re
import zlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from hla_jax.analysis.novelty import Novelty, Reading, nearest_reading
from hla_jax.checkpoint.adapter import merge_adapter
from hla_jax.checkpoint.adapter_config import ADAPTER_CONFIG, ADAPTER_WEIGHTS, read_adapter_config
from hla_jax.checkpoint.description import expected_tensors
from hla_jax.checkpoint.formats import read_contents, read_model_contents
from hla_jax.checkpoint.listing import ANY_SHARD
from hla_jax.checkpoint.orbax.manifest import MANIFEST
from hla_jax.checkpoint.shards import FP8, INDEX, Contents, StoredTensor, tensor_bytes, weight_map
from hla_jax.checkpoint.source import Source, open_config
from hla_jax.checkpoint.subset import uses
from hla_jax.errors import CheckpointError, ConfigError
from hla_jax.families.layout import Tensor
from hla_jax.files import MAX_TEXT_MIB, decode_text, parse_object, read_json

FILES, INDEX_ALONE, CONFIG_ALONE = "the weights' files", "the index", "the config"
MERGED, UNCHECKED, REFUSED = "merged", "unchecked", "refused"
_SCALES = ("weight_scale", "_scale_inv")


@dataclass(frozen=True)
class Subject:
    name: str
    config: dict[str, Any]
    reading: Reading
    tensors: Mapping[str, Any]  # each has a name, shape and dtype; the dtype is "" if only the name is known
    tensors_from: str
    stated_bytes: int | None = None
    adapter: str | None = None  # MERGED, UNCHECKED or REFUSED; only a merged one shows in `tensors`
    adapter_novelties: tuple[Novelty, ...] = ()

    @property
    def bytes(self) -> int | None:
        if self.stated_bytes or not self._complete:
            return self.stated_bytes
        return sum(x.size if isinstance(x, StoredTensor) else tensor_bytes(x) for x in self.tensors.values())

    @property
    def parameters(self) -> int | None:
        """The parameter count. A packed byte counts as two, and scales do not count."""
        counted = (each for each in self.tensors.values() if not each.name.endswith(_SCALES))
        values = sum(math.prod(each.shape) * (1 + each.name.endswith("_packed")) for each in counted)
        return values if self._complete else None

    @property
    def _complete(self) -> bool:
        return bool(self.tensors) and all(each.dtype for each in self.tensors.values())

    def tensor_novelties(self) -> Iterator[Novelty]:
        if self.tensors_from == CONFIG_ALONE:
            return
        found, release = self.tensors, self.reading.release
        expected, is_used = (expected_tensors(release, found), uses(release)) if release else ({}, bool)
        groups = {
            "is new": [n for n in found if n.removesuffix("_scale_inv") not in expected and is_used(n)],
            "is missing": [name for name in expected if name not in found],
            "has another shape": [
                name
                for name, wanted in expected.items()
                if name in found and found[name].dtype and not _fits(wanted, found[name].shape)
            ],
        }
        for reason, names in groups.items():
            for pattern, members in by_pattern(names).items():
                shape = dtype_and_shape(found.get(members[0]) or expected[members[0]])
                yield Novelty("tensor", pattern, f"{len(members):,} {shape}".strip(), reason)


def read_subject(source: str | os.PathLike[str]) -> Subject:
    with open_config(source) as (file, opened):
        reading, name = nearest_reading(config := read_json(file), str(file)), str(source)
        if opened:
            opened.fetch_index()
    index = _index_in(file.parent) if opened else None
    if opened and _has_weights(file.parent, index):
        release = reading.release
        contents = read_model_contents(file.parent, release, None) if release else read_contents(file.parent)
        return _with_adapter(Subject(name, config, reading, contents.tensors, FILES), opened, contents)
    subject = _without_weights(name, config, reading, index)
    return _with_adapter(subject, opened, None) if opened else subject


def _has_weights(folder: Path, index: dict[str, Any] | None) -> bool:
    """Whether the files outrank the index. If it does not list them all, it may be from an earlier save."""
    listed = {folder / each for each in set(index["weight_map"].values())} if index else set()
    is_whole = bool(listed) and all(each.exists() for each in listed)
    return is_whole or bool(set(folder.glob(ANY_SHARD)) - listed) or (folder / MANIFEST).exists()


def _with_adapter(subject: Subject, source: Source, contents: Contents | None) -> Subject:
    """Checks any adapter as `load` does, as far as the files at hand allow."""
    folder, release, file = source.folder, subject.reading.release, ADAPTER_CONFIG
    try:
        if not (lora := read_adapter_config(folder)):
            return subject
        file = ADAPTER_WEIGHTS
        is_unfetched = source.hub_id and not (folder / file).exists()
        if not (contents and release and subject.reading.loads) or is_unfetched:
            return replace(subject, adapter=UNCHECKED)
        return replace(
            subject, tensors=merge_adapter(contents, folder, release, lora).tensors, adapter=MERGED
        )
    except (CheckpointError, ConfigError) as error:
        return replace(
            subject, adapter=REFUSED, adapter_novelties=(Novelty("adapter", file, "", str(error)),)
        )


def _without_weights(
    name: str, config: dict[str, Any], reading: Reading, index: dict[str, Any] | None
) -> Subject:
    release = reading.release
    if not index or not (shards := index["weight_map"]):
        return Subject(name, config, reading, expected_tensors(release) if release else {}, CONFIG_ALONE)
    named: dict[str, Any] = {n: Tensor(n, (), FP8 if f"{n}_scale_inv" in shards else "") for n in shards}
    expected = expected_tensors(release, named) if release else {}
    tensors = {each: expected.get(each) or Tensor(each, (), "") for each in shards}
    stated = dict(index["metadata"]).get("total_size") if isinstance(index.get("metadata"), dict) else None
    return Subject(name, config, reading, tensors, INDEX_ALONE, stated if isinstance(stated, int) else None)


def by_pattern(names: Iterable[str]) -> dict[str, list[str]]:
    """Groups tensor names by pattern, with * for the numbers of layers and experts."""
    groups = collections.defaultdict(list)
    for name in names:
        groups[re.sub(r"(?<=[a-z]s\.)\d+(?=\.)", "*", name)].append(name)
    return dict(groups)


def dtype_and_shape(tensor: Any) -> str:
    return f"{tensor.dtype} {list(tensor.shape)}" if tensor.dtype else ""


def _fits(wanted: Tensor, shape: tuple[int, ...]) -> bool:
    return shape == wanted.shape or bool(wanted.other_shapes and wanted.other_shapes(shape))


def _index_in(folder: Path) -> dict[str, Any] | None:
    if (path := folder / INDEX).exists():
        index = read_json(path)
    elif (path := folder / f"{INDEX}.gz").exists():
        try:
            with gzip.open(path) as file:
                index = parse_object(decode_text(file.read(MAX_TEXT_MIB << 20), path, CheckpointError), path)
        except (OSError, EOFError, zlib.error) as cause:
            raise CheckpointError(f"cannot read {path}: {cause}") from None
    else:
        return None
    weight_map(index, path)
    return index
