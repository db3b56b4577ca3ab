"""Writes a model's LoRA adapters as PEFT's two files."""

import json
import re
import statistics
from collections.abc import Mapping
from typing import Any

from hla_jax.checkpoint.adapter_config import ADAPTER_CONFIG, ADAPTER_WEIGHTS, PEFT_PREFIX
from hla_jax.checkpoint.lora_modules import Adapted, linear_modules
from hla_jax.checkpoint.shards import header_for
from hla_jax.families.layout import Tensor
from hla_jax.families.release import Release


def adapter_files(release: Release, adapted: Adapted, base_name: str | None) -> dict[str, bytes]:
    """Returns the files' contents by their names. The factors are float32."""
    arrays = {
        f"{PEFT_PREFIX}{module.name}.lora_{letter}.weight": values
        for module, factors in adapted
        for letter, values in (("A", factors.a), ("B", factors.b))
    }
    header = header_for([Tensor(name, values.shape, "F32") for name, values in arrays.items()])
    parts = len(header).to_bytes(8, "little"), header, *(values.tobytes() for values in arrays.values())
    config = _config(release, adapted) | {"base_model_name_or_path": base_name}
    return {ADAPTER_WEIGHTS: b"".join(parts), ADAPTER_CONFIG: json.dumps(config, indent=2).encode()}


def _config(release: Release, adapted: Adapted) -> dict[str, Any]:
    rank, rank_pattern = _commonest({module.name: len(factors.a) for module, factors in adapted})
    alphas = {module.name: float(f"{factors.scale * len(factors.a):.15g}") for module, factors in adapted}
    alpha, alpha_pattern = _commonest({name: int(x) if x.is_integer() else x for name, x in alphas.items()})
    return {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "r": rank,
        "lora_alpha": alpha,
        "target_modules": _targets(release, [module.name for module, _ in adapted]),
        "rank_pattern": rank_pattern,
        "alpha_pattern": alpha_pattern,
        "lora_dropout": 0.0,
        "bias": "none",
        "inference_mode": True,
    }


def _commonest(by_module: Mapping[str, float]) -> tuple[float, dict[str, float]]:
    """Returns the commonest value, and a pattern for each module that has another."""
    usual = statistics.mode(by_module.values())
    return usual, {re.escape(name): value for name, value in by_module.items() if value != usual}


def _targets(release: Release, names: list[str]) -> list[str]:
    """Uses short names such as "q_proj", unless PEFT would take them for other modules too."""
    short, config = sorted({name.rpartition(".")[2] for name in names}), release.config
    meant = sum(any(map(module.is_named, short)) for module in linear_modules(release))
    has_others = config.vision or any(layer.feed_forward.active for layer in config.layers)
    return names if has_others or meant > len(names) else short
