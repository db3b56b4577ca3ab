"""The arithmetic and the memory traffic that a model's definition requires."""

from collections.abc import Iterator

import numpy as np

from hla_jax.checkpoint.shards import DTYPES
from hla_jax.config import KdaConfig, MoeConfig
from hla_jax.families.release import Release
from hla_jax.layers.model import Model
from hla_jax.layers.weights import named_weights


def _weights_per_token(release: Release) -> Iterator[tuple[str, float, float]]:
    """Each weight's path, and how many of its values and of its bytes one token uses."""
    config = release.config
    for path, variable in named_weights(Model(config)):
        described = variable.get_value()
        used = described.size
        if path == "embedding" and not config.tied_head:
            used = config.width
        elif variable.get_metadata()["logical_axes"][0] == "experts":
            moe = config.layers[int(path.split(".")[1])].feed_forward
            assert isinstance(moe, MoeConfig)
            used *= moe.active / moe.experts
        dtype = DTYPES[next(release.pieces(path, described.shape)).tensor.dtype]
        yield path, used * {"packed": 2, "scale": 0}.get(path.rpartition(".")[2], 1), used * dtype.itemsize


def prefill_operations(release: Release, tokens: int) -> float:
    """Twice the multiply-adds. Only the last token needs the head."""
    total = sum(
        values * (tokens if path.startswith("layers") else 1)
        for path, values, _ in _weights_per_token(release)
    )
    visible = np.arange(1, tokens + 1)
    for layer in release.config.layers:
        mixer = layer.mixer
        if isinstance(mixer, KdaConfig):
            total += 3 * tokens * mixer.heads * mixer.head_width**2
            continue
        top_k = mixer.indexer.top_k if mixer.indexer else tokens
        total += (
            np.minimum(visible, top_k).sum() * mixer.heads * (2 * mixer.latent_rank + mixer.shared_key_width)
        )
        if mixer.indexer:
            total += visible[top_k:].sum() * mixer.indexer.heads * mixer.indexer.head_width
    return 2 * float(total)


def decode_bytes(release: Release, context: int) -> float:
    """What one step reads, with a float32 cache."""
    total = sum(size for _, _, size in _weights_per_token(release))
    for layer in release.config.layers:
        mixer = layer.mixer
        if isinstance(mixer, KdaConfig):
            total += 4 * mixer.heads * mixer.head_width**2
            continue
        rows = min(context, mixer.indexer.top_k) if mixer.indexer else context
        total += 4 * rows * (mixer.latent_rank + mixer.shared_key_width)
        if mixer.indexer and rows < context:
            total += 4 * context * mixer.indexer.head_width
    return total
