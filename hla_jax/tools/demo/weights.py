"""Initialises, rounds and writes the training weights."""

from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array

import pallas_kernels as pk
from hla_jax.checkpoint.description import describe_module, describe_weights, expected_tensors
from hla_jax.checkpoint.live import live_tensors
from hla_jax.checkpoint.shards import DTYPES, write_shards
from hla_jax.families import Release
from hla_jax.layers.model import Model
from hla_jax.layers.weights import named_weights, operand
from hla_jax.tools.demo.drawings import COLOURS, SHAPES
from pallas_kernels.matmul.formats import MXFP4_GROUP, unpacked

Weights = dict[str, Any]
_MXFP4_LEVELS = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6], np.float32)


def init_weights(model: Model, seed: int) -> Weights:
    rng = np.random.default_rng(seed)
    shapes = {path: variable.get_value().shape for path, variable in named_weights(model)}
    shapes["probe"] = len(COLOURS) + len(SHAPES), model.config.width

    def drawn(name: str, shape: tuple[int, ...]) -> np.ndarray:
        if name == "decay_bias":
            return rng.uniform(-3.5, -1, shape)
        if len(shape) == 1:
            return np.full(shape, name.endswith("gain"))
        scales = {"embedding": 1, "taps": 0.5, "decay_up": 0.05, "down": 0.5 * shape[-1] ** -0.5}
        return rng.normal(0, scales.get(name, shape[-1] ** -0.5), shape)

    return {path: drawn(path.split(".")[-1], shape).astype(np.float32) for path, shape in shapes.items()}


def with_weights(model: Model, weights: Weights) -> Model:
    return jax.tree.unflatten(jax.tree.structure(model), [weights[path] for path, _ in named_weights(model)])


def to_mxfp4(matrix: Array) -> pk.Mxfp4:
    """Rounds to the nearest MXFP4 code, with the smallest scale that clips nothing in a group."""
    groups = matrix.reshape(*matrix.shape[:-1], -1, MXFP4_GROUP)
    exponents = jnp.ceil(jnp.log2(jnp.maximum(jnp.abs(groups).max(axis=-1), 1e-30) / _MXFP4_LEVELS[-1]))
    sizes = jnp.abs(groups) * jnp.exp2(-exponents)[..., None]
    levels = (sizes[..., None] > (_MXFP4_LEVELS[1:] + _MXFP4_LEVELS[:-1]) / 2).sum(axis=-1)
    codes = (levels + 8 * (groups < 0)).astype(jnp.uint8).reshape(matrix.shape)
    return pk.Mxfp4(codes[..., ::2] | codes[..., 1::2] << 4, (exponents + 127).astype(jnp.uint8))


def with_rounded_experts(weights: Weights) -> Weights:
    """Fake-quantises the experts to MXFP4, as they will be stored."""
    experts = {path: x for path, x in weights.items() if ".feed_forward." in path and x.ndim == 3}
    return weights | {path: to_mxfp4(x).unpack() for path, x in experts.items()}


def as_stored(release: Release, weights: Weights) -> Weights:
    """Returns all weights rounded as stored, in float32."""
    held = named_weights(_stored_model(release, weights), whole=True)
    return weights | {path: unpacked(operand(each)).astype(jnp.float32) for path, each in held}


def _stored_model(release: Release, weights: Weights) -> nnx.Module:
    model = describe_module(release)
    for path, variable, pieces in list(describe_weights(release, model)):
        matrix, _, part = path.rpartition(".")
        value = weights[path] if path in weights else getattr(to_mxfp4(weights[matrix]), part)
        variable.set_value(jnp.asarray(value, DTYPES[next(pieces).tensor.dtype]))
    return model


def write_weights(folder: Path, release: Release, weights: Weights) -> None:
    tensors: Any = expected_tensors(release)
    live = live_tensors(release, _stored_model(release, weights), tensors)

    def values(tensor: Any) -> list[np.ndarray]:
        live[tensor.name].read_into(whole := np.empty(tensor.shape, DTYPES[tensor.dtype]))
        return [whole]

    write_shards(folder, [list(tensors.values())], values)
