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
from typing import Any, NamedTuple

from hla_jax.analysis.novelty import Novelty, Reading, nearest_reading
from hla_jax.checkpoint.adapter import apply_adapter
from hla_jax.checkpoint.adapter_config import ADAPTER_CONFIG, ADAPTER_WEIGHTS, read_adapter_config
from hla_jax.checkpoint.declaration import Declaration, read_declaration
from hla_jax.checkpoint.description import expected_matrices, tensors_of
from hla_jax.checkpoint.drafts import MTP, OpenDraft
from hla_jax.checkpoint.formats import read_contents, read_model_contents
from hla_jax.checkpoint.orbax.manifest import MANIFEST
from hla_jax.checkpoint.shards import Contents, StoredTensor, file_names, tensor_bytes, weight_map
from hla_jax.checkpoint.source import Source, open_config
from hla_jax.checkpoint.subset import uses
from hla_jax.errors import CheckpointError, ConfigError
from hla_jax.families.layout import Tensor
from hla_jax.families.quantised.modelopt import SETTINGS_FILE
from hla_jax.families.quantised.modelslim import DESCRIPTION
from hla_jax.families.quantised.scheme import is_spare_bias
from hla_jax.files import MAX_TEXT_MIB, decode_text, parse_object, read_json

FILES, INDEX_ALONE, CONFIG_ALONE = "the weights' files", "the index", "the config"
DESCRIPTION_ALONE = "the description"
MERGED, UNCHECKED, REFUSED = "merged", "unchecked", "refused"
_SCALES = ("weight_scale", "_scale_inv")


class Expected(NamedTuple):
    """The tensors that a model uses."""

    tensors: dict[str, Tensor]
    parameters: dict[str, int]
    """What each tensor of a quantised matrix counts: its codes all the matrix's values, and the rest none."""
    schemes: dict[str, int]
    """The number of matrices in each scheme."""


@dataclass(frozen=True)
class Subject:
    name: str
    config: dict[str, Any]
    reading: Reading
    tensors: Mapping[str, Any]  # each has a name, shape and dtype; the dtype is "" if only the name is known
    tensors_from: str
    expected: Expected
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
        """The parameter count. In a tensor that we do not know, a packed byte is two, and a scale none."""
        known = self.expected.parameters
        others = (x for name, x in self.tensors.items() if name not in known and not name.endswith(_SCALES))
        values = sum(known.get(name, 0) for name in self.tensors)
        values += sum(math.prod(each.shape) * (1 + each.name.endswith("_packed")) for each in others)
        return values if self._complete else None

    @property
    def _complete(self) -> bool:
        return bool(self.tensors) and all(each.dtype for each in self.tensors.values())

    def tensor_novelties(self) -> Iterator[Novelty]:
        if self.tensors_from == CONFIG_ALONE:
            return
        found, release = self.tensors, self.reading.release
        expected, is_used = self.expected.tensors, uses(release) if release else bool
        groups = {
            "is new": [
                n for n in found if n not in expected and is_used(n) and not is_spare_bias(n, expected)
            ],
            "is missing": [name for name in expected if name not in found],
            "has another shape": [
                name
                for name, wanted in expected.items()
                if name in found and found[name].dtype and not wanted.has_shape(found[name].shape)
            ],
        }
        for reason, names in groups.items():
            for pattern, members in by_pattern(names).items():
                shape = dtype_and_shape(found.get(members[0]) or expected[members[0]])
                yield Novelty("tensor", pattern, f"{len(members):,} {shape}".strip(), reason)


def read_subject(source: str | os.PathLike[str], quantization: str | None = None) -> Subject:
    """With `quantization`, the name of a recipe, it lists the tensors that the model would then have."""
    with open_config(source) as (file, opened):
        declaration, name = read_declaration(file, quantization), str(source)
        if opened := None if declaration.preset else opened:
            opened.fetch_index()
    reading, index = _reading(declaration), _index_in(file.parent) if opened else None
    if opened and _has_weights(file.parent, index):
        release = reading.release
        contents = read_model_contents(file.parent, release, None) if release else read_contents(file.parent)
        subject = Subject(
            name, declaration.config, reading, contents.tensors, FILES, _expected(reading, contents.tensors)
        )
        return _with_adapter(subject, opened, contents)
    subject = _without_weights(name, declaration.config, reading, index)
    return _with_adapter(subject, opened, None) if opened else subject


