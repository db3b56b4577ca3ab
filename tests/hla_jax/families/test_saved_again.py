"""Configs and tensor names as other tools, and other versions of `transformers`, save them."""

import re

import numpy as np
import pytest

import hla_jax
from hla_jax.families import read_release
from hla_jax.files import read_json

from support.checkpoints import changed, copy_of, editing_json, editing_tensors, load_small, within
from support.family_cases import committed
from support.weights import same_weights, weights_of

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}
LINEAR = {"type": "linear", "factor": 2}


def config_with(name, changes):
    return read_release(changed(read_json(committed(name)[0] / "config.json"), changes)).config


def renamed(name, parent, pattern, replacement):
    with editing_tensors(folder := copy_of(committed(name)[0], parent)) as tensors:
        before = set(tensors)
        for old in before:
            tensors[re.sub(pattern, replacement, old)] = tensors.pop(old)
    assert set(tensors) != before
    return folder


@pytest.mark.parametrize(
    ("name", "pattern", "replacement"),
    [
        ("llama", r"^model\.", ""),
        ("qwen3.5", r"^model\.", "model.language_model.model."),
        ("qwen3.5", r"^model\.", "model.language_model.language_model.language_model."),
        ("qwen3.5", r"^model\.embed_tokens", "lm_head"),
        ("qwen3.5-moe", r"^", "language_model."),
        ("glm", r"^model\.visual\.", "model.language_model.visual."),
        ("glm", r"^model\.", ""),
    ],
)
def test_tensors_under_other_names(tmp_path, name, pattern, replacement):
    same_weights(weights_of(renamed(name, tmp_path, pattern, replacement)), weights_of(committed(name)[0]))


def test_towers_and_draft_layers_under_any_prefix_are_left_unused(tmp_path):
    starts = "", "model.", "model.language_model.", "language_model.model."
    extra = [start + name for start in starts for name in ("visual.blocks.0.norm1.weight", "mtp.fc.weight")]
    with editing_tensors(folder := copy_of(committed("qwen3.5")[0], tmp_path)) as tensors:
        tensors |= dict.fromkeys([*extra, "v_head.summary.bias"], np.zeros(3, np.float32))
    same_weights(weights_of(folder), weights_of(committed("qwen3.5")[0]))


@pytest.mark.parametrize("name", ["llama", "qwen3.5"])
@pytest.mark.parametrize(
    ("changes", "limit"),
    [
        ({"rope_parameters": YARN}, 1024),
        ({"rope_parameters": None, "rope_scaling": YARN}, 1024),
        ({"rope_parameters": YARN, "rope_scaling": {}}, 1024),
        ({"rope_parameters": YARN, "rope_scaling": YARN}, 1024),
        ({"rope_parameters": YARN, "max_position_embeddings": 2000}, 2000),
        ({"rope_parameters": YARN, "original_max_position_embeddings": 200}, 800),
        ({"rope_parameters": YARN | {"original_max_position_embeddings": None}}, 2048),
        ({"rope_parameters": YARN | {"factor": None}}, 512),
        ({"rope_parameters": LINEAR}, 1024),
        ({}, 512),
    ],
)
def test_scaling_lengthens_the_context(name, changes, limit):
    assert config_with(name, changes).max_positions == limit


@pytest.mark.parametrize(
    ("changes", "limit"),
    [
        ({"model_type": "mistral"}, 4096),
        ({"model_type": "mistral", "sliding_window": None}, 9000),
        ({"model_type": "mistral", "sliding_window": 64, "rope_parameters": YARN}, 64),
        ({"model_type": "qwen2", "sliding_window": 64}, 9000),
        ({"model_type": "qwen2", "sliding_window": 64, "use_sliding_window": True}, 9000),
        (
            {"model_type": "qwen2", "sliding_window": 64, "use_sliding_window": True, "max_window_layers": 1},
            64,
        ),
        ({"model_type": "qwen3", "use_sliding_window": True, "layer_types": 2 * ["sliding_attention"]}, 4096),
    ],
)
def test_a_sliding_window_limits_the_context(changes, limit):
    assert config_with("llama", {"max_position_embeddings": 9000} | changes).max_positions == limit


@pytest.mark.parametrize(
    ("name", "changes", "phrase"),
    [
        ("llama", {"rope_scaling": LINEAR}, "rope_scaling is .* but rope_parameters is given too"),
        ("qwen3.5", {"rope_scaling": {"rope_type": "default"}}, "rope_scaling .* rope_parameters"),
        ("llama", {"rope_parameters": {"full_attention": YARN}}, "rope_parameters.full_attention"),
        ("llama", {"model_type": "qwen3", "layer_types": 2 * ["sliding_attention"]}, "layer_types"),
        ("llama", {"is_causal": False}, "is_causal"),
        ("llama", {"transformers_weights": "tuned.safetensors"}, "transformers_weights"),
        ("glm", {"text_config.per_layer_config": {"1": {"rms_norm_eps": 0.1}}}, "per_layer_config"),
        ("qwen3.5", {"output_gate_type": "gelu"}, "output_gate_type"),
    ],
)
def test_settings_that_are_not_passed_over(name, changes, phrase):
    with pytest.raises(hla_jax.ConfigError, match=phrase):
        config_with(name, changes)


def test_rope_settings_outside_the_text_config_give_a_warning(caplog):
    text = read_json(committed("qwen3.5")[0] / "config.json")
    nested = {"model_type": "qwen3_5", "text_config": text, "rope_scaling": YARN}
    assert read_release(nested).config == read_release(text).config
    assert "rope_scaling outside text_config" in caplog.text


def test_the_output_gate_is_the_one_that_the_config_names():
    configs = (config_with("qwen3.5", {"output_gate_type": kind}) for kind in (None, "swish", "sigmoid"))
    assert [config.layers[0].mixer.silu_gate for config in configs] == [True, True, False]


@pytest.mark.slow
@pytest.mark.parametrize(
    "changes",
    [
        {"output_gate_type": "sigmoid"},
        {"rope_parameters": YARN | {"original_max_position_embeddings": 32}, "max_position_embeddings": 32},
        {"rope_parameters": YARN | {"factor": None}, "original_max_position_embeddings": 64},
    ],
    ids=["sigmoid", "past the trained length", "implied factor"],
)
def test_against_transformers(tmp_path, changes):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    folder, before = committed("qwen3.5")
    with editing_json((folder := copy_of(folder, tmp_path)) / "config.json") as config:
        rope = config["rope_parameters"] | changes.get("rope_parameters", {})
        config |= changes | {"rope_parameters": rope}
    model = transformers.Qwen3_5ForCausalLM.from_pretrained(folder, dtype=torch.float32)
    for layer in model.model.layers[::2]:  # its Qwen3.5 does not read the setting
        layer.linear_attn.norm.activation = changes.get("output_gate_type", "silu")
    expected = model(torch.tensor(before["input_ids"][None])).logits[0].detach().numpy()
    assert np.abs(expected - before["logits"]).max() > 0.01
    within(load_small(folder, step_tokens=16).logits(before["input_ids"]), expected)
