"""Configs in the released form, for checkpoints with random weights."""

from typing import Any

MXFP4 = {"quant_method": "compressed-tensors", "format": "mxfp4-pack-quantized"}


def _schedule(layers: int) -> dict[str, list[int]]:
    """Every fourth layer, and the last, has full attention."""
    full = [number for number in range(1, layers + 1) if number % 4 == 0 or number == layers]
    return {"full_attn_layers": full, "kda_layers": [n for n in range(1, layers + 1) if n not in full]}


def kimi_linear_cut(mxfp4: bool = False) -> dict[str, Any]:
    """Kimi Linear's widths, with 4 layers, 32 experts and a short vocabulary."""
    return {
        "model_type": "kimi_linear",
        "architectures": ["KimiLinearForCausalLM"],
        "dtype": "bfloat16",
        "vocab_size": 16384,
        "bos_token_id": 16380,
        "eos_token_id": 16382,
        "pad_token_id": 16383,
        "hidden_size": 2304,
        "num_hidden_layers": 4,
        "rms_norm_eps": 1e-5,
        "linear_attn_config": {"num_heads": 32, "head_dim": 128, "short_conv_kernel_size": 4, **_schedule(4)},
        "num_attention_heads": 32,
        "kv_lora_rank": 512,
        "qk_nope_head_dim": 128,
        "qk_rope_head_dim": 64,
        "v_head_dim": 128,
        "hidden_act": "silu",
        "first_k_dense_replace": 1,
        "intermediate_size": 9216,
        "moe_intermediate_size": 1024,
        "num_experts": 32,
        "num_experts_per_token": 8,
        "num_shared_experts": 1,
        "routed_scaling_factor": 2.446,
    } | ({"quantization_config": MXFP4} if mxfp4 else {})


def k31_cut(vocab_size: int = 16384, layers: int = 4) -> dict[str, Any]:
    """Kimi K3.1 Pro's widths, with few layers and 32 experts."""
    schedule = _schedule(layers)
    text: dict[str, Any] = kimi_linear_cut(mxfp4=True) | {
        "vocab_size": vocab_size,
        "bos_token_id": None,
        "eos_token_id": None,
        "pad_token_id": None,
        "hidden_size": 7168,
        "num_hidden_layers": layers,
        "attn_res_block_size": 12,
        "num_attention_heads": 96,
        "q_lora_rank": 1536,
        "mla_use_output_gate": True,
        "dsa_config": {
            "dsa_layers": schedule["full_attn_layers"],
            "index_topk": 2048,
            "index_num_heads": 32,
            "index_head_dim": 128,
        },
        "hidden_act": "situ",
        "activation_situ_beta": 4.0,
        "activation_situ_linear_beta": 25.0,
        "intermediate_size": 33792,
        "moe_intermediate_size": 3072,
        "routed_expert_hidden_size": 3584,
        "latent_moe_use_norm": True,
        "num_experts_per_token": 16,
        "num_shared_experts": 2,
        "routed_scaling_factor": 1.0,
    }
    kda = {"num_heads": 96, "gate_lower_bound": -5.0, "use_full_rank_gate": True}
    text["linear_attn_config"] |= kda | schedule
    return {"model_type": "kimi_k31", "text_config": text}


def k31_dspark() -> dict[str, Any]:
    """The sizes of Kimi K3.1 Pro's published DSpark draft, in the layout of `speculators`."""
    return {
        "speculators_model_type": "dspark",
        "aux_hidden_state_layer_ids": [76, 80, 84, 88, 92],
        "aux_hidden_stream": "prefix",
        "block_size": 7,
        "mask_token_id": 163839,
        "markov_rank": 512,
        "transformer_layer_config": {
            "vocab_size": 163840,
            "hidden_size": 7168,
            "intermediate_size": 14336,
            "num_hidden_layers": 5,
            "num_attention_heads": 96,
            "num_key_value_heads": 16,
            "head_dim": 64,
            "rms_norm_eps": 1e-5,
            "layer_types": ["sliding_attention"] * 5,
            "sliding_window": 2048,
        },
    }


