"""Puts new LoRA adapters on a loaded model."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from hla_jax.checkpoint.lora_modules import Factors, LinearModule, attach, linear_modules
from hla_jax.errors import ConfigError, brief, require_above, require_integer
from hla_jax.layers.initialisers import generator_for
from hla_jax.layers.lora import lora_weights
from hla_jax.llm import LLM

MAX_RANK = 4096


def add_lora(
    llm: LLM, rank: int, alpha: float | None = None, targets: str | Sequence[str] | None = None, seed: int = 0
) -> None:
    """Adds float32 adapters, which are `nnx.LoRAParam`s, to `llm.model` in place.

    As in PEFT, `lora_a` starts uniform and `lora_b` at zero, so the model's function does not change yet.

    alpha: updates are scaled by `alpha / rank`. By default it is the rank.
    targets: PEFT's `target_modules`, such as ["q_proj", "v_proj"]. By default, every linear layer of the
        mixers and of the dense and shared MLPs.
    """
    require_integer("rank", rank, 1, MAX_RANK)
    require_above("alpha", alpha := rank if alpha is None else alpha, 0)
    require_integer("seed", seed, 0, 2**63 - 1)
    if llm.engine.streams_weights:
        raise ConfigError("a model that was loaded with stream=True cannot take a new adapter")
    modules, adapted = _targeted(linear_modules(llm.origin.release), targets), lora_weights(llm.model)
    if taken := [module.name for module in modules if module.slots[0].path in adapted]:
        raise ConfigError(f"{taken[0]} already has an adapter; train that one, or name other targets")
    with llm.engine.restructuring() as model:
        for module in modules:
            outputs, inputs = module.shape
            a = generator_for(seed, module.name).uniform(-1, 1, (rank, inputs)) / inputs**0.5
            attach(model, module, Factors(a, np.zeros((outputs, rank)), alpha / rank))


def _targeted(modules: list[LinearModule], targets: Any) -> list[LinearModule]:
    if targets is None:
        return [module for module in modules if _is_default(module.slots[0].path)]
    names = [targets] if isinstance(targets, str) else targets
    is_names = isinstance(names, list | tuple | set | frozenset) and all(isinstance(x, str) for x in names)
    if not is_names or not names:
        raise ConfigError(f'targets must be a list of names such as "q_proj", not {brief(targets)}')
    if (names := [name.strip() for name in names]) == ["all-linear"]:
        return modules
    for name in names:
        if not any(module.is_named(name) for module in modules):
            known = ", ".join(dict.fromkeys(module.name.rpartition(".")[2] for module in modules))
            raise ConfigError(
                f"LoRA has no target {brief(name)} in this model; it has {known}. "
                "The embedding, the head, routers, routed experts and the vision tower take no adapter"
            )
    return [module for module in modules if any(map(module.is_named, names))]


def _is_default(path: str) -> bool:
    """Whether a weight is in a mixer or an MLP, and is not one of those around a MoE's experts."""
    _, _, part, *_, name = path.split(".")
    return part == "mixer" or name not in ("shared_gate", "latent_down", "latent_up")
