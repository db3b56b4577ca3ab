"""The counts behind the benchmark's limits, and that its contenders compute the same model."""

import json

import pytest

from hla_jax.bench import conversion, speed, towers, work
from hla_jax.bench.settings import Settings
from hla_jax.families import presets, read_release
from hla_jax.families.layout import Tensor

from support.checkpoints import changed
from support.family_cases import GLM


def test_work_per_token_of_kimi_linear_cut():
    width, wide = 2304, 32 * 128
    kda = 4 * width * wide + 2 * 128 * (width + wide) + 32 * width
    attention = width * (32 * 192 + 576 + wide) + 512 * 32 * 256
    layers = 3 * kda + attention + 3 * width * 9216 + 3 * (9 * 3 * width * 1024 + 32 * width)
    states, latents = 3 * wide * 128, 576
    release = read_release(presets.kimi_linear_cut())
    expected = 2 * (layers + 16384 * width) + 4 * (states + 1000 * latents)
    assert work.decode_bytes(release, 1000) == pytest.approx(expected, rel=2e-3)
    expected = 2 * (1000 * (layers + 3 * states) + 500_500 * 32 * (576 + 512) + 16384 * width)
    assert work.prefill_operations(release, 1000) == pytest.approx(expected, rel=2e-3)


@pytest.mark.slow
def test_transformers_runs_the_model_that_we_are_timed_on(tmp_path):
    pytest.importorskip("transformers")
    narrow = {"hidden_size": 64, "intermediate_size": 64, "moe_intermediate_size": 32}
    shape = speed.Shape(changed(presets.kimi_linear_cut(), narrow), speed.TRANSFORMERS[:1])
    report = speed.measure_speed(shape, Settings(8, 2, 1), tmp_path, print)
    assert report["contenders"][speed.TRANSFORMERS[0]]["logit_correlation"] > 0.9999
    assert report["contenders"][speed.TRANSFORMERS[0]]["device"] == speed._torch_device()
    assert list(report["ratios"]) == [speed.TRANSFORMERS[0]]


@pytest.mark.slow
def test_a_long_prompt_goes_to_the_faster_dtype_of_transformers_in_chunks(tmp_path):
    pytest.importorskip("transformers")
    shape = speed.Shape(
        {"model_type": "glm5_next", **GLM, "image_token_id": 96},
        speed.TRANSFORMERS,
        40,
        "Glm5NextForConditionalGeneration",
        16,
    )
    report = speed.measure_speed(shape, Settings(None, 2, 1), tmp_path, print)
    for phase in speed.PHASES:
        assert max(speed.TRANSFORMERS, key=lambda name: report["trials"][name][phase]) in report["ratios"]
    assert all(result["logit_correlation"] > 0.9 for result in report["contenders"].values())


@pytest.mark.slow
def test_both_sides_of_the_tower_benchmark_compute_the_same_features(tmp_path, monkeypatch):
    pytest.importorskip("transformers")
    small = {"depth": 1, "hidden_size": 64, "projection_intermediate_size": 8}
    monkeypatch.setattr(towers, "SIDE", 8)
    monkeypatch.setattr(
        towers,
        "TOWERS",
        {"glm5_next": changed(presets.glm_tower(), {f"vision_config.{k}": v for k, v in small.items()})},
    )
    results = towers.measure_towers(Settings(), tmp_path, print)["towers"]["glm5_next"]
    assert 0 < results[towers.PEER]["feature_error"] < 1e-4


def test_the_conversion_benchmark_runs_the_command_and_cleans_up(hla, tmp_path, monkeypatch):
    monkeypatch.setattr(conversion, "SIZES", [5000])
    monkeypatch.setattr(
        conversion, "_k31_tensors", lambda: [Tensor(str(n), (30, 40), "U8") for n in range(9)]
    )
    shown = hla("bench", "convert", "--rounds", 1, "--folder", tmp_path, "--json")
    (row,) = json.loads(shown.out)["convert"]["checkpoints"]
    assert row["tensors"] == 4
    assert 50e6 < row["peak_anonymous_bytes"] < 2e9
    assert not any(tmp_path.iterdir())
