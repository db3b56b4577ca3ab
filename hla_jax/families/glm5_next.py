"""GLM-5.3-Flash: KDA, DSA with pooled indexer keys, and hyper-connections."""

import dataclasses
import functools
import re

from hla_jax.config import (
    HyperConnections,
    IndexerConfig,
    KdaConfig,
    KeyPoolConfig,
    LatentAttentionConfig,
    LayerConfig,
    MixerConfig,
    MlpConfig,
    ModelConfig,
    MoeConfig,
)
from hla_jax.families import glm_vision, mtp, names, settings
from hla_jax.families.fields import Fields
from hla_jax.families.layout import Layout
from hla_jax.families.release import DraftRelease, Release
from pallas_kernels import Activation

_LAYER: names.Rules = {
    **names.NORMS,
    **names.KDA,
    **names.LATENT_ATTENTION,
    **names.mlp("mlp", "mlp"),
    **names.SEPARATE_EXPERTS,
    **names.mlp("moe.shared", "mlp.shared_experts"),
    "moe.router": "mlp.gate.weight",
    "moe.router_bias": "mlp.gate.e_score_correction_bias",
    "latent_attention.indexer.pool_gate": "self_attn.indexer.index_kpool_compress_gate",
    "latent_attention.indexer.pool_bias": "self_attn.indexer.index_kpool_compress_ape",
    "mixer_port.mixing": "hc_attn_fn",
    "mixer_port.mixing_bias": "hc_attn_base",
    "mixer_port.mixing_scales": "hc_attn_scale",
    "feed_forward_port.mixing": "hc_ffn_fn",
    "feed_forward_port.mixing_bias": "hc_ffn_base",
    "feed_forward_port.mixing_scales": "hc_ffn_scale",
}
# The names in `transformers`' modules, as saved with `save_original_format=False`.
_RENAMED: names.Rules = {
    **{key: re.sub(r"hc_(\w+)_", r"\1_hc.", str(name)) for key, name in _LAYER.items() if ".mixing" in key},
    **names.STACKED_EXPERTS,
    **names.KDA_MODULES,
}
_FLOAT32 = ("A_log", "dt_bias", "conv1d.weight", "e_score_correction_bias", "_base", "_scale")
_LAYER_START = r"(model\.|language_model\.)*layers\.{}\."
_SPARSE = ("deepseek_sparse_attention", "indexed_attention", "full_attention")


def read(fields: Fields) -> Release:
    text = fields.section("text_config") if "text_config" in fields else fields
    text.expect(hidden_act="silu", attention_bias=False, mhc=True)
    count, outline = settings.layer_count(text), settings.outline(text, fields, 1e-5, 2**20)
    vision, images = None, None
    if "vision_config" in fields:
        vision = glm_vision.read_tower(fields.section("vision_config"), outline["width"])
        images = functools.partial(glm_vision.read_images, fields, vision)
    residuals = HyperConnections(
        streams=text.integer("hc_mult", 4, most=16),
        iterations=text.integer("hc_sinkhorn_iters", 20, most=1000),
        eps=text.number("hc_eps", 1e-6),
    )
    layers = tuple(map(LayerConfig, _mixers(text, count, outline["eps"]), _feed_forwards(text, count)))
    config = ModelConfig(layers=layers, residuals=residuals, vision=vision, **outline)
    dtype = settings.stored_dtype(text, fields)
    # The extra layers are for multi-token prediction (MTP), and only a draft reads them.
    mtp_layers = range(count, count + text.integer("num_nextn_predict_layers", 0, least=0, most=64))
    unused = [_LAYER_START.format(number) for number in mtp_layers]
    unused += names.LEFT_BY_TRAINING
    # Each weight finds its own layout, so a body need not be stored with the tower that it is paired with.
    layouts = [
        Layout(
            names.outer_under(body) | glm_vision.tower_rules(tower),
            body + "layers.{}.",
            layer,
            dtype,
            _FLOAT32,
        )
        for body, tower in zip(names.BODIES, names.TOWERS, strict=True)
        for layer in (_LAYER, _LAYER | _RENAMED)
    ]
    stop_ids = settings.stop_ids(fields, text)
    read_mtp = functools.partial(_mtp, text, config, layouts)
    return Release(
        "glm5_next", config, layouts, stop_ids, unused, images=images, modules=layouts[1], mtp=read_mtp
    )


