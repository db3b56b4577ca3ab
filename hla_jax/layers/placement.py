"""Which meshes suit a model, and what part of each weight a device holds."""

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
from flax import nnx
from jax.sharding import Mesh, NamedSharding

from hla_jax.config import KdaConfig, LatentAttentionConfig, ModelConfig
from hla_jax.layers.model import Model
from hla_jax.layers.weights import Fp8Weight, metadata, named_weights, spec_of
from pallas_kernels.matmul.formats import fp8_scale_shape
from sharding.degrees import Degrees
from sharding.mesh import DeviceMesh
from sharding.rules import STAGE_AXES, part_counts


def mesh_problem(config: ModelConfig, degrees: Degrees) -> str:
    """Why the model cannot run on such a mesh; empty if it can."""
    if degrees.pp > len(config.layers):
        return f"pp={degrees.pp} is more than the model's {len(config.layers)} layers"
    for mixer in {layer.mixer: None for layer in config.layers}:
        heads = mixer.heads if isinstance(mixer, LatentAttentionConfig) else mixer.key_heads
        if heads % degrees.attn_tp:
            kind = "KDA" if isinstance(mixer, KdaConfig) else "attention"
            what = f"{heads} {'heads' if heads == mixer.heads else 'key heads'} of the model's {kind} layers"
            axis = "tp" if degrees.attn_tp == degrees.tp else "attn_tp"
            return f"{axis}={degrees.attn_tp} does not divide the {what}"
    return ""


class Placing(NamedTuple):
    variable: nnx.Variable
    shape: tuple[int, ...]
    """Of the whole, with its padding."""
    parts: tuple[int, ...]
    """Into how many each axis is cut."""
    kept_whole: bool


def place(model: Model, mesh: DeviceMesh) -> dict[int, jax.ShapeDtypeStruct]:
    """Puts a described model on a mesh. Gives each weight's shape there and its sharding, by its `id`."""
    model.mesh = mesh
    weights = [(held, devices) for part, devices in _parts(model, mesh) for held in held_weights(part)]
    unit, placed = padding_unit(held for held, _ in weights), {}
    for held, devices in weights:
        for variable, shape, _, whole in placings(
            held, None if devices is mesh.whole else devices.shape, unit
        ):
            described = variable.get_value()
            variable.set_metadata(unpadded_shape=described.shape, placed_shape=shape, kept_whole=whole)
            sharding = NamedSharding(devices, spec_of(variable))
            placed[id(variable)] = jax.ShapeDtypeStruct(shape, described.dtype, sharding=sharding)
    return placed


def placings(held: Any, stage: Mapping[str, int] | None, unit: int) -> list[Placing]:
    """A weight's arrays on a stage with axes of these sizes; with None, whole on every device.

    An axis that does not divide is padded with zeros, to a `unit` on each device. Heads cannot be
    padded, so a matrix in which a device's heads are not whole FP8 blocks stays whole.
    """
    variable = held.packed if isinstance(held, Fp8Weight) else held
    axes, shape = metadata(variable)["logical_axes"], variable.get_value().shape
    parts = part_counts(axes, stage or dict.fromkeys(STAGE_AXES, 1))
    if whole := stage is None or (isinstance(held, Fp8Weight) and _cuts_a_block(held, parts)):
        parts = (1,) * len(shape)
    multiples = (
        1 if count == 1 or axis == "heads" else count if axis == "experts" else count * unit
        for axis, count in zip(axes, parts, strict=True)
    )
    shape = tuple(size + -size % multiple for size, multiple in zip(shape, multiples, strict=True))
    if not isinstance(held, Fp8Weight):
        return [Placing(variable, shape, parts, whole)]
    return [
        Placing(variable, shape, parts, whole),
        Placing(held.scale, fp8_scale_shape(shape, held.block), parts, whole),
    ]


def padding_unit(weights: Iterable[Any]) -> int:
    """A multiple of the sides of all FP8 blocks."""
    return math.lcm(*(side for held in weights if isinstance(held, Fp8Weight) for side in held.block))


def held_weights(part: Any) -> list[Any]:
    return [held for _, held in named_weights(part, whole=Fp8Weight)]


def _parts(model: Model, mesh: DeviceMesh) -> Iterator[tuple[Any, Mesh]]:
    yield model.embedding, mesh.stages[0]
    yield from ((layer, mesh.stages[stage]) for layer, stage in zip(model.layers, model.stages, strict=True))
    yield model.output_port, mesh.stages[-1]
    if not model.config.tied_head:
        yield model.head, mesh.stages[-1]
    if model.config.vision:
        yield model.vision, mesh.whole


def _cuts_a_block(weight: Fp8Weight, parts: tuple[int, ...]) -> bool:
    axes, shape = metadata(weight)["logical_axes"], weight.packed.get_value().shape
    sides = zip(axes[-2:], shape[-2:], parts[-2:], weight.block, strict=True)
    return any(axis == "heads" and count > 1 and size // count % side for axis, size, count, side in sides)
