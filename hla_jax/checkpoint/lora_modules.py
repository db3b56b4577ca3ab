"""Maps the linear modules that PEFT names onto a model's weights, and moves LoRA factors between the two."""

import functools
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import nnx
from jax.sharding import NamedSharding

from hla_jax.checkpoint.gathering import gather
from hla_jax.checkpoint.regions import box_of
from hla_jax.errors import CheckpointError
from hla_jax.families.layout import Piece, Shape
from hla_jax.families.release import Release
from hla_jax.layers.lora import LoraWeight, lora_weights
from hla_jax.layers.model import Model
from hla_jax.layers.weights import Weight, format_of, metadata, named_weights, spec_of
from sharding.transfers import min_over_processes


class Slot(NamedTuple):
    """A weight that holds some rows of a module's matrix."""

    path: str
    rows: np.ndarray
    """Those rows' numbers: `[outputs]`, or `[heads, outputs]` if each head has a matrix."""
    transposed: bool = False


class LinearModule(NamedTuple):
    """A `torch.nn.Linear` of a decoder layer."""

    names: tuple[str, ...]
    """Its name in `transformers`, and then those in the family's other layouts."""
    shape: Shape
    slots: list[Slot]

    @property
    def name(self) -> str:
        return self.names[0]

    def is_named(self, target: str) -> bool:
        """Whether an entry of PEFT's `target_modules` means this module."""
        return any(f".{name}".lower().endswith(f".{target}".lower()) for name in self.names)


class Factors(NamedTuple):
    """One module's adapter as PEFT holds it: its update is `scale * b @ a`."""

    a: np.ndarray
    b: np.ndarray
    scale: float


def linear_modules(release: Release) -> list[LinearModule]:
    """Lists the modules that can take a `LoraWeight`. Routers and routed experts are not among them."""
    layouts = [release.modules or release.layouts[0], *release.layouts]
    modules: dict[str, LinearModule] = {}
    for path, weight in named_weights(Model(release.config).layers, "layers.", whole=True):
        shape, axes = format_of(weight).shape, metadata(weight)["logical_axes"]
        if len(shape) < 2 or axes[0] == "experts" or "_port." in path or path.endswith(".router"):
            continue
        piece, *others = layouts[0].pieces(release.config, path, shape)
        is_matrix = piece.tensor.name.endswith(".weight") and len(piece.tensor.shape) == 2
        if is_matrix and not others and (slot := _slot(path, shape, piece)):
            stored = (next(layout.pieces(release.config, path, shape)).tensor for layout in layouts)
            names = [each.name.removesuffix(".weight") for each in stored if each.shape == piece.tensor.shape]
            new = LinearModule(tuple(dict.fromkeys(names)), piece.tensor.shape, [])
            modules.setdefault(new.name, new).slots.append(slot)
    return list(modules.values())


def attach(model: Model, module: LinearModule, factors: Factors) -> None:
    """Wraps the module's weights, whose arrays must be loaded, in `LoraWeight`s."""
    a = None
    for path, rows, transposed in module.slots:
        *owners, name = path.split(".")
        base = getattr(owner := functools.reduce(getattr, owners, model), name)
        axes = list(zip(format_of(base).shape, metadata(base)["logical_axes"], strict=True))
        *outputs, inputs = [*axes[:-2], axes[-1], axes[-2]] if transposed else axes
        rank, layer = (len(factors.a), None), int(owners[1])
        a = _factor(model, layer, base, factors.a, [rank, inputs]) if a is None else a
        b = _factor(model, layer, base, factors.b[rows], [*outputs, rank])
        setattr(owner, name, LoraWeight(base, a, b, float(factors.scale), transposed))


def adapted_modules(release: Release, model: Model) -> list[tuple[LinearModule, Factors]]:
    """Reads the present factors back. Every process calls this, but only the first gets all values."""
    if not (weights := lora_weights(model)):
        return []
    modules = (each for each in linear_modules(release) if any(slot.path in weights for slot in each.slots))
    return [(module, _read_factors(module, weights)) for module in modules]


def modules_by_name(release: Release) -> Mapping[str, LinearModule]:
    return {name: module for module in linear_modules(release) for name in module.names}


def _slot(path: str, shape: Shape, piece: Piece) -> Slot | None:
    """Finds the stored rows that a weight holds, unless it holds something other than whole rows."""
    outputs, inputs = stored = piece.tensor.shape
    if piece.place:
        return None
    if piece.view is None:
        first, offset = divmod(piece.start or 0, inputs)
        rows = first + np.arange(math.prod(shape[:-1])).reshape(shape[:-1])
        return Slot(path, rows) if shape[-1] == inputs and not offset else None
    rows, columns = (
        piece.view(np.broadcast_to(numbers, stored)).reshape(shape) for numbers in np.ogrid[:outputs, :inputs]
    )
    for transposed in (False, True)[: len(shape) - 1]:
        row, column = (rows.mT, columns.mT) if transposed else (rows, columns)
        if column.shape[-1] == inputs and (column == np.arange(inputs)).all() and (row == row[..., :1]).all():
            return Slot(path, row[..., 0].copy(), transposed)
    return None


def _factor(model: Model, layer: int, base: Weight, values: np.ndarray, axes: list[Any]) -> nnx.LoRAParam:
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
    sharding = NamedSharding(model.mesh.stages[model.stages[layer]], spec_of(factor))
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


def _on_host(factor: nnx.Variable) -> np.ndarray:
    shape = metadata(factor).get("unpadded_shape", factor.get_value().shape)
    gather(values := np.empty(shape, np.float32), factor.get_value(), box_of((), shape))
    return values
