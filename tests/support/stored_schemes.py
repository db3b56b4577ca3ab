"""Quantised checkpoints with random codes, packed here from each format's definition, and their float twins.

Nothing in this file uses the library's own packing.
"""

import functools
import json
import re
from collections.abc import Callable
from typing import NamedTuple

import ml_dtypes
import numpy as np
import safetensors.numpy

from hla_jax.checkpoint.synthetic import write_random
from hla_jax.families.presets import tiny_config

from support.checkpoints import changed, read_tensors
from support.family_cases import GLM, QWEN

DESCRIPTION, MODELSLIM_FILE = "quant_model_description.json", "quant_model_weights.safetensors"
F32, BF16, FP8 = np.float32, ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn
_E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])

_LLAMA = {"model_type": "llama", "vocab_size": 96, "hidden_size": 64, "num_attention_heads": 4}
_GLM_SIZES = {"intermediate_size": 96, "moe_intermediate_size": 32, "v_head_dim": 16, "kv_lora_rank": 32}
MODELS = {
    "square": _LLAMA | {"num_hidden_layers": 1, "intermediate_size": 64},
    "llama": _LLAMA | {"num_hidden_layers": 2, "intermediate_size": 96, "attention_bias": True},
    "qwen3.5-moe": QWEN
    | {"model_type": "qwen3_5_moe_text", "hidden_size": 64, "linear_value_head_dim": 16}
    | {"num_experts": 3, "num_experts_per_tok": 2}
    | {"moe_intermediate_size": 32, "shared_expert_intermediate_size": 96},
    "kimi-k3.1": changed(
        tiny_config(4), {"text_config.quantization_config": None, "text_config.q_lora_rank": 64}
    ),
    "glm": changed(GLM, {f"text_config.{key}": size for key, size in _GLM_SIZES.items()})
    | {"model_type": "glm5_next"},
}


def float_tensors(model, folder):
    """A model's random tensors, with a tensor for each expert."""
    tensors = read_tensors(write_random(folder, MODELS[model]))
    for file in folder.glob("model*"):
        file.unlink()
    for name in [name for name in tensors if re.search(r"experts\.(gate_up|down)_proj$", name)]:
        owner, _, leaf = name.rpartition(".")
        parts = ["gate_proj", "up_proj"] if leaf == "gate_up_proj" else [leaf]
        for expert, matrices in enumerate(tensors.pop(name)):
            for part, matrix in zip(parts, np.split(matrices, len(parts)), strict=True):
                tensors[f"{owner}.{expert}.{part}.weight"] = matrix
    return tensors


def linear_layers(tensors):
    """The modules to quantise: even `kv_b_proj` and the head, but no router, tower or narrow matrix."""
    return [
        name.removesuffix(".weight")
        for name, x in tensors.items()
        if name.endswith(".weight") and x.ndim == 2 and not (x.shape[0] % 8 or x.shape[1] % 32)
        if not re.search(r"embed_tokens|visual|vision|projector|\.gate\.", name)
    ]


def save(tensors, folder, file="model.safetensors"):
    safetensors.numpy.save_file({name: np.array(x, order="C") for name, x in tensors.items()}, folder / file)


