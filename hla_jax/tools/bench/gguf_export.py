"""Writes a Llama, Kimi Linear or Qwen3.5 MoE model as GGUF, so that llama.cpp runs the same weights."""

from pathlib import Path
from typing import Any

import numpy as np

import hla_jax
from hla_jax.tools.bench.contenders import GGUF_FILE
from hla_jax.tools.bench.gguf_tensors import GgufTensor, as_stored, floats

Tensors = dict[str, GgufTensor]
Metadata = dict[str, int | float | list[int]]

_KDA = {
    "query": "attn_q",
    "key": "attn_k",
    "value": "attn_v",
    "decay_down": "ssm_f_a",
    "decay_up": "ssm_f_b",
    "gate_down": "ssm_g_a",
    "gate_up": "ssm_g_b",
    "beta": "ssm_beta",
    "gain": "ssm_norm",
    "output": "attn_output",
}
_LATENT_ATTENTION = {
    "query": "attn_q",
    "latent_down": "attn_kv_a_mqa",
    "latent_gain": "attn_kv_a_norm",
    "key_up": "attn_k_b",
    "value_up": "attn_v_b",
    "output": "attn_output",
}
_ATTENTION = {"query": "attn_q", "key": "attn_k", "value": "attn_v", "output": "attn_output"}


def export_gguf(folder: Path) -> None:
    import gguf

    model: Any = hla_jax.load(folder, progress=False).model
    config = model.config
    kinds = config.layers[0].mixer.kind, config.layers[-1].mixer.kind
    architecture, own_metadata, layer_tensors = _ARCHITECTURES[kinds]
    writer = gguf.GGUFWriter(folder / GGUF_FILE, architecture)
    metadata = {
        "block_count": len(config.layers),
        "context_length": config.max_positions,
        "embedding_length": config.width,
        "vocab_size": config.vocab_size,
        "attention.head_count": config.layers[-1].mixer.heads,
        "attention.layer_norm_rms_epsilon": float(config.eps),
    }
    add = {int: writer.add_uint32, float: writer.add_float32, list: writer.add_array}
    for key, value in (metadata | own_metadata(config)).items():
        add[type(value)](f"{architecture}.{key}", value)
    writer.add_tokenizer_model("none")
    tensors = {
        "token_embd.weight": as_stored(model.embedding),
        "output_norm.weight": _gain(model.output_port),
    }
    tensors |= {} if config.tied_head else {"output.weight": as_stored(model.head)}
    for index, layer in enumerate(model.layers):
        tensors |= {f"blk.{index}.{name}": tensor for name, tensor in layer_tensors(layer).items()}
    for name, (array, kind) in tensors.items():
        writer.add_tensor(
            name, np.ascontiguousarray(array), raw_dtype=kind and gguf.GGMLQuantizationType[kind]
        )
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _gain(port: Any) -> GgufTensor:
    return GgufTensor(floats(port.gain) + np.float32(port.gain_offset))


def _renamed(module: Any, names: dict[str, str]) -> Tensors:
    return {f"{theirs}.weight": as_stored(getattr(module, ours)) for ours, theirs in names.items()}


def _norms_and_feed_forward(layer: Any, second_norm: str = "ffn_norm") -> Tensors:
    ffn = layer.feed_forward
    tensors = {
        "attn_norm.weight": _gain(layer.mixer_port),
        f"{second_norm}.weight": _gain(layer.feed_forward_port),
    }
    for suffix, mlp in ({"_exps": ffn, "_shexp": ffn.shared} if ffn.config.active else {"": ffn}).items():
        tensors |= _renamed(mlp, {part: f"ffn_{part}{suffix}" for part in ("gate", "up", "down")})
    in_floats = {"router": "ffn_gate_inp.weight", "router_bias": "exp_probs_b.bias"}
    return tensors | {
        theirs: GgufTensor(floats(getattr(ffn, ours)))
        for ours, theirs in in_floats.items()
        if hasattr(ffn, ours)
    }


def _attention_metadata(attention: Any) -> Metadata:
    frequencies = attention.rotary.frequencies
    return {
        "attention.head_count_kv": attention.key_heads,
        "rope.dimension_count": 2 * len(frequencies),
        "rope.freq_base": float(frequencies[1] ** -len(frequencies)),
    }


def _expert_metadata(moe: Any) -> Metadata:
    return {
        "expert_count": moe.experts,
        "expert_used_count": moe.active,
        "expert_feed_forward_length": moe.expert.width,
    }


def _llama_metadata(config: Any) -> Metadata:
    layer = config.layers[0]
    return _attention_metadata(layer.mixer) | {"feed_forward_length": layer.feed_forward.width}


