"""`load` with other values for config.json's keys, and with float32 parameters."""

import json

import jax
import numpy as np
import pytest
from flax import nnx

import hla_jax
from hla_jax.families.overrides import overridden, resolve_overrides
from hla_jax.families.presets import tiny_config

from support.adapters import load_with
from support.checkpoints import changed, copy_of, editing_json, random_ids, read_tensors
from support.family_cases import committed

IDS, LLAMA, GLM = random_ids(0, 14, 90), committed("llama")[0], committed("glm")[0]
TOP_K = {"text_config.dsa_config.index_topk": 8}
PLAIN = {"model_type": "llama", "vocab_size": 8, "hidden_size": 8, "intermediate_size": 8}
PLAIN |= {"num_hidden_layers": 1, "num_attention_heads": 1, "rope_scaling": None}


@pytest.mark.parametrize(
    ("config", "overrides", "changes"),
    [
        (tiny_config(), {"index_topk": 8}, TOP_K),
        (tiny_config(), {" Index_TopK": np.int64(8)}, TOP_K),
        (tiny_config(), {"dsa_config.index_topk": 8}, TOP_K),
        (tiny_config(), {"text_config": {"index_topk": 8}}, TOP_K),
        (tiny_config(), {"text_config": {"dsa_config": {"index_topk": 8}}}, TOP_K),
        (tiny_config(), {"index_norm_eps": 0.1}, {"text_config.dsa_config.index_norm_eps": 0.1}),
        (
            tiny_config(),
            {"gate_lower_bound": None},
            {"text_config.linear_attn_config.gate_lower_bound": None},
        ),
        (json.loads((GLM / "config.json").read_text()), {"swiglu_limit": 2}, {"text_config.swiglu_limit": 2}),
        (
            PLAIN,
            {"rope_scaling": {"rope_type": "linear", "factor": 2}},
            {"rope_scaling": {"rope_type": "linear", "factor": 2}},
        ),
    ],
)
def test_a_key_is_found_at_any_depth(config, overrides, changes):
    assert overridden(config, resolve_overrides(config, overrides)) == changed(config, changes)


@pytest.mark.parametrize(
    ("options", "phrase"),
    [
        ({"overrides": {"index_top_k": 8}}, "no setting 'index_top_k' .* nearest are index_topk"),
        ({"overrides": {"text_confg": {"index_topk": 8}}}, "no setting 'text_confg.index_topk'"),
        ({"overrides": {"index_topk": 0}}, "override index_topk=0: .* must be a whole number"),
        ({"overrides": {"index_topk": object()}}, "override index_topk must hold only what JSON can"),
        (
            {"overrides": {"index_topk": 8, "kv_lora_rank": 8}},
            "override kv_lora_rank=8 contradicts the weights",
        ),
        ({"overrides": {"index_topk": 8, "text_config": {"index_topk": 4}}}, "one setting two values"),
        ({"overrides": ["index_topk=8"]}, "overrides must be a dict"),
        ({"param_dtype": "float16"}, "param_dtype must be"),
    ],
)
def test_a_bad_override_is_named(options, phrase):
    with pytest.raises(hla_jax.ConfigError, match=phrase):
        load_with(GLM, **options)


def test_an_override_that_nothing_reads_gives_a_warning(caplog):
    load_with(LLAMA, overrides={"use_cache": False})
    assert "use_cache changes nothing" in caplog.text
    load_with(LLAMA, overrides={"tie_word_embeddings": True})
    assert "the stored head is used" in caplog.text


def test_an_override_acts_as_the_edited_file_and_is_saved(tmp_path):
    with editing_json((edited := copy_of(LLAMA, tmp_path)) / "config.json") as config:
        config["rope_parameters"]["rope_theta"] = 7
    llm, plain = load_with(LLAMA, overrides={"rope_theta": 7}), load_with(LLAMA)
    assert llm.config == load_with(edited).config != plain.config
    llm.session().append(IDS).save(tmp_path / "session")
    with pytest.raises(hla_jax.CheckpointError, match="config was"):
        plain.resume(tmp_path / "session")
    for name in ("orbax", "safetensors"):
        llm.save(tmp_path / name, format=name)
        assert load_with(tmp_path / name).resume(tmp_path / "session").tokens == IDS


def test_float32_parameters_keep_a_small_step_when_saved(tmp_path):
    llm, stored = load_with("demo", param_dtype="Float32"), load_with("demo")
    assert {x.dtype.name for x in jax.tree.leaves(nnx.state(llm.model, nnx.Param))} == {"float32"}
    for wide, narrow in zip(jax.tree.leaves(llm.model), jax.tree.leaves(stored.model), strict=True):
        np.testing.assert_array_equal(wide, np.asarray(narrow).astype(wide.dtype))
    llm.model.head.set_value(moved := llm.model.head[...] + 1e-5)
    for name in ("orbax", "safetensors"):
        llm.save(tmp_path / name, format=name)
        np.testing.assert_array_equal(load_with(tmp_path / name).model.head[...], moved)
    config = json.loads((tmp_path / "safetensors/config.json").read_text())
    assert config["dtype"] == config["text_config"]["dtype"] == "float32"


@pytest.mark.parametrize("folder", [LLAMA, committed("glm-fp8")[0]], ids=["llama", "glm-fp8"])
def test_safetensors_of_an_unchanged_model_lose_nothing(folder, tmp_path, caplog):
    (llm := load_with(folder)).save(tmp_path / "saved", format="safetensors")
    if folder == LLAMA:
        for name in ("config.json", "model.safetensors"):
            assert (tmp_path / "saved" / name).read_bytes() == (folder / name).read_bytes()
    else:  # its kv_b_proj was decoded on load
        assert "all quantised matrices are written in float32" in caplog.text
        assert not any("scale_inv" in name for name in read_tensors(tmp_path / "saved"))
    assert load_with(tmp_path / "saved").config == llm.config
