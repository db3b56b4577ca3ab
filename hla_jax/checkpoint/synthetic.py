"""Checkpoints with random weights, in the released layout: for benchmarks, checks and tests."""

import base64
import itertools
import json
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

from hla_jax.checkpoint.description import expected_tensors
from hla_jax.checkpoint.shards import DTYPES, FP8, write_shards
from hla_jax.families import read_release
from hla_jax.families.layout import Tensor
from hla_jax.families.presets import tiny_config
from hla_jax.prompts.kimi_chat import CLOSE, END, MEDIA_MARKERS, OPEN, SEP

_PART = 1_000_003  # prime, so that the rows of a matrix differ although its parts repeat
_MXFP4_RMS = 2.93  # of the sixteen codes
_FP8_RMS = 64
_MARKERS = ("[BOS]", "[EOS]", END, OPEN, CLOSE, SEP, *MEDIA_MARKERS)


def write_random(folder: Path, config: dict[str, Any], seed: int = 0) -> Path:
    """Writes `config` and weights for it, one file per layer, in little memory."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    tensors = sorted(expected_tensors(read_release(config)).values(), key=_layer_number)
    rng = np.random.default_rng(seed)
    shards = [list(group) for _, group in itertools.groupby(tensors, _layer_number)]
    write_shards(folder, shards, lambda tensor: _parts(tensor, rng))
    return folder


def write_tiny(folder: Path) -> Path:
    """Writes a tiny K3.1 with a vision tower and a vocabulary."""
    write_random(folder, tiny_config())
    limits = {"in_patch_limit": 256, "in_patch_limit_each_frame": 64, "patch_limit_on_one_side": 32}
    write_byte_vocabulary(folder, limits)
    return folder


def write_byte_vocabulary(folder: Path, image_settings: dict[str, int]) -> None:
    """Writes a vocabulary of the 256 bytes and Kimi's chat markers, and the image processor's config."""
    lines = (f"{base64.b64encode(bytes([byte])).decode()} {byte}\n" for byte in range(256))
    (folder / "tiktoken.model").write_text("".join(lines))
    markers = {256 + i: {"content": name, "special": i < 3} for i, name in enumerate(_MARKERS)}
    config = {"added_tokens_decoder": markers, "eos_token": "[EOS]"}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    (folder / "preprocessor_config.json").write_text(json.dumps({"media_proc_cfg": image_settings}))


def _layer_number(tensor: Tensor) -> float:
    match = re.search(r"\.layers\.(\d+)\.", tensor.name)
    return int(match[1]) if match else math.inf


def _parts(tensor: Tensor, rng: np.random.Generator) -> Iterator[np.ndarray]:
    size = math.prod(tensor.shape)
    values = _draw(tensor, min(size, _PART), rng).astype(DTYPES[tensor.dtype])
    for start in range(0, size, _PART):
        yield values[: size - start]


def _draw(tensor: Tensor, count: int, rng: np.random.Generator) -> np.ndarray:
    """Draws values that keep activations near unit size, and give a mix of slow and fast decay."""
    name, inputs = tensor.name, math.prod(tensor.shape[1:]) if len(tensor.shape) > 3 else tensor.shape[-1]
    if name.endswith("_packed"):
        return rng.integers(0, 256, count, np.uint8)
    if tensor.dtype == "U8":
        return round(127 - math.log2(_MXFP4_RMS * (32 * inputs) ** 0.5)) + rng.integers(-1, 1, count)
    noise = rng.standard_normal(count, np.float32)
    if tensor.dtype == FP8:
        return (_FP8_RMS * noise).astype(ml_dtypes.float8_e4m3fn).view(np.uint8)
    if name.endswith("_scale_inv"):
        return (1 + 0.1 * noise) / (_FP8_RMS * (128 * inputs) ** 0.5)
    if name.endswith("dt_bias"):
        return 1.5 * noise - 3
    if name.endswith("A_log"):
        return 0.3 * noise
    if name.endswith("bias"):
        return 0.02 * noise
    if len(tensor.shape) == 1:
        return 1 + 0.1 * noise
    return noise if "embed_tokens" in name else noise * inputs**-0.5
