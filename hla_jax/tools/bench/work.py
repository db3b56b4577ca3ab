"""Counts the FLOPs and memory traffic that a model's definition requires."""

from collections.abc import Iterator

import numpy as np

from hla_jax.checkpoint.description import describe_model, describe_weights
from hla_jax.checkpoint.shards import DTYPES
from hla_jax.config import MoeConfig
from hla_jax.families.release import Release
from hla_jax.layers.mixer import cost_of


def _weights_per_token(release: Release) -> Iterator[tuple[str, float, float]]:
    """Yields each text weight's path, and how many of its values and bytes one token uses."""
    config = release.config
    for path, variable, pieces in describe_weights(release, describe_model(release)):
        used = variable.get_value().size
        if path.startswith("vision."):
            continue
        if path == "embedding" and not config.tied_head:
            used = config.width
        elif variable.get_metadata()["logical_axes"][0] == "experts":
            moe = config.layers[int(path.split(".")[1])].feed_forward
            assert isinstance(moe, MoeConfig)
            used *= moe.active / moe.experts
        dtype = next(pieces).tensor.dtype
        values = 0 if path.endswith(".scale") else 2 * used if dtype == "U8" else used
        yield path, values, used * DTYPES[dtype].itemsize


def prefill_operations(release: Release, tokens: int) -> float:
    """Counts a prefill's FLOPs, two per multiply-add. Only the last token needs the head."""
    total = sum(
        values * (tokens if path.startswith("layers") else 1)
        for path, values, _ in _weights_per_token(release)
    )
    work = (cost_of(layer.mixer).per_token(np.arange(1, tokens + 1)) for layer in release.config.layers)
    return 2 * float(total + sum(np.sum(each.mixing + each.scoring) for each in work))


def decode_bytes(release: Release, context: int) -> float:
    """Counts the bytes that one step reads, with a float32 cache."""
    work = (cost_of(layer.mixer).per_token(np.array(context)) for layer in release.config.layers)
    cached = sum(each.read + each.scanned for each in work)
    return float(sum(size for _, _, size in _weights_per_token(release)) + 4 * cached)
