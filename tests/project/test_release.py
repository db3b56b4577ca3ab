"""Programs written against a release keep working, and what a release has stored keeps opening.

Checkpoints, sessions and traces of format 1 are opened beside the other tests of their readers.
"""

import hashlib
import json
import shutil

import jax
import pytest

import hla_jax
from hla_jax.checkpoint.description import describe_model
from hla_jax.families import read_release
from hla_jax.tools.demo import learner, recipe, weights

from support import surface
from support.checkpoints import ROOT, editing_json, load_small
from support.serving import serving

RELEASES = ROOT / "tests/release"
FORMATS = json.loads((RELEASES / "143ed6b-formats.json").read_text())


@pytest.fixture(scope="module")
def llm():
    return load_small("demo")


def test_no_released_name_argument_flag_weight_route_or_field_is_lost(llm):
    released = {line for file in RELEASES.glob("*.txt") for line in file.read_text().splitlines()}
    with serving(llm) as served:
        present = {*surface.python_facts(), *surface.weight_facts(), *surface.server_facts(served)}
    assert len(released) > 2000
    assert sorted(released - present) == []


def test_the_demos_weights_are_the_released_ones():
    (file,) = (ROOT / "hla_jax/demo").glob("*.safetensors")
    assert hashlib.sha256(file.read_bytes()).hexdigest()[:16] == FORMATS["demo weights"]


def test_an_evaluation_folder_of_format_1_is_resumed(llm, tmp_path):
    folder = shutil.copytree(ROOT / "tests/golden/evaluation-format-1", tmp_path / "old")
    fresh = hla_jax.evaluation.needle(llm, [256], [0.0, 1.0], 1)
    with editing_json(folder / "settings.json") as saved:  # these depend on the machine
        saved["settings"] |= {key: fresh.settings[key] for key in ("model", "checkpoint", "backend")}
        saved["versions"] = fresh.versions
    steps = llm.stats.steps
    resumed = hla_jax.evaluation.needle(llm, [256], [0.0, 1.0], 1, output=folder)
    assert (resumed.rows, llm.stats.steps) == (fresh.rows, steps)


def test_reports_keep_their_fields(llm, hla, tmp_path):
    verified = hla_jax.verify(llm, llm, tokens=8, stages="layers").as_dict()
    assert set(FORMATS["verify.json"]) <= set(surface.field_paths(verified, "verify.json"))
    hla("doctor", "--device", "--only", "norm: RMS", "--report", tmp_path / "report.json")
    report = json.loads((tmp_path / "report.json").read_text())
    assert set(FORMATS["device report"]) <= set(surface.field_paths(report, "report"))
    assert verified["format"] == report["format"] == 1


def test_a_training_run_of_format_1_has_the_same_stages_and_state():
    """Its folder is recognised by the stages, and restored into a tree of these paths and shapes."""
    model = describe_model(read_release(recipe.demo_config(quantised=False)))
    assert list(map(json.dumps, recipe.STAGES)) == FORMATS["training stages"]
    for stage in recipe.STAGES:
        state = jax.eval_shape(learner.Learner(model, stage).start, weights.init_weights(model, 0))
        shapes = [(jax.tree_util.keystr(path), x.shape) for path, x in jax.tree.leaves_with_path(state)]
        assert (
            hashlib.sha256(repr(shapes).encode()).hexdigest()[:16] == FORMATS["training states"][stage.name]
        )
