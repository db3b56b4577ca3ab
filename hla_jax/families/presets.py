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
    text["linear_attn_config"] |= {
        "num_heads": 96,
        "gate_lower_bound": -5.0,
        "use_full_rank_gate": True,
        **schedule,
    }
    return {"model_type": "kimi_k31", "text_config": text}


def demo_config(layers: int = 5) -> dict[str, Any]:
    """Kimi K3.1 Pro's architecture at a tiny width."""
    config = k31_cut(vocab_size=262, layers=layers)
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
    return config