def _mtp(text: Fields, target: ModelConfig, layouts: list[Layout]) -> DraftRelease:
    """The MTP layer follows the others. It has an indexer of its own, experts, and no hyper-connections."""
    mtp.require_layer(text, "num_nextn_predict_layers")
    indexer = _indexer(text, shared=text.flag("index_share_for_mtp_iteration", False))
    attention = dataclasses.replace(_attention(text, target.eps), indexer=indexer)
    number, modules = len(target.layers), ("eh_proj", "enorm", "hnorm", "shared_head.norm")
    layouts = [
        dataclasses.replace(each, outer=mtp.outer(each.layer_prefix.format(number), *modules))
        for each in layouts
    ]
    # Some checkpoints have copies of the target's embedding and head there.
    own = _LAYER_START.format(number) + r"(?!embed_tokens\.|shared_head\.head\.)"
    return mtp.release_of(target, LayerConfig(attention, _experts(text)), number, layouts, own)


def _activation(text: Fields) -> Activation:
    return Activation(limit=text.number("swiglu_limit", 10.0))


def _experts(text: Fields) -> MoeConfig:
    return settings.sigmoid_experts(text, _activation(text), scale=2.5, shared=1)


def _feed_forwards(text: Fields, count: int) -> list[MlpConfig | MoeConfig]:
    if "mlp_layer_types" in text:
        kinds = text.choices("mlp_layer_types", count, "dense", "sparse")
    else:
        first = text.integer("first_k_dense_replace", 3, least=0)
        kinds = ["dense" if index < first else "sparse" for index in range(count)]
    return [
        MlpConfig(text.integer("intermediate_size"), _activation(text)) if kind == "dense" else _experts(text)
        for kind in kinds
    ]


def _mixers(text: Fields, count: int, eps: float) -> list[MixerConfig]:
    if "layer_types" in text:
        kinds = text.choices("layer_types", count, "linear_attention", *_SPARSE)
        sparse = [index for index, kind in enumerate(kinds) if kind in _SPARSE]
    else:
        sparse = list(range(3, count, 4))
    reuses = _reuses_selection(text, count)
    if sparse and reuses[sparse[0]]:
        text.refuse("indexer_types", f"layer {sparse[0]} has no earlier selection to share")
    attention: dict[int, MixerConfig] = {}
    for index, following in zip(sparse, [*sparse[1:], None], strict=False):
        shared = following is not None and reuses[following]
        indexer = None if reuses[index] else _indexer(text, shared)
        dense = _attention(text, eps)
        attention[index] = dataclasses.replace(dense, indexer=indexer, reuses_selection=reuses[index])
    return [attention.get(index) or _kda(text) for index in range(count)]


def _reuses_selection(text: Fields, count: int) -> list[bool]:
    if "indexer_types" in text:
        return [kind == "shared" for kind in text.choices("indexer_types", count, "full", "shared")]
    text.expect(index_topk_pattern=None)
    period, offset = text.integer("index_topk_freq", 1), text.integer("index_skip_topk_offset", 2, least=0)
    return [max(index + 1 - offset, 0) % period != 0 for index in range(count)]


def _kda(text: Fields) -> KdaConfig:
    linear = text.section("linear_attn_config")
    heads, width, taps = settings.kda_sizes(text, "safe_gate")
    section, key = linear, "gate_lower_bound"
    if not section.mentions(key):
        section, key = text, "linear_lower_bound"
    # An explicit null selects the softplus decay, unless `linear_attn_config` asks for a safe gate.
    unbounded = section.mentions(key) and not linear.flag("safe_gate", "linear_attn_config" in text)
    bound = section.number(key, None if unbounded else -5.0, sign=-1)
    return KdaConfig(
        heads=heads, key_heads=heads, key_width=width, value_width=width, taps=taps, lower_bound=bound
    )


def _attention(text: Fields, eps: float) -> LatentAttentionConfig:
    heads = text.integer("num_attention_heads")
    text.expect(qk_rope_head_dim=0, mla_use_nope=True, num_key_value_heads=heads)
    return LatentAttentionConfig(
        heads=heads,
        query_rank=text.integer("q_lora_rank"),
        latent_rank=text.integer("kv_lora_rank"),
        key_width=text.integer("qk_nope_head_dim"),
        shared_key_width=0,
        value_width=text.integer("v_head_dim"),
        gated=False,
        eps=eps,
    )


def _indexer(text: Fields, shared: bool) -> IndexerConfig:
    text.expect(index_kpool_compress=True)
    sizes = ("index_n_heads", "index_head_dim", "index_topk")
    heads, width, top_k = (text.integer(key, most=2**20) for key in sizes)
    pool = KeyPoolConfig(
        tokens=settings.divisor(text, "index_kpool", top_k),
        selects_tail=text.flag("index_kpool_always_select_tail", True),
    )
    return IndexerConfig(heads=heads, head_width=width, top_k=top_k, eps=1e-6, pool=pool, shared=shared)
