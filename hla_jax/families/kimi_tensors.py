"""Where Kimi's checkpoints keep each of our weights."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from hla_jax.config import KdaConfig, LatentAttentionConfig, ModelConfig, MoeConfig
from hla_jax.families.fields import Fields
from hla_jax.families.release import Piece, Shape, Tensor

_OUTER = {
    "embedding": "model.embed_tokens.weight",
    "head": "lm_head.weight",
    "output_port.gain": "model.norm.weight",
    "output_port.score_gain": "model.output_attn_res_norm.weight",
    "output_port.score_weight": "model.output_attn_res_proj.weight",
}
_PORTS = {
    "mixer_port.gain": "input_layernorm",
    "mixer_port.score_gain": "self_attention_res_norm",
    "mixer_port.score_weight": "self_attention_res_proj",
    "feed_forward_port.gain": "post_attention_layernorm",
    "feed_forward_port.score_gain": "mlp_res_norm",
    "feed_forward_port.score_weight": "mlp_res_proj",
}
_MIXER = {
    "query": "q_proj.weight",
    "key": "k_proj.weight",
    "value": "v_proj.weight",
    "decay_down": "f_a_proj.weight",
    "decay_up": "f_b_proj.weight",
    "beta": "b_proj.weight",
    "gate": "g_proj.weight",
    "gate_down": "g_a_proj.weight",
    "gate_up": "g_b_proj.weight",
    "gain": "o_norm.weight",
    "output": "o_proj.weight",
    "query_down": "q_a_proj.weight",
    "query_gain": "q_a_layernorm.weight",
    "query_up": "q_b_proj.weight",
    "latent_down": "kv_a_proj_with_mqa.weight",
    "latent_gain": "kv_a_layernorm.weight",
    "indexer.query": "indexer.wq_b.weight",
    "indexer.key": "indexer.wk.weight",
    "indexer.key_gain": "indexer.k_norm.weight",
    "indexer.key_bias": "indexer.k_norm.bias",
    "indexer.head_weights": "indexer.weights_proj.weight",
}
_MOE = {
    "router": "gate.weight",
    "router_bias": "gate.e_score_correction_bias",
    "latent_down": "routed_expert_down_proj.weight",
    "latent_gain": "routed_expert_norm.weight",
    "latent_up": "routed_expert_up_proj.weight",
    **{f"shared.{part}": f"shared_experts.{part}_proj.weight" for part in ("gate", "up", "down")},
}
_EXPERTS = {"gate": "w1", "up": "w3", "down": "w2"}


def stored_dtype(*candidates: Fields) -> str:
    """The dtype that a config announces. A loader goes by the files themselves."""
    for fields in candidates:
        if (key := fields.first_of("dtype", "torch_dtype")) in fields:
            return "F32" if fields.choice(key, "bfloat16", "float16", "float32") == "float32" else "BF16"
    return "BF16"


@dataclass(frozen=True)
class KimiTensors:
    config: ModelConfig
    prefix: str
    dtype: str
    always_float32: tuple[str, ...]
    """Endings of names."""
    pads_log_rate: bool

    def __call__(self, path: str, shape: Shape) -> Iterator[Piece]:
        if path.endswith("score_weight"):
            shape = (1, *shape)
        if path in _OUTER:
            yield Piece(self._tensor(_OUTER[path], shape))
            return
        _, index, rest = path.split(".", 2)
        layer, base = self.config.layers[int(index)], f"model.layers.{index}."
        part, _, name = rest.partition(".")
        if rest in _PORTS:
            yield Piece(self._tensor(f"{base}{_PORTS[rest]}.weight", shape))
        elif part == "mixer" and name in _MIXER:
            yield Piece(self._tensor(f"{base}self_attn.{_MIXER[name]}", shape))
        elif part == "mixer" and isinstance(layer.mixer, KdaConfig):
            yield from self._kda(f"{base}self_attn.", name, layer.mixer)
        elif part == "mixer" and isinstance(layer.mixer, LatentAttentionConfig):
            yield self._latent_up(f"{base}self_attn.kv_b_proj.weight", name, layer.mixer)
        elif isinstance(layer.feed_forward, MoeConfig):
            yield from self._moe(f"{base}block_sparse_moe.", name, shape)
        else:
            # `transformers` saves a dense layer's MLP under the experts' prefix.
            resaved = f"{self.prefix}{base}block_sparse_moe.{name}_proj.weight"
            yield Piece(self._tensor(f"{base}mlp.{name}_proj.weight", shape)._replace(other_names=(resaved,)))

    def _tensor(self, name: str, shape: Shape) -> Tensor:
        return Tensor(self.prefix + name, shape, "F32" if name.endswith(self.always_float32) else self.dtype)

    def _kda(self, base: str, name: str, kda: KdaConfig) -> Iterator[Piece]:
        heads, channels = kda.heads, kda.heads * kda.head_width
        if name == "decay_bias":
            yield Piece(self._tensor(f"{base}dt_bias", (channels,)))
        elif name == "taps":
            for index, letter in enumerate("qkv"):
                tensor = self._tensor(f"{base}{letter}_conv1d.weight", (channels, 1, kda.taps))
                yield Piece(tensor, (index,), np.transpose)
        else:
            # One rate per head, though K3 pads them to a length that looks like one per channel.
            def holds_rates(shape: Shape) -> bool:
                return shape == (1, 1, heads, 1) or (len(shape) == 1 and shape[0] >= heads)

            shape = (max(heads, kda.head_width),) if self.pads_log_rate else (1, 1, heads, 1)
            tensor = self._tensor(f"{base}A_log", shape)._replace(other_shapes=holds_rates)
            yield Piece(tensor, view=lambda rates: rates.reshape(-1)[:heads])

    def _latent_up(self, name: str, ours: str, mla: LatentAttentionConfig) -> Piece:
        def view(both: np.ndarray) -> np.ndarray:
            keys, values = np.split(both.reshape(mla.heads, -1, mla.latent_rank), [mla.key_width], axis=1)
            return keys.swapaxes(1, 2) if ours == "key_up" else values

        shape = (mla.heads * (mla.key_width + mla.value_width), mla.latent_rank)
        return Piece(self._tensor(name, shape), view=view)

    def _moe(self, base: str, name: str, shape: Shape) -> Iterator[Piece]:
        if name in _MOE:
            yield Piece(self._tensor(base + _MOE[name], shape))
            return
        matrix, _, packed_part = name.partition(".")
        ending = f"{_EXPERTS[matrix]}.weight" + (f"_{packed_part}" if packed_part else "")
        tensor = functools.partial(Tensor, shape=shape[1:], dtype="U8" if packed_part else self.dtype)
        for expert in range(shape[0]):
            yield Piece(tensor(f"{self.prefix}{base}experts.{expert}.{ending}"), (expert,))
