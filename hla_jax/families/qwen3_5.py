"""Qwen3.5's text models, dense and MoE: Gated DeltaNet, and gated grouped-query attention."""

import functools
from collections.abc import Iterator

from hla_jax.config import (
    AttentionConfig,
    KdaConfig,
    LayerConfig,
    MlpConfig,
    ModelConfig,
    MoeConfig,
    PlainResiduals,
)
from hla_jax.families import mtp, names, settings
from hla_jax.families.fields import Fields
from hla_jax.families.layout import Layout, Piece, Wanted
from hla_jax.families.release import DraftRelease, Release
from hla_jax.families.rotary import read_rotary, scaled_limit, warn_of_outer_settings

MODEL_TYPES = ("qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text")
_GAIN_OFFSET = 1.0  # every norm but DeltaNet's multiplies by 1 + weight
_TOWER_AND_MTP = r"(model\.|language_model\.)*(visual|mtp)\."
_FIRST_MTP_LAYER = r"(model\.|language_model\.)*mtp\.(?!layers\.[1-9])"


def _qkv_rows(wanted: Wanted, nth: int) -> Iterator[Piece]:
    edges, inputs = names.qkv_edges(wanted.part), wanted.shape[1]
    tensor = wanted.tensor("linear_attn.in_proj_qkv.weight", (edges[3], inputs))
    yield Piece(tensor, start=edges[nth] * inputs)


_LAYER: names.Rules = {
    **names.NORMS,
    **names.ATTENTION,
    **names.mlp("mlp", "mlp"),
    **names.mlp("moe.shared", "mlp.shared_expert"),
    "moe.shared_gate": "mlp.shared_expert_gate.weight",
    "moe.router": "mlp.gate.weight",
    "kda.query": functools.partial(_qkv_rows, nth=0),
    "kda.key": functools.partial(_qkv_rows, nth=1),
    "kda.value": functools.partial(_qkv_rows, nth=2),
    "kda.taps": functools.partial(names.one_convolution, "linear_attn.conv1d.weight"),
    "kda.decay": "linear_attn.in_proj_a.weight",
    "kda.decay_bias": names.flat("linear_attn.dt_bias"),
    "kda.log_rate": "linear_attn.A_log",
    "kda.beta": "linear_attn.in_proj_b.weight",
    "kda.gate": "linear_attn.in_proj_z.weight",
    "kda.gain": "linear_attn.norm.weight",
    "kda.output": "linear_attn.out_proj.weight",
}


def read(fields: Fields) -> Release:
    family = fields.choice("model_type", *MODEL_TYPES).removesuffix("_text")
    text = fields.section("text_config") if "text_config" in fields else fields
    if text is not fields:
        warn_of_outer_settings(fields)
    text.choice("hidden_act", "silu", "swish", default="silu")
    text.expect(attn_output_gate=True, mlp_only_layers=[])
    count = settings.layer_count(text)
    if "layer_types" in text:
        kinds = text.choices("layer_types", count, "linear_attention", "full_attention")
        is_linear = [kind == "linear_attention" for kind in kinds]
    else:
        period = text.integer("full_attention_interval", 4)
        is_linear = [(index + 1) % period != 0 for index in range(count)]
    feed_forward = _experts(text) if family.endswith("moe") else MlpConfig(text.integer("intermediate_size"))
    mixers = [_delta_net(text) if linear else _attention(text) for linear in is_linear]
    layers = tuple(LayerConfig(mixer, feed_forward) for mixer in mixers)
    outline = settings.outline(text, fields, 1e-6, 32768)
    outline["max_positions"] = scaled_limit(text, outline["max_positions"])
    config = ModelConfig(layers=layers, residuals=PlainResiduals(_GAIN_OFFSET), **outline)

    dtype = settings.stored_dtype(text, fields)
    bodies = names.BODIES if "text_config" in fields else dict.fromkeys(["model.", *names.BODIES])
    layouts = [
        Layout(names.outer_under(body), body + "layers.{}.", _LAYER | experts, dtype)
        for body in bodies
        for experts in (names.STACKED_EXPERTS, names.SEPARATE_EXPERTS)
    ]
    unused = _TOWER_AND_MTP, *names.LEFT_BY_TRAINING
    read_mtp = functools.partial(_mtp, text, config, dtype)
    return Release(family, config, layouts, settings.stop_ids(fields, text), unused, mtp=read_mtp)


def _mtp(text: Fields, target: ModelConfig, dtype: str) -> DraftRelease:
    mtp.require_layer(text, "mtp_num_hidden_layers")
    text.expect(mtp_use_dedicated_embeddings=False)
    layer = LayerConfig(_attention(text), target.layers[-1].feed_forward)
    modules = "fc", "pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm"
    layouts = [
        Layout(mtp.outer(f"{body}mtp.", *modules), body + "mtp.layers.{}.", _LAYER | experts, dtype)
        for body in dict.fromkeys(["", *names.BODIES])
        for experts in (names.STACKED_EXPERTS, names.SEPARATE_EXPERTS)
    ]
    return mtp.release_of(target, layer, 0, layouts, _FIRST_MTP_LAYER, _GAIN_OFFSET)


def _delta_net(text: Fields) -> KdaConfig:
    heads = text.integer("linear_num_value_heads")
    return KdaConfig(
        heads=heads,
        key_heads=settings.divisor(text, "linear_num_key_heads", heads),
        key_width=text.integer("linear_key_head_dim"),
        value_width=text.integer("linear_value_head_dim"),
        taps=text.integer("linear_conv_kernel_dim", 4),
        full_rank_gate=True,
        decay_per_head=True,
        silu_gate=text.choice("output_gate_type", "silu", "swish", "sigmoid", default="silu") != "sigmoid",
    )


def _attention(text: Fields) -> AttentionConfig:
    heads, width = text.integer("num_attention_heads"), text.integer("head_dim", most=2**16)
    bias = text.flag("attention_bias", False)
    return AttentionConfig(
        heads=heads,
        key_heads=settings.divisor(text, "num_key_value_heads", heads),
        head_width=width,
        rotary=read_rotary(text, width, share=0.25),  # for text, M-RoPE's three axes are equal
        gated=True,
        head_norm=True,
        gain_offset=_GAIN_OFFSET,
        bias=bias,
        output_bias=bias,
    )


def _experts(text: Fields) -> MoeConfig:
    text.expect(norm_topk_prob=True)
    experts = text.integer("num_experts", most=settings.MAX_EXPERTS)
    return MoeConfig(
        experts=experts,
        active=text.integer("num_experts_per_tok", most=experts),
        expert=MlpConfig(text.integer("moe_intermediate_size")),
        shared=MlpConfig(text.integer("shared_expert_intermediate_size")),
        shared_gate=True,
        softmax=True,
    )
