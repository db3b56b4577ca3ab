"""Records what `transformers` computes, on the CPU in float32."""

import importlib.util
from pathlib import Path
from typing import Any

import numpy as np

from hla_jax.analysis.recording import GREEDY_TOKENS, Arrays
from hla_jax.checkpoint.adapter_config import ADAPTER_CONFIG
from hla_jax.config import ModelConfig
from hla_jax.errors import ConfigError, failure_text

_OUTPUTS = {
    "": "hidden",
    "input_layernorm": "attn_in",
    "self_attn": "attn_out",
    "linear_attn": "attn_out",
    "self_attn.indexer": "index_ids",
    "post_attention_layernorm": "ffn_in",
    "mlp": "ffn_out",
}


def require_transformers() -> None:
    if not all(map(importlib.util.find_spec, ("torch", "transformers"))):
        raise ConfigError(
            "this reference needs transformers and torch, which come with the `reference` extra"
        )


def record_transformers(folder: Path, config: ModelConfig, ids: list[int]) -> Arrays:
    # `transformers` applies an adapter only if it finds PEFT, and otherwise silently runs the base model.
    if (folder / ADAPTER_CONFIG).exists() and not importlib.util.find_spec("peft"):
        raise ConfigError(
            f"{folder} has an adapter, which transformers applies only with PEFT; install `peft`"
        )
    require_transformers()
    import torch

    model, arrays = _load(folder), {"input_ids": np.array(ids)}

    def keep(key: str, value: Any, batched: bool = True) -> None:
        value = value[0] if isinstance(value, tuple) else value
        arrays[key] = np.array((value[0] if batched else value).numpy())

    def output_hook(key: str) -> Any:
        return lambda module, inputs, output: keep(key, output)

    def routing_hook(prefix: str) -> Any:
        def hook(module: Any, inputs: Any) -> None:
            order = inputs[1].argsort(dim=-1)
            for name, value in zip(("expert_ids", "expert_weights"), inputs[1:], strict=False):
                keep(prefix + name, value.gather(-1, order), batched=False)

        return hook

    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    hooks = [
        embedding.register_forward_hook(output_hook("embedded")),
        head.register_forward_pre_hook(lambda _, inputs: keep("final_hidden", inputs)),
    ]
    for number, layer in enumerate(model.get_decoder().layers[: len(config.layers)]):
        modules, prefix = dict(layer.named_modules()), f"layers.{number}."
        for name in modules.keys() & _OUTPUTS:
            hooks.append(modules[name].register_forward_hook(output_hook(prefix + _OUTPUTS[name])))
        if "mlp.experts" in modules:
            hooks.append(modules["mlp.experts"].register_forward_pre_hook(routing_hook(prefix)))
    with torch.no_grad():
        keep("logits", model(torch.tensor([ids])).logits)
        for hook in hooks:
            hook.remove()
        # `model.generate` would apply the checkpoint's penalties.
        greedy, rows = list[int](), [arrays["logits"][-1]]
        for _ in range(min(GREEDY_TOKENS, config.max_positions - len(ids))):
            if greedy:
                rows.append(model(torch.tensor([ids + greedy]), logits_to_keep=1).logits[0, -1].numpy())
            greedy.append(int(rows[-1].argmax()))
    for number, layer in enumerate(config.layers):
        if layer.mixer.reuses_selection:
            earlier = (f"layers.{before}.index_ids" for before in reversed(range(number)))
            arrays[f"layers.{number}.index_ids"] = arrays[next(key for key in earlier if key in arrays)]
    return arrays | ({"greedy_ids": np.array(greedy), "greedy_logits": np.stack(rows)} if greedy else {})


def _load(folder: Path) -> Any:
    import torch
    import transformers

    try:
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        has_vision = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
        kind = transformers.AutoModelForImageTextToText if has_vision else transformers.AutoModelForCausalLM
        options: dict[str, Any] = {"dtype": torch.float32, "trust_remote_code": False}
        if (getattr(config, "quantization_config", None) or {}).get("quant_method") == "compressed-tensors":
            # Otherwise it would also round the activations.
            options["quantization_config"] = transformers.CompressedTensorsConfig(dequantize=True)
        # From an FP8 checkpoint, some weights stay in BF16 despite `dtype`.
        return kind.from_pretrained(folder, **options).float().eval()
    except Exception as cause:  # its errors share no base class
        reason = failure_text(cause).partition("\n")[0][:300]
        raise ConfigError(
            f"transformers cannot load {folder}; use a saved trace instead. It said: {reason}"
        ) from None
