import json

import numpy as np
import pytest

import hla_jax
from hla_jax.analysis import verification
from hla_jax.analysis.recording import record

from support.checkpoints import ROOT, editing_json, editing_tensors, golden, load_small
from support.family_cases import committed
from support.meshes import needs_devices

MODEL = "layers,end-to-end"


def file_of(folder, part="text"):
    return folder.parent / f"{part}-{folder.name}.npz"


@pytest.mark.parametrize(("kind", "part"), [("mxfp4", "text"), ("f32", "text"), ("mxfp4", "image")])
def test_the_golden_files_pass_as_they_are(kind, part):
    folder, _ = golden(kind=kind)
    result = hla_jax.verify(load_small(folder), file_of(folder, part), stages=MODEL)
    assert result.passed and result.stages["layers"] == result.stages["end-to-end"] == "passed"
    wanted = {"vision tower", "mean KL"} if part == "image" else {"indexer", "router", "head", "greedy text"}
    assert wanted <= {check.part for check in result.checks}


@pytest.mark.slow
@pytest.mark.parametrize("layers", ["0:3", "3:6", "5:"])
def test_a_run_of_streamed_layers_against_the_whole_models_trace(layers):
    folder, expected = golden()
    result = hla_jax.verify(load_small(folder, layers=layers, stream=True), expected, stages=MODEL)
    start, stop = layers.split(":")
    assert result.passed and result.stages["end-to-end"] == "skipped"
    assert {check.layer for check in result.checks} - {None} == set(range(int(start), int(stop or 9)))
    assert any(check.part == "head" for check in result.checks) == (not stop)


@pytest.mark.slow
@needs_devices
def test_a_mesh_against_one_device_with_a_fault_on_the_mesh(demo, folder):
    with editing_tensors(folder) as tensors:
        tensors["language_model.model.layers.3.self_attn.indexer.weights_proj.weight"] *= -1
    result = hla_jax.verify(
        load_small(folder, mesh="sp=2,tp=2", layers="3:4"), record(demo, range(40)), stages="layers"
    )
    assert [fault.place for fault in result.faults] == ["layer 3, indexer"]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["glm", "qwen3.5-moe", "llama"])
def test_against_transformers(name):
    pytest.importorskip("transformers")
    result = hla_jax.verify(load_small(folder := committed(name)[0]), "transformers", tokens=40, stages=MODEL)
    assert result.passed, result
    wanted = {"embedding", "mixer input", "mixer", "feed-forward", "output", "head", "greedy text"}
    wanted |= {"router", "router weights"} if name != "llama" else set()
    assert wanted | ({"indexer"} if name == "glm" else set()) <= {check.part for check in result.checks}
    if name == "glm":  # from the middle, with hyper-connections
        assert hla_jax.verify(
            load_small(folder, layers="1:"), "transformers", tokens=40, stages="layers"
        ).passed
        with pytest.raises(hla_jax.ConfigError, match="reuses an earlier layer's selection"):
            load_small(folder, layers="2:")


@pytest.mark.slow
def test_bfloat16_passes_its_own_tolerance_and_not_float32s(demo, demo_folder):
    llm = load_small(demo_folder, dtype="bfloat16")
    assert hla_jax.verify(llm, demo, tokens=40, stages="layers").passed
    assert not hla_jax.verify(llm, demo, tokens=40, stages="layers", tolerance=2e-4).passed


@pytest.mark.slow
def test_the_command_with_all_stages_its_files_and_its_status(hla, folder, tmp_path, monkeypatch):
    cases = list(verification.small_cases())
    monkeypatch.setattr(verification, "small_cases", lambda: [case for case in cases if "norm" in case.name])
    hla("trace", folder, trace := tmp_path / "trace.npz", "--tokens", 12)
    assert "exists" in hla("trace", folder, trace, status=2).err
    shown = hla("verify", folder, "--reference", trace, "--output", tmp_path / "out").out
    assert "operators: passed, layers: passed, end-to-end: passed" in shown
    assert "Not checked: the indexer's ranking" in shown
    assert json.loads((tmp_path / "out/verify.json").read_text())["passed"]
    assert (tmp_path / "out/verify.png").read_bytes().startswith(b"\x89PNG")
    with editing_tensors(folder) as tensors:
        tensors["language_model.model.layers.1.self_attn.o_proj.weight"] *= 2
    report = json.loads(
        hla("verify", folder, "--reference", trace, "--stages", MODEL, "--json", status=1).out
    )
    assert (report["faults"][0]["layer"], report["faults"][0]["part"]) == (1, "mixer")


