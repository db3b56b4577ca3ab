"""Llama and its near copies: grouped-query attention and a gated MLP in every layer."""

from hla_jax.config import AttentionConfig, LayerConfig, MlpConfig, ModelConfig
from hla_jax.families import names, settings
from hla_jax.families.fields import Fields
from hla_jax.families.layout import Layout
from hla_jax.families.quantisation import read_fp8
from hla_jax.families.release import Release
from hla_jax.families.rotary import read_rotary

MODEL_TYPES = ("llama", "mistral", "qwen2", "qwen3")
_LAYER = names.NORMS | names.ATTENTION | names.mlp("mlp", "mlp")


def read(fields: Fields) -> Release:
    family = fields.choice("model_type", *MODEL_TYPES)
    fields.choice("hidden_act", "silu", "swish", default="silu")
    fields.expect(rope_interleaved=False, use_sliding_window=False)
    outline = settings.outline(fields, fields, eps=1e-6, max_positions=2048)
    if family == "mistral" and "sliding_window" in fields:  # within the window it is full attention
        outline["max_positions"] = min(outline["max_positions"], fields.integer("sliding_window"))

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

    layout = Layout(names.outer(), "model.layers.{}.", _LAYER, settings.stored_dtype(fields))
    unused = [r".*\.rotary_emb\.inv_freq"]  # old checkpoints store what the config already says
    return Release(family, config, [layout], settings.stop_ids(fields), unused, read_fp8(fields))
