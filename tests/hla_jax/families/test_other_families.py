"""What the configs and checkpoints of GLM-5.3-Flash, Qwen3.5 and the Llama types may hold."""

import numpy as np
import pytest

import hla_jax
from hla_jax.checkpoint.synthetic import write_random
from hla_jax.families import read_release
from hla_jax.files import read_json
from hla_jax.layers.weights import named_weights

from support.checkpoints import changed, copy_of, editing_tensors, load_small, random_ids, within
from support.family_cases import committed


def config_of(name, changes):
    return changed(read_json(committed(name)[0] / "config.json"), changes)


@pytest.mark.parametrize(
    ("name", "path", "value"),
    [
        ("glm", "text_config.qk_rope_head_dim", 64),
        ("glm", "text_config.mhc", False),
        ("glm", "text_config.index_kpool", 5),
        ("glm", "text_config.index_kpool_compress", False),
        ("glm", "text_config.indexer_types", 4 * ["shared"]),
        ("glm", "text_config.layer_types", ["linear_attention"]),
        ("glm", "text_config.scoring_func", "softmax"),
        ("glm", "vision_config.out_hidden_size", 64),
        ("glm", "vision_config.num_heads", 8),
        ("glm-fp8", "quantization_config.fmt", "e5m2"),
        ("glm-fp8", "quantization_config.activation_scheme", "static"),
        ("glm-fp8", "quantization_config.weight_block_size", [128]),
        ("qwen3.5", "linear_num_key_heads", 3),
        ("qwen3.5", "attn_output_gate", False),
        ("qwen3.5", "rope_parameters.partial_rotary_factor", 0.2),
        ("qwen3.5-moe", "num_experts_per_tok", 7),
        ("llama", "hidden_act", "gelu"),
        ("llama", "num_key_value_heads", 3),
        ("llama", "rope_parameters.rope_type", "dynamic"),
        ("llama", "partial_rotary_factor", 0.5),
        ("llama", "use_sliding_window", True),
        ("llama", "quantization_config.quant_method", "bitsandbytes"),
    ],
)
def test_a_value_that_we_do_not_implement_is_refused_by_name(name, path, value):
    with pytest.raises(hla_jax.ConfigError, match=path):
        read_release(config_of(name, {path: value}))


def test_the_older_spelling_of_rotary_settings():
    new = config_of("llama", {})
    scaling = dict(new["rope_parameters"])
    old = new | {"rope_parameters": None, "rope_theta": scaling.pop("rope_theta"), "rope_scaling": scaling}
    assert read_release(old).config == read_release(new).config


def test_glms_config_may_be_flat():
    nested = config_of("glm", {"vision_config": None})
    assert (
        read_release(nested["text_config"] | {"model_type": "glm5_next"}).config
        == read_release(nested).config
    )


def test_mistral_stops_at_its_sliding_window():
    assert (
        read_release(config_of("llama", {"model_type": "mistral", "sliding_window": 9})).config.max_positions
        == 9
    )


@pytest.mark.parametrize(
    ("name", "extra"),
    [("qwen3.5", "mtp.fc.weight"), ("llama", "model.layers.0.self_attn.rotary_emb.inv_freq")],
)
def test_tensors_that_are_left_unused(tmp_path, name, extra):
    folder, expected = committed(name)
    with editing_tensors(folder := copy_of(folder, tmp_path)) as tensors:
        tensors[extra] = np.zeros(3, np.float32)
    within(load_small(folder, step_tokens=16).logits(expected["input_ids"]), expected["logits"])


def test_only_glms_announced_draft_layer_is_left_unused(tmp_path):
    folder = write_random(tmp_path, config_of("glm", {"text_config.num_nextn_predict_layers": 1}))
    with editing_tensors(folder) as tensors:
        tensors |= {f"model.language_model.layers.{n}.enorm.weight": np.zeros(3, np.float32) for n in (4, 40)}
    with pytest.raises(hla_jax.CheckpointError, match=r"json:\s+\S+layers\.40\.enorm\.weight is unexpected$"):
        load_small(folder)


def test_a_stored_head_is_used_although_the_config_ties_it(tmp_path):
    folder, expected = committed("qwen3.5")
    with editing_tensors(folder := copy_of(folder, tmp_path)) as tensors:
        tensors["lm_head.weight"] = -next(value for key, value in tensors.items() if "embed_tokens" in key)
    within(load_small(folder, step_tokens=16).logits(expected["input_ids"]), -expected["logits"])


def test_a_selection_is_shared_across_other_layers_and_by_several(tmp_path):
    """`transformers` shares one only with the very next layer, so this is checked against the equations."""
    kinds = ["indexed_attention", "linear_attention", "indexed_attention", "indexed_attention"]
    changes = {
        "text_config.layer_types": kinds,
        "text_config.indexer_types": ["full", "full", "shared", "shared"],
    }
    llm = load_small(write_random(tmp_path, config_of("glm", changes)), step_tokens=16)
    ids = random_ids(0, 48, 90)
    trace = llm.trace(ids)
    within(llm.logits(ids), trace.logits)
    mixer, layer, picks = llm.model.layers[3].mixer, trace.layers[3], trace.layers[0].index_ids[-1]
    weights = {name: np.float64(variable.get_value()) for name, variable in named_weights(mixer)}

    def normalised(x, gain):
        return x / np.sqrt((x**2).mean(-1, keepdims=True) + 1e-5) * weights[gain]

    q = weights["query_up"] @ normalised(weights["query_down"] @ layer.attn_in[-1], "query_gain")
    latents = normalised(layer.attn_in[picks[picks >= 0]] @ weights["latent_down"].T, "latent_gain")
    shares = np.exp(np.einsum("hk,hlk,sl->hs", q.reshape(4, 8), weights["key_up"], latents) / 8**0.5)
    out = np.einsum("hs,sl,hvl->hv", shares / shares.sum(1, keepdims=True), latents, weights["value_up"])
    assert len(latents) == 12
    within(layer.attn_out[-1], weights["output"] @ out.ravel(), 1e-5)
