"""Checkpoints with random weights, in the released layout: for benchmarks, checks and tests."""

import base64
import functools
import itertools
import json
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

from hla_jax.checkpoint.description import StoredPiece, expected_matrices, expected_tensors
from hla_jax.checkpoint.packed_tensors import HeldMatrix
from hla_jax.checkpoint.quantised import read_box
from hla_jax.checkpoint.shards import DTYPES, FP8, StoredTensor, write_shards
from hla_jax.families import read_release
from hla_jax.families.layout import Tensor
from hla_jax.families.presets import tiny_config
from hla_jax.families.quantised import compressed_tensors
from hla_jax.families.quantised.scheme import stored_name
from hla_jax.families.quantised.values import Arrays, decode
from hla_jax.layers.quantised import Encoding
from hla_jax.prompts.kimi_chat import CLOSE, END, MEDIA_MARKERS, OPEN, SEP

_PART = 1_000_003  # prime, so that the rows of a matrix differ although its parts repeat
_MXFP4_RMS = 2.93  # of the sixteen codes
_FP8_RMS = 64
_MARKERS = ("[BOS]", "[EOS]", END, OPEN, CLOSE, SEP, *MEDIA_MARKERS)


def write_random(folder: Path, config: dict[str, Any], seed: int = 0) -> Path:
    """Writes `config` and weights for it, one file per layer, in little memory."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    release, rng = read_release(config), np.random.default_rng(seed)
    packed = {x.name: x for each in expected_matrices(release).values() for x in _packed_tensors(each, rng)}
    tensors = sorted(expected_tensors(release).values(), key=_layer_number)
    shards = [list(group) for _, group in itertools.groupby(tensors, _layer_number)]
    write_shards(folder, shards, lambda x: [read_box(packed[x.name])] if x.name in packed else _parts(x, rng))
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


def _packed_tensors(stored: StoredPiece, rng: np.random.Generator) -> list[StoredTensor]:
    """Returns a quantised matrix's tensors, unless it is block FP8 or MXFP4, which `_draw` makes in parts."""
    matrix, scheme = stored.piece.tensor, stored.scheme
    if not scheme or scheme is compressed_tensors.MXFP4 or scheme.packings["scale"].name.endswith("_inv"):
        return []
    arrays = functools.partial(_random_arrays, scheme.encoding, matrix.shape, int(rng.integers(2**32)))
    ones = {stored_name(matrix.name, extra.name): np.ones(1) for extra in scheme.extras}
    held = HeldMatrix(matrix, scheme, arrays, {}, ones)
    return [held.tensor(*each) for each in scheme.tensors(matrix)]


@functools.lru_cache(maxsize=1)  # a matrix's tensors are written one after another
def _random_arrays(encoding: Encoding, shape: tuple[int, ...], seed: int) -> Arrays:
    """Draws codes, and gives them one scale, with which a product is about as large as its input."""
    rng, arrays = np.random.default_rng(seed), {}
    for attribute, array in encoding.arrays.items():
        arrays[attribute] = np.full(array.shape_for(shape), attribute != "zero", encoding.dtype_of(attribute))
    codes = rng.integers(0, 256, arrays["packed"].shape, np.uint8)
    codes[codes % 128 == 127] = 0  # NaN in FP8
    arrays["packed"] = codes.view(arrays["packed"].dtype)
    if encoding.reordered:
        arrays["order"] = rng.permutation(shape[-1]).astype(np.int32)[None]
    if has_powers := arrays["scale"].dtype == np.uint8 and "row_scale" not in arrays:
        arrays["scale"][:] = 127
    unscaled = decode(encoding, {name: x[:8] for name, x in arrays.items()}, shape[-1])
    scale = 1 / (np.sqrt(np.square(unscaled).mean()) * shape[-1] ** 0.5)
    arrays.get("row_scale", arrays["scale"])[:] = 127 + round(math.log2(scale)) if has_powers else scale
    return arrays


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
