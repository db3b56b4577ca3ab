"""Llama and its near copies: grouped-query attention and a gated MLP in every layer."""

from hla_jax.config import AttentionConfig, LayerConfig, MlpConfig, ModelConfig
from hla_jax.families import names, settings
from hla_jax.families.fields import Fields
from hla_jax.families.layout import Layout
from hla_jax.families.release import Release
from hla_jax.families.rotary import read_rotary, scaled_limit

_DEFAULT_LIMITS = {"llama": 2048, "mistral": 131072, "qwen2": 32768, "qwen3": 32768}
MODEL_TYPES = tuple(_DEFAULT_LIMITS)
_LAYER = names.NORMS | names.ATTENTION | names.mlp("mlp", "mlp")


def read(fields: Fields) -> Release:
    family = fields.choice("model_type", *MODEL_TYPES)
    fields.choice("hidden_act", "silu", "swish", default="silu")
    fields.expect(rope_interleaved=False)
    outline = settings.outline(fields, fields, eps=1e-6, max_positions=_DEFAULT_LIMITS[family])
    limit = scaled_limit(fields, outline["max_positions"])
    # Within its window, sliding-window attention is full attention.
    outline["max_positions"] = min(limit, _sliding_window(fields, family) or limit)

    heads = fields.integer("num_attention_heads")
    bias = family in ("llama", "qwen3") and fields.flag("attention_bias", False)
    head_width = fields.integer("head_dim", outline["width"] // heads, most=2**16)
    attention = AttentionConfig(
        heads=heads,
        key_heads=settings.divisor(fields, "num_key_value_heads", heads, default=heads),
        head_width=head_width,
        rotary=read_rotary(fields, head_width),
        head_norm=family == "qwen3",
        bias=bias or family == "qwen2",
        output_bias=bias,
    )
    mlp_width = fields.integer("intermediate_size")
    mlp = MlpConfig(mlp_width, bias=family == "llama" and fields.flag("mlp_bias", False))
    config = ModelConfig(layers=(LayerConfig(attention, mlp),) * settings.layer_count(fields), **outline)

    dtype = settings.stored_dtype(fields)
    layouts = [Layout(names.outer(body), body + "layers.{}.", _LAYER, dtype) for body in ("model.", "")]
    return Release(family, config, layouts, settings.stop_ids(fields), names.LEFT_BY_TRAINING)


def _sliding_window(fields: Fields, family: str) -> int | None:
    """Returns the window of the layers that have one. As in `transformers`, only null turns it off."""
    if family in ("llama", "mistral"):
        fields.expect(use_sliding_window=False)
        slides = family == "mistral"
    else:
        slides = fields.flag("use_sliding_window", False)
        kinds = set(fields.texts("layer_types", []))
        if kinds - {"full_attention", *["sliding_attention"] * slides}:
            fields.refuse("layer_types", "each must be full_attention, or sliding with use_sliding_window")
        if slides and kinds:
            slides = "sliding_attention" in kinds
        elif slides:
            slides = fields.integer("max_window_layers", 28, least=0) < settings.layer_count(fields)
    if not slides:
        return None
    return fields.integer("sliding_window", None if fields.mentions("sliding_window") else 4096)
