"""ModelSlim's AscendV1 format, which vllm-ascend reads. A description gives each tensor a label."""

import dataclasses
import functools
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NoReturn

from hla_jax.errors import CheckpointError, ConfigError
from hla_jax.families.fields import Fields
from hla_jax.families.layout import Layout, Tensor
from hla_jax.families.quantised.modelslim_schemes import LABELS, scheme_for
from hla_jax.families.quantised.recipe import Recipe
from hla_jax.families.quantised.scheme import Found, Scheme

DESCRIPTION, FLOAT = "quant_model_description.json", "FLOAT"
_CACHE_LABELS = "C8", "FAQUANT"  # scales for a quantised KV cache, which a cache of floats does not need
_CACHE_SCALES = r".*\.(kv_cache_(scale|offset)|(fa_[qkv]|indexer_[qk])\.(scale|offset))$"
_DRAFT_ROTATION = r"rot\.weight$"  # turns the last state back for GLM's MTP layer, which is then refused
_SETTINGS = "version", "model_quant_type", "group_size", "metadata", "optional", "is_rot_used", "quant_method"
_CACHE_SETTINGS = "fa_quant_type", "kv_cache_type", "kv_quant_type", "indexer_quant_type"
_ONLINE = re.compile(r"\.(heads_rotation|kronecker_rotation_\w+|(left|right)_trans)$")


@dataclass(frozen=True, eq=False)
class Description(Recipe):
    labels: Mapping[str, str]
    group: int | None
    """The size of the groups of those integer matrices that have any."""
    unused: tuple[str, ...] = ()
    rotated: bool = False

    @property
    def tensor_names(self) -> Mapping[str, str]:
        return self.labels

    def announced(self, path: str, matrix: Tensor) -> Scheme | None:
        return self.scheme_of(path, matrix, None)

    def scheme_of(self, path: str, matrix: Tensor, found: Found | None) -> Scheme | None:
        """Goes by the label. Only the tensors' shapes tell whether it has groups, and is packed."""
        if (label := self.labels.get(matrix.name, FLOAT)) not in LABELS:
            return None
        codes, scale = ((found or {}).get(matrix.name + suffix) for suffix in ("", "_scale"))
        two_scales = f"{matrix.name}_scale_second" in self.labels
        if scale and scale.dtype:
            has_groups = two_scales or (len(scale.shape) > 1 and scale.shape[-1] > 1)
        else:
            has_groups = two_scales or label in ("W8A16", "W4A4_DYNAMIC")
        unpacked = two_scales and codes is not None and codes.shape == matrix.shape
        return scheme_for(label, matrix.name, self.group if has_groups else None, two_scales, unpacked)


def read_description(description: Mapping[str, Any], file: str) -> Description:
    def refuse(key: str, reason: str) -> NoReturn:
        raise ConfigError(f"{file}: {key} is {json.dumps(description[key])[:120]}, but {reason}")

    labels, cache_scales = {}, []
    for name, value in description.items():
        if _is_setting(name) or value is None or value is False:
            continue
        if "." not in name and not isinstance(value, str):
            refuse(name, "hla-jax does not implement that setting")
        label = _label(value) if isinstance(value, str) else ""
        if label in _CACHE_LABELS:
            cache_scales += [] if re.match(_CACHE_SCALES, name) else [f"{re.escape(name)}$"]
        elif label != FLOAT and label not in LABELS:
            refuse(name, f"hla-jax implements only the labels {', '.join([FLOAT, *LABELS])}")
        elif label == FLOAT and _ONLINE.search(name):
            refuse(name, "hla-jax does not implement online rotations")
        labels[name] = label
    if not labels:
        raise CheckpointError(f"{file} labels no tensor; it must have an entry for each")
    if description.get("metadata"):
        refuse("metadata", "hla-jax does not implement what it declares, such as online rotations")
    settings = Fields({key: description.get(key) for key in ("group_size", "optional")}, file)
    group = settings.integer("group_size", 0, least=-1)
    rotated = "global_rotation" in settings.section("optional").section("quarot").section("rotation_map")
    unused = _CACHE_SCALES, _DRAFT_ROTATION, *cache_scales
    return Description(labels, group if group > 0 else None, unused, rotated)


def new_description(labels: Mapping[str, str]) -> dict[str, Any]:
    """Returns the description of tensors with these labels, whose matrices have no groups."""
    # As in ModelSlim's own files, a model that also has W8A8_DYNAMIC is named after that.
    whole = max(set(labels.values()), key=[FLOAT, "W4A8_DYNAMIC", "W8A8_DYNAMIC"].index)
    return {
        **labels,
        "version": "1.0.0",
        "model_quant_type": whole,
        "group_size": 0,
        "metadata": {},
        "optional": {},
    }


def relabelled(description: Mapping[str, Any], dtypes: Mapping[str, str]) -> dict[str, Any]:
    """Returns the description of a saved model's tensors, in which a decoded matrix has become floats."""
    labels = {
        name: FLOAT if name.endswith(".weight") and dtype == "F32" else description.get(name, FLOAT)
        for name, dtype in dtypes.items()
    }
    return labels | {key: value for key, value in description.items() if _is_setting(key)}


def with_model_floats(layout: Layout) -> Layout:
    """ModelSlim loads a model in its own dtype, so only bare parameters, such as `A_log`, stay float32."""
    return dataclasses.replace(layout, float32=tuple(end for end in layout.float32 if ".weight" not in end))


def _is_setting(key: str) -> bool:
    return key in _SETTINGS or key in _CACHE_SETTINGS or key.endswith(".quant_type")


@functools.lru_cache(maxsize=64)  # so that a million equal labels are one string
def _label(text: str) -> str:
    return text.strip().upper()
