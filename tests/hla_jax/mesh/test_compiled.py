"""What a device holds and sends, counted from programs compiled at K3.1 Pro's real size."""

import functools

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
    """By the fullest device: experts, other weights of the text model, and pages."""
    model, caches = model_on(mesh), step_of(model_on(mesh), 1).caches
    weights = [
        (w.get_value(), metadata(w)["logical_axes"][0]) for p, w in named_weights(model) if "vision" not in p
    ]
    kinds = (
        [array for array, axis in weights if axis == "experts"],
        [array for array, axis in weights if axis != "experts"],
        jax.tree.leaves([cache for cache in caches if hasattr(cache, "latents")]),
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
    [("sp=2,ep=2,tp=2", (8, 2, 4)), ("tp=8", (8, 8, 1)), ("pp=2,sp=3", (6, 2, 6))],
)
def test_experts_fall_over_all_axes_other_weights_over_tp_and_pp_and_pages_over_the_rest(mesh, parts):
    for whole, share, count in zip(held(None), held(mesh), parts, strict=True):
        assert 0.999 < share / (whole / count) < 1.09


@pytest.mark.parametrize("tokens", [1, 2048])
@pytest.mark.parametrize("layer", [KDA, SPARSE])
def test_a_program_takes_only_a_devices_parts_and_gathers_no_experts_and_no_cache(layer, tokens):
    """A device's experts of a layer are 2 GB, and its latents 604 MB."""
    model = model_on("sp=2,ep=2,tp=2")
    step = step_of(model, tokens)
    memory = (lowered := step.layer(layer).lower()).compile().memory_analysis()
    parts = shard_bytes(
        jax.tree.leaves(
            [model.layers[layer], step.caches[layer], step.carry(model.stage_contexts(tokens > 1)[0])]
        )
    )
    assert 0.999 < memory.argument_size_in_bytes / parts < 1.001
    assert memory.temp_size_in_bytes < (8 if tokens == 1 else 520) * MIB
    found = collectives(lowered)
    assert max(each.result_bytes for each in found) <= tokens * 48 * 576 * 4, "the queries of 48 heads"
    assert ("all-to-all" in {each.kind for each in found}) == (tokens > 1)


def test_a_sparse_decode_steps_traffic_does_not_grow_with_the_context():
    model = model_on("sp=2,ep=2,tp=2")
    short, long = (
        sent(collectives(step_of(model, 1, context=n).layer(SPARSE).lower())) for n in (1 << 12, 1 << 20)
    )
    assert 0 < short == long < MIB


def test_kdas_traffic_does_not_grow_with_the_sequence():
    """Layer 0 has no experts, so along `sp` it sends only what KDA does."""
    short, long = (
        sent(collectives(step_of(model_on("sp=8"), tokens).layer(0).lower())) for tokens in (64, 8192)
    )
    assert 0 < short == long


@pytest.mark.slow
def test_the_docs_table_of_traffic_is_true():
    assert "\n".join(traffic.table()) in (ROOT / "docs/parallelism.md").read_text()
