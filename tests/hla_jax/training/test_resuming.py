"""Checkpoints of `finetune`."""

import os
import shutil
import signal
import subprocess
import sys

import numpy as np
import optax
import pytest

import hla_jax
from hla_jax.training.checkpoints import open_checkpoints

from support.checkpoints import ROOT, editing_json, load_small, within
from support.family_cases import PEER_FOLDER
from support.meshes import needs_devices
from support.training import ROWS, mean_loss, plain, weights_of

OPTIONS = {"steps": 7, "learning_rate": 0.01, "sequence_length": 32, "checkpoint_steps": 2, "progress": False}
pytestmark = pytest.mark.slow


def finetune(llm, folder, examples=ROWS, **options):
    return hla_jax.finetune(llm, examples, checkpoint_dir=folder, **OPTIONS | options)


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    run = finetune(llm := plain(), folder := tmp_path_factory.mktemp("run"))
    return run, llm, folder


def test_a_killed_run_gives_the_losses_and_weights_of_an_unbroken_one(finished, tmp_path):
    program = f"""
import os, signal, hla_jax
from support.training import ROWS, plain
def kill(run):
    if len(run.losses) == 5:
        os.kill(os.getpid(), signal.SIGKILL)
hla_jax.finetune(plain(), ROWS, checkpoint_dir={str(tmp_path)!r}, report=kill, **{OPTIONS})
"""
    environment = os.environ | {"PYTHONPATH": str(ROOT / "tests")}
    assert subprocess.run([sys.executable, "-c", program], env=environment).returncode == -signal.SIGKILL
    (tmp_path / "6.orbax-checkpoint-tmp" / "params").mkdir(parents=True)  # as after a kill while saving
    run = finetune(llm := plain(), tmp_path)
    assert run.resumed_steps == 4 and run.losses == finished[0].losses
    np.testing.assert_equal(weights_of(llm), weights_of(finished[1]))
    assert [path.name for path in tmp_path.iterdir()] == ["7"]


def test_ctrl_c_lets_a_save_finish_and_the_same_call_goes_on(tmp_path, monkeypatch, request):
    from orbax.checkpoint import CheckpointManager

    def interrupted(*arguments, **options):
        monkeypatch.undo()
        signal.raise_signal(signal.SIGINT)
        CheckpointManager.save(*arguments, **options)

    monkeypatch.setattr(CheckpointManager, "save", interrupted)
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, handler))
    llm, options = plain(), {"lora_rank": 2, "learning_rate": None, "optimizer": optax.sgd(0.5)}
    with pytest.raises(KeyboardInterrupt):
        finetune(llm, tmp_path, **options)
    assert np.isfinite(mean_loss(llm, ROWS))
    with pytest.raises(hla_jax.ConfigError, match="optimizer was"):
        finetune(llm, tmp_path, **options | {"optimizer": optax.sgd(0.4)})
    run = finetune(llm, tmp_path, **options)
    assert run.resumed_steps == 2 and run.losses == finetune(plain(), None, **options).losses


def test_a_run_belongs_to_the_weights_that_it_started_from(tmp_path):
    finetune(llm := plain(), folder := tmp_path / "run", steps=1)
    shutil.rmtree(folder)
    finetune(llm, folder, steps=1, lora_rank=2)
    with pytest.raises(hla_jax.ConfigError, match="the model's weights was"):
        finetune(plain(), folder, lora_rank=2)
    assert finetune(llm, f"{folder}/", steps=1, lora_rank=2).resumed_steps == 1
    llm.model.head.set_value(2 * llm.model.head.get_value())
    with pytest.raises(hla_jax.ConfigError, match="the model's weights was"):
        finetune(llm, folder, lora_rank=2)


def test_plain_orbax_reads_the_parameters(finished):
    import orbax.checkpoint as ocp

    with ocp.CheckpointManager(finished[2]) as manager:
        saved = manager.restore(7, args=ocp.args.Composite(params=ocp.args.StandardRestore()))
    np.testing.assert_array_equal(
        saved["params"]["layers"]["0"]["mixer"]["query"], weights_of(finished[1])["layers.0.mixer.query"]
    )


def test_format_1_still_resumes(tmp_path):
    folder = shutil.copytree(ROOT / "tests/golden/finetune-format-1", tmp_path / "run")
    options = {"steps": 4, "lora_rank": 1, "lora_targets": "v_proj"}
    resumed, unbroken = (finetune(load_small(PEER_FOLDER / "llama"), x, **options) for x in (folder, None))
    assert resumed.resumed_steps == 2
    within(resumed.losses, unbroken.losses, 1e-5)


@needs_devices
def test_a_run_moves_between_meshes(finished, tmp_path):
    for steps, mesh in ((2, "tp=2"), (4, "sp=2,tp=2"), (7, None)):
        run = finetune(plain(mesh=mesh), tmp_path, steps=steps)
    assert run.resumed_steps == 4
    within(run.losses, finished[0].losses, 1e-4)


def test_another_run_is_refused_by_name(finished):
    folder = finished[2]
    others = {
        "data was": {"examples": ROWS[1:]},
        "learning_rate was 0.01, not 0.02": {"learning_rate": 0.02},
        "not 'a schedule": {"learning_rate": optax.linear_schedule(0, 0.01, 3)},
        "lora_rank was None, not 2": {"lora_rank": 2},
        "seed was 0, not 1": {"seed": 1},
        "accumulation_steps was 1, not 2": {"accumulation_steps": 2},
        "at step 7, past steps=3": {"steps": 3},
    }
    for problem, options in others.items():
        before = weights_of(llm := plain())
        with pytest.raises(hla_jax.ConfigError, match=problem):
            finetune(llm, folder, **options)
        np.testing.assert_equal(weights_of(llm), before)
    with pytest.raises(hla_jax.ConfigError, match="the model's weights was"):
        finetune(plain(seed=1), folder)
    with editing_json(folder / "7/run/metadata") as saved:
        saved["format"] = 2
    with pytest.raises(hla_jax.CheckpointError, match="is in format 2, and this hla-jax reads format 1"):
        finetune(plain(), folder)
    with editing_json(folder / "7/run/metadata") as saved:
        saved["format"] = 1


def test_a_folder_of_other_files_or_in_use_is_left_alone(tmp_path):
    with open_checkpoints(tmp_path, {}), pytest.raises(hla_jax.ConfigError, match="another run is writing"):
        finetune(plain(), tmp_path)
    (tmp_path / "2024").mkdir()
    with pytest.raises(hla_jax.ConfigError, match="2024 is not a checkpoint"):
        finetune(plain(), tmp_path)
    (tmp_path / "notes.txt").touch()
    with pytest.raises(hla_jax.ConfigError, match=r"such as notes\.txt"):
        finetune(plain(), tmp_path)
    assert len(list(tmp_path.iterdir())) == 2
