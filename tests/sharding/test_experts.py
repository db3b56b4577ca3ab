import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

from sharding import collectives, experts
from sharding.expert_copies import CopyTable, copy_experts

from support import h100, ragged
from support.meshes import mesh_of, needs_devices, on
from support.operators import small_integers
from support.traffic import collectives as compiled_collectives

pytestmark = needs_devices
ragged.emulate()
AXES = "sp", "ep"
ROWS = P(AXES)


def routed(x, shares, factors, ids, *, used, is_ragged):
    """An expert multiplies by its factor. Each of 8 devices has two."""

    def own(x, ids, shares, rows):
        scaled = x * jnp.where(ids < 0, 0, factors[ids] * shares).sum(axis=1, keepdims=True).astype(x.dtype)
        return jnp.where(jnp.arange(len(x))[:, None] < rows, scaled, 0)

    own_used = used - collectives.index(AXES) * len(x)
    return experts.dispatch_and_combine(own, x, ids, shares, own_used, 2, AXES, ragged=is_ragged)


def on_eight(**options):
    return on(mesh_of(sp=2, ep=4), functools.partial(routed, **options), ROWS, ROWS)


def routings(rng, tokens):
    even = np.argsort(rng.random((tokens, 16)))[:, :2]
    one_hot = np.stack([np.full(tokens, 15), even[:, 0] % 15], axis=1)
    return even, np.tile([5, 4], (tokens, 1)), one_hot, np.where(even == 3, -1, even // 4)


@pytest.mark.parametrize("is_ragged", [False, True])
def test_no_token_is_dropped_under_any_skew_and_gradients_pass(is_ragged):
    rng, used = np.random.default_rng(0), 500
    *arrays, cotangent = (small_integers(rng, *shape) for shape in ((512, 3), (512, 2), (16,), (512, 3)))
    assert experts.capacity(64, 2, 8) < 64 / 2, "so the skewed ones take three rounds"

    def plain(x, shares, factors, ids):
        is_picked = (np.arange(512)[:, None] < used) & (ids >= 0)
        load = jnp.zeros(16, int).at[ids].add(is_picked)
        return x * jnp.where(is_picked, factors[ids] * shares, 0).sum(axis=1, keepdims=True), load

    @functools.partial(jax.jit, static_argnums=0)
    def with_gradients(function, ids):
        out, backward, load = jax.vjp(lambda *arrays: function(*arrays, ids), *arrays, has_aux=True)
        return out, load, *backward(cotangent)

    run = on_eight(used=used, is_ragged=is_ragged)
    for ids in routings(rng, 512):
        for found, expected in zip(with_gradients(run, ids), with_gradients(plain, ids), strict=True):
            np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize("is_ragged", [False, True])
def test_a_decode_step_in_bfloat16_keeps_every_bit_of_its_weights_in_two_collectives(is_ragged):
    rng = np.random.default_rng(1)
    x, factors = small_integers(rng, 32, 3).astype(jnp.bfloat16), np.full(16, 2.0**20, np.float32)
    shares = np.tile(np.float32([1 + 2.0**-20, -1]), (32, 1))  # in BF16 they would cancel
    run, ids = on_eight(used=29, is_ragged=is_ragged), np.tile([5, 4], (32, 1))
    np.testing.assert_array_equal(run(x, shares, factors, ids)[0], x * (np.arange(32)[:, None] < 29))
    if not is_ragged:
        found = compiled_collectives(run.lower(x, shares, factors, ids))
        assert [each.kind for each in found] == ["all-to-all"] * 2


def test_the_ragged_form_lowers_for_tpus():
    run, ids = on_eight(used=500, is_ragged=True), np.zeros((512, 2), np.int32)
    traced = run.trace(jnp.ones((512, 128), jnp.bfloat16), ids.astype(np.float32), np.ones(16), ids)
    text = traced.lower(lowering_platforms=("tpu",)).as_text()
    assert text.count("@ragged_all_to_all") == 2 and "stablehlo.all_to_all" not in text


@pytest.mark.slow
@h100.needs_plugin
def test_the_ragged_form_compiles_for_64_h100s_in_bounded_buffers():
    """A step has 8,192 tokens, whose rows take 59 MB. One expert's matrix takes 5.5 MB."""
    report = h100.in_a_subprocess(h100.report_on_dispatch, 128)
    assert report["forward"]["ragged"] == 2 < report["backward"]["ragged"]
    assert report["forward"]["working_bytes"] < 70e6 and report["copy"]["working_bytes"] < 20e6


def zipf_routing(rng, popularity, tokens):
    """Picks 16 different experts for each token, each next one in proportion to 1 / its rank."""
    keys = rng.standard_exponential((tokens, len(popularity)), np.float32) * (1 + popularity)
    return np.argpartition(keys, 16, axis=1)[:, :16].astype(np.int32)


@pytest.mark.parametrize(("order", "spares"), [("shuffled", 1), ("hottest first", 2)])
def test_copies_balance_zipf_routing_of_896_experts_on_64_devices(order, spares):
    rng, each = np.random.default_rng(0), 14
    popularity = rng.permutation(896) if order == "shuffled" else np.arange(896)
    measured, held_out = (zipf_routing(rng, popularity, 4096) for _ in range(2))
    load = np.bincount(measured.ravel(), minlength=896)
    table = CopyTable.empty(64, spares).rebalanced(load)

    def fullest(devices):
        return np.bincount(devices.ravel(), minlength=64).max() / (devices.size / 64)

    assert fullest(held_out // each) > 3
    held = np.concatenate([np.arange(896).reshape(64, each), table.experts], axis=1).ravel()
    to_places = jax.jit(CopyTable.places, static_argnums=4)
    for sequences in (1, 64, 4096):  # from one prompt to one decode step
        places = np.asarray(to_places(table, held_out, *np.divmod(np.arange(4096), sequences), each))
        np.testing.assert_array_equal(held[places], held_out)
        assert fullest(places // (each + spares)) <= 1.2
    by_place = np.bincount(places.ravel(), minlength=len(held)).reshape(64, -1)
    np.testing.assert_array_equal(table.by_expert(by_place), np.bincount(held_out.ravel(), minlength=896))
    assert table.rebalanced(load) is table, "the same load moves nothing"


def test_no_placement_is_worse_than_the_last_or_gives_a_ticket_to_two_copies():
    rng = np.random.default_rng(0)
    for devices, each, spares in ((2, 1, 1), (3, 2, 4), (8, 3, 1)):
        table = CopyTable.empty(devices, spares)
        for scale in (0, 1, 3, 100, 10**9, 1, 1000):
            load = (scale * rng.pareto(1.0, devices * each)).astype(np.int64)
            before, table = table, table.rebalanced(load)
            assert table.device_loads(load).max() <= before.device_loads(load).max()
            for expert in range(devices * each):
                is_its = (table.experts == expert) & (table.first < table.stop)
                edges = np.ravel(sorted(zip(table.first[is_its], table.stop[is_its], strict=True)))
                assert (np.diff([0, *edges, 2**16]) >= 0).all()


def test_experts_are_copied_bit_for_bit_and_other_places_are_kept():
    rng = np.random.default_rng(0)
    bits = [rng.integers(0, 256, (24, 5, 4), np.uint8) for _ in range(3)]  # NaN and subnormals among them
    stacks = [x.view(dtype) for x, dtype in zip(bits, (np.float32, jnp.bfloat16, np.int8), strict=True)]
    wanted = np.where(rng.random((8, 2)) < 0.3, -1, rng.integers(0, 24, (8, 2)))
    run = on(mesh_of(sp=2, ep=4), functools.partial(copy_experts, axes=AXES), (ROWS, ROWS, P()), ROWS)
    for stack, spares in zip(
        stacks, run(stacks, [np.ones_like(x[:16]) for x in stacks], wanted), strict=True
    ):
        expected = np.concatenate([stack, np.ones_like(stack[:1])])[wanted.ravel()]
        np.testing.assert_array_equal(np.asarray(spares).view(np.uint8), expected.view(np.uint8))
    large = (jax.ShapeDtypeStruct((count, 1000, 1000), jnp.bfloat16) for count in (800, 16))
    assert run.lower(*large, wanted).compile().memory_analysis().temp_size_in_bytes < 20e6, "of 200 MB"
