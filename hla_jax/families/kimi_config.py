"""Reads Kimi's text config, as released or as re-saved by `transformers`."""

import dataclasses

from hla_jax.config import (
    AttentionResiduals,
    IndexerConfig,
    KdaConfig,
    LatentAttentionConfig,
    LayerConfig,
    MlpConfig,
    ModelConfig,
    MoeConfig,
    PlainResiduals,
)
from hla_jax.families import settings
from hla_jax.families.fields import Fields
from hla_jax.families.quantised import is_mxfp4
from pallas_kernels import Activation
from pallas_kernels.matmul.formats import MXFP4_GROUP


def read_text_config(text: Fields, top: Fields, latent_eps: float) -> ModelConfig:
    """`top` is the file's outermost object, which may be `text` itself."""
    text.expect(num_nextn_predict_layers=0, attention_bias=False, mlp_bias=False)
    count = settings.layer_count(text)
    is_kda, is_moe = _kda_layers(text, count), _moe_layers(text, count)
    mixers = _mixers(text, is_kda, latent_eps)
    activation = _activation(text)
    moe = _moe(text, activation, is_mxfp4(top, text)) if any(is_moe) else None
    feed_forwards = [
        moe if moe and each else MlpConfig(text.integer("intermediate_size"), activation) for each in is_moe
    ]
    layers = tuple(map(LayerConfig, mixers, feed_forwards))
    block = text.integer("attn_res_block_size", None, most=2**20)
    residuals = AttentionResiduals(block) if block else PlainResiduals()
    return ModelConfig(layers=layers, residuals=residuals, **settings.outline(text, top, 1e-5, 2**20))


def _kda_layers(text: Fields, count: int) -> list[bool]:
    linear, schedules = text.section("linear_attn_config"), []
    if "layer_types" in text:
        kinds = text.choices("layer_types", count, "linear_attention", "full_attention")
        schedules.append([kind == "linear_attention" for kind in kinds])
    if "kda_layers" in linear or not schedules:
        kda, full = (linear.integers(key, least=1, most=count) for key in ("kda_layers", "full_attn_layers"))
        if sorted(kda + full) != list(range(1, count + 1)):
            linear.refuse(
                "kda_layers", f"with full_attn_layers it must name each of layers 1 to {count} once"
            )
        schedules.append([index + 1 in kda for index in range(count)])
    if schedules[0] != schedules[-1]:
        text.refuse("layer_types", "linear_attn_config.kda_layers says otherwise")
    return schedules[0]


def _moe_layers(text: Fields, count: int) -> list[bool]:
    if "mlp_layer_types" in text:
        return [kind == "sparse" for kind in text.choices("mlp_layer_types", count, "dense", "sparse")]
    if text.first_of("num_experts", "num_local_experts") not in text:
        return [False] * count
    first, period = text.integer("first_k_dense_replace", 0, least=0), text.integer("moe_layer_freq", 1)
    return [index >= first and index % period == 0 for index in range(count)]


def _mixers(text: Fields, is_kda: list[bool], latent_eps: float) -> list[KdaConfig | LatentAttentionConfig]:
    dsa = text.section("dsa_config")
    sparse = dsa.integers("dsa_layers", least=1, most=len(is_kda)) if "dsa_config" in text else []
    if any(is_kda[number - 1] for number in sparse):
        dsa.refuse("dsa_layers", "only layers in full_attn_layers can have an indexer")

    def attention(index: int) -> LatentAttentionConfig:
        dense = _latent_attention(text, latent_eps)
        return dataclasses.replace(dense, indexer=_indexer(text, dsa)) if index + 1 in sparse else dense

    return [_kda(text) if linear else attention(index) for index, linear in enumerate(is_kda)]


def _kda(text: Fields) -> KdaConfig:
    linear = text.section("linear_attn_config")
    heads, width, taps = settings.kda_sizes(text, "use_full_rank_gate")
    return KdaConfig(
        heads=heads,
        key_heads=heads,
        key_width=width,
        value_width=width,
        taps=taps,
        lower_bound=linear.number("gate_lower_bound", None, sign=-1),
        full_rank_gate=linear.flag("use_full_rank_gate", False),
    )


def _latent_attention(text: Fields, eps: float) -> LatentAttentionConfig:
    heads = text.integer("num_attention_heads")
    text.expect(mla_use_nope=True, num_key_value_heads=heads, sliding_window=None)
    for key in ("rope_scaling", "rope_parameters"):  # scaled forms also change the softmax's scale
        text.section(key).expect(rope_type="default", type="default")
    return LatentAttentionConfig(
        heads=heads,
        query_rank=text.integer("q_lora_rank", None),
        latent_rank=text.integer("kv_lora_rank"),
        key_width=text.integer("qk_nope_head_dim"),
        shared_key_width=text.integer("qk_rope_head_dim", least=0),
        value_width=text.integer("v_head_dim"),
        gated=text.flag("mla_use_output_gate", False),
        eps=text.number("mla_norm_eps", eps),
    )


def _indexer(text: Fields, dsa: Fields) -> IndexerConfig:
    text.integer("q_lora_rank")  # the indexer reads the query's latent
    fixed = {"index_rope_dim": 0, "index_k_norm_type": "layernorm", "index_topk_freq": 1}
    dsa.expect(**fixed)
    sizes = ("index_num_heads", "index_head_dim", "index_topk")
    dsa.expect_only(*fixed, *sizes, "dsa_layers", "index_skip_topk_offset", "index_norm_eps")
    heads, width, top_k = (dsa.integer(key, most=2**20) for key in sizes)
    return IndexerConfig(heads=heads, head_width=width, top_k=top_k, eps=dsa.number("index_norm_eps", 1e-5))


def _activation(text: Fields) -> Activation:
    if text.choice("hidden_act", "silu", "situ", default="silu") == "silu":
        return Activation()
    return Activation(text.number("activation_situ_beta"), text.number("activation_situ_linear_beta", None))


def _moe(text: Fields, activation: Activation, mxfp4: bool) -> MoeConfig:
    moe = settings.sigmoid_experts(text, activation, scale=1.0, shared=0)
    latent_width = text.integer("routed_expert_hidden_size", None)
    for key in ("moe_intermediate_size", "routed_expert_hidden_size" if latent_width else "hidden_size"):
        if mxfp4 and text.integer(key) % MXFP4_GROUP:
            text.refuse(key, f"MXFP4 experts need a multiple of {MXFP4_GROUP}")
    latent_norm = bool(latent_width) and text.flag("latent_moe_use_norm", False)
    return dataclasses.replace(moe, latent_width=latent_width, latent_norm=latent_norm, mxfp4=mxfp4)
