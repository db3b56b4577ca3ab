"""Settings that several families spell alike."""

from typing import Any

from hla_jax.config import MlpConfig, MoeConfig
from hla_jax.families.fields import REQUIRED, Fields
from pallas_kernels import Activation

MAX_LAYERS, MAX_EXPERTS = 1024, 65536


def layer_count(text: Fields) -> int:
    return text.integer("num_hidden_layers", most=MAX_LAYERS)


def outline(text: Fields, top: Fields, eps: float, max_positions: int) -> dict[str, Any]:
    """Returns common `ModelConfig` arguments, given the family's defaults. `top` may be `text` itself."""
    for fields in (text, top):  # `transformers` obeys these in every family
        fields.expect(is_causal=True, per_layer_config={})
    top.choice("transformers_weights", "model.safetensors", "model.safetensors.index.json", default=None)
    limit = text.first_of("max_position_embeddings", "model_max_length")
    return {
        "vocab_size": text.integer("vocab_size"),
        "width": text.integer("hidden_size"),
        "eps": text.number("rms_norm_eps", eps),
        "max_positions": text.integer(limit, max_positions),
        "tied_head": text.flag("tie_word_embeddings", False) or top.flag("tie_word_embeddings", False),
    }


def stop_ids(*sections: Fields) -> list[int]:
    return [token for fields in sections for token in fields.integers("eos_token_id", [])]


def stored_dtype(*candidates: Fields) -> str:
    """Returns the dtype that a config declares. Loading uses the files' dtypes."""
    for fields in candidates:
        if (key := fields.first_of("dtype", "torch_dtype")) in fields:
            return "F32" if fields.choice(key, "bfloat16", "float16", "float32") == "float32" else "BF16"
    return "BF16"


def divisor(fields: Fields, key: str, total: int, default: Any = REQUIRED) -> int:
    count = fields.integer(key, default)
    if total % count:
        fields.refuse(key, f"it must divide {total}")
    return count


def kda_sizes(text: Fields, *other_settings: str) -> list[int]:
    """Reads KDA's heads, head dim and kernel size, from `linear_attn_config` or `transformers`' flat keys."""
    linear = text.section("linear_attn_config")
    sizes = {
        "num_heads": "linear_num_heads",
        "head_dim": "linear_head_dim",
        "short_conv_kernel_size": "linear_conv_kernel_dim",
    }
    linear.expect_only(*sizes, "kda_layers", "full_attn_layers", "gate_lower_bound", *other_settings)
    return [
        text.integer(flat) if key not in linear and flat in text else linear.integer(key)
        for key, flat in sizes.items()
    ]


def sigmoid_experts(text: Fields, activation: Activation, scale: float, shared: int) -> MoeConfig:
    """Reads a DeepSeek-V3-style MoE, given the family's default scale and number of shared experts."""
    text.expect(moe_router_activation_func="sigmoid", scoring_func="sigmoid", topk_method="noaux_tc")
    experts_key = text.first_of("num_experts", "num_local_experts", "n_routed_experts")
    experts = text.integer(experts_key, most=MAX_EXPERTS)
    groups_key = text.first_of("num_expert_group", "n_group")
    groups = text.integer(groups_key, 1)
    if groups > 1 and not text.flag("use_grouped_topk", True):
        text.refuse("use_grouped_topk", f"{groups_key} is {groups}; implementations differ on which counts")
    if groups > 1 and (experts % groups or experts < 2 * groups):
        text.refuse(groups_key, f"{experts} experts must make that many equal groups of two or more")
    active_groups = text.integer("topk_group", 1, most=groups) if groups > 1 else 1
    active_key = text.first_of("num_experts_per_token", "num_experts_per_tok")
    width = text.integer("moe_intermediate_size")
    shared = text.integer(text.first_of("num_shared_experts", "n_shared_experts"), shared, least=0)
    return MoeConfig(
        experts=experts,
        active=text.integer(active_key, most=experts // groups * active_groups),
        expert=MlpConfig(width, activation),
        shared=MlpConfig(shared * width, activation) if shared else None,
        renormalise=text.flag(text.first_of("moe_renormalize", "norm_topk_prob"), True),
        scale=text.number("routed_scaling_factor", scale),
        groups=groups,
        active_groups=active_groups,
    )
