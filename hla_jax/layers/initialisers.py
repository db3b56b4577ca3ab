"""Fresh weights for training from scratch. A weight's values depend only on the seed and on its path."""

import hashlib
import math
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np
from flax import nnx

from hla_jax.errors import ConfigError, require_integer
from hla_jax.layers.hyper_connections import HyperPort
from hla_jax.layers.kda import Kda
from hla_jax.layers.weights import WeightFormat, metadata, weight

_GAIN = math.sqrt(2 / 5)  # on 1 / sqrt(inputs), as in Nguyen and Salazar's SmallInit
_WRITE_TO_STREAM = "output", "down", "latent_up"
_RATES, _STEPS = (1, 16), (1e-3, 1e-1)  # Mamba-2's ranges of A and dt, which KDA keeps
_MIXING_SCALE, _OWN_STREAM_LOGIT = 0.01, 4.0


def generator_for(seed: int, name: str) -> np.random.Generator:
    return np.random.default_rng([seed, int.from_bytes(hashlib.sha256(name.encode()).digest()[:8])])


def initialise(
    module: nnx.Module,
    seed: int = 0,
    *,
    depth: int | None = None,
    placed: Mapping[int, jax.ShapeDtypeStruct] | None = None,
) -> None:
    """Fills every weight that is still only described, in place, with float32 values.

    Packed weights become ordinary parameters. A module may give some of its own from a method
    `initial_weights(rng)`, as a dict by attribute name.

    depth: how many sublayers add to the residual stream. By default, those that `module` has.
    placed: what `place` returned, for a model on a mesh.
    """
    require_integer("seed", seed, 0, 2**63 - 1)
    parts = list(_modules(module, ""))
    depth = depth or max(1, 2 * sum(hasattr(part, "mixer_port") for _, part in parts))
    for path, part in parts:
        own = _own_values(part, generator_for(seed, path))
        for name, variable in _described(part):
            shape, rng = variable.get_value().shape, generator_for(seed, path + name)
            values = np.asarray(
                own[name] if name in own else _usual(part, name, shape, rng, depth), np.float32
            )
            if values.ndim and values.shape != shape:
                raise ConfigError(f"{path}{name} has shape {list(shape)}, not {list(values.shape)}")
            variable.set_value(_on_devices(np.broadcast_to(values, shape), (placed or {}).get(id(variable))))


def _modules(module: nnx.Module, path: str) -> Iterator[tuple[str, Any]]:
    yield path, module
    for name, child in list(vars(module).items()):
        if isinstance(child, nnx.Module) and not isinstance(child, WeightFormat):
            yield from _modules(child, f"{path}{name}.")


def _described(part: nnx.Module) -> Iterator[tuple[str, nnx.Variable]]:
    for name, held in list(vars(part).items()):
        if isinstance(held, WeightFormat) and _is_described(held.variables[0]):
            setattr(part, name, held := weight(*zip(held.shape, metadata(held)["logical_axes"], strict=True)))
        if isinstance(held, nnx.Variable) and _is_described(held):
            yield name, held


def _is_described(variable: nnx.Variable) -> bool:
    return isinstance(variable.get_raw_value(), jax.ShapeDtypeStruct)


def _usual(part: Any, name: str, shape: tuple[int, ...], rng: np.random.Generator, depth: int) -> Any:
    """Chooses a weight's values by its name and its shape."""
    if name.endswith("gain"):
        config = getattr(part, "config", None)
        return 1 - getattr(part, "gain_offset", getattr(config, "gain_offset", 0))
    if name.endswith("bias") or len(shape) == 1:  # attention residuals then start as a plain average
        return 0
    inputs = shape[-2] if name == "key_up" else shape[-1]  # MLA holds that one transposed
    deviation = _GAIN / math.sqrt(inputs * (depth if name in _WRITE_TO_STREAM else 1))
    return rng.standard_normal(shape, np.float32) * np.float32(deviation)


def _own_values(part: Any, rng: np.random.Generator) -> Mapping[str, Any]:
    values = _kda(part, rng) if isinstance(part, Kda) else {}
    values |= _hyper_connections(part.config.streams) if isinstance(part, HyperPort) else {}
    return values | (part.initial_weights(rng) if hasattr(part, "initial_weights") else {})


def _kda(kda: Kda, rng: np.random.Generator) -> dict[str, Any]:
    """Starts each log-decay at -A dt, so that the channels remember from one token to a thousand."""
    config, rate = kda.config, rng.uniform(*_RATES, kda.config.heads)
    step = np.exp(rng.uniform(math.log(_STEPS[0]), math.log(_STEPS[1]), kda.decay_bias.shape))
    taps = rng.uniform(-1, 1, kda.taps.shape) / math.sqrt(config.taps)
    if config.lower_bound is None:
        return {"taps": taps, "log_rate": np.log(rate), "decay_bias": np.log(np.expm1(step))}
    # With a bound, exp(A_log) scales the sigmoid's input, so the bias alone has to give that decay.
    share = np.minimum(rate[:, None] * step / -config.lower_bound, 0.5)
    return {"taps": taps, "log_rate": 0, "decay_bias": _logit(share)}


def _hyper_connections(streams: int) -> dict[str, Any]:
    """Starts near a plain residual connection: read the streams' mean, add to each, and hardly mix them."""
    reads = np.full(streams, _logit(1 / max(streams, 2)))
    bias = np.concatenate([reads, np.zeros(streams), _OWN_STREAM_LOGIT * np.eye(streams).ravel()])
    return {"mixing_bias": bias, "mixing_scales": _MIXING_SCALE}


def _logit(share: Any) -> Any:
    return np.log(share / (1 - share))


def _on_devices(values: np.ndarray, placed: jax.ShapeDtypeStruct | None) -> jax.Array:
    if placed is None:
        return jax.device_put(np.ascontiguousarray(values))
    padded = np.pad(values, [(0, size - own) for size, own in zip(placed.shape, values.shape, strict=True)])
    return jax.make_array_from_callback(placed.shape, placed.sharding, padded.__getitem__, padded.dtype)
