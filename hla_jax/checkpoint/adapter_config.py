"""Reads a PEFT adapter's config, and refuses an adapter that cannot be merged exactly."""

import contextlib
import logging
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

from hla_jax.errors import CheckpointError, ConfigError, brief, is_number
from hla_jax.families import Fields
from hla_jax.files import read_json

ADAPTER_CONFIG, ADAPTER_WEIGHTS, ADAPTER_PICKLE = (
    "adapter_config.json",
    "adapter_model.safetensors",
    "adapter_model.bin",
)
PEFT_PREFIX = "base_model.model."
MERGE_ADVICE = "Merge the adapter with PEFT's merge_and_unload, and load the saved result"
_READ = "peft_type r lora_alpha use_rslora rank_pattern alpha_pattern init_lora_weights ensure_weight_tying"
# These concern training, or only say which tensors the adapter's file has.
_HARMLESS = """
task_type auto_mapping peft_version base_model_name_or_path revision inference_mode runtime_config
target_modules exclude_modules layers_to_transform layers_pattern modules_to_save bias fan_in_fan_out
lora_dropout megatron_core megatron_config qalora_group_size eva_config loftq_config
lora_dtype lorap_lr_ratio lorap_emb_lr
"""
# Others, such as PiSSA and LoftQ, change the base weights before the adapter is added.
_PLAIN_INITS = True, False, "gaussian", "eva", "orthogonal", "mica"
_log = logging.getLogger("hla_jax")


@dataclass(frozen=True)
class LoraConfig:
    rank: int
    alpha: float
    rslora: bool
    rank_pattern: Mapping[str, float]
    alpha_pattern: Mapping[str, float]
    stays_tied: bool
    """Whether a tied head follows the adapted embedding: PEFT's `ensure_weight_tying`."""
    targets: Sequence[str] = ()
    """The entries of `target_modules`, if they are names that hold for every layer."""
    target_pattern: re.Pattern[str] | None = None
    """`target_modules`, if it is a regular expression for modules' whole names."""

    def rank_of(self, module: str) -> float:
        return _first_match(self.rank_pattern, module, self.rank)

    def scale_of(self, module: str) -> float:
        """The factor on B A."""
        alpha = _first_match(self.alpha_pattern, module, self.alpha)
        return alpha / self.rank_of(module) ** (0.5 if self.rslora else 1)


def read_adapter_config(folder: Path) -> LoraConfig | None:
    """Returns the settings of the adapter in a checkpoint's folder, if it has one."""
    if not os.path.lexists(path := folder / ADAPTER_CONFIG):
        for file in (folder / ADAPTER_WEIGHTS, folder / ADAPTER_PICKLE):
            if file.exists():
                _log.warning("The adapter %s is not applied, since it has no %s.", file, ADAPTER_CONFIG)
        return None
    config = read_json(path)
    fields = Fields({key: value for key, value in config.items() if value not in ({}, [])}, str(path))
    try:
        fields.choice("peft_type", "lora")
        fields.expect_only(*_READ.split(), *_HARMLESS.split())
        fields.choice("init_lora_weights", *_PLAIN_INITS, default=True)
    except ConfigError as error:
        raise ConfigError(f"{error}. {MERGE_ADVICE}") from None
    return LoraConfig(
        rank=fields.integer("r", 8),
        alpha=fields.number("lora_alpha", 8),
        rslora=fields.flag("use_rslora", False),
        rank_pattern=_patterns(fields, config, "rank_pattern"),
        alpha_pattern=_patterns(fields, config, "alpha_pattern"),
        stays_tied=fields.flag("ensure_weight_tying", False),
        targets=_targets(config),
        target_pattern=_target_pattern(config),
    )


def _targets(config: Mapping[str, Any]) -> list[str]:
    names = config.get("target_modules")
    is_limited = config.get("layers_to_transform") is not None or config.get("exclude_modules")
    return [str(name) for name in names] if isinstance(names, list) and not is_limited else []


def _target_pattern(config: Mapping[str, Any]) -> re.Pattern[str] | None:
    if isinstance(pattern := config.get("target_modules"), str) and not config.get("exclude_modules"):
        with contextlib.suppress(re.error):  # the file's tensors say what is adapted
            return re.compile(pattern)
    return None


def refuse_lone_adapter(folder: Path) -> NoReturn:
    base = read_json(folder / ADAPTER_CONFIG).get("base_model_name_or_path")
    raise CheckpointError(
        f"{folder} has a PEFT adapter, but not its base model{f' {brief(base)}' if base else ''}. Load "
        "the base model, with this folder as its adapter= (or --adapter)"
    ) from None


def _patterns(fields: Fields, config: Mapping[str, Any], key: str) -> dict[str, float]:
    """Reads them from `config`, since `Fields` would fold the case of a regular expression."""
    patterns = config.get(key) or {}
    if not isinstance(patterns, dict) or not all(is_number(n) and n > 0 for n in patterns.values()):
        fields.refuse(key, "it must map names of modules to positive numbers")
    for pattern in patterns:
        try:
            _module_pattern(pattern)
        except re.error as cause:
            fields.refuse(key, f"{brief(pattern)} is not a regular expression: {cause.msg}")
    return patterns


def _module_pattern(pattern: str) -> re.Pattern[str]:
    """A pattern matches the end of a module's name, from the start of any of its parts."""
    return re.compile(rf"(?:^|(?<=\.))(?:{pattern})$")


def _first_match(patterns: Mapping[str, float], module: str, default: float) -> float:
    return next((n for pattern, n in patterns.items() if _module_pattern(pattern).search(module)), default)
