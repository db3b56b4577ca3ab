"""Applies a PEFT LoRA adapter to a checkpoint: merged into its tensors, or as factors that stay apart."""

import dataclasses
import functools
import logging
import math
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, NoReturn

import numpy as np

from hla_jax.checkpoint.adapter_config import (
    ADAPTER_PICKLE,
    ADAPTER_WEIGHTS,
    MERGE_ADVICE,
    PEFT_PREFIX,
    LoraConfig,
)
from hla_jax.checkpoint.description import TABLES, Found, is_tied, spellings
from hla_jax.checkpoint.lora_modules import Factors, LinearModule, modules_by_name
from hla_jax.checkpoint.quantised import read_box
from hla_jax.checkpoint.regions import Runs
from hla_jax.checkpoint.shards import (
    DTYPES,
    FLOATS,
    Contents,
    StoredTensor,
    header_for,
    index_for,
    parse_header,
    read_header,
)
from hla_jax.checkpoint.subset import uses
from hla_jax.errors import CheckpointError
from hla_jax.families import Release
from hla_jax.families.quantised.scheme import first_tensors
from hla_jax.layers.model import Model
from hla_jax.layers.weights import format_of, named_weights

_FACTOR = re.compile(r"(.+)\.lora_(?:([AB])\.weight|embedding_([AB]))")
_WRAPPER = re.compile(r"\.(?:base_layer|modules_to_save)\.")
_NUMBER = re.compile(r"\d+")
_BLOCK_VALUES = 1 << 20
_OTHER_MODEL_ADVICE = "It may be for another model: see base_model_name_or_path in its adapter_config.json"
_log = logging.getLogger("hla_jax")


