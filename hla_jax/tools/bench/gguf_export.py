"""Writes a Kimi Linear or Llama checkpoint as GGUF, so that llama.cpp runs the very same weights."""

from pathlib import Path
from typing import Any

import numpy as np

import hla_jax
import pallas_kernels as pk
from hla_jax.layers.weights import operand
from hla_jax.tools.bench.contenders import GGUF_FILE
from pallas_kernels.matmul.formats import format_name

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
_MIXERS = {"kda": _KDA, "latent_attention": _LATENT_ATTENTION, "attention": _ATTENTION}


def export_gguf(folder: Path) -> None:
    import gguf

    model: Any = hla_jax.load(folder, progress=False).model
    config, kinds = model.config, gguf.GGMLQuantizationType
    is_llama = config.layers[0].mixer.kind == "attention"
    writer = gguf.GGUFWriter(folder / GGUF_FILE, "llama" if is_llama else "kimi-linear")
    sizes = {
        "block_count": len(config.layers),
        "context_length": config.max_positions,
        "embedding_length": config.width,
        "vocab_size": config.vocab_size,
        "feed_forward_length": config.layers[0].feed_forward.width,
        "attention.head_count": config.layers[-1].mixer.heads,
    }
    for key, value in (sizes | (_llama_sizes if is_llama else _kimi_sizes)(writer, config)).items():
        writer.add_uint32(f"{writer.arch}.{key}", value)
    writer.add_layer_norm_rms_eps(config.eps)
    writer.add_tokenizer_model("none")
    tensors = {"token_embd": model.embedding, "output_norm": model.output_port.gain}
    tensors |= {} if config.tied_head else {"output": model.head}
    named = {f"{name}.weight": operand(held) for name, held in tensors.items()}
    for index, layer in enumerate(model.layers):
        named |= {f"blk.{index}.{name}": value for name, value in _layer_tensors(layer).items()}
    for name, value in named.items():
        if format_name(value) == "mxfp4":
            writer.add_tensor(name, _mxfp4_blocks(value), raw_dtype=kinds.MXFP4)
        elif value.ndim > 1 and value.dtype.name == "bfloat16":
            writer.add_tensor(name, np.asarray(value).view(np.uint8), raw_dtype=kinds.BF16)
        else:
            writer.add_tensor(name, np.ascontiguousarray(value, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _llama_sizes(writer: Any, config: Any) -> dict[str, int]:
    """Returns Llama's integer metadata, and adds the rest to `writer`."""
    attention = config.layers[0].mixer
    writer.add_rope_freq_base(attention.rotary.frequencies[1] ** (-attention.head_width / 2))
    return {"attention.head_count_kv": attention.key_heads, "rope.dimension_count": attention.head_width}


def _kimi_sizes(writer: Any, config: Any) -> dict[str, int]:
    """Like `_llama_sizes`, for `kimi-linear-cut`: dense KDA first, MLA with MoE last."""
    first, last = config.layers[0], config.layers[-1]
    kda, attention, moe = first.mixer, last.mixer, last.feed_forward
    writer.add_head_count_kv([int(layer.mixer.kind != "kda") for layer in config.layers])
    writer.add_expert_weights_scale(moe.scale)
    return {
        "leading_dense_block_count": 1,
        "attention.kv_lora_rank": attention.latent_rank,
        "attention.key_length": attention.latent_rank + attention.shared_key_width,
        "attention.value_length": attention.latent_rank,
        "attention.key_length_mla": attention.key_width + attention.shared_key_width,
        "attention.value_length_mla": attention.value_width,
        "rope.dimension_count": attention.shared_key_width,
        "ssm.conv_kernel": kda.taps,
        "kda.head_dim": kda.key_width,
        "expert_count": moe.experts,
        "expert_used_count": moe.active,
        "expert_shared_count": moe.shared.width // moe.expert.width,
        "expert_feed_forward_length": moe.expert.width,
        "expert_gating_func": 2,  # sigmoid
    }


def _layer_tensors(layer: Any) -> dict[str, Any]:
    def floats(held: Any) -> np.ndarray:
        return np.asarray(operand(held), np.float32)

    mixer, ffn = layer.mixer, layer.feed_forward
    is_kda, routed = mixer.config.kind == "kda", hasattr(ffn, "router")
    held = {theirs: getattr(mixer, ours) for ours, theirs in _MIXERS[mixer.config.kind].items()}
    held |= {"attn_norm": layer.mixer_port.gain, "ffn_norm": layer.feed_forward_port.gain}
    for suffix, mlp in ({"_exps": ffn, "_shexp": ffn.shared} if routed else {"": ffn}).items():
        held |= {f"ffn_{part}{suffix}": getattr(mlp, part) for part in ("gate", "up", "down")}
    tensors = {f"{name}.weight": operand(value) for name, value in held.items()}
    if routed:
        tensors |= {"ffn_gate_inp.weight": floats(ffn.router), "exp_probs_b.bias": floats(ffn.router_bias)}
    if mixer.config.kind == "attention":  # llama.cpp's RoPE is interleaved
        for name in ("attn_q.weight", "attn_k.weight"):
            matrix = np.asarray(tensors[name])
            halves = matrix.reshape(-1, 2, mixer.config.head_width // 2, matrix.shape[1])
            tensors[name] = halves.swapaxes(1, 2).reshape(matrix.shape)
    if is_kda:
        tensors["ssm_a"] = -np.exp(floats(mixer.log_rate)).reshape(1, 1, -1, 1)
        tensors["ssm_dt.bias"] = floats(mixer.decay_bias).ravel()
        for letter, taps in zip("qkv", np.split(floats(mixer.taps), 3, axis=-1), strict=True):
            tensors[f"ssm_conv1d_{letter}.weight"] = taps.reshape(len(taps), -1).T[None, :, None, :]
    return tensors


def _mxfp4_blocks(weight: pk.Mxfp4) -> np.ndarray:
    """GGUF's block is the scale, then 16 bytes that each pair value i with value i + 16."""
    scale = np.asarray(weight.scale)[..., None]
    packed = np.asarray(weight.packed).reshape(*scale.shape[:-1], 16)
    codes = np.stack([packed & 15, packed >> 4], axis=-1).reshape(*scale.shape[:-1], 32)
    blocks = np.concatenate([scale, codes[..., :16] | codes[..., 16:] << 4], axis=-1)
    return blocks.reshape(*scale.shape[:-2], -1)
