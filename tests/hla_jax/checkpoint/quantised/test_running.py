"""Quantised models as they run: on a mesh, streamed, with rounded activations, and in sessions."""

import collections
import json

import jax
import numpy as np
import pytest

import hla_jax
from hla_jax.checkpoint.quantising import quantize
from hla_jax.layers.quantised import QuantisedWeight
from hla_jax.layers.weights import named_weights, operand

from support.checkpoints import editing_tensors, load_small, random_ids, within
from support.family_cases import committed
from support.meshes import needs_devices
from support.stored_schemes import SCHEMES, write_pair

IDS = random_ids(0, 30, 90)


def load(folder, backend="auto", mesh=None, **options):
    engine = hla_jax.EngineConfig(page_size=16, step_tokens=64, max_sequences=4, device_tokens=512)
    return hla_jax.load(folder, "float32", backend, mesh, engine, **options)


@needs_devices
@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "scheme", "mesh"),
    [
        ("llama", "gptq-v2-desc-act", "sp=2,tp=4"),
        ("llama", "int4-by-row", "tp=5,attn_tp=1"),
        ("llama", "awq", "pp=2,tp=4"),
        ("llama", "fp8", "tp=6,attn_tp=2"),
        ("qwen3.5-moe", "nvfp4", "ep=2,tp=2"),
        ("qwen3.5-moe", "W8A8_MXFP8", "sp=3,tp=2"),
        ("kimi-k3.1", "W4A8_DYNAMIC", "pp=2,ep=2,tp=2"),
        ("glm", "int8-in-words", "tp=2"),
    ],
)
def test_a_mesh_gives_the_logits_of_the_decoded_weights_and_holds_what_is_planned(
    model, scheme, mesh, tmp_path
):
    packed, exact = write_pair(tmp_path, model, scheme)
    llm = load(packed, mesh=mesh)
    within(llm.logits(IDS), load(exact).logits(IDS))
    if model == "llama" and SCHEMES[scheme].declared["quant_method"] == "compressed-tensors":
        # Only there does the config say what the files have: a quantised head too.
        held = collections.Counter()
        for shard in (shard for array in jax.tree.leaves(llm.model) for shard in array.addressable_shards):
            held[shard.device] += shard.data.nbytes
        assert hla_jax.plan(packed, "cpu", 16, mesh=mesh).memory.weights == max(held.values())
    llm.save(tmp_path / "saved")
    within(load(tmp_path / "saved").logits(IDS), load(exact).logits(IDS))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "scheme"), [("qwen3.5-moe", "awq"), ("qwen3.5-moe", "modelopt-fp8"), ("llama", "int4-actorder")]
)
def test_streamed_weights_and_a_range_of_layers(model, scheme, tmp_path):
    packed, exact = write_pair(tmp_path, model, scheme)
    within(load(packed, stream=True, layers="1:2").logits(IDS), load(exact, layers="1:2").logits(IDS))


@pytest.mark.parametrize(
    ("scheme", "rounds"),
    [("int8", True), ("awq", True), ("mxfp4", True), ("nvfp4", True), ("fp8", False), ("mxfp8", False)],
)
def test_activations_flag_the_formats_that_can_round_and_warn_if_none_can(scheme, rounds, tmp_path, caplog):
    packed, _ = write_pair(tmp_path, "square", scheme)
    models = load(packed).model, load(packed, activations="INT8").model
    for model, expected in zip(models, (False, rounds), strict=True):
        weights = [x for _, x in named_weights(model, whole=True) if isinstance(x, QuantisedWeight)]
        assert [operand(each).int8_inputs for each in weights] == 8 * [expected]
    assert (jax.tree.structure(models[0].layers[0]) != jax.tree.structure(models[1].layers[0])) == rounds
    assert ("has no effect" in caplog.text) != rounds


def test_other_activations_are_refused_before_any_file_is_read(hla):
    for value in ("fp8", "", True):
        with pytest.raises(hla_jax.ConfigError, match='activations must be "int8" or None'):
            hla_jax.load("absent", activations=value)
    for command in (("generate", "demo", "a"), ("chat", "demo"), ("verify", "demo")):
        assert "activations must be" in hla(*command, "--activations", "int4", status=2).err


@pytest.mark.slow
def test_rounded_activations_are_another_function_in_programs_sessions_and_verify(tmp_path, hla):
    folder = quantize(committed("llama")[0], tmp_path / "model", "w8a8").destination
    exact, rounding = load(folder, "xla"), load(folder, "xla", activations="int8")
    before = exact.logits(IDS)
    assert 1e-3 < np.abs(rounding.logits(IDS) - before).max() < 0.2
    np.testing.assert_array_equal(exact.logits(IDS), before)
    for writer, other in ((exact, rounding), (rounding, exact)):
        (session := writer.session()).append(IDS)
        session.save(tmp_path / "session")
        assert writer.resume(tmp_path / "session").tokens == session.tokens
        with pytest.raises(hla_jax.CheckpointError, match="activations was"):
            other.resume(tmp_path / "session")
    options = "--backend", "xla", "--activations", "int8", "--stages", "layers", "--tokens", 16, "--json"
    assert "INT8 activations" in json.dumps(json.loads(hla("verify", folder, *options).out))


@pytest.mark.slow
def test_kimis_rot_proj_turns_the_features_of_an_image(demo, folder, tmp_path):
    rng = np.random.default_rng(0)
    rotation = np.float32(np.linalg.qr(rng.standard_normal((96, 96)))[0])
    with editing_tensors(folder) as tensors:
        tensors["mm_projector.rot_proj.weight"] = np.ascontiguousarray(rotation)
    image = rng.integers(256, size=(28, 56, 3), dtype=np.uint8)
    load_small(folder).save(tmp_path / "saved")
    within(
        load_small(tmp_path / "saved").image_features(image), demo.image_features(image) @ rotation.T, 1e-5
    )
