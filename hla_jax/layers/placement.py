"""Which meshes suit a model, and what part of each weight a device holds."""

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
from flax import nnx
from jax.sharding import Mesh, NamedSharding

from hla_jax.config import ModelConfig
from hla_jax.layers.cache_spec import keys_in_blocks
from hla_jax.layers.model import Model
from hla_jax.layers.weights import Weight, format_of, metadata, named_weights, spec_of
from sharding.degrees import Degrees
from sharding.mesh import DeviceMesh
from sharding.rules import STAGE_AXES, part_counts


def mesh_problem(config: ModelConfig, degrees: Degrees) -> str:
    """Says why the model cannot run on such a mesh, or gives an empty string if it can."""
    if degrees.pp > len(config.layers):
        return f"pp={degrees.pp} is more than the model's {len(config.layers)} layers"
    if problem := _heads_problem(config, degrees, "model"):
        return problem
    for keys in keys_in_blocks(config):
        if keys % (devices := degrees.parts("tokens")):
            return f"the {devices} devices that split tokens do not divide the {keys} index keys of a block"
    return ""


def draft_mesh_problem(config: ModelConfig, degrees: Degrees) -> str:
    """Says why a draft model with these layers cannot run on the last stage of such a mesh, if it cannot."""
    return _heads_problem(config, degrees, "draft")


def _heads_problem(config: ModelConfig, degrees: Degrees, owner: str) -> str:
    for mixer in {layer.mixer: None for layer in config.layers}:
        if (heads := mixer.split_heads) % degrees.attn_tp:
            kind = mixer.title.split()[-1]
            what = (
                f"{heads} {'heads' if heads == mixer.heads else 'key heads'} of the {owner}'s {kind} layers"
            )
            axis = "tp" if degrees.attn_tp == degrees.tp else "attn_tp"
            return f"{axis}={degrees.attn_tp} does not divide the {what}"
    return ""


class Placement(NamedTuple):
    variable: nnx.Variable
    shape: tuple[int, ...]
    """The shape of the whole array, with its padding."""
    parts: tuple[int, ...]
    """The number of shards along each axis."""
    kept_whole: bool


def place(model: Model, mesh: DeviceMesh, draft: nnx.Module | None = None) -> dict[int, jax.ShapeDtypeStruct]:
    """Puts a described model on a mesh. Gives each weight's shape there and its sharding, by its `id`.

    A draft model goes to the last stage. It is padded apart, so that it changes nothing in the model.
    """
    model.mesh = mesh
    return _place_parts(_parts(model, mesh), mesh) | _place_parts([(draft, mesh.stages[-1])], mesh)


def _place_parts(parts: Iterable[tuple[Any, Mesh]], mesh: DeviceMesh) -> dict[int, jax.ShapeDtypeStruct]:
    weights = [(held, devices) for part, devices in parts for held in weights_of(part)]
    unit, placed = padding_unit(held for held, _ in weights), {}
    for held, devices in weights:
        for variable, shape, _, whole in placements(
            held, None if devices is mesh.whole else devices.shape, unit
        ):
            described = variable.get_value()
            variable.set_metadata(unpadded_shape=described.shape, placed_shape=shape, kept_whole=whole)
            sharding = NamedSharding(devices, spec_of(variable))
            placed[id(variable)] = jax.ShapeDtypeStruct(shape, described.dtype, sharding=sharding)
    return placed


def placements(weight: Weight, stage: Mapping[str, int] | None, unit: int) -> list[Placement]:
    """Places a weight's arrays on a stage with axes of these sizes, or with None whole on every device.

    An axis that does not divide is padded with zeros, to a `unit` on each device. Heads cannot be
    padded, so a matrix stays whole if a device's heads would cut through one of its format's blocks.
    """
    held, axes = format_of(weight), metadata(weight)["logical_axes"]
    parts = part_counts(axes, stage or dict.fromkeys(STAGE_AXES, 1))
    sides = zip(axes[-2:], held.shape[-2:], parts[-2:], held.split_block, strict=False)
    cuts_a_block = any(
        axis == "heads" and count > 1 and size // count % side for axis, size, count, side in sides
    )
    if whole := stage is None or cuts_a_block or (parts[-1] > 1 and not held.splits_columns):
        parts = (1,) * len(axes)
    multiples = (
        1 if count == 1 or axis == "heads" else count if axis == "experts" else count * unit
        for axis, count in zip(axes, parts, strict=True)
    )
    shape = tuple(size + -size % multiple for size, multiple in zip(held.shape, multiples, strict=True))
    return [
        Placement(variable, array.shape_for(shape), tuple(map(min, parts, array.shape_for(shape))), whole)
        for variable, array in zip(held.variables, held.arrays, strict=True)
    ]


def padding_unit(weights: Iterable[Weight]) -> int:
    """Returns a multiple of the sides of every format's blocks."""
    return math.lcm(*(side for weight in weights for side in format_of(weight).split_block))


def weights_of(part: Any) -> list[Weight]:
    return [weight for _, weight in named_weights(part, whole=True)]


def _parts(model: Model, mesh: DeviceMesh) -> Iterator[tuple[Any, Mesh]]:
    yield model.embedding, mesh.stages[0]
    yield from ((layer, mesh.stages[stage]) for layer, stage in zip(model.layers, model.stages, strict=True))
    yield model.output_port, mesh.stages[-1]
    if not model.config.tied_head:
        yield model.head, mesh.stages[-1]
    if model.config.vision:
        yield model.vision, mesh.whole
