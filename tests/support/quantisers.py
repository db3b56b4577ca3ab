"""Checkpoints that `compressed-tensors` and ModelSlim quantise and write, beside their own decoded weights.

ModelSlim changes torch and pydantic when it is imported, so it runs as `python -m support.quantisers FOLDER`.
"""

import sys
from pathlib import Path

import numpy as np
import safetensors.torch
import torch

from support.stored_schemes import float_tensors, linear_layers, save

_INT = {"type": "int", "strategy": "group", "group_size": 32}
_FP8 = {"type": "float", "num_bits": 8}
COMPRESSED = {
    "w8a8": {"Linear": "W8A8"},
    "int4": {"Linear": _INT | {"num_bits": 4}},
    "int4-asymmetric": {"Linear": _INT | {"num_bits": 4, "symmetric": False}},
    "int8-asymmetric": {"Linear": _INT | {"num_bits": 8, "symmetric": False}},
    "fp8-by-tensor": {"Linear": _FP8 | {"strategy": "tensor"}},
    "fp8-by-row": {"Linear": "FP8_DYNAMIC"},
    "fp8-blocks": {"Linear": _FP8 | {"strategy": "block", "block_structure": [8, 32]}},
    "mxfp4": {"Linear": "MXFP4A16"},
    "mxfp8": {"Linear": "MXFP8"},
    "nvfp4": {"Linear": "NVFP4A16"},
    "mixed": {
        "re:.*experts.*": "NVFP4A16",
        "re:.*attn.*": "FP8_DYNAMIC",
        "re:.*head": _INT | {"num_bits": 4},
    },
}


def _setting(dtype, scope, symmetric=True, method="minmax", **ext):
    return {"dtype": dtype, "scope": scope, "symmetric": symmetric, "method": method, "ext": ext}


_INT8, _BY_TOKEN = _setting("int8", "per_channel"), _setting("int8", "per_token")
_FLOAT = _setting("float", "per_tensor", method="none")
_MXFP8, _MXFP4 = (_setting(dtype, "per_block", axes=-1) for dtype in ("mxfp8", "mxfp4"))
# The model, and for routed experts and the other matrices a label, and settings of activations and weights.
_W8A8_DYNAMIC = "W8A8_DYNAMIC", _BY_TOKEN, _INT8
MODELSLIM = {
    "w4a8": ("kimi-k3.1", ("W4A8_DYNAMIC", _BY_TOKEN, _setting("int4", "per_channel")), _W8A8_DYNAMIC),
    "w4a8-mxfp": ("kimi-k3.1", ("W4A8_MXFP", _MXFP8, _MXFP4), ("W8A8_MXFP8", _MXFP8, _MXFP8)),
    "static-and-mix": (
        "qwen3.5-moe",
        ("W8A8_MIX", _setting("int8", "pd_mix", False), _INT8),
        ("W8A8", _setting("int8", "per_tensor", False), _INT8),
    ),
    "fp8-and-w8a16": (
        "glm",
        ("WFP8AFP8_DYNAMIC", _setting("fp8_e4m3", "per_token"), _setting("fp8_e4m3", "per_channel")),
        ("W8A16", _FLOAT, _setting("int8", "per_channel", False, "gptq")),
    ),
    "groups": (
        "llama",
        None,
        ("W8A8_DYNAMIC", _BY_TOKEN, _setting("int8", "per_group", True, "gptq", group_size=32)),
    ),
}


def _as_modules(model, parent):
    """A tree of torch modules with a model's tensors in float32, and the names of its linear layers."""
    tensors, root = float_tensors(model, parent / "exact"), torch.nn.Module()
    float_tensors(model, parent / "packed")
    linear = linear_layers(tensors)
    for name, values in tensors.items():
        owner, (*parents, leaf) = root, name.split(".")
        for depth, part in enumerate(parents, 1):
            if not hasattr(owner, part):
                shape = (
                    tensors[f"{path}.weight"].shape if (path := ".".join(parents[:depth])) in linear else None
                )
                owner.add_module(part, torch.nn.Linear(*shape[::-1], False) if shape else torch.nn.Module())
            owner = getattr(owner, part)
        setattr(owner, leaf, torch.nn.Parameter(torch.from_numpy(np.float32(values)), requires_grad=False))
    return root, linear, tensors