@dataclasses.dataclass(frozen=True, slots=True)
class _MergedTensor(StoredTensor):
    """`base + scale * B A`, computed in float64 and held in float32."""

    base: StoredTensor
    factors: Callable[[], Factors]
    transposed: bool  # an embedding's update is stored as that of its transpose

    def read_into(self, target: np.ndarray, runs: Runs | None = None) -> None:
        starts, length = runs or Runs(np.array([0]), target.size)
        self.base.read_into(base := np.empty(target.shape, DTYPES[self.base.dtype]), runs)
        target[...] = base
        a, b, scale = self.factors()
        a, b = a.astype(np.float64), scale * b.astype(np.float64)
        left, right = (a.T, b.T) if self.transposed else (b, a)
        # Every slice is cut from the same blocks of rows, so that a weight has the same bits on any mesh.
        rows, by_run = max(1, _BLOCK_VALUES // self.shape[1]), target.reshape(-1, length)
        size = rows * self.shape[1]
        for block in range(starts[0] // size, -(-(starts[-1] + length) // size)):
            update, low = (left[block * rows :][:rows] @ right).reshape(-1), block * size
            for nth in range(*np.searchsorted(starts, [low - length + 1, low + size])):
                offset = starts[nth] - low
                by_run[nth, max(-offset, 0) : size - offset] += update[max(offset, 0) : offset + length]


class Applied(NamedTuple):
    contents: Contents
    """Merged values are computed as they are read."""
    apart: Sequence[tuple[LinearModule, Factors]] = ()
    """The factors that the loaded model has yet to be given."""
    merged: Sequence[str] = ()
    """The names of the tensors that have changed."""


def merged_tensor(base: StoredTensor, factors: Factors) -> StoredTensor:
    return _merged_tensor(base, lambda: factors, transposed=False)


def _merged_tensor(base: StoredTensor, factors: Callable[[], Factors], transposed: bool) -> StoredTensor:
    size = 4 * math.prod(base.shape)
    return _MergedTensor(base.name, base.shape, "F32", base.file, 0, size, base, factors, transposed)


def apply_adapter(
    contents: Contents,
    folder: Path,
    release: Release,
    lora: LoraConfig,
    named: bool = False,
    keep_apart: bool = False,
) -> Applied:
    """Merges the adapter in `folder`. With `keep_apart`, it merges only what no `LoraWeight` can hold.

    named: whether the caller chose it, so that it may be another model's.
    """
    if not (file := folder / ADAPTER_WEIGHTS).is_file():
        advice = f"{ADAPTER_PICKLE} is not read; save such an adapter again as safetensors"
        raise CheckpointError(f"the adapter's weights, {file}, are absent. {advice}")
    merger = _Merger(
        file, release, contents.tensors, lora, keep_apart, modules_by_name(release) if named else {}
    )
    if not (changed := merger.changed_tensors()):
        return Applied(contents, list(merger.apart.values()))
    tensors = {**contents.tensors, **changed}
    shards = {
        shard: [tensors[each.name] for each in parse_header(folder / shard, header)]
        for shard, header in contents.headers.items()
    }
    shards[max(shards)] += [tensor for name, tensor in changed.items() if name not in contents.tensors]
    index = None if contents.index_file is None else index_for(shards)
    headers = {shard: header_for(held) for shard, held in shards.items()}
    return Applied(Contents(headers, index, tensors), list(merger.apart.values()), sorted(changed))


class _Merger:
    def __init__(
        self,
        file: Path,
        release: Release,
        found: Found,
        lora: LoraConfig,
        keep_apart: bool,
        modules: Mapping[str, LinearModule],
    ) -> None:
        """With `keep_apart`, the adapters of `modules` go to `apart`. The others are merged."""
        self._keep_apart = keep_apart
        self._modules, self.apart = modules, dict[str, tuple[LinearModule, Factors]]()
        self._file, self._release, self._lora, self._is_used = file, release, lora, uses(release)
        self._tied = _tied_pair(release, found)
        self._bases = {**found, **self._tied}

    def changed_tensors(self) -> dict[str, StoredTensor]:
        changed: dict[str, StoredTensor] = {}
        factors: dict[str, dict[str, StoredTensor]] = {}
        if not (tensors := read_header(self._file)[1]):
            self._refuse("it has no tensors")
        for tensor in tensors:
            name = tensor.name.removeprefix(PEFT_PREFIX)
            if not self._is_used(name) or ".original_module." in name:  # not loaded, or replaced
                continue
            if tensor.dtype not in FLOATS:
                self._refuse(f"{tensor.name} is {tensor.dtype}, not {' or '.join(FLOATS)}")
            if factor := _FACTOR.fullmatch(name):
                factors.setdefault(factor[1], {})[factor[2] or factor[3]] = tensor
                continue
            # A whole tensor: one of `modules_to_save`, a trained bias, or the base of an adapted embedding.
            base = self._base(_WRAPPER.sub(".", name), tensor)
            self._require_shape(tensor, base.shape)
            changed[base.name] = dataclasses.replace(tensor, name=base.name)
            if base.name in self._tied and ".base_layer." in name:
                changed = {twin: dataclasses.replace(tensor, name=twin) for twin in self._tied} | changed
        for module, pair in factors.items():
            if self._keep_apart and (linear := self._modules.get(module)):
                if linear.name in self.apart:
                    self._refuse(f"it has {linear.name} twice, under two names")
                self.apart[linear.name] = linear, self._factors(module, pair, linear.shape, False)()
                continue
            base = self._base(f"{module}.weight", first := next(iter(pair.values())))
            transposed = ".lora_embedding_" in first.name
            read = self._factors(module, pair, base.shape, transposed)
            changed[base.name] = _merged_tensor(changed.get(base.name, base), read, transposed)
        self._require_every_layer(factors)
        if not changed and not factors:
            _log.warning("The adapter %s changes nothing: it is for parts that are not loaded.", self._file)
        return self._with_untied_head(changed)

    def _require_every_layer(self, adapted: Collection[str]) -> None:
        """Refuses the adapter of a model that has the same widths, and fewer layers."""
        present = {self._modules[name].name for name in adapted if name in self._modules}
        kinds, pattern = {_NUMBER.sub("", name) for name in present}, self._lora.target_pattern
        for module in self._modules.values():
            if module.name in present or _NUMBER.sub("", module.name) not in kinds:
                continue
            if any(map(module.is_named, self._lora.targets)) or (pattern and pattern.fullmatch(module.name)):
                raise CheckpointError(
                    f"the adapter {self._file} does not fit this model: its target_modules include "
                    f"{module.name}, which has no tensors. If that is meant, set layers_to_transform"
                )

    def _with_untied_head(self, changed: dict[str, StoredTensor]) -> dict[str, StoredTensor]:
        """As in PEFT, a change to one of two tied tensors leaves the other as it was."""
        if not (touched := self._tied.keys() & changed.keys()):
            return changed
        if self._lora.stays_tied and len(touched) == 1:
            self._refuse(f"ensure_weight_tying is true, but of the tied tensors it has only {min(touched)}")
        return self._tied | changed

    def _factors(
        self, module: str, pair: Mapping[str, StoredTensor], shape: tuple[int, ...], transposed: bool
    ) -> Callable[[], Factors]:
        """Checks a module's factors against the shape of its matrix, and returns their reader."""
        if len(pair) != 2:
            self._refuse(f"{module} has only one of lora_A and lora_B")
        if len(shape) != 2:
            self._refuse(f"{module} is not a linear layer or an embedding")
        a, b, rank = pair["A"], pair["B"], self._lora.rank_of(module)
        outputs, inputs = shape[:: -1 if transposed else 1]
        self._require_shape(a, (rank, inputs))
        self._require_shape(b, (outputs, rank))
        return functools.partial(_read_factors, a, b, self._lora.scale_of(module))

    def _base(self, name: str, adapting: StoredTensor) -> StoredTensor:
        stored = (self._bases[each] for each in first_tensors(name) if each in self._bases)
        base = next(stored, None) or self._renamed.get(name)
        if base is None:
            self._refuse(f"{adapting.name} matches no tensor of the model", _OTHER_MODEL_ADVICE)
        if base.dtype not in FLOATS:
            advice = "" if self._keep_apart else ". Without stream, `load` keeps an adapter= apart, exactly"
            self._refuse(f"{base.name} is quantised, so its sum with the adapter would be rounded{advice}")
        return base

    @functools.cached_property
    def _renamed(self) -> dict[str, StoredTensor]:
        """The tensors by their names in other layouts: adapters name modules, not stored tensors."""
        config, renamed = self._release.config, dict[str, StoredTensor]()
        model = Model(dataclasses.replace(config, tied_head=False) if self._tied else config)
        for path, variable in named_weights(model, whole=True):
            known = spellings(self._release, path, format_of(variable).shape)
            if base := next((self._bases[each.name] for each in known if each.name in self._bases), None):
                renamed |= {each.name: base for each in known if each.shape == base.shape}
        return renamed

    def _require_shape(self, tensor: StoredTensor, shape: tuple[float, ...]) -> None:
        if tensor.shape != shape:
            raise CheckpointError(
                f"the adapter {self._file} does not fit this model and its configs: "
                f"{tensor.name} has shape {list(tensor.shape)}, not {list(shape)}"
            )

    def _refuse(self, reason: str, advice: str = MERGE_ADVICE) -> NoReturn:
        raise CheckpointError(f"the adapter {self._file} cannot be applied: {reason}. {advice}")


def _tied_pair(release: Release, found: Found) -> dict[str, StoredTensor]:
    """Returns the embedding and the head, if one stored tensor is both."""
    if not is_tied(release):
        return {}
    shape = release.config.vocab_size, release.config.width
    known = ([each.name for each in spellings(release, path, shape)] for path in TABLES)
    pair = [next((name for name in names if name in found), names[0]) for names in known]
    stored = [found[name] for name in pair if name in found]
    return {name: dataclasses.replace(stored[0], name=name) for name in pair} if len(stored) == 1 else {}


def _read_factors(a: StoredTensor, b: StoredTensor, scale: float) -> Factors:
    return Factors(read_box(a).reshape(a.shape), read_box(b).reshape(b.shape), scale)
