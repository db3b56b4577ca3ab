"""Names of tensors that several families share."""

import functools
import math
from collections.abc import Iterator, Sequence

import numpy as np

from hla_jax.config import KdaConfig
from hla_jax.families.layout import Piece, Rule, Tensor, Wanted, reshaped

Rules = dict[str, Rule]

BODIES = (
    "model.language_model.",
    "model.",
    "language_model.",
    "",
    "model.language_model.model.",
    "language_model.model.",
    "language_model.model.model.",
    "model.language_model.language_model.",
    "model.language_model.language_model.language_model.",
)
"""The prefixes under which versions of `transformers` have saved a multimodal model's text model."""
TOWERS = ("model.visual.", *(f"{body}visual." for body in BODIES if body != "model."))
LEFT_BY_TRAINING = r"(.*\.)?rotary_emb\.inv_freq", r"v_head\.summary\."
"""Tensors that no forward pass reads: RoPE's buffer, which the config implies, and TRL's value head."""


def outer(body: str = "model.", head: str = "") -> Rules:
    """Rules for the embedding, final norm and head, under these prefixes."""
    return {
        "embedding": f"{body}embed_tokens.weight",
        "output_port.gain": f"{body}norm.weight",
        "head": f"{head}lm_head.weight",
    }


def outer_under(body: str) -> Rules:
    """Rules for the embedding, final norm and head of a text model under one of `BODIES`."""
    return outer(body, "language_model." if body.startswith("language_model.model.") else "")


def mlp(ours: str, theirs: str) -> Rules:
    """Rules for a gated MLP and its optional biases."""
    parts = ("gate", "up", "down")
    weights: Rules = {f"{ours}.{part}": f"{theirs}.{part}_proj.weight" for part in parts}
    return weights | {f"{ours}.{part}_bias": f"{theirs}.{part}_proj.bias" for part in parts}


def flat(name: str) -> Rule:
    return reshaped(name, lambda wanted: (math.prod(wanted.shape),))


def _taps(wanted: Wanted, parts: Sequence[tuple[Tensor, int]]) -> Iterator[Piece]:
    """Yields KDA's short convolution, given the tensor and first channel of each of q, k and v."""
    key_heads, key = wanted.part.key_heads, wanted.part.key_width
    edges = 0, key, 2 * key, wanted.shape[2]
    for (tensor, first), start, stop in zip(parts, edges, edges[1:], strict=False):
        rows = slice(first, first + key_heads * (stop - start))
        yield Piece(tensor, np.s_[:, :, start:stop], functools.partial(_transposed_rows, rows))


def _transposed_rows(rows: slice, tensor: np.ndarray) -> np.ndarray:
    return tensor[rows].T


def _three_convolutions(wanted: Wanted) -> Iterator[Piece]:
    kda = wanted.part
    shape = (kda.heads * kda.key_width, 1, kda.taps)
    return _taps(wanted, [(wanted.tensor(f"self_attn.{letter}_conv1d.weight", shape), 0) for letter in "qkv"])


def qkv_edges(kda: KdaConfig) -> tuple[int, ...]:
    keys = kda.key_heads * kda.key_width
    return 0, keys, 2 * keys, 2 * keys + kda.heads * kda.value_width


def one_convolution(name: str, wanted: Wanted) -> Iterator[Piece]:
    *firsts, channels = qkv_edges(wanted.part)
    tensor = wanted.tensor(name, (channels, 1, wanted.part.taps))
    return _taps(wanted, [(tensor, first) for first in firsts])


def _gate_up_half(wanted: Wanted, nth: int) -> Iterator[Piece]:
    experts, hidden, inputs = wanted.shape
    tensor = wanted.tensor("mlp.experts.gate_up_proj", (experts, 2 * hidden, inputs))
    return (Piece(tensor, (expert,), start=(2 * expert + nth) * hidden * inputs) for expert in range(experts))