def draft_subject(target: Subject, draft: OpenDraft) -> Subject:
    """Lists the tensors that a draft model may use. Those of an MTP layer are among the target's."""
    release, source = draft
    reading, is_used = Reading(release.family, release, True, []), uses(release)
    found, origin = (target.tensors, target.tensors_from) if release.family == MTP else ({}, CONFIG_ALONE)
    if source:
        source.fetch_index()
        if _has_weights(source.folder, index := _index_in(source.folder)):
            found, origin = read_model_contents(source.folder, release, None).tensors, FILES
        elif index:
            found, origin = index["weight_map"], INDEX_ALONE
    if origin == CONFIG_ALONE:
        return _without_weights(target.name, {}, reading, None)
    own = {name: x if origin == FILES else Tensor(name, (), "") for name, x in found.items() if is_used(name)}
    expected = _expected(reading, own)
    tensors = own if origin == FILES else {name: expected.tensors.get(name, x) for name, x in own.items()}
    return Subject(target.name, {}, reading, tensors, origin, expected)


def _reading(declaration: Declaration) -> Reading:
    reading = nearest_reading(declaration.config, declaration.file)
    try:
        return reading._replace(release=reading.release and declaration.applied_to(reading.release))
    except ConfigError as error:
        file = SETTINGS_FILE if declaration.description is None else DESCRIPTION
        refusal = Novelty("config", file, "", str(error).partition(f"{file}: ")[2])
        return Reading(reading.family, None, False, [*reading.novelties, refusal])


def _expected(reading: Reading, found: Mapping[str, Any] | None) -> Expected:
    tensors, parameters, schemes = {}, {}, collections.Counter[str]()
    matrices = expected_matrices(reading.release, found) if reading.release else {}
    for stored in matrices.values():
        for nth, tensor in enumerate(tensors_of(stored, found)):
            tensors[tensor.name] = tensor
            if stored.scheme:
                parameters[tensor.name] = 0 if nth else math.prod(stored.piece.tensor.shape)
        if stored.scheme:
            schemes[stored.scheme.title] += 1
    return Expected(tensors, parameters, dict(schemes.most_common()))


def _has_weights(folder: Path, index: dict[str, Any] | None) -> bool:
    """Whether the files outrank the index. If it does not list them all, it may be from an earlier save."""
    listed = {folder / each for each in set(index["weight_map"].values())} if index else set()
    is_whole = bool(listed) and all(each.exists() for each in listed)
    return (
        is_whole
        or bool(set(folder.glob(file_names(folder).any_shard)) - listed)
        or (folder / MANIFEST).exists()
    )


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
        merged = apply_adapter(contents, folder, release, lora).contents.tensors
        return replace(subject, tensors=merged, expected=_expected(subject.reading, merged), adapter=MERGED)
    except (CheckpointError, ConfigError) as error:
        return replace(
            subject, adapter=REFUSED, adapter_novelties=(Novelty("adapter", file, "", str(error)),)
        )


def _without_weights(
    name: str, config: dict[str, Any], reading: Reading, index: dict[str, Any] | None
) -> Subject:
    recipe = reading.release and reading.release.recipe
    if not (names := (index and index["weight_map"]) or (recipe and recipe.tensor_names)):
        expected = _expected(reading, None)
        return Subject(name, config, reading, expected.tensors, CONFIG_ALONE, expected)
    named = {each: Tensor(each, (), "") for each in names}
    expected = _expected(reading, named)
    tensors = {each: expected.tensors.get(each, unknown) for each, unknown in named.items()}
    if not (index and index["weight_map"]):
        return Subject(name, config, reading, tensors, DESCRIPTION_ALONE, expected)
    stated = dict(index["metadata"]).get("total_size") if isinstance(index.get("metadata"), dict) else None
    stated = stated if isinstance(stated, int) else None
    return Subject(name, config, reading, tensors, INDEX_ALONE, expected, stated)


def by_pattern(names: Iterable[str]) -> dict[str, list[str]]:
    """Groups tensor names by pattern, with * for the numbers of layers and experts."""
    groups = collections.defaultdict(list)
    for name in names:
        groups[re.sub(r"(?<=[a-z]s\.)\d+(?=\.)", "*", name)].append(name)
    return dict(groups)


def dtype_and_shape(tensor: Any) -> str:
    return f"{tensor.dtype} {list(tensor.shape)}" if tensor.dtype else ""


def _index_in(folder: Path) -> dict[str, Any] | None:
    name = file_names(folder).index_file
    if (path := folder / name).exists():
        index = read_json(path)
    elif (path := folder / f"{name}.gz").exists():
        try:
            with gzip.open(path) as file:
                index = parse_object(decode_text(file.read(MAX_TEXT_MIB << 20), path, CheckpointError), path)
        except (OSError, EOFError, zlib.error) as cause:
            raise CheckpointError(f"cannot read {path}: {cause}") from None
    else:
        return None
    weight_map(index, path)
    return index
