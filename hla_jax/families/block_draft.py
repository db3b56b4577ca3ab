"""DFlash and DSpark drafts with grouped-query attention, in the layout of `speculators` or of z-lab."""

import functools

from hla_jax.config import LayerConfig, MlpConfig, ModelConfig
from hla_jax.families import names, settings
from hla_jax.families.block_draft_taps import holder_of, read_hook_points
from hla_jax.families.fields import REQUIRED, Fields
from hla_jax.families.layout import Layout
from hla_jax.families.release import DraftRelease
from hla_jax.families.rotary import read_rotary
from hla_jax.layers.block_draft import BlockDraft, BlockDraftConfig
from hla_jax.layers.block_draft_cache import BlockAttentionConfig

_OUTER: names.Rules = {
    "context_projection": "fc.weight",
    "context_gain": "hidden_norm.weight",
    "output_port.gain": "norm.weight",
    "markov_embedding": "markov_head.markov_w1.weight",
    "markov_head": "markov_head.markov_w2.weight",
    "confidence": "confidence_head.proj.weight",
    "confidence_bias": "confidence_head.proj.bias",
}
_LAYER = names.NORMS | names.ATTENTION | names.mlp("mlp", "mlp")
# Both reference implementations take these from the target, even if the draft's files have copies.
_COPIES = r"(embed_tokens|lm_head|verifier_lm_head|verifier_norm)\.weight"
_OTHER_KINDS = {
    "kv_lora_rank": "a draft with latent attention (MLA)",
    "selector_rank": "DFlash 2",
    "conv_kernel_size": "DFlash 2",
}
# Other values of these settings would change the draft's logits without any error.
_USUAL = {
    "markov_head_type": "vanilla",
    "use_aux_hidden_state": True,
    "has_own_lm_head": False,
    "input_embedding_scale": 1,
    "output_multiplier": 1,
    "logit_scale": 1,
    "final_logit_softcapping": 0,
    "attention_value_scale": 1,
    "is_neox_style": True,
    "use_swa": False,
    "swa_window_size": None,
}
_MOST_ROWS, _WIDEST_WINDOW = 256, 2**20


def is_draft(fields: Fields) -> bool:
    """Whether a config is that of a draft model, of any kind, and not of a model that runs by itself."""
    return any(key in fields for key in ("speculators_model_type", "dflash_config", "target_layer_ids"))


def read(fields: Fields, target: ModelConfig) -> DraftRelease:
    """Reads a draft's config.json, and checks that it is made for `target`."""
    config = read_config(fields, target)
    layout = Layout(_OUTER, "layers.{}.", _LAYER, settings.stored_dtype(fields))
    return DraftRelease(
        "dspark" if config.markov_rank else "dflash",
        config.decoder,
        [layout],
        unused=[_COPIES, *names.LEFT_BY_TRAINING],
        build=functools.partial(BlockDraft, config),
    )


def read_config(fields: Fields, target: ModelConfig) -> BlockDraftConfig:
    _refuse_other_kinds(fields)
    holder = functools.partial(holder_of, fields)
    if "speculators_model_type" in fields:
        layer = fields.section("transformer_layer_config", required=True)
        is_dspark = fields.choice("speculators_model_type", "dspark", "dflash") == "dspark"
        taps, first, block_size, has_confidence = "aux_hidden_state_layer_ids", 1, 8, is_dspark
        sliding_is_causal, full_is_causal = not fields.flag("sliding_window_non_causal", False), False
    else:  # a Qwen3 config with more fields
        layer, is_dspark = fields, holder("markov_rank").mentions("markov_rank")
        taps, first, block_size, has_confidence = "target_layer_ids", 0, 16, False
        sliding_is_causal, full_is_causal = _causality(fields)
    _require_same_sizes(fields, layer, target)

    rank = holder("markov_rank").integer("markov_rank", 256, least=0) if is_dspark else 0
    from_anchor = holder("sample_from_anchor").flag("sample_from_anchor", is_dspark)
    has_confidence = holder("enable_confidence_head").flag("enable_confidence_head", has_confidence)
    with_markov = holder("confidence_head_with_markov").flag(
        "confidence_head_with_markov", layer is not fields
    )
    return BlockDraftConfig(
        decoder=_decoder(layer, target, sliding_is_causal, full_is_causal),
        block_size=holder("block_size").integer(
            "block_size", block_size, 1 if from_anchor else 2, _MOST_ROWS
        ),
        mask_token=holder("mask_token_id").integer("mask_token_id", least=0, most=target.vocab_size - 1),
        hook_points=read_hook_points(fields, taps, first, target),
        sample_from_anchor=from_anchor,
        markov_rank=rank,
        confidence_inputs=target.width + rank * with_markov if has_confidence else 0,
    )


