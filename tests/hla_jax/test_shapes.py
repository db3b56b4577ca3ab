"""Sizes, schedules and options that no release has, against the equations."""

import numpy as np
import pytest

from hla_jax.checkpoint.synthetic import write_random
from hla_jax.families.presets import tiny_config

from support.checkpoints import changed, editing_tensors, load_small, random_ids, within
from support.equations import Equations
from support.operators import fast_engine_backends
from support.traces import assert_trace_matches


def schedule(layers, full, sparse):
    return {
        "num_hidden_layers": layers,
        "linear_attn_config.full_attn_layers": full,
        "linear_attn_config.kda_layers": [n for n in range(1, layers + 1) if n not in full],
        "dsa_config.dsa_layers": sparse,
    }


ODD_SIZES = {
    "quantization_config": None,
    "vocab_size": 257,
    "hidden_size": 37,
    "intermediate_size": 53,
    "moe_intermediate_size": 19,
    "routed_expert_hidden_size": 21,
    "num_experts": 5,
    "num_experts_per_token": 4,
    "num_attention_heads": 3,
    "q_lora_rank": 11,
    "kv_lora_rank": 17,
    "qk_nope_head_dim": 7,
    "qk_rope_head_dim": 3,
    "v_head_dim": 9,
    "linear_attn_config.num_heads": 7,
    "linear_attn_config.head_dim": 5,
    "linear_attn_config.short_conv_kernel_size": 2,
    "dsa_config.index_topk": 5,
    "dsa_config.index_num_heads": 17,
    "dsa_config.index_head_dim": 6,
}
OPTIONS_OFF = {
    "attn_res_block_size": None,
    "activation_situ_linear_beta": None,
    "latent_moe_use_norm": False,
    "moe_renormalize": False,
    "mla_use_output_gate": False,
    "num_shared_experts": 0,
    "qk_rope_head_dim": 0,
    "routed_scaling_factor": 1.7,
    "tie_word_embeddings": True,
    "linear_attn_config.gate_lower_bound": None,
    "linear_attn_config.use_full_rank_gate": False,
    "linear_attn_config.short_conv_kernel_size": 1,
}
VARIANTS = {
    "odd sizes, attention first": ODD_SIZES | schedule(3, [1], [1]) | {"attn_res_block_size": 1},
    "options off": OPTIONS_OFF | schedule(2, [2], [2]),
    "no KDA, one indexer": schedule(3, [1, 2, 3], [3]) | {"moe_layer_freq": 2, "first_k_dense_replace": 0},
    "only KDA, deep": schedule(25, [], []) | {"attn_res_block_size": 3, "first_k_dense_replace": 0},
}


def write_variant(folder, changes):
    """A deep random stack amplifies float32's rounding past any tolerance, so its layers add less."""
    config = changed(tiny_config(), {f"text_config.{key}": value for key, value in changes.items()})
    write_random(folder, config)
    if changes["num_hidden_layers"] > 9:
        with editing_tensors(folder) as tensors:
            for name in tensors:
                if name.endswith(("o_proj.weight", ".down_proj.weight", "routed_expert_up_proj.weight")):
                    tensors[name] /= 16
    return folder


@fast_engine_backends
@pytest.mark.parametrize("variant", VARIANTS)
def test_a_variant_computes_the_equations(variant, backend, tmp_path):
    folder, ids = write_variant(tmp_path, VARIANTS[variant]), random_ids(0, 41)
    llm = load_small(folder, backend, step_tokens=4, page_size=7)
    within(llm.logits(ids), Equations(folder)(ids)["logits"])


@pytest.mark.slow
def test_the_released_schedule_of_93_layers(tmp_path):
    """Every expert and every token is chosen: among so many choices, some would be ties."""
    full = [*range(4, 93, 4), 93]
    folder, ids = write_variant(tmp_path, schedule(93, full, full) | {"num_experts": 2}), random_ids(1, 16)
    assert_trace_matches(load_small(folder).trace(ids), Equations(folder)(ids))


@fast_engine_backends
@pytest.mark.parametrize("length", [1, 15, 16, 17])
def test_prompts_around_top_k(demo_folder, backend, length):
    ids = random_ids(length, length)
    expected = Equations(demo_folder)(ids)
    assert np.sum(expected["layers.3.index_ids"][-1] >= 0) == min(length, 16)
    within(load_small(demo_folder, backend, step_tokens=4).logits(ids), expected["logits"])
