"""The counts behind the benchmark's limits, and that its contenders compute the same model."""

import json
import shutil
import sys
import types

import pytest

from hla_jax.checkpoint.description import describe_model
from hla_jax.checkpoint.synthetic import write_random
from hla_jax.errors import CapacityError, HlaError
from hla_jax.families import presets, read_release
from hla_jax.families.layout import Tensor
from hla_jax.layers.quantised import round_activations
from hla_jax.tools.bench import contenders, conversion, plots, speed, startup, towers, weights, work
from hla_jax.tools.bench.llama_bench import LlamaBench
from hla_jax.tools.bench.settings import Settings

from support.checkpoints import changed
from support.family_cases import GLM, LLAMA


def test_work_per_token_of_kimi_linear_cut():
    width, wide = 2304, 32 * 128
    kda = 4 * width * wide + 2 * 128 * (width + wide) + 32 * width
    attention = width * (32 * 192 + 576 + wide) + 512 * 32 * 256
    layers = 3 * kda + attention + 3 * width * 9216 + 3 * (9 * 3 * width * 1024 + 32 * width)
    states, latents = 3 * wide * 128, 576
    model = describe_model(read_release(presets.kimi_linear_cut()), dtype="bfloat16")
    expected = 4 * (layers + 16384 * width + states) + 2 * 1000 * latents  # described weights are float32
    assert work.decode_bytes(model, 1000) == pytest.approx(expected, rel=1e-3)
    expected = 2 * (1000 * (layers + 3 * states) + 500_500 * 32 * (576 + 512) + 16384 * width)
    assert work.prefill_operations(model, 1000) == pytest.approx({"bfloat16": expected}, rel=2e-3)

    packed = describe_model(read_release(presets.kimi_linear_cut(mxfp4=True)), dtype="bfloat16")
    round_activations(packed)
    experts = 3 * 8 * 3 * width * 1024
    assert work.prefill_operations(packed, 1000)["int8"] == 2 * 1000 * experts
    assert work.decode_bytes(model, 1) - work.decode_bytes(packed, 1) == (4 - 17 / 32) * experts


def llama_bench_program(folder, usage):
    """Answers as the real ones do, with a speed that is the sum of the numbers that it was given."""
    (program := folder / "llama bench").write_text(
        f"""#!{sys.executable}
import json, re, sys
if "--help" in sys.argv:
    sys.exit(print("--n-prompt {usage}"))
if "missing" in sys.argv:
    sys.exit("error: failed to load model")
tests = " ".join(sys.argv[sys.argv.index("-p") :])
print(json.dumps([{{"build_commit": tests, "avg_ts": sum(map(int, re.findall("[0-9]+", tests)))}}]))
"""
    )
    program.chmod(0o755)
    return str(program)


@pytest.mark.parametrize(("usage", "decode"), [("--n-depth", "-n 4 -d 30"), ("-gp", "-n 0 -gp 30,4")])
def test_each_kind_of_llama_bench_decodes_after_the_prompt(tmp_path, usage, decode):
    path = llama_bench_program(tmp_path, usage)
    for program in LlamaBench(path), LlamaBench(f"'{path}' -rtr 1"):
        assert program.speed("model", 30, 4) == {"prefill": 30, "decode": 34}
        assert program.version == f"-p 0 {decode}"
    with pytest.raises(HlaError, match="failed to load model"):
        program.speed("missing", 30, 4)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("depth", "--dtype", "bfloat16"), "--dtype does not apply to depth"),
        (("smollm2", "--dtype", "int8"), "dtype"),
        (("smollm2", "--quantize", "q4"), "--quantize"),
        (("smollm2", "--activations", "fp8"), "activations must be"),
        (("smollm2", "--no-peers", "--llama-bench", "true"), "no effect"),
        (("smollm2", "--llama-bench", "/no/such/program"), "does not start with a program"),
        (("smollm2", "--llama-bench", "true"), "is not a llama-bench program"),
    ],
)
def test_bad_options_of_the_shapes_are_refused_before_any_work(hla, arguments, message):
    assert message in hla("bench", *arguments, status=2).err


@pytest.mark.slow
@pytest.mark.parametrize("quantize", [None, "w8a8", "int4"])
def test_llama_cpp_runs_the_qwen_that_we_are_timed_on(tmp_path, quantize):
    pytest.importorskip("llama_cpp")
    narrow = {"hidden_size": 128, "moe_intermediate_size": 32, "shared_expert_intermediate_size": 32}
    shape = speed.Shape(changed(presets.qwen35_cut(), narrow), (speed.LLAMA_CPP,))
    report = speed.measure_speed(shape, Settings(32, 2, 1, quantize=quantize), tmp_path, print)
    assert report["contenders"][speed.LLAMA_CPP]["logit_correlation"] > 0.995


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


@pytest.mark.slow
def test_llama_cpp_runs_the_llama_that_we_are_timed_on(tmp_path):
    pytest.importorskip("llama_cpp")
    report = speed.measure_speed(speed.SHAPES["smollm2"], Settings(40, 2, 1), tmp_path, print)
    assert report["contenders"][speed.LLAMA_CPP]["logit_correlation"] > 0.999


def test_weights_are_not_written_to_a_disk_that_cannot_hold_every_copy(tmp_path, monkeypatch):
    size = weights.checkpoint_bytes(read_release(config := presets.tiny_config(2)))
    monkeypatch.setattr(shutil, "disk_usage", lambda folder: types.SimpleNamespace(free=size + 1))
    with pytest.raises(CapacityError, match="choose another --folder"):
        weights.write_weights(config, tmp_path, copies=2)
    assert not any(tmp_path.iterdir())


def test_a_start_that_fails_is_not_timed():
    with pytest.raises(HlaError, match="no model"):
        startup._seconds_to_output(("-c", "raise SystemExit('no model')"), {})


def test_the_plot_has_a_bar_for_each_program_and_phase():
    results = {speed.OURS: {"prefill": 9, "decode": 3}, speed.LLAMA_CPP: {"prefill": 6, "decode": 2}}
    figure = plots.plot_report({"smollm2": {"contenders": results}, "startup": {}})
    assert [[bar.get_width() for bar in axes.patches] for axes in figure.axes] == [[9, 6], [3, 2]]


@pytest.mark.slow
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


def test_int8_activations_are_not_reported_for_weights_that_ignore_them(tmp_path):
    write_random(tmp_path, LLAMA | {"model_type": "llama"})
    with pytest.raises(HlaError, match="add --quantize"):
        contenders.Ours(tmp_path, Settings(activations="int8"), 16)
