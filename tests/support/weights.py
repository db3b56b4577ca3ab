"""Reads a checkpoint's weights without an engine, on one device or sliced over several."""

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from hla_jax.checkpoint.declaration import read_declaration
from hla_jax.checkpoint.description import describe_model
from hla_jax.checkpoint.formats import read_contents
from hla_jax.checkpoint.origin import origin_of
from hla_jax.checkpoint.planning import plan_weights
from hla_jax.checkpoint.reading import read_weights


def plan_of(folder):
    release, found = read_declaration(folder / "config.json").release(), read_contents(folder).tensors
    return plan_weights(release, describe_model(release, found=found), found, folder)


def loaded(folder, place=None):
    """A model with its origin, and no engine."""
    release, contents = read_declaration(folder / "config.json").release(), read_contents(folder)
    model = describe_model(release, found=contents.tensors)
    plan = plan_weights(release, model, contents.tensors, folder)
    for weight in plan:
        weight.variable.set_metadata(unpadded_shape=weight.variable.get_value().shape)
    read_weights(plan, False, place)
    return origin_of(release, folder, contents, release.config, False, plan=plan), model


def weights_of(folder, place=None):
    read_weights(plan := plan_of(folder), False, place)
    return [weight.variable.get_value() for weight in plan]


def split(axis, parts, copies=1, spare=0):
    """Cuts one axis of every weight, padded to divide and by `spare` more on each device."""
    mesh = Mesh(np.array(jax.devices()[-parts * copies :]).reshape(parts, copies), ("parts", "copies"))

    def place(weight):
        shape = list(weight.variable.get_value().shape)
        at = axis % len(shape)
        shape[at] = (-(-shape[at] // parts) + spare) * parts
        sharding = NamedSharding(mesh, PartitionSpec(*[None] * at, "parts"))
        return jax.ShapeDtypeStruct(tuple(shape), weight.dtype, sharding=sharding)

    return place


def same_weights(actual, expected):
    """Bit for bit, but for zeros that pad `actual`."""
    for mine, theirs in zip(actual, expected, strict=True):
        mine, theirs = np.asarray(mine), np.asarray(theirs)
        padded = np.zeros(mine.shape, theirs.dtype)
        padded[tuple(map(slice, theirs.shape))] = theirs
        assert (mine.dtype, mine.tobytes()) == (padded.dtype, padded.tobytes())