def _latent_up(wanted: Wanted, of_keys: bool) -> Iterator[Piece]:
    mla = wanted.part

    def view(both: np.ndarray) -> np.ndarray:
        keys, values = np.split(both.reshape(mla.heads, -1, mla.latent_rank), [mla.key_width], axis=1)
        return keys.swapaxes(1, 2) if of_keys else values

    shape = (mla.heads * (mla.key_width + mla.value_width), mla.latent_rank)
    yield Piece(wanted.tensor("self_attn.kv_b_proj.weight", shape), view=view)


NORMS: Rules = {
    "mixer_port.gain": "input_layernorm.weight",
    "feed_forward_port.gain": "post_attention_layernorm.weight",
}
STACKED_EXPERTS: Rules = {
    "moe.gate": functools.partial(_gate_up_half, nth=0),
    "moe.up": functools.partial(_gate_up_half, nth=1),
    "moe.down": "mlp.experts.down_proj",
}
SEPARATE_EXPERTS = mlp("moe", "mlp.experts.{expert}")
ATTENTION: Rules = {
    "attention.query": "self_attn.q_proj.weight",
    "attention.key": "self_attn.k_proj.weight",
    "attention.value": "self_attn.v_proj.weight",
    "attention.output": "self_attn.o_proj.weight",
    "attention.query_bias": "self_attn.q_proj.bias",
    "attention.key_bias": "self_attn.k_proj.bias",
    "attention.value_bias": "self_attn.v_proj.bias",
    "attention.output_bias": "self_attn.o_proj.bias",
    "attention.query_gain": "self_attn.q_norm.weight",
    "attention.key_gain": "self_attn.k_norm.weight",
}
KDA: Rules = {
    "kda.query": "self_attn.q_proj.weight",
    "kda.key": "self_attn.k_proj.weight",
    "kda.value": "self_attn.v_proj.weight",
    "kda.taps": _three_convolutions,
    "kda.decay_down": "self_attn.f_a_proj.weight",
    "kda.decay_up": "self_attn.f_b_proj.weight",
    "kda.decay_bias": flat("self_attn.dt_bias"),
    "kda.log_rate": "self_attn.A_log",
    "kda.beta": "self_attn.b_proj.weight",
    "kda.gate": "self_attn.g_proj.weight",
    "kda.gate_down": "self_attn.g_a_proj.weight",
    "kda.gate_up": "self_attn.g_b_proj.weight",
    "kda.gain": "self_attn.o_norm.weight",
    "kda.output": "self_attn.o_proj.weight",
}
# KDA's names in `transformers`' modules, which adapters and `save_original_format=False` have.
KDA_MODULES: Rules = {
    "kda.taps": functools.partial(one_convolution, "self_attn.conv1d.weight"),
    "kda.decay_down": "self_attn.forget_gate.f_a_proj.weight",
    "kda.decay_up": "self_attn.forget_gate.f_b_proj.weight",
    "kda.decay_bias": flat("self_attn.forget_gate.dt_bias"),
    "kda.log_rate": "self_attn.forget_gate.A_log",
}
LATENT_ATTENTION: Rules = {
    "latent_attention.query": "self_attn.q_proj.weight",
    "latent_attention.query_down": "self_attn.q_a_proj.weight",
    "latent_attention.query_gain": "self_attn.q_a_layernorm.weight",
    "latent_attention.query_up": "self_attn.q_b_proj.weight",
    "latent_attention.latent_down": "self_attn.kv_a_proj_with_mqa.weight",
    "latent_attention.latent_gain": "self_attn.kv_a_layernorm.weight",
    "latent_attention.key_up": functools.partial(_latent_up, of_keys=True),
    "latent_attention.value_up": functools.partial(_latent_up, of_keys=False),
    "latent_attention.gate": "self_attn.g_proj.weight",
    "latent_attention.output": "self_attn.o_proj.weight",
    "latent_attention.indexer.query": "self_attn.indexer.wq_b.weight",
    "latent_attention.indexer.key": "self_attn.indexer.wk.weight",
    "latent_attention.indexer.key_gain": "self_attn.indexer.k_norm.weight",
    "latent_attention.indexer.key_bias": "self_attn.indexer.k_norm.bias",
    "latent_attention.indexer.head_weights": "self_attn.indexer.weights_proj.weight",
}
