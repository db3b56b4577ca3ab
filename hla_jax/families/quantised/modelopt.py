"""`quant_method: modelopt`: NVFP4, FP8 and MXFP8 as NVIDIA's Model Optimizer exports them."""

import fnmatch
import re

import pallas_kernels as pk
from hla_jax.families.fields import Fields
from hla_jax.families.quantised import compressed_tensors
from hla_jax.families.quantised.extras import Extra
from hla_jax.families.quantised.packing import Plain, Scalar
from hla_jax.families.quantised.recipe import ByModule, Target, any_module, one_of
from hla_jax.families.quantised.scheme import Scheme
from hla_jax.layers.quantised import Encoding

SETTINGS_FILE = "hf_quant_config.json"
"""Older exports have their settings only in this file, under `quantization`."""
_MIXED = "mixed_precision"
_INPUT_SCALE = (Extra("input_scale", "F32", shape=()),)

_NVFP4 = Scheme(
    "NVFP4",
    compressed_tensors.NVFP4.encoding,
    {
        "packed": Plain("weight", "U8"),
        "scale": Plain("weight_scale", "F8_E4M3"),
        "row_scale": Scalar("weight_scale_2", "F32", shape=()),
    },
    _INPUT_SCALE,
)
_FP8 = Scheme(
    "FP8 by tensor",
    Encoding(pk.Fp8, (1, None)),
    {"packed": Plain("weight", "F8_E4M3"), "scale": Scalar("weight_scale", "F32", shape=())},
    _INPUT_SCALE,
)
_SCHEMES = {"nvfp4": _NVFP4, "w4a16_nvfp4": _NVFP4, "fp8": _FP8, "mxfp8": compressed_tensors.MXFP8}


def read(settings: Fields) -> ByModule:
    left_out = settings.texts(settings.first_of("ignore", "exclude_modules"), ["lm_head"])
    wildcards = [re.compile(fnmatch.translate(name)).match for name in left_out if "*" in name]
    targets = [Target(one_of(left_out), None), *(Target(matches, None) for matches in wildcards)]
    if settings.choice("quant_algo", *_SCHEMES, _MIXED) != _MIXED:
        return ByModule([*targets, Target(any_module, _scheme(settings))])
    layers, modules = settings.section("quantized_layers", required=True), dict[Scheme, list[str]]()
    for module in layers:
        modules.setdefault(_scheme(layers.section(module)), []).append(module)
    return ByModule([*targets, *(Target(one_of(names), scheme) for scheme, names in modules.items())])


def _scheme(settings: Fields) -> Scheme:
    scheme = _SCHEMES[settings.choice("quant_algo", *_SCHEMES)]
    settings.expect(pre_quant_scale=False)
    if group := scheme.encoding.block[1]:
        settings.expect(group_size=group)
    return scheme
