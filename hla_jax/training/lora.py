"""Puts new LoRA adapters on a loaded model."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from hla_jax.checkpoint.lora_factors import attach
from hla_jax.checkpoint.lora_modules import Factors, LinearModule, endings, expert_modules, linear_modules
from hla_jax.errors import ConfigError, brief, require_above, require_integer
from hla_jax.families import Release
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
        mixers and of the dense and shared MLPs. Routed experts must be named: "experts", "w1" or "experts.3".
    """
    require_integer("rank", rank, 1, MAX_RANK)
    require_above("alpha", alpha := rank if alpha is None else alpha, 0)
    require_integer("seed", seed, 0, 2**63 - 1)
    if llm.engine.streams_weights:
        raise ConfigError("a model that was loaded with stream=True cannot take a new adapter")
    modules, adapted = targeted_modules(llm.origin.release, targets), lora_weights(llm.model)
    if taken := next((module for module in modules if module.slots[0].path in adapted), None):
        holder = taken.name if taken.is_adapted(adapted) else f"the stack of experts with {taken.name}"
        raise ConfigError(f"{holder} already has an adapter; train that one, or name other targets")

    def fresh(module: LinearModule) -> Factors:
        outputs, inputs = module.shape
        a = generator_for(seed, module.name).uniform(-1, 1, (rank, inputs)) / inputs**0.5
        return Factors(a.astype(np.float32), np.zeros((outputs, rank), np.float32), alpha / rank)

    with llm.engine.restructuring() as model:
        attach(model, [(module, fresh(module)) for module in modules])


def targeted_modules(release: Release, targets: Any) -> list[LinearModule]:
    """Returns the modules that `targets` selects. A name means routed experts if it means nothing else."""
    modules = linear_modules(release)
    if targets is None:
        return [module for module in modules if _is_default(module.slots[0].path)]
    names = [targets] if isinstance(targets, str) else targets
    is_names = isinstance(names, list | tuple | set | frozenset) and all(isinstance(x, str) for x in names)
    if not is_names or not names:
        raise ConfigError(f'targets must be a list of names such as "q_proj", not {brief(targets)}')
    if (names := [name.strip() for name in names]) == ["all-linear"]:
        return modules
    wanted = {name.lower() for name in names}
    others = wanted.difference(*(module.targets for module in modules))
    experts = expert_modules(release) if others else []
    meant = [(module, found) for module in experts if (found := _expert_targets(module) & others)]
    if unknown := others.difference(*(found for _, found in meant)):
        known = dict.fromkeys(module.name.rpartition(".")[2] for module in modules + experts)
        listed = ", ".join([*known, "experts"] if experts else known)
        name = next(name for name in names if name.lower() in unknown)
        raise ConfigError(
            f"LoRA has no target {brief(name)} in this model; it has {listed}. "
            "The embedding, the head, routers and the vision tower take no adapter"
        )
    return [module for module in modules if module.targets & wanted] + [module for module, _ in meant]


def _expert_targets(module: LinearModule) -> set[str]:
    """Beside PEFT's names, `experts.3.w1` has `experts`, `experts.3` and `experts.w1`."""
    parts = [name.rsplit(".", 2) for name in module.names]
    groups = (
        each for stack, expert, matrix in parts for each in (stack, f"{stack}.{expert}", f"{stack}.{matrix}")
    )
    return module.targets | endings(groups)


def _is_default(path: str) -> bool:
    """Whether a weight is in a mixer or an MLP, and is not one of those around a MoE's experts."""
    _, _, part, *_, name = path.split(".")
    return part == "mixer" or name not in ("shared_gate", "latent_down", "latent_up")
