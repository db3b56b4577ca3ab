"""What `inspect` says of MTP layers and of drafts, against their files."""

import json
import math

import pytest
from safetensors import safe_open

import hla_jax
from hla_jax.families.presets import k31_cut

from support.block_drafts import CASES, DRAFTS, GOLDEN
from support.checkpoints import copy_of, editing_json, editing_tensors, golden
from support.family_cases import PEER_FOLDER
from support.mtp import with_mtp


def stored_shapes(folder):
    with safe_open(folder / "model.safetensors", "numpy") as file:
        return {name: file.get_slice(name).get_shape() for name in file.keys()}  # noqa: SIM118


def sizes(described):
    return [described[name] for name in ("parameters", "checkpoint_bytes", "tensors")]


@pytest.mark.parametrize("name", ["qwen3.5", "glm"])
def test_an_mtp_layer_is_reported_unasked_from_files_an_index_or_a_config(name, tmp_path):
    plain, whole = hla_jax.inspect(PEER_FOLDER / name), hla_jax.inspect(folder := with_mtp(name, tmp_path))
    added = [ours - theirs for ours, theirs in zip(sizes(vars(whole)), sizes(vars(plain)), strict=True)]
    assert sizes(whole.mtp) == added and whole.supported and whole.draft is None
    assert 'only draft="mtp" loads' in str(whole) and "above include it" in str(whole)

    declared = hla_jax.inspect(folder / "config.json")
    assert declared.parameters == hla_jax.inspect(PEER_FOLDER / name / "config.json").parameters
    assert declared.mtp["parameters"] == added[0] and "above leave it out" in str(declared)

    index = {"weight_map": dict.fromkeys(stored_shapes(folder), "model-1.safetensors")}
    (folder / "model.safetensors").unlink()
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    listed = hla_jax.inspect(folder, draft="mtp")
    assert (listed.draft["parameters"], listed.draft["tensors_from"]) == (added[0], "the index")
    assert listed.supported and listed.draft["taps"] == ["final_hidden"]


def test_an_mtp_layer_without_tensors_is_a_finding_only_if_it_is_asked_for(tmp_path):
    assert hla_jax.inspect(golden()[0] / "config.json").mtp is None
    with editing_json((folder := copy_of(PEER_FOLDER / "qwen3.5", tmp_path)) / "config.json") as config:
        config.get("text_config", config)["mtp_num_hidden_layers"] = 1
    unasked, asked = hla_jax.inspect(folder), hla_jax.inspect(folder, draft="mtp")
    assert unasked.supported and "none of its tensors is there" in str(unasked)
    assert [(each["kind"], each["reason"]) for each in asked.unsupported] == [("draft", "is missing")] * 15


def test_a_block_draft_is_described_and_its_tensors_are_checked(hla, tmp_path):
    target, folder = GOLDEN / CASES["dflash"].target, copy_of(DRAFTS / "dflash", tmp_path)
    shown, shapes = json.loads(hla("inspect", target, "--draft", folder, "--json").out), stored_shapes(folder)
    draft, width = shown["draft"], shapes["layers.0.self_attn.k_proj.weight"][0]
    assert (draft["kind"], draft["taps"]) == ("dflash", ["layers.1.hidden", "layers.0.hidden"])
    assert (draft["parameters"], draft["tensors"]) == (sum(map(math.prod, shapes.values())), len(shapes))
    # One layer has pages. The other has a ring, for a window of 5 and two blocks of 5.
    assert (draft["cache_bytes_per_token"], draft["state_bytes"]) == (2 * width * 2, 15 * 2 * width * 2)
    assert shown | {"draft": None} == hla_jax.inspect(target).as_dict()

    with editing_tensors(folder) as tensors:
        tensors["stray.weight"], tensors["fc.weight"] = tensors.pop("norm.weight"), tensors["fc.weight"][1:]
    damaged = hla_jax.inspect(target, draft=folder)
    found = {each["name"]: each["reason"] for each in damaged.unsupported if each["kind"] == "draft"}
    assert found == {"stray.weight": "is new", "norm.weight": "is missing", "fc.weight": "has another shape"}
    assert not damaged.supported


@pytest.mark.slow
def test_k31s_published_draft_is_known_without_its_files(tmp_path):
    (file := tmp_path / "config.json").write_text(json.dumps(k31_cut(163840, 93)))
    assert "2,479,976,577 parameters" in str(hla_jax.inspect(file, draft=" K31_DSpark"))


@pytest.mark.parametrize("name", ["dflash", "dspark-window"])
def test_a_draft_alone_or_with_another_target_is_refused(hla, name):
    assert "TARGET --draft" in " ".join(hla("inspect", DRAFTS / name, status=2).err.split())
    with pytest.raises(hla_jax.ConfigError, match="the draft is for another model"):
        hla_jax.inspect("demo", draft=DRAFTS / name)
