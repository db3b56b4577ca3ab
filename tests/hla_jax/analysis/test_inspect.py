import json

import numpy as np
import pytest

import hla_jax
from hla_jax.families.presets import tiny_config
from hla_jax.files import read_json

from support.checkpoints import changed, editing_json, editing_tensors, read_tensors, released
from support.family_cases import COMMITTED, committed


def test_the_flagship(hla):
    report = json.loads(hla("inspect", folder := released("kimi-k3.1-pro"), "--json").out)
    assert (report["family"], report["unsupported"]) == ("kimi_k31", [])
    assert report["checkpoint_bytes"] == 1_561_217_377_280
    assert report["parameters"] == read_json(folder / "tensors.json")["parameters"]
    assert [len(kind["layers"]) for kind in report["schedule"]] == [1, 68, 24]
    assert "tpu" in report["operators"]["project_and_select"]


@pytest.mark.slow
def test_from_k3_to_k31_is_the_indexer_and_its_120_tensors():
    made = hla_jax.diff(released("kimi-k3"), released("kimi-k3.1-pro"))
    assert (made.count("added"), made.same_tensors) == (120, 497_220)
    assert all(".indexer." in each["pattern"] and each["change"] == "added" for each in made.tensors)
    statuses = {each["name"]: each["status"] for each in made.parts}
    assert (statuses["indexer"], statuses["KDA"], statuses["vision tower"]) == ("new", "same", "same")


@pytest.mark.parametrize("name", [*COMMITTED, "glm-5.3-flash", "kimi-linear-48b-a3b-instruct", "qwen3.5-27b"])
def test_nothing_is_new_in_a_model_that_we_run(name):
    made = hla_jax.inspect(committed(name)[0] if name in COMMITTED else released(name))
    assert made.supported and made.unsupported == []


def test_a_checkpoint_its_index_its_config_and_its_orbax_form_agree(folder, demo_orbax):
    size = sum(tensor.nbytes for tensor in read_tensors(folder).values())
    found = [hla_jax.inspect(each) for each in (folder, folder / "config.json", demo_orbax)]
    next(folder.glob("*.safetensors")).unlink()
    found.append(hla_jax.inspect(folder))
    assert [each.tensors_from for each in found[1::2]] == ["the config", "the index"]
    assert {(each.checkpoint_bytes, each.parameters) for each in found} == {(size, found[0].parameters)}


def test_each_new_value_and_tensor_is_listed_with_the_nearest_family(folder):
    changes = {
        "model_type": "kimi_k4",
        "text_config.<b>engram</b>": [1, 2],
        "text_config.scoring_func": "softplus",
        "text_config.dsa_config.index_rope_dim": 8,
        "text_config.linear_attn_config.num_householder": 2,
    }
    (folder / "config.json").write_text(json.dumps(changed(tiny_config(), changes)))
    with editing_tensors(folder) as tensors:
        tensors |= {
            f"language_model.model.layers.{n}.engram.table": np.zeros((3, 4), np.float32) for n in (1, 2)
        }
        tensors["mm_projector.post_norm.weight"] = tensors.pop("language_model.model.norm.weight")[:5]
    made = hla_jax.inspect(folder)
    assert (made.family, made.nearest_family, made.supported) == (None, "kimi_k31", False)
    assert {each["name"] for each in made.unsupported if each["kind"] == "config"} == set(changes)
    assert [(each["name"], each["value"], each["reason"]) for each in made.unsupported[len(changes) :]] == [
        ("language_model.model.layers.*.engram.table", "2 F32 [3, 4]", "is new"),
        ("language_model.model.norm.weight", "1 BF16 [96]", "is missing"),
        ("mm_projector.post_norm.weight", "1 BF16 [5]", "has another shape"),
    ]
    assert "&lt;b&gt;engram" in made._repr_html_() and "<b>" not in made._repr_html_()


@pytest.mark.parametrize(
    ("config", "name"),
    [
        ({}, "model_type"),
        ({"model_type": "gpt2", "n_embd": 768}, "n_embd"),
        (
            changed(tiny_config(), {"text_config.mlp_layer_types": ["dense", *["hashed"] * 4]}),
            "text_config.mlp_layer_types",
        ),
        (changed(tiny_config(), {"text_config.use_sinks": True}), "text_config.use_sinks"),
        (changed(tiny_config(), {"text_config.engram.top_k": 8}), "text_config.engram.top_k"),
        (changed(tiny_config(), {"text_config.index_topk_freq": 0}), "text_config.index_topk_freq"),
    ],
)
def test_other_novelties(tmp_path, config, name):
    (tmp_path / "config.json").write_text(json.dumps(config))
    made = hla_jax.inspect(tmp_path)
    assert name in [each["name"] for each in made.unsupported] and name in str(made)


def test_a_diff_of_settings_shapes_and_values(hla, demo_folder, folder):
    assert "The configs are the same" in hla("diff", demo_folder, folder, "--values").out
    with editing_json(folder / "config.json") as config:
        config["text_config"]["dsa_config"]["index_topk"] = 8
    with editing_tensors(folder) as tensors:
        tensors["language_model.lm_head.weight"][-1, -1] += 1
        tensors["language_model.model.norm.weight"] = tensors["language_model.model.norm.weight"].astype(
            "float32"
        )
    report = json.loads(hla("diff", demo_folder, folder, "--values", "--json").out)
    assert report["config"] == [{"name": "text_config.dsa_config.index_topk", "a": 16, "b": 8}]
    assert [(p["name"], p["changes"]) for p in report["parts"] if p["status"] != "same"] == [
        ("indexer", ["top_k 16 -> 8"])
    ]
    assert {(each["pattern"], each["change"]) for each in report["tensors"]} == {
        ("language_model.lm_head.weight", "revalued"),
        ("language_model.model.norm.weight", "retyped"),
    }
    assert "needs the weights" in hla("diff", folder / "config.json", folder, "--values", status=2).err


def test_a_model_shows_as_a_table(demo):
    assert "<table>" in demo._repr_html_() and "2 of 8 experts" in demo._repr_html_()