def _llama_layer(layer: Any) -> Tensors:
    def interleaved(rows: np.ndarray) -> np.ndarray:  # as llama.cpp's RoPE pairs the channels
        halves = rows.reshape(-1, 2, layer.mixer.config.head_width // 2, rows.shape[1])
        return halves.swapaxes(1, 2).reshape(rows.shape)

    tensors = _renamed(layer.mixer, _ATTENTION) | _norms_and_feed_forward(layer)
    return tensors | {name: tensors[name].changed(interleaved) for name in ("attn_q.weight", "attn_k.weight")}


def _kimi_metadata(config: Any) -> Metadata:
    """The first layer is dense KDA, and the last is MLA with MoE."""
    first, last = config.layers[0], config.layers[-1]
    kda, attention, moe = first.mixer, last.mixer, last.feed_forward
    return _expert_metadata(moe) | {
        "feed_forward_length": first.feed_forward.width,
        "leading_dense_block_count": 1,
        "attention.head_count_kv": [int(layer.mixer.kind != "kda") for layer in config.layers],
        "attention.kv_lora_rank": attention.latent_rank,
        "attention.key_length": attention.latent_rank + attention.shared_key_width,
        "attention.value_length": attention.latent_rank,
        "attention.key_length_mla": attention.key_width + attention.shared_key_width,
        "attention.value_length_mla": attention.value_width,
        "rope.dimension_count": attention.shared_key_width,
        "ssm.conv_kernel": kda.taps,
        "kda.head_dim": kda.key_width,
        "expert_shared_count": moe.shared.width // moe.expert.width,
        "expert_weights_scale": float(moe.scale),
        "expert_gating_func": 2,  # sigmoid
    }


def _kimi_layer(layer: Any) -> Tensors:
    mixer, tensors = layer.mixer, _norms_and_feed_forward(layer)
    if mixer.config.kind != "kda":
        return tensors | _renamed(mixer, _LATENT_ATTENTION)
    tensors["ssm_a"] = GgufTensor(-np.exp(floats(mixer.log_rate)).reshape(1, 1, -1, 1))
    tensors["ssm_dt.bias"] = GgufTensor(floats(mixer.decay_bias).ravel())
    for letter, taps in zip("qkv", np.split(floats(mixer.taps), 3, axis=-1), strict=True):
        tensors[f"ssm_conv1d_{letter}.weight"] = GgufTensor(taps.reshape(len(taps), -1).T[None, :, None, :])
    return tensors | _renamed(mixer, _KDA)


def _qwen_metadata(config: Any) -> Metadata:
    delta_net, attention, moe = config.layers[0].mixer, config.layers[-1].mixer, config.layers[0].feed_forward
    third = len(attention.rotary.frequencies) // 3
    return {
        **_attention_metadata(attention),
        **_expert_metadata(moe),
        "expert_shared_feed_forward_length": moe.shared.width,
        "attention.key_length": attention.head_width,
        "attention.value_length": attention.head_width,
        "rope.dimension_sections": [third + 1, third + 1, third, 0],  # for text, all three turn alike
        "full_attention_interval": len(config.layers),
        "ssm.conv_kernel": delta_net.taps,
        "ssm.state_size": delta_net.key_width,
        "ssm.group_count": delta_net.key_heads,
        "ssm.time_step_rank": delta_net.heads,
        "ssm.inner_size": delta_net.heads * delta_net.value_width,
    }


def _qwen_layer(layer: Any) -> Tensors:
    mixer, config = layer.mixer, layer.mixer.config
    tensors = _norms_and_feed_forward(layer, "post_attention_norm")
    tensors["ffn_gate_inp_shexp.weight"] = GgufTensor(floats(layer.feed_forward.shared_gate).ravel())
    if config.kind != "kda":
        for name, gain in (("q", mixer.query_gain), ("k", mixer.key_gain)):
            tensors[f"attn_{name}_norm.weight"] = GgufTensor(floats(gain) + np.float32(config.gain_offset))
        return tensors | _renamed(mixer, _ATTENTION)

    def tiled(rows: np.ndarray) -> np.ndarray:  # llama.cpp gives value head h the key head h % key_heads
        by_key_head = rows.reshape(config.key_heads, config.heads // config.key_heads, -1)
        return by_key_head.swapaxes(0, 1).reshape(rows.shape)

    q, k, v = map(as_stored, (mixer.query, mixer.key, mixer.value))
    edges = [config.key_width, 2 * config.key_width]
    *taps, value_taps = (
        part.reshape(config.taps, -1).T for part in np.split(floats(mixer.taps), edges, axis=-1)
    )
    by_head = _renamed(mixer, {"gate": "attn_gate", "beta": "ssm_beta", "decay": "ssm_alpha"})
    by_head["ssm_a"] = GgufTensor(-np.exp(floats(mixer.log_rate)))
    by_head["ssm_dt.bias"] = GgufTensor(floats(mixer.decay_bias).ravel())
    return {
        **tensors,
        **{name: tensor.changed(tiled) for name, tensor in by_head.items()},
        "attn_qkv.weight": GgufTensor(np.concatenate([q.array, k.array, tiled(v.array)]), q.kind),
        "ssm_conv1d.weight": GgufTensor(np.concatenate([*taps, tiled(value_taps)])),
        "ssm_norm.weight": as_stored(mixer.gain),
        "ssm_out.weight": as_stored(mixer.output).changed(lambda rows: tiled(rows.T).T),
    }


_ARCHITECTURES = {  # by the kinds of the first and the last mixer
    ("attention", "attention"): ("llama", _llama_metadata, _llama_layer),
    ("kda", "latent_attention"): ("kimi-linear", _kimi_metadata, _kimi_layer),
    ("kda", "attention"): ("qwen35moe", _qwen_metadata, _qwen_layer),
}
