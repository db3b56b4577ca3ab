"""The MTP draft's logits, as the engine computes them, against those of `transformers`."""

import numpy as np
import pytest

import hla_jax

from support.checkpoints import TOLERANCE, editing_tensors, within
from support.meshes import needs_devices
from support.mtp import CASES, STEPS, drafted_logits, expected, with_mtp
from support.speculation import REPLY, assert_same_outputs, is_exact, load_with

slow = pytest.mark.slow


def largest_error(case, folder, monkeypatch, **options):
    ids, logits = expected(case)
    llm, seen = drafted_logits(folder, ids, monkeypatch, **options)
    assert 0 < llm.stats.accepted_tokens < llm.stats.drafted_tokens
    assert {step for _, step, _ in seen} == set(range(STEPS))
    assert len({anchor for anchor, _, _ in seen}) >= 6
    return np.max([np.abs(own - logits[anchor, step]) for anchor, step, own in seen])


@pytest.mark.parametrize("case", [pytest.param(case, marks=[slow] * (case != "qwen3.5")) for case in CASES])
def test_every_drafted_step_after_chunked_prefill_and_rejections(case, tmp_path, monkeypatch):
    assert largest_error(case, with_mtp(case, tmp_path), monkeypatch) < TOLERANCE


@slow
@needs_devices
@pytest.mark.parametrize(
    ("case", "mesh"),
    [("qwen3.5-moe", "dp=2,tp=2"), ("qwen3.5", "pp=2"), ("glm-selecting-again", "sp=2,tp=2")],
)
def test_on_a_mesh(case, mesh, tmp_path, monkeypatch):
    assert largest_error(case, with_mtp(case, tmp_path), monkeypatch, mesh=mesh) < TOLERANCE


@slow
def test_an_image_in_the_prompt_gives_the_plain_output(tmp_path):
    folder, image = with_mtp("glm", tmp_path), np.random.default_rng(0).integers(256, size=(28, 56, 3))
    plain, llm = (load_with(folder, draft, step_tokens=16) for draft in (None, "mtp"))
    prompt = [[1, 2, 90, 3]], [[image.astype(np.uint8)]]  # 90 is the image's placeholder
    assert_same_outputs(llm.generate(*prompt, **REPLY), plain.generate(*prompt, **REPLY), is_exact(llm))
    assert llm.stats.drafted_tokens > 0


@slow
def test_after_a_save_that_writes_fp8_as_floats(tmp_path, monkeypatch):
    hla_jax.load(with_mtp("glm-fp8", tmp_path), draft="mtp").save(tmp_path / "saved", format="safetensors")
    assert largest_error("glm-fp8", tmp_path / "saved", monkeypatch) < TOLERANCE


@slow
def test_swapped_halves_of_the_projection_are_caught(tmp_path, monkeypatch):
    with editing_tensors(folder := with_mtp("qwen3.5", tmp_path)) as tensors:
        tensors["mtp.fc.weight"] = np.roll(tensors["mtp.fc.weight"], 32, axis=1)
    assert largest_error("qwen3.5", folder, monkeypatch) > 100 * TOLERANCE


@slow
def test_the_state_before_the_final_norm_is_caught(tmp_path, monkeypatch):
    folder = with_mtp("qwen3.5", tmp_path)
    assert largest_error("qwen3.5", folder, monkeypatch, points=("layers.2.hidden",)) > 100 * TOLERANCE


def test_the_references_differ_in_whether_later_steps_select_again():
    (_, shared), (_, again) = expected("glm"), expected("glm-selecting-again")
    within(shared[:, 0], again[:, 0], 1e-5)
    assert np.abs(shared[:, 1:] - again[:, 1:]).max(axis=-1).min() > 10 * TOLERANCE


@slow
@pytest.mark.parametrize("case", CASES)
def test_the_committed_outputs_are_those_of_a_live_run(case, tmp_path):
    pytest.importorskip("torch"), pytest.importorskip("transformers")
    from support.mtp_peers import expected_outputs

    live, (ids, logits) = expected_outputs(case, with_mtp(case, tmp_path)), expected(case)
    assert live["ids"].tolist() == ids
    within(live["logits"], logits, 5e-5)
