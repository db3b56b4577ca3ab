"""What a device holds and sends, counted from programs compiled at K3.1 Pro's real size."""

import functools
import math

import jax
import pytest

from hla_jax.cache.pools import shard_bytes
from hla_jax.layers.weights import metadata, named_weights

from support import traffic
from support.checkpoints import ROOT
from support.meshes import needs_devices
from support.operators import needs_native
from support.programs import described, step_of
from support.traffic import K31, collectives, sent

pytestmark = [needs_devices, needs_native]
KDA, SPARSE, MIB = 1, 3, 1 << 20


@functools.cache
def model_on(mesh):
    return described(K31, mesh=mesh)


def held(mesh):
    """By the fullest device: experts, other weights of the text model, pages and recurrent state."""
    model, caches = model_on(mesh), step_of(model_on(mesh), 1).caches
    weights = [
        (w.get_value(), metadata(w)["logical_axes"][0]) for p, w in named_weights(model) if "vision" not in p
    ]
    kinds = (
        [array for array, axis in weights if axis == "experts"],
        [array for array, axis in weights if axis != "experts"],
        jax.tree.leaves([cache for cache in caches if hasattr(cache, "latents")]),
        jax.tree.leaves([cache for cache in caches if hasattr(cache, "recurrent")]),
    )
    return [
        max(
            shard_bytes([a for a in arrays if not mesh or device in a.sharding.device_set])
            for device in jax.devices()
        )
        for arrays in kinds
    ]


@pytest.mark.parametrize(
    ("mesh", "parts"),
    [
        ("sp=2,ep=2,tp=2", (8, 2, 8, 8)),
        pytest.param("dp=2,tp=4", (8, 4, 8, 8), marks=pytest.mark.slow),
        pytest.param("pp=2,sp=3", (6, 2, 6, 6), marks=pytest.mark.slow),
    ],
)
def test_experts_pages_and_state_fall_over_all_axes_and_other_weights_over_tp_and_pp(mesh, parts):
    for whole, share, count in zip(held(None), held(mesh), parts, strict=True):
        assert 0.999 < share / (whole / count) < 1.09


@pytest.mark.parametrize("tokens", [1, 2048])
@pytest.mark.parametrize("layer", [KDA, SPARSE])
def test_a_program_takes_only_a_devices_parts_and_gathers_no_experts_and_no_cache(layer, tokens):
    """A device's experts of a layer are 2 GB, and its latents 302 MB. It attends for all 96 heads."""
    model = model_on("sp=2,ep=2,tp=2")
    step = step_of(model, tokens)
    memory = (lowered := step.layer(layer).lower()).compile().memory_analysis()
    parts = shard_bytes(
        jax.tree.leaves(
            [model.layers[layer], step.caches[layer], step.carry(model.stage_contexts(tokens > 1)[0])]
        )
    )
    assert 0.999 < memory.argument_size_in_bytes / parts < 1.001
    queries = tokens * 96 * 576 * 4
    assert memory.temp_size_in_bytes < (8 * MIB if tokens == 1 else 520 * MIB + queries * (layer == SPARSE))
    found = collectives(lowered)
    assert max(each.result_bytes for each in found) <= queries
    assert ("all-to-all" in {each.kind for each in found}) == (tokens > 1)


@pytest.mark.slow
def test_a_sparse_decode_steps_traffic_does_not_grow_with_the_context():
    model = model_on("sp=2,ep=2,tp=2")
    short, long = (
        sent(collectives(step_of(model, 1, context=n).layer(SPARSE).lower())) for n in (1 << 12, 1 << 20)
    )
    assert 0 < short == long < MIB


@pytest.mark.slow
def test_kdas_traffic_does_not_grow_with_the_sequence():
    """Layer 0 has no experts, so along `sp` it sends only what KDA does."""
    short, long = (
        sent(collectives(step_of(model_on("sp=8"), tokens).layer(0).lower())) for tokens in (64, 8192)
    )
    assert 0 < short == long


@pytest.mark.parametrize("mesh", ["dp=2,sp=2,tp=2", pytest.param("dp=4,tp=2", marks=pytest.mark.slow)])
def test_a_mixed_step_sends_no_state_and_a_device_has_an_eighth_of_it(mesh):
    model, state = model_on(mesh), 96 * 128 * 128 * 4
    few, many = (step_of(model, 64, sequences) for sequences in (2, 8))
    lowered = [step.layer(0).lower() for step in (few, many)]
    assert 0 < sent(collectives(lowered[0])) == sent(collectives(lowered[1]))
    compiled = lowered[0].compile()
    for sharding in (compiled.input_shardings[0][1][0].recurrent, compiled.output_shardings[1][0].recurrent):
        assert 4 * math.prod(sharding.shard_shape(few.caches[0].recurrent.shape)) == 16 * state // 8


@pytest.mark.slow
def test_the_docs_table_of_traffic_is_true():
    assert "\n".join(traffic.table()) in (ROOT / "docs/parallelism.md").read_text()