def tiny_config(layers: int = 5) -> dict[str, Any]:
    """Kimi K3.1 Pro's architecture at a tiny width."""
    config = k31_cut(vocab_size=266, layers=layers)
    text = config["text_config"]
    text |= {
        "hidden_size": 96,
        "num_attention_heads": 4,
        "q_lora_rank": 48,
        "kv_lora_rank": 32,
        "qk_nope_head_dim": 16,
        "qk_rope_head_dim": 8,
        "v_head_dim": 16,
        "intermediate_size": 192,
        "moe_intermediate_size": 32,
        "routed_expert_hidden_size": 64,
        "num_experts": 8,
        "num_experts_per_token": 2,
    }
    text["linear_attn_config"] |= {"num_heads": 4, "head_dim": 16}
    text["dsa_config"] |= {"index_topk": 16, "index_num_heads": 4, "index_head_dim": 16}
    tower = {"vt_hidden_size": 32, "qkv_hidden_size": 32, "vt_intermediate_size": 64}
    tower |= {"vt_num_hidden_layers": 2, "vt_num_attention_heads": 2}
    tower |= {"init_pos_emb_height": 8, "init_pos_emb_width": 8}
    return config | {"vision_config": tower, "media_placeholder_token_id": 265}


def glm_cut() -> dict[str, Any]:
    """GLM-5.3-Flash's widths, with 4 layers, 16 experts and a short vocabulary. FP8 is as released."""
    text = {
        "dtype": "bfloat16",
        "vocab_size": 16384,
        "pad_token_id": None,
        "hidden_size": 4096,
        "num_hidden_layers": 4,
        "layer_types": 3 * ["linear_attention"] + ["deepseek_sparse_attention"],
        "linear_attn_config": {"num_heads": 64, "head_dim": 128, "short_conv_kernel_size": 4},
        "num_attention_heads": 64,
        "q_lora_rank": 1536,
        "kv_lora_rank": 512,
        "qk_nope_head_dim": 256,
        "v_head_dim": 256,
        "index_n_heads": 32,
        "index_head_dim": 128,
        "index_topk": 2048,
        "index_kpool": 4,
        "mlp_layer_types": ["dense"] + 3 * ["sparse"],
        "intermediate_size": 12288,
        "moe_intermediate_size": 2048,
        "n_routed_experts": 16,
        "num_experts_per_tok": 8,
    }
    kda_mixers = [f"layers.{n}.self_attn" for n in range(3)]
    left_out = ["lm_head", "visual", "mlp.gate", "indexer", "kv_b_proj", *kda_mixers]
    fp8 = {"quant_method": "fp8", "weight_block_size": [128, 128], "modules_to_not_convert": left_out}
    return {"model_type": "glm5_next", "text_config": text, "quantization_config": fp8}


def qwen35_cut() -> dict[str, Any]:
    """Qwen3.5-35B-A3B's widths, with 4 layers, 32 experts and a short vocabulary."""
    return {
        "model_type": "qwen3_5_moe_text",
        "dtype": "bfloat16",
        "vocab_size": 16384,
        "hidden_size": 2048,
        "num_hidden_layers": 4,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 32,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "num_attention_heads": 16,
        "num_key_value_heads": 2,
        "head_dim": 256,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25},
        "moe_intermediate_size": 512,
        "shared_expert_intermediate_size": 512,
        "num_experts": 32,
        "num_experts_per_tok": 8,
    }


def k31_tower() -> dict[str, Any]:
    """Kimi K3.1 Pro's full vision tower, with one text layer that is tiny except for its hidden size."""
    config = tiny_config(layers=1)
    config["text_config"]["hidden_size"] = 7168
    sizes = {"vt_hidden_size": 1024, "qkv_hidden_size": 1536, "vt_intermediate_size": 4096}
    return config | {"vision_config": sizes | {"vt_num_hidden_layers": 27, "vt_num_attention_heads": 12}}


def glm_tower() -> dict[str, Any]:
    """GLM-5.3-Flash's full vision tower, with one small text layer."""
    text = glm_cut()["text_config"] | {"vocab_size": 256, "num_hidden_layers": 1, "intermediate_size": 32}
    text |= {"layer_types": ["linear_attention"], "mlp_layer_types": ["dense"]}
    text["linear_attn_config"] |= {"num_heads": 1}
    sizes = {"hidden_size": 1024, "intermediate_size": 4096, "out_hidden_size": 4096}
    vision = sizes | {"depth": 24, "num_heads": 16, "projection_intermediate_size": 10240}
    return {"model_type": "glm5_next", "text_config": text, "vision_config": vision, "image_token_id": 255}