def test_a_trace_of_some_layers_passes_no_more_than_it_has(demo, demo_folder, folder):
    with editing_tensors(folder) as tensors:
        tensors["language_model.model.layers.3.self_attn.o_proj.weight"] *= 0
    whole, middle = record(demo, "abcdef"), record(load_small(demo_folder, layers="2:4"), "abcdef")
    thinned = {key: x for key, x in whole.items() if not key.startswith("layers.") or ".0." in key}
    result = hla_jax.verify(load_small(folder), thinned, stages=MODEL)
    assert result.stages["end-to-end"] == "failed" and "layers 1-4" in result.skipped
    assert hla_jax.verify(load_small(demo_folder, layers="0:1"), thinned, stages=MODEL).passed
    for layers in ("2:4", "3:4"):
        assert hla_jax.verify(load_small(demo_folder, layers=layers), middle, stages=MODEL).passed
    with pytest.raises(hla_jax.ConfigError, match="it has layers 2-3, and this model 0-4"):
        hla_jax.verify(demo, middle)
    misnamed = {key: whole[key] for key in ("input_ids", "embedded")} | {"layers.0.states": whole["embedded"]}
    with pytest.raises(
        hla_jax.ConfigError, match=r"nothing of the model.*states: a layer's trace has no such"
    ):
        hla_jax.verify(demo, misnamed, stages=MODEL)


@pytest.mark.parametrize("dtype", ["torch.float32", b"float32", "FP32"])
def test_float32_by_any_name_keeps_its_tolerance(demo, dtype):
    arrays = record(demo, "abcdef") | {"dtype": dtype, "format": "1"}
    arrays["layers.1.attn_out"] *= 1.03
    assert not hla_jax.verify(demo, arrays, stages="layers").passed


def test_a_trace_in_format_1_still_opens():
    llm = load_small(committed("llama")[0])
    assert hla_jax.verify(llm, ROOT / "tests/golden/trace-format-1.npz", stages=MODEL).passed


def test_a_trace_of_another_model_or_prompt_is_refused_with_the_difference(demo, folder):
    def refusal(llm, arrays, *prompt):
        with pytest.raises(hla_jax.ConfigError) as caught:
            hla_jax.verify(llm, arrays, *prompt, stages=MODEL)
        return str(caught.value)

    arrays = record(demo, "abcdef")
    assert "another prompt: at position 2 it has token 99, and this one has 120" in refusal(
        demo, arrays, "abxdef"
    )
    assert "it has 6 tokens, and this one has 3" in refusal(demo, arrays, "abc")
    assert "layers.1.expert_ids, token 0 picks [8, 8]" in refusal(
        demo, arrays | {"layers.1.expert_ids": np.full((6, 2), 8)}
    )
    assert "nothing of the model can be checked" in refusal(demo, {"input_ids": [1]})
    with editing_json(folder / "config.json") as config:
        config["text_config"]["dsa_config"]["index_topk"] = 8
    assert "indexer: top_k 16 -> 8" in refusal(load_small(folder), arrays)
    k31, k3 = golden(), golden("kimi-k3")
    assert "it lacks layers.3.index_ids" in refusal(load_small(k31[0]), k3[1])
    assert "it has layers.3.index_ids, which this model lacks" in refusal(load_small(k3[0]), k31[1])
    assert "another model" in refusal(demo, k31[1])


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        (None, "cannot read .* as a trace"),
        ({"format": 2, "input_ids": [1]}, "has format 2"),
        ({"dtype": "int8", "input_ids": [1]}, "dtype must be"),
        ({"input_ids": [[1, 2]]}, "no batch axis"),
        ({"input_ids": [1], "logits": [[np.nan]]}, "logits must be numbers, with no NaN"),
        ({"input_ids": np.array([{}])}, "cannot read .* as a trace"),
    ],
)
def test_a_damaged_trace(demo, tmp_path, arrays, message):
    (path := tmp_path / "trace.npz").write_text("not an archive")
    if arrays:
        np.savez(path, **arrays)
    with pytest.raises(hla_jax.CheckpointError, match=message):
        hla_jax.verify(demo, path)