def _words(fields, bits=4):
    """Packs each run of the last axis into a 32-bit word, from the low end."""
    runs = fields.astype(np.uint64).reshape(*fields.shape[:-1], -1, 32 // bits)
    return (runs << np.arange(0, 32, bits, dtype=np.uint64)).sum(axis=-1).astype(np.uint32).view(np.int32)


def _scales(rng, shape, group, spread, dtype=F32):
    """Scales that give a product of unit size, and each weight's own."""
    rows, inputs = shape
    groups = np.arange(inputs) // (group or inputs)
    scale = (rng.uniform(0.5, 1.5, (rows, groups[-1] + 1)) / spread / inputs**0.5).astype(dtype)
    return scale, groups


def _integers(rng, shape, bits, group, asymmetric=False, dtype=F32, shuffled=False):
    half, (scale, groups) = 2 ** (bits - 1), _scales(rng, shape, group, 2 ** (bits - 1), dtype)
    groups = rng.permutation(groups) if shuffled else groups
    codes = rng.integers(-half, half, shape, np.int8)
    zero = rng.integers(-half, half, scale.shape, np.int8) * np.int8(asymmetric)
    return codes, scale, zero, groups, (np.float64(codes) - zero[:, groups]) * np.float64(scale)[:, groups]


def _fp8(rng, shape):
    return (64 * rng.standard_normal(shape)).clip(-448, 448).astype(FP8)


def _fp4(rng, shape):
    codes = rng.integers(0, 16, shape, np.uint8)
    return codes[:, ::2] + 16 * codes[:, 1::2], _E2M1[codes]


def _powers(rng, shape, spread):
    scale, groups = _scales(rng, shape, 32, spread)
    exponents = np.round(np.log2(scale))
    return (exponents + 127).astype(np.uint8), 2.0 ** exponents[:, groups]


def _mxfp4(name, rng, shape):
    (packed, values), (scale, each) = _fp4(rng, shape), _powers(rng, shape, 3)
    return {name: packed, "weight_scale": scale}, values * each


def _mxfp8(rng, shape):
    codes, (scale, each) = _fp8(rng, shape), _powers(rng, shape, 64)
    return {"weight": codes, "weight_scale": scale}, np.float64(codes) * each


def _nvfp4(modelopt, rng, shape):
    (packed, values), whole = _fp4(rng, shape), F32(2**-12)
    scale, groups = _scales(rng, shape, 16, 3 * whole, FP8)
    values = values * np.float64(scale)[:, groups] * whole
    if modelopt:
        return {
            "weight": packed,
            "weight_scale": scale,
            "weight_scale_2": whole,
            "input_scale": F32(3),
        }, values
    scales = {"weight_global_scale": F32([1 / whole]), "input_global_scale": F32([3])}
    return {"weight_packed": packed, "weight_scale": scale, **scales}, values


def _fp8_by_tensor(scale_shape, rng, shape):
    codes, scale = _fp8(rng, shape), _scales(rng, (1, shape[1]), None, 64)[0]
    tensors = {"weight_scale": scale.reshape(scale_shape), "input_scale": np.full(scale_shape, 0.1, F32)}
    return {"weight": codes, **tensors}, np.float64(codes) * scale


def _pack_quantized(bits, group, asymmetric, shuffled, rng, shape):
    codes, scale, zero, groups, values = _integers(rng, shape, bits, group, asymmetric, BF16, shuffled)
    codes, zero = (np.int32(x) + 2 ** (bits - 1) for x in (codes, zero))
    tensors = {"weight_packed": _words(codes, bits), "weight_scale": scale, "weight_shape": np.array(shape)}
    tensors |= {"weight_zero_point": _words(zero.T, bits).T} if asymmetric else {}
    return tensors | ({"weight_g_idx": np.int32(groups)} if shuffled else {}), values


def _int_quantized(rng, shape):
    codes, scale, _, _, values = _integers(rng, shape, 8, None, dtype=BF16)
    return {"weight": codes, "weight_scale": scale}, values


def _awq(rng, shape):
    codes, scale, zero, _, values = _integers(rng, shape, 4, 32, True, np.float16)

    def words(x):
        return _words((x.T + 8).reshape(-1, 8)[:, [0, 2, 4, 6, 1, 3, 5, 7]].reshape(x.T.shape))

    return {"qweight": words(codes), "qzeros": words(zero), "scales": scale.T}, values


def _gptq(version, group, asymmetric, shuffled, rng, shape):
    codes, scale, zero, groups, values = _integers(rng, shape, 4, group, asymmetric, np.float16, shuffled)
    zeros = _words((zero.T + 8 - (version == 1)) % 16)
    return {
        "qweight": _words(codes + 8).T,
        "qzeros": zeros,
        "scales": scale.T,
        "g_idx": np.int32(groups),
    }, values


def _dynamic(group, asymmetric, rng, shape):
    codes, scale, zero, _, values = _integers(rng, shape, 8, group, asymmetric)
    return {"weight": codes, "weight_scale": scale, "weight_offset": F32(zero)}, values


def _static(rng, shape):
    codes, scale, _, _, values = _integers(rng, shape, 8, None)
    inputs = {"input_scale": F32([0.03]), "input_offset": F32([5])}
    product = np.int64((scale[:, 0] * inputs["input_scale"]).view(np.int32))
    return {
        "weight": codes,
        "deq_scale": product,
        "quant_bias": np.int32(-5 * codes.sum(1)),
        **inputs,
    }, values


def _w4a8(group, packed, rng, shape):
    codes, scale, zero, _, values = _integers(rng, shape, 4, group)
    tensors = {"weight": codes[::2] & 15 | codes[1::2] << 4 if packed else codes, "weight_scale": scale}
    tensors["weight_offset"] = np.zeros((len(codes), 1), F32)
    if group:
        first = F32(2.0 ** rng.integers(-3, 3, (len(codes), 1)))
        tensors |= {"weight_scale": first, "weight_scale_second": scale / first}
        tensors["weight_offset_second"] = F32(zero)
    return tensors, values


def _fp8_by_row(rng, shape):
    codes, (scale, _) = _fp8(rng, shape), _scales(rng, shape, None, 64)
    return {"weight": codes, "weight_scale": scale, "weight_offset": 0 * scale}, np.float64(codes) * scale


class Stored(NamedTuple):
    draw: Callable
    """Gives a matrix's tensors by the last part of their names, and its values."""
    held_as: str
    declared: dict | str
    """A `quantization_config`, or ModelSlim's label."""
    group: int = 0


def _compressed(stored, **weights):
    group = {"targets": ["Linear"], "weights": weights}
    return {"quant_method": "compressed-tensors", "format": stored, "config_groups": {"group_0": group}}


def _of(function, *arguments):
    return functools.partial(function, *arguments)


def _packed(bits, group, asymmetric=False, shuffled=False):
    settings = {"num_bits": bits, "group_size": group, "strategy": "group" if group else "channel"}
    settings |= {"symmetric": not asymmetric, "actorder": "group" if shuffled else None}
    draw = _of(_pack_quantized, bits, group, asymmetric, shuffled)
    return Stored(draw, f"int{bits}", _compressed("pack-quantized", **settings))


def _gptq_as(version, group, asymmetric, shuffled=False):
    settings = {"quant_method": "gptq", "bits": 4, "group_size": group or -1, "sym": not asymmetric}
    settings |= {"desc_act": shuffled, "checkpoint_format": "gptq" if version == 1 else "gptq_v2"}
    return Stored(_of(_gptq, version, group, asymmetric, shuffled), "int4", settings)


SCHEMES = {
    "int8": Stored(_int_quantized, "int8", _compressed("int-quantized", num_bits=8, strategy="channel")),
    "int8-in-words": _packed(8, 32, asymmetric=True),
    "int4": _packed(4, 32),
    "int4-by-row": _packed(4, None, asymmetric=True),
    "int4-actorder": _packed(4, 16, shuffled=True),
    "fp8": Stored(_of(_fp8_by_tensor, (1,)), "fp8", _compressed("float-quantized", strategy="tensor")),
    "mxfp4": Stored(_of(_mxfp4, "weight_packed"), "mxfp4", _compressed("mxfp4-pack-quantized")),
    "mxfp8": Stored(_mxfp8, "mxfp8", _compressed("mxfp8-quantized")),
    "nvfp4": Stored(_of(_nvfp4, False), "nvfp4", _compressed("nvfp4-pack-quantized")),
    "modelopt-nvfp4": Stored(_of(_nvfp4, True), "nvfp4", {"quant_method": "modelopt", "quant_algo": "NVFP4"}),
    "modelopt-fp8": Stored(_of(_fp8_by_tensor, ()), "fp8", {"quant_method": "modelopt", "quant_algo": "FP8"}),
    "awq": Stored(_awq, "int4", {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "GEMM"}),
    "gptq": _gptq_as(1, 32, asymmetric=False),
    "gptq-by-row": _gptq_as(1, None, asymmetric=True),
    "gptq-v2-desc-act": _gptq_as(2, 16, asymmetric=True, shuffled=True),
    "W8A8_DYNAMIC": Stored(_of(_dynamic, None, False), "int8", "W8A8_DYNAMIC"),
    "W8A16-groups": Stored(_of(_dynamic, 16, True), "int8", "W8A16", 16),
    "W8A8": Stored(_static, "int8", "W8A8"),
    "W4A8_DYNAMIC": Stored(_of(_w4a8, None, True), "int4", "W4A8_DYNAMIC"),
    "W4A8-groups": Stored(_of(_w4a8, 16, True), "int4", "W4A8_DYNAMIC", 16),
    "W4A8-unpacked": Stored(_of(_w4a8, 16, False), "int8", "W4A8_DYNAMIC", 16),
    "WFP8AFP8_DYNAMIC": Stored(_fp8_by_row, "fp8", "WFP8AFP8_DYNAMIC"),
    "W4A8_MXFP": Stored(_of(_mxfp4, "weight"), "mxfp4", "W4A8_MXFP", 32),
    "W8A8_MXFP8": Stored(_mxfp8, "mxfp8", "W8A8_MXFP8", 32),
}


def write_pair(parent, model, scheme, modules=linear_layers):
    """Returns the folder of a quantised checkpoint, and that of the same values in float32."""
    stored, rng = SCHEMES[scheme] if isinstance(scheme, str) else scheme, np.random.default_rng(0)
    packed, exact = (float_tensors(model, parent / side) for side in ("packed", "exact"))
    labels = dict.fromkeys(packed, "FLOAT")
    for module in modules(exact):
        tensors, values = stored.draw(rng, packed.pop(f"{module}.weight").shape)
        exact[f"{module}.weight"] = F32(values)
        packed |= {f"{module}.{name}": x for name, x in tensors.items()}
        labels |= {f"{module}.{name}": stored.declared for name in tensors}
    save(exact, parent / "exact")
    if isinstance(stored.declared, str):
        save(packed, parent / "packed", MODELSLIM_FILE)
        settings = {"version": "1.0.0", "group_size": stored.group, "metadata": {}}
        (parent / "packed" / DESCRIPTION).write_text(json.dumps(labels | settings))
    else:
        save(packed, parent / "packed")
        config = MODELS[model] | {"quantization_config": stored.declared}
        (parent / "packed/config.json").write_text(json.dumps(config))
    return parent / "packed", parent / "exact"
