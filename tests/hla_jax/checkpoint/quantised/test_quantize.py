"""`hla quantize`."""

import json
import tracemalloc

import numpy as np
import pytest

import hla_jax
from hla_jax.checkpoint import quantising
from hla_jax.checkpoint.description import expected_tensors
from hla_jax.checkpoint.quantising import quantize
from hla_jax.checkpoint.synthetic import write_random
from hla_jax.layers.quantised import QuantisedWeight
from hla_jax.layers.weights import named_weights, operand
from pallas_kernels.matmul.formats import unpacked

from support.checkpoints import editing_tensors, load_small, read_tensors
from support.conversions import files_of, names_in, no_file_larger_than, write_tiny
from support.stored_schemes import MODELS, write_pair
from support.weights import loaded

DOWN = "model.layers.0.mlp.down_proj.weight"
_E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])
LEVELS = {
    "w8a8": np.arange(-127, 128),
    "w4a8": np.arange(-8, 8),
    "int4": np.arange(-8, 8),
    "mxfp4": np.concatenate([_E2M1, -_E2M1]),
}


@pytest.fixture(scope="module")
def square(tmp_path_factory):
    folder = write_random(tmp_path_factory.mktemp("square"), MODELS["square"])
    with editing_tensors(folder) as tensors:
        tensors[DOWN][3] = 0
    (folder / "generation_config.json").write_text('{"eos_token_id": 1}')
    return folder


@pytest.mark.parametrize(
    ("name", "held_as", "groups", "scale_dtype", "most"),
    [
        ("w8a8", "int8", 1, "bfloat16", 0.007),
        ("w4a8", "int4", 1, "float32", 0.1),
        ("int4", "int4", 2, "bfloat16", 0.1),
        ("mxfp4", "mxfp4", 2, "uint8", 0.12),
    ],
)
def test_each_weight_becomes_the_nearest_value_of_its_grid(
    square, tmp_path, name, held_as, groups, scale_dtype, most
):
    done, original = quantize(square, tmp_path / "out", name), np.float64(read_tensors(square)[DOWN])
    origin, model = loaded(done.destination)
    down = operand(model.layers[0].feed_forward.down)
    assert (down.name, down.scale.shape, down.scale.dtype) == (held_as, (64, groups), scale_dtype)
    scale = 2.0 ** (np.float64(down.scale) - 127) if name == "mxfp4" else np.float64(down.scale)
    grid = np.repeat(scale, 64 // groups, axis=1)[..., None] * LEVELS[name]
    error = np.abs(np.asarray(unpacked(down)) - original)
    np.testing.assert_allclose(error, np.abs(grid - original[..., None]).min(axis=-1), atol=1e-7)
    assert done.errors[DOWN] == pytest.approx(np.linalg.norm(error) / np.linalg.norm(original), rel=1e-4)
    assert (len(done.errors), done.errors[DOWN] < most) == (7, True)
    assert origin.files["generation_config.json"] == b'{"eos_token_id": 1}'
    declared = {x.name: x.shape for x in expected_tensors(origin.release).values()}
    assert declared == {key: x.shape for key, x in read_tensors(done.destination).items()}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "name", "packed"),
    [
        (
            "qwen3.5-moe",
            "w4a8",
            "query key value gate output up down shared.gate shared.up shared.down",
        ),
        (
            "kimi-k3.1",
            "mxfp4",
            "query key value gate output query_down query_up latent_down indexer.query up down latent_up "
            "shared.gate shared.up shared.down",
        ),
    ],
)
def test_a_hybrid_models_large_matrices_are_packed_and_the_rest_is_copied(model, name, packed, tmp_path):
    source = write_random(tmp_path / "source", MODELS[model])
    before, after = (
        dict(named_weights(loaded(folder)[1], whole=True))
        for folder in (source, quantize(source, tmp_path / "out", name).destination)
    )
    quantised = {path for path, weight in after.items() if isinstance(weight, QuantisedWeight)}
    assert {path.split(".", 3)[3] for path in quantised} == set(packed.split())
    for path in before.keys() - quantised:
        np.testing.assert_array_equal(after[path][...], before[path][...])
    for part in ("gate", "up", "down"):
        stack, floats = (operand(each[f"layers.1.feed_forward.{part}"]) for each in (after, before))
        assert np.linalg.norm(np.asarray(unpacked(stack)) - np.float32(floats)) < 0.13 * np.linalg.norm(
            np.float32(floats)
        )