def _refuse_other_kinds(fields: Fields) -> None:
    supported = "hla-jax implements only DFlash and DSpark drafts with grouped-query attention"
    if not is_draft(fields):
        reason = "a draft's config has that or target_layer_ids. A whole model cannot be a draft"
        fields.refuse("speculators_model_type", f"{reason}: {supported}")
    fields.choice("speculators_model_type", "dspark", "dflash", default=None)
    for section in (fields, fields.section("transformer_layer_config"), fields.section("dflash_config")):
        for key, kind in _OTHER_KINDS.items():
            if key in section:
                section.refuse(key, f"that belongs to {kind}; {supported}")
        section.expect(**_USUAL)


def _causality(fields: Fields) -> tuple[bool, bool]:
    """Says whether sliding and full layers are causal within the block, in z-lab's layout."""
    inner = fields.section("dflash_config")
    holder, key = (fields, "is_causal") if "is_causal" in fields else (inner, "causal")
    return holder.flag(key, True), holder.flag(key, False)


def _decoder(
    layer: Fields, target: ModelConfig, sliding_is_causal: bool, full_is_causal: bool
) -> ModelConfig:
    is_llama = layer.choice("model_type", "qwen3", "llama", default="qwen3") == "llama"
    layer.choice("hidden_act", "silu", "swish", default="silu")
    heads, bias = layer.integer("num_attention_heads"), layer.flag("attention_bias", False)
    head_width = layer.integer("head_dim", target.width // heads if is_llama else 128, most=2**16)
    attention = functools.partial(
        BlockAttentionConfig,
        heads=heads,
        key_heads=settings.divisor(layer, "num_key_value_heads", heads, default=heads),
        head_width=head_width,
        rotary=read_rotary(layer, head_width),
        head_norm=True,
        bias=bias,
        output_bias=bias,
    )
    mlp = MlpConfig(layer.integer("intermediate_size"))
    mixers = (attention(window=w, causal=sliding_is_causal if w else full_is_causal) for w in _windows(layer))
    return ModelConfig(
        vocab_size=target.vocab_size,
        width=target.width,
        eps=layer.number("rms_norm_eps", 1e-6),
        layers=tuple(LayerConfig(mixer, mlp) for mixer in mixers),
        max_positions=target.max_positions,
    )


def _require_same_sizes(top: Fields, layer: Fields, target: ModelConfig) -> None:
    for fields, key, what, size, is_optional in (
        (layer, "vocab_size", "vocabulary size", target.vocab_size, False),
        (layer, "hidden_size", "hidden size", target.width, False),
        (top, "target_hidden_size", "hidden size", target.width, True),
        (top, "num_target_layers", "number of layers", target.numbers.stop, True),
    ):
        if fields.integer(key, size if is_optional else REQUIRED) != size:
            fields.refuse(key, f"the target's {what} is {size}, so the draft is for another model")
    if top.integer("draft_vocab_size", target.vocab_size) != target.vocab_size:
        reason = f"the target's vocabulary size is {target.vocab_size}, and a draft must have all of it"
        top.refuse("draft_vocab_size", reason)


def _windows(layer: Fields) -> list[int | None]:
    """Returns each layer's sliding window, or None if it attends to the whole context."""
    count = settings.layer_count(layer)
    if "layer_types" in layer:
        kinds = layer.choices("layer_types", count, "full_attention", "sliding_attention")
        slides = [kind == "sliding_attention" for kind in kinds]
        if any(slides) and not layer.flag("use_sliding_window", True):
            layer.refuse("use_sliding_window", "layer_types has sliding_attention")
    elif layer.flag("use_sliding_window", False):
        layer.refuse("layer_types", "use_sliding_window is true, so it must say which layers have the window")
    else:
        slides = [False] * count
    return [layer.integer("sliding_window", most=_WIDEST_WINDOW) if each else None for each in slides]