def write_compressed(parent, model, case):
    """Returns the folder that `compressed-tensors` wrote, and that of its fake-quantised weights."""
    import compressed_tensors.quantization as ct
    from compressed_tensors.compressors import ModelCompressor
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    root, linear, exact = _as_modules(model, parent)
    groups = {
        f"group_{nth}": ct.preset_name_to_scheme(given, [target])
        if isinstance(given, str)
        else ct.QuantizationScheme(targets=[target], weights=ct.QuantizationArgs(**given))
        for nth, (target, given) in enumerate(COMPRESSED[case].items())
    }
    others = [name for name, _ in root.named_modules() if name not in linear]
    ct.apply_quantization_config(root, ct.QuantizationConfig(config_groups=groups, ignore=others))
    for name, module in root.named_modules():
        if not hasattr(module, "quantization_scheme"):
            continue
        settings, weight, whole = module.quantization_scheme.weights, module.weight.data, None
        rows, columns = module.weight_scale.shape if module.weight_scale.ndim == 2 else (1, 1)
        blocks = weight.reshape(rows, len(weight) // rows, columns, -1)
        if hasattr(module, "weight_global_scale"):
            module.weight_global_scale.data = whole = generate_gparam(weight.min(), weight.max())
        scale, zero = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), settings, whole)
        module.weight_scale.data = scale = scale.reshape(module.weight_scale.shape).float()
        zero = zero.reshape(scale.shape)
        if hasattr(module, "weight_zero_point"):
            module.weight_zero_point.data = zero
        exact[f"{name}.weight"] = ct.fake_quantize(weight, scale, zero, settings, global_scale=whole).numpy()
    compressor = ModelCompressor.from_pretrained_model(root)
    compressor.compress_model(root)
    compressor.update_config(parent / "packed")
    state = {name: x.contiguous() for name, x in root.state_dict().items()}
    safetensors.torch.save_file(state, parent / "packed/model.safetensors")
    save(exact, parent / "exact")
    return parent / "packed", parent / "exact"


def _write_modelslim(parent, model, for_experts, for_others):
    from msmodelslim.core.quant_service.modelslim_v1.save.ascendv1 import AscendV1Config, AscendV1Saver
    from msmodelslim.core.quantizer.linear import LinearQConfig, LinearQuantizer
    from msmodelslim.ir.api import dequantize
    from msmodelslim.model import IModel

    class Adapter(IModel):
        model_path, model_type, trust_remote_code = parent / "exact", model, False

    root, linear, exact = _as_modules(model, parent)
    (parent / "packed/config.json").unlink()  # the saver copies it
    torch.manual_seed(0)
    for name in linear:
        _, inputs, weights = for_experts if ".experts." in name else for_others
        quantiser = LinearQuantizer(LinearQConfig(act=inputs, weight=weights))
        quantiser.setup(layer := root.get_submodule(name))
        quantiser(x := torch.randn(16, layer.in_features))
        rounder = quantiser.weight_quantizer
        if weights["scope"] == "per_block":
            decoded = rounder(x)
        else:  # some of its simulations leave out the rounding, or a transpose
            codes = rounder.get_q_storage()
            if weights["dtype"] == "fp8_e4m3":
                codes = codes.same_like(codes.value.to(torch.float8_e4m3fn).float())
            decoded = dequantize(codes.T, rounder.get_q_param()).T.value
        exact[f"{name}.weight"] = decoded.detach().float().numpy()
        root.set_submodule(name, quantiser.deploy())
    AscendV1Saver(root, AscendV1Config(save_directory=str(parent / "packed")), Adapter()).post_run()
    save(exact, parent / "exact")


if __name__ == "__main__":
    for name, case in MODELSLIM.items():
        _write_modelslim(Path(sys.argv[1]) / name, *case)