def test_a_quantised_source_is_decoded_first(tmp_path):
    packed, exact = write_pair(tmp_path, "square", "W4A8_MXFP")
    done = quantize(packed, tmp_path / "out", "mxfp4")
    assert set(done.errors.values()) == {0}
    assert names_in(done.destination) == [
        "config.json",
        "model-00001-of-00001.safetensors",
        "model.safetensors.index.json",
    ]
    np.testing.assert_array_equal(
        read_tensors(done.destination)["lm_head.weight"], read_tensors(exact)["lm_head.weight"]
    )


def test_an_interrupted_run_leaves_nothing_that_loads_and_goes_on(square, tmp_path, monkeypatch):
    monkeypatch.setattr(quantising, "SHARD_BYTES", 5000)
    whole = quantize(square, tmp_path / "whole", "int4")
    monkeypatch.setattr(quantising, "round_rows", failing_after(4, quantising.round_rows))
    with pytest.raises(KeyboardInterrupt):
        quantize(square, tmp_path / "out", "int4")
    with pytest.raises(hla_jax.CheckpointError, match="is not whole"):
        hla_jax.load(tmp_path / "out")
    done = quantize(square, tmp_path / "out", "int4")
    assert 0 < done.resumed_bytes < done.tensor_bytes
    assert (files_of(done.destination), done.errors) == (files_of(whole.destination), whole.errors)
    assert names_in(tmp_path) == ["out", "whole"]


def failing_after(count, function):
    calls = iter(range(10**6))

    def failing(*arguments):
        if next(calls) == count:
            raise KeyboardInterrupt
        return function(*arguments)

    return failing


def test_what_is_refused_leaves_the_destination_as_it_was(square, tmp_path, hla):
    (target := tmp_path / "target").mkdir()
    (target / "mine").write_text("mine")
    assert "exists; --force" in hla("quantize", square, target, "--format", "int4", status=2).err
    assert (
        "one of w8a8, w4a8, int4, mxfp4," in hla("quantize", square, target, "--format", "q4", status=2).err
    )
    with pytest.raises(hla_jax.CheckpointError, match="overlaps the source"):
        quantize(square, square, "int4", force=True)
    with pytest.raises(hla_jax.CheckpointError, match="File too large"), no_file_larger_than(2500):
        quantize(square, target, "int4", force=True)
    with pytest.raises(hla_jax.ConfigError, match="divide into the groups of int4"):
        quantize(narrow := write_tiny(tmp_path / "narrow"), target, "int4", force=True)
    with editing_tensors(narrow) as tensors:
        tensors[DOWN][0, 0] = np.inf
    with pytest.raises(hla_jax.CheckpointError, match=f"{DOWN} .* not finite"):
        quantize(narrow, target, "w8a8", force=True)
    assert files_of(target) == {"mine": b"mine"}


@pytest.mark.slow
def test_memory_follows_the_largest_matrix_and_not_the_model(tmp_path):
    source = write_random(
        tmp_path / "source", MODELS["square"] | {"num_hidden_layers": 24, "intermediate_size": 16384}
    )
    tracemalloc.start()
    done = quantize(source, tmp_path / "out", "w8a8")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < done.tensor_bytes / 3


@pytest.mark.slow
def test_the_reported_divergence_is_that_of_the_two_models(tmp_path, hla):
    (text := tmp_path / "text.txt").write_text("The pass key is 4711. Remember it, as it will be asked for.")
    shown = hla(
        "quantize",
        "demo",
        tmp_path / "out",
        "--format",
        "w4a8",
        "--text-file",
        text,
        "--tokens",
        40,
        "--json",
    )
    models = [load_small(each) for each in ("demo", tmp_path / "out")]
    ids = (models[0].tokenizer.start_ids + models[0].tokenizer.encode(text.read_text()))[:40]
    p, q = (
        x - np.logaddexp.reduce(x, axis=1, keepdims=True) for x in (np.float64(m.logits(ids)) for m in models)
    )
    kl, agreement = (np.exp(p) * (p - q)).sum(axis=1), np.mean(p.argmax(axis=1) == q.argmax(axis=1))
    expected = {"tokens": 40, "kl": kl.mean(), "worst_kl": kl.max(), "top1_agreement": agreement}
    assert kl.mean() > 1e-4
    assert json.loads(shown.out)["divergence"] == pytest.approx(expected, rel=1e-2)
