"""Applies a PEFT LoRA adapter to a checkpoint: merged into its tensors, or as factors that stay apart."""

import dataclasses
import functools
import logging
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, NoReturn

from hla_jax.checkpoint.adapter_config import (
    ADAPTER_PICKLE,
    ADAPTER_WEIGHTS,
    MERGE_ADVICE,
    PEFT_PREFIX,
    LoraConfig,
)
from hla_jax.checkpoint.description import TABLES, Found, is_tied, spellings
from hla_jax.checkpoint.lora_modules import Adapted, Factors, LinearModule, expert_modules, linear_modules
from hla_jax.checkpoint.merging import Update, merged_tensor
from hla_jax.checkpoint.quantised import read_box
from hla_jax.checkpoint.shards import (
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
_OTHER_MODEL_ADVICE = "It may be for another model: see base_model_name_or_path in its adapter_config.json"
_log = logging.getLogger("hla_jax")


class Applied(NamedTuple):
    contents: Contents
    """Merged values are computed as they are read."""
    apart: Adapted = ()
    """The factors that the loaded model has yet to be given."""
    merged: Sequence[str] = ()
    """The names of the tensors that have changed."""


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
    merger = _Merger(file, release, contents.tensors, lora, keep_apart, named)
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
        named: bool,
    ) -> None:
        """With `keep_apart`, a `named` adapter's modules go to `apart`. The others are merged."""
        self._keep_apart, self._named = keep_apart, named
        self.apart: dict[str, tuple[LinearModule, Factors]] = {}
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
        modules = self._modules_for(factors)
        for module, pair in factors.items():
            if self._keep_apart and (linear := modules.get(module)):
                if linear.name in self.apart:
                    self._refuse(f"it has {linear.name} twice, under two names")
                self.apart[linear.name] = linear, self._factors(module, pair, linear.shape, False)()
                continue
            base = self._base(f"{module}.weight", first := next(iter(pair.values())), module in modules)
            transposed = ".lora_embedding_" in first.name
            read = self._factors(module, pair, base.shape, transposed)
            changed[base.name] = merged_tensor(changed.get(base.name, base), [Update(read, transposed)])
        self._require_every_layer(modules, factors)
        if not changed and not factors:
            _log.warning("The adapter %s changes nothing: it is for parts that are not loaded.", self._file)
        return self._with_untied_head(changed)

    def _modules_for(self, adapted: Collection[str]) -> dict[str, LinearModule]:
        """Returns the modules by all their names. The experts are many, so they are listed only if needed."""
        if not self._named:
            return {}
        modules = {name: module for module in linear_modules(self._release) for name in module.names}
        experts = expert_modules(self._release) if set(adapted) - modules.keys() else ()
        return modules | {name: module for module in experts for name in module.names}

    def _require_every_layer(self, modules: Mapping[str, LinearModule], adapted: Collection[str]) -> None:
        """Refuses the adapter of a model that has the same widths, and fewer layers."""
        present = {modules[name].name: modules[name].slots[0].path for name in adapted if name in modules}
        kinds, pattern = {_NUMBER.sub("", name) for name in present}, self._lora.target_pattern
        targets, paths = {target.lower() for target in self._lora.targets}, set(present.values())
        absent = [
            module
            for module in modules.values()
            if module.name not in present
            and _NUMBER.sub("", module.name) in kinds
            and (module.targets & targets or (pattern and pattern.fullmatch(module.name)))
        ]
        if lacking := next((module for module in absent if module.slots[0].path not in paths), None):
            raise CheckpointError(
                f"the adapter {self._file} does not fit this model: its target_modules include "
                f"{lacking.name}, which has no tensors. If that is meant, set layers_to_transform"
            )
        if absent:
            _log.warning(
                "The adapter %s leaves out some experts that it targets, such as %s.",
                self._file,
                absent[0].name,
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

    def _base(self, name: str, adapting: StoredTensor, is_module: bool = False) -> StoredTensor:
        stored = (self._bases[each] for each in first_tensors(name) if each in self._bases)
        base = next(stored, None) or self._renamed.get(name)
        if base is None and is_module:
            self._refuse(f"{name} is stored in a stack of experts", "Load it without stream")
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
