"""Tensor names of Kimi's checkpoints."""

import dataclasses
import functools
from collections.abc import Iterator

from hla_jax.families import names
from hla_jax.families.layout import Layout, Piece, Rule, Shape, Wanted, reshaped


def _one_row(name: str) -> Rule:
    return reshaped(name, lambda wanted: (1, *wanted.shape))


def _log_rates(name: str, wanted: Wanted, padded: bool) -> Iterator[Piece]:
    """`A_log` has one value per head, though K3 pads it to a length that looks like one per channel."""
    heads = wanted.part.heads

    def holds_rates(shape: Shape) -> bool:
        return shape == (1, 1, heads, 1) or (len(shape) == 1 and shape[0] >= heads)

    shape = (max(heads, wanted.part.key_width),) if padded else (1, 1, heads, 1)
    yield Piece(wanted.tensor(name, shape)._replace(other_shapes=holds_rates), start=0)


_LAYER: names.Rules = {
    **names.NORMS,
    **names.KDA,
    **names.LATENT_ATTENTION,
    **names.mlp("mlp", "mlp"),
    **names.mlp("moe.shared", "block_sparse_moe.shared_experts"),
    "mixer_port.score_gain": "self_attention_res_norm.weight",
    "mixer_port.score_weight": _one_row("self_attention_res_proj.weight"),
    "feed_forward_port.score_gain": "mlp_res_norm.weight",
    "feed_forward_port.score_weight": _one_row("mlp_res_proj.weight"),
    "moe.router": "block_sparse_moe.gate.weight",
    "moe.router_bias": "block_sparse_moe.gate.e_score_correction_bias",
    "moe.latent_down": "block_sparse_moe.routed_expert_down_proj.weight",
    "moe.latent_gain": "block_sparse_moe.routed_expert_norm.weight",
    "moe.latent_up": "block_sparse_moe.routed_expert_up_proj.weight",
    "moe.gate": "block_sparse_moe.experts.{expert}.w1.weight",
    "moe.up": "block_sparse_moe.experts.{expert}.w3.weight",
    "moe.down": "block_sparse_moe.experts.{expert}.w2.weight",
}

# The names in `transformers`' modules, which adapters and `save_original_format=False` have.
_MODULES: names.Rules = {
    **names.KDA_MODULES,
    **names.STACKED_EXPERTS,
    **names.mlp("moe.shared", "mlp.shared_experts"),
    "kda.log_rate": functools.partial(_log_rates, "self_attn.forget_gate.A_log", padded=False),
    "moe.router": "mlp.gate.weight",
    "moe.router_bias": "mlp.gate.e_score_correction_bias",
}


def kimi_layouts(
    prefix: str, tower: names.Rules, dtype: str, float32: tuple[str, ...], pads_log_rate: bool
) -> list[Layout]:
    outer = {
        **names.outer(f"{prefix}model.", prefix),
        **tower,
        "output_port.score_gain": f"{prefix}model.output_attn_res_norm.weight",
        "output_port.score_weight": _one_row(f"{prefix}model.output_attn_res_proj.weight"),
    }
    layer = {**_LAYER, "kda.log_rate": functools.partial(_log_rates, "self_attn.A_log", padded=pads_log_rate)}
    released = Layout(outer, prefix + "model.layers.{}.", layer, dtype, float32)
    # `transformers` saves a dense layer's MLP under the experts' prefix.
    others = names.mlp("mlp", "block_sparse_moe"), _MODULES
    return [released, *(dataclasses.replace(released, layer=layer | other) for other in others)]
