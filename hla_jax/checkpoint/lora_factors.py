"""Moves LoRA factors between PEFT's modules and a model's weights."""

import functools
import statistics
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np
from flax import nnx
from jax.sharding import NamedSharding

from hla_jax.checkpoint.gathering import gather
from hla_jax.checkpoint.lora_modules import Adapted, Factors, LinearModule, expert_modules, linear_modules
from hla_jax.checkpoint.regions import box_of
from hla_jax.errors import CheckpointError
from hla_jax.families.release import Release
from hla_jax.layers.lora import LoraWeight, lora_weights
from hla_jax.layers.model import Model
from hla_jax.layers.weights import Axis, Weight, format_of, metadata, spec_of, unpadded_shape
from sharding.transfers import min_over_processes


def attach(model: Model, adapted: Adapted) -> None:
    """Wraps the modules' weights, whose arrays must be loaded, in `LoraWeight`s."""
    stacks: dict[str, dict[int, Factors]] = {}
    for module, factors in adapted:
        if (slot := module.slots[0]).expert is None:
            _attach_matrix(model, module, factors)
        else:
            stacks.setdefault(slot.path, {})[slot.expert] = factors
    for path, by_expert in stacks.items():
        _attach_stack(model, path, by_expert)


def adapted_modules(release: Release, model: Model) -> Adapted:
    """Reads the present factors back. Every process calls this, but only the first gets all values."""
    if not (weights := lora_weights(model)):
        return []
    adapted = [
        (each, _read_factors(each, weights)) for each in linear_modules(release) if each.is_adapted(weights)
    ]
    stacks = {path: list(_read_stack(path, each)) for path, each in weights.items() if each.expert_ranks}
    for module in expert_modules(release) if stacks else ():
        if module.is_adapted(weights):
            adapted.append((module, stacks[module.slots[0].path][module.slots[0].expert or 0]))
    return adapted


def _attach_matrix(model: Model, module: LinearModule, factors: Factors) -> None:
    a = None
    for path, rows, transposed, _ in module.slots:
        owner, name, base, axes = _located(model, path)
        *outputs, inputs = [*axes[:-2], axes[-1], axes[-2]] if transposed else axes
        rank = len(factors.a), None
        a = _factor(model, path, base, factors.a, [rank, inputs]) if a is None else a
        b = _factor(model, path, base, factors.b[rows], [*outputs, rank])
        setattr(owner, name, LoraWeight(base, a, b, float(factors.scale), transposed))


def _attach_stack(model: Model, path: str, by_expert: Mapping[int, Factors]) -> None:
    """A stack has one scale. An expert with another has the ratio multiplied into its `b`."""
    owner, name, base, (experts, outputs, inputs) = _located(model, path)
    count, rows, columns = metadata(base).get("unpadded_shape", experts)[0], outputs[0], inputs[0]
    ranks = tuple(len(by_expert[expert].a) if expert in by_expert else 0 for expert in range(count))
    scale = statistics.mode(float(by_expert[expert].scale) for expert in sorted(by_expert)) or 1.0
    a, b = np.zeros((count, max(ranks), columns), np.float32), np.zeros((count, rows, max(ranks)), np.float32)
    for expert, own in by_expert.items():
        a[expert, : ranks[expert]] = own.a
        b[expert, :, : ranks[expert]] = own.scale / scale * own.b.astype(np.float64)
    lora_a = _factor(model, path, base, a, [experts, (max(ranks), None), inputs])
    lora_b = _factor(model, path, base, b, [experts, outputs, (max(ranks), None)])
    setattr(owner, name, LoraWeight(base, lora_a, lora_b, scale, expert_ranks=ranks))


def _located(model: Model, path: str) -> tuple[Any, str, Weight, list[Axis]]:
    """Returns a weight's module, its name there, the weight, and its axes."""
    *owners, name = path.split(".")
    base = getattr(owner := functools.reduce(getattr, owners, model), name)
    return owner, name, base, list(zip(format_of(base).shape, metadata(base)["logical_axes"], strict=True))


def _factor(model: Model, path: str, base: Weight, values: np.ndarray, axes: list[Axis]) -> nnx.LoRAParam:
    """Makes a factor that a mesh splits and pads as it does the base. Each axis is its size and its name."""
    shape, names = zip(*axes, strict=True)
    padded = np.zeros(shape, np.float32)
    padded[tuple(map(slice, values.shape))] = values
    if not model.mesh:
        return nnx.LoRAParam(jax.device_put(padded), logical_axes=names)
    placed = {
        "unpadded_shape": values.shape,
        "placed_shape": shape,
        "kept_whole": metadata(base)["kept_whole"],
    }
    factor: nnx.LoRAParam = nnx.LoRAParam(padded, logical_axes=names, **placed)
    sharding = NamedSharding(model.mesh.stages[model.stages[int(path.split(".")[1])]], spec_of(factor))
    factor.set_value(jax.make_array_from_callback(shape, sharding, padded.__getitem__, padded.dtype))
    return factor


def _read_factors(module: LinearModule, adapted: Mapping[str, LoraWeight]) -> Factors:
    weights = [adapted[slot.path] for slot in module.slots if slot.path in adapted]
    (a, *copies), scale = [_on_host(each.lora_a) for each in weights], weights[0].scale
    is_shared = jax.process_index() > 0 or all(np.array_equal(each, a, equal_nan=True) for each in copies)
    is_whole = [each.scale for each in weights] == [scale] * len(module.slots)
    if not (is_whole and (not copies or min_over_processes(int(is_shared)))):
        paths = " and ".join(slot.path for slot in module.slots)
        raise CheckpointError(
            f"the adapter cannot be saved: {paths} no longer share the lora_a of {module.name}. "
            "nnx.split and nnx.grad keep a shared variable whole, and jax.tree.map makes copies of it"
        )
    b = np.zeros((module.shape[0], len(a)), np.float32)
    for slot, weight in zip(module.slots, weights, strict=True):
        b[slot.rows] = _on_host(weight.lora_b)
    return Factors(a, b, scale)


def _read_stack(path: str, weight: LoraWeight) -> Iterator[Factors]:
    """Yields each expert's factors, which are empty if it has no adapter."""
    a, b, ranks = _on_host(weight.lora_a), _on_host(weight.lora_b), np.array(weight.expert_ranks)
    strays = (np.arange(weight.rank) >= ranks[:, None]) & a.any(axis=2) & b.any(axis=1)
    if ranks.min() < weight.rank and not min_over_processes(int(jax.process_index() > 0 or not strays.any())):
        raise CheckpointError(
            f"the adapter cannot be saved: {path} has an update for an expert that has no adapter, "
            "or beyond an expert's rank. Its factors must stay zero there"
        )
    for expert, rank in enumerate(ranks):
        yield Factors(a[expert, :rank], b[expert, :, :rank], weight.scale)


def _on_host(factor: nnx.Variable) -> np.ndarray:
    shape = unpadded_shape(factor)
    gather(values := np.empty(shape, np.float32), factor.get_value(), box_of((), shape))
    return values
