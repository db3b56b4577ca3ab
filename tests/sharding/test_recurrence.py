"""Sequence-parallel KDA against the token loop on one device."""

import contextlib
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import pallas_kernels as pk
import sharding
from sharding.sequence_shard import SequenceShard

from support.meshes import mesh_of, needs_devices, on
from support.operators import close, edges, normal, trees_close
from support.traffic import collectives, sent

pytestmark = needs_devices


def inputs(tokens, sequences, key=8, value=5):
    """Three heads, which decay at very different rates."""
    rng = np.random.default_rng(tokens)
    q, k = (x / np.linalg.norm(x, axis=-1, keepdims=True) for x in normal(rng, 2, tokens, 3, key))
    decay = -rng.random((tokens, 3, key), np.float32) * np.float32([[0.01], [0.3], [30]])
    beta = rng.random((tokens, 3), np.float32)
    return (q, k, normal(rng, tokens, 3, value), decay, beta), normal(rng, sequences, 3, key, value)


@pytest.mark.parametrize(("devices", "tokens"), [(8, 61), (8, 3), (3, 20), (1, 9)])
def test_packed_sequences_with_initial_states_wherever_they_cross_devices(devices, tokens):
    rng, (arrays, states) = np.random.default_rng(0), inputs(tokens, 4)
    shard = -(-tokens // devices)
    cuts = [[tokens] * 4, [0, 0, 1, tokens], [shard, shard, tokens - 1, tokens - 1]]
    for ends in [*cuts, *rng.integers(0, tokens + 1, (12, 4))]:
        options = {"boundaries": [0, *sorted(ends)], "initial_state": states}
        actual = sharding.kda(*arrays, mesh=mesh_of(sp=devices), **options)
        trees_close(actual, pk.kda(*arrays, "reference", **options))


@pytest.mark.slow
@pytest.mark.parametrize("explicit", [False, True])
def test_gradients_equal_one_devices(explicit):
    arrays, states = inputs(45, 2)
    mesh = jax.make_mesh((4, 2), ("sp", "tp"), (AxisType.Explicit if explicit else AxisType.Auto,) * 2)

    def gradients(kda):
        def loss(arrays, states):
            out, finals = kda(*arrays, boundaries=edges([29, 16]), initial_state=states)
            return jnp.sum(jnp.sin(out)) + jnp.sum(jnp.cos(finals))

        return jax.jit(jax.grad(loss, (0, 1)))(arrays, states)

    with jax.set_mesh(mesh) if explicit else contextlib.nullcontext():
        split = gradients(functools.partial(sharding.kda, mesh=mesh))
    whole = gradients(functools.partial(pk.kda, backend="reference"))
    assert all(np.abs(gradient).max() > 0.01 for gradient in jax.tree.leaves(whole))
    trees_close(split, whole)


def test_nan_in_one_sequence_stays_there():
    (arrays, states), options = inputs(61, 4), {"mesh": mesh_of(sp=8), "boundaries": [0, 20, 20, 20, 61]}
    out, finals = sharding.kda(*arrays, initial_state=states, **options)
    arrays[1][3] = np.nan
    spoilt, spoilt_finals = sharding.kda(*arrays, initial_state=states, **options)
    assert np.isnan(spoilt[19]).all() and np.isnan(spoilt_finals[0]).all()
    close(spoilt[20:], out[20:])
    close(spoilt_finals[1:], finals[1:])


def test_traffic_does_not_grow_with_the_sequence():
    kda = jax.jit(functools.partial(sharding.kda, mesh=mesh_of(sp=8)))
    short, long = (sent(collectives(kda.lower(*inputs(tokens, 1)[0]))) for tokens in (64, 4096))
    assert 0 < short == long


@pytest.mark.slow
@pytest.mark.parametrize("rows", [1, 5])
def test_the_halo_of_a_convolution_also_from_several_devices_back(rows):
    rng, mesh = np.random.default_rng(rows), mesh_of(sp=8)
    x, history, slots = normal(rng, 8 * rows, 2), normal(rng, 4, 3, 2), np.int32([2, 0, 3])
    split = on(
        mesh,
        lambda x, kept, step: SequenceShard(step, rows, ("sp",)).windows(x, kept),
        (P("sp"), P(), P()),
        (P("sp"), P()),
    )
    for _ in range(20):
        ends = np.sort(rng.integers(0, len(x) + 1, 3))
        step = pk.Sequences([0, *ends], rng.integers(0, 2, 3), slots, slots[:, None]).checked(len(x))
        (actual, after), (expected, wanted) = (
            split(x, history, step),
            step.windows(jnp.array(x), jnp.array(history)),
        )
        np.testing.assert_array_equal(np.array(actual)[:, : ends[-1]], np.array(expected)[:, : ends[-1]])
        np.testing.assert_array_equal(after, wanted)


def test_bad_arguments_are_named():
    (q, k, v, decay, beta), _ = inputs(4, 1)
    with pytest.raises(sharding.MeshError, match="no axis 'sp'; it has tp"):
        sharding.kda(q, k, v, decay, beta, mesh=mesh_of(tp=2))
    with pytest.raises(ValueError, match="beta has shape"):
        sharding.kda(q, k, v, decay, beta[1:], mesh=mesh_of(sp=2))
