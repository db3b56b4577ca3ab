"""Tiny checkpoints that `transformers` saves, with every tensor scrambled, and what it computes on them.

`python -m support.peers`, run in tests/, writes the committed cases again.
"""

import json
import shutil

import numpy as np
import safetensors.torch
import torch
import transformers
from PIL import Image

from support.checkpoints import editing_json, random_ids
from support.family_cases import CASES, COMMITTED, GREEDY_TOKENS, IMAGE_ID, PEER_FOLDER, case_images

_UNQUANTISED = (
    "embed_tokens",
    "lm_head",
    "visual",
    "mlp.gate.",
    "conv1d",
    "in_proj_a",
    "in_proj_b",
    "expert_gate",
)


def _scrambled(name, shape, rng):
    """Keeps activations near unit size. No norm, bias or gate keeps a value that would hide a fault."""
    noise = rng.standard_normal(shape)
    if name.endswith("dt_bias"):
        return 1.5 * noise - 2
    if name.endswith(("A_log", "_hc.base", "compress_ape")):
        return 0.5 * noise
    if name.endswith("bias"):
        return 0.1 * noise
    if len(shape) == 1:
        return 0.8 + 0.2 * noise
    if "embed_tokens" in name:
        return 0.3 * noise
    return noise / (np.prod(shape[1:]) if len(shape) > 3 else shape[-1]) ** 0.5


def _to_fp8(folder, block):
    """Every matrix whose sides the block divides: `transformers` cannot read partial blocks."""
    tensors, left_out = safetensors.torch.load_file(folder / "model.safetensors"), []
    for name, matrix in list(tensors.items()):
        if not name.endswith(".weight") or matrix.ndim != 2:
            continue
        (rows, columns), (down, across) = matrix.shape, block
        if rows % down or columns % across or any(part in name for part in _UNQUANTISED):
            left_out.append(name.removesuffix(".weight"))
            continue
        blocks = matrix.float().reshape(rows // down, down, columns // across, across)
        scale = blocks.abs().amax(dim=(1, 3), keepdim=True) / 448
        tensors[name] = (blocks / scale).to(torch.float8_e4m3fn).reshape(rows, columns)
        tensors[f"{name}_scale_inv"] = scale[:, 0, :, 0].contiguous()
    safetensors.torch.save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    with editing_json(folder / "config.json") as config:
        fp8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": block}
        config["quantization_config"] = fp8 | {"modules_to_not_convert": left_out}


def save_checkpoint(case, folder):
    model_class = getattr(transformers, case.model_class)
    model = model_class(model_class.config_class(**json.loads(json.dumps(case.config))))
    rng = np.random.default_rng(case.seed)
    with torch.no_grad():
        for name, tensor in model.state_dict().items():
            tensor.copy_(torch.from_numpy(_scrambled(name, tuple(tensor.shape), rng)))
    model.to(torch.bfloat16).save_pretrained(folder, **case.saving)
    if case.images:
        transformers.Glm5NextImageProcessorPil(**case.images).save_pretrained(folder)
    if case.fp8_block:
        _to_fp8(folder, case.fp8_block)
    return folder


def _decoded(model, ids, **pixels):
    """The prompt's logits in one pass, then greedy steps through the cache."""
    out = model(torch.tensor([ids]), use_cache=True, **pixels)
    logits, steps = out.logits[0].numpy(), [out.logits[0, -1]]
    for _ in range(GREEDY_TOKENS - 1):
        out = model(steps[-1].argmax().reshape(1, 1), cache=out.cache, use_cache=True)
        steps.append(out.logits[0, -1])
    return {"logits": logits, "greedy_logits": torch.stack(steps).numpy()}


def _selections(model, ids):
    """Of each indexer, ascending and padded with -1."""
    found = []
    indexers = [module for name, module in model.named_modules() if name.endswith(".indexer")]
    hooks = [
        indexer.register_forward_hook(lambda *call: found.append(call[2][0].numpy())) for indexer in indexers
    ]
    model(torch.tensor([ids]))
    for hook in hooks:
        hook.remove()
    ordered = np.sort(np.where(np.array(found) < 0, len(ids), found), axis=-1)
    return np.where(ordered == len(ids), -1, ordered).astype(np.int16)


@torch.no_grad()
def expected_outputs(case, folder):
    model = getattr(transformers, case.model_class).from_pretrained(folder, dtype=torch.float32)
    model.float().eval()  # from an FP8 checkpoint, GLM's convolutions would stay in BF16
    ids = random_ids(case.seed, case.tokens, IMAGE_ID)
    expected = {"input_ids": ids, "index_ids": _selections(model, ids), **_decoded(model, ids)}
    if case.images:
        processor = transformers.Glm5NextImageProcessorPil.from_pretrained(folder)
        pixels = processor([Image.fromarray(image) for image in case_images()], return_tensors="pt")
        features = model.get_image_features(**pixels).pooler_output
        first, second = ([IMAGE_ID] * len(rows) for rows in features)
        with_images = _decoded(model, [*ids[:9], *first, *ids[9:12], *second, *ids[12:20]], **pixels)
        expected |= {f"image_{name}": values for name, values in with_images.items()}
        expected["image_input_ids"] = [*ids[:9], IMAGE_ID, *ids[9:12], IMAGE_ID, *ids[12:20]]
        expected["image_features"] = torch.cat(features).numpy()
    return {name: np.asarray(values) for name, values in expected.items()}


if __name__ == "__main__":
    for name in COMMITTED:
        shutil.rmtree(PEER_FOLDER / name, ignore_errors=True)
        folder = save_checkpoint(CASES[name], PEER_FOLDER / name)
        np.savez_compressed(folder / "expected.npz", **expected_outputs(CASES[name], folder))
