"""What a saved session's cache depends on. No mesh, backend or checkpoint format changes it."""

import hashlib
import json
from typing import Any

import jax
import numpy as np

from hla_jax.checkpoint.origin import Origin
from hla_jax.engine.engine import Engine
from hla_jax.engine.mesh_scope import mesh_scope
from hla_jax.errors import CheckpointError
from hla_jax.files import decode_text, parse_object
from hla_jax.layers.lora import lora_weights
from hla_jax.layers.model import Model
from hla_jax.layers.quantised import activation_settings
from hla_jax.layers.weights import named_weights, unpadded_shape
from sharding import host_channel


class Fingerprint:
    """Identifies a loaded model in saved sessions. The weights are read again only once they have changed."""

    def __init__(self, engine: Engine, origin: Origin) -> None:
        self._engine, self._origin = engine, origin
        self._digest: tuple[int, str] | None = None  # with the version of the weights

    def __call__(self) -> dict[str, Any]:
        model, version = self._engine.model, self._engine.weights_version()
        if not self._digest or self._digest[0] != version:
            with mesh_scope(model.mesh is not None):
                self._digest = version, weights_digest(model, self._origin)
        settings = {"weights": self._digest[1], "dtype": model.dtype, **self._engine.config.approximations}
        settings.pop("cache_dtype", None)  # its default depends on the backend, and rows are converted
        settings |= activation_settings(model) | adapter_settings(model)
        return {"family": self._origin.release.family, **architecture(self._origin), **settings}


def weights_digest(model: Model, origin: Origin) -> str:
    """Hashes the current weights, reading each once. Every process must call it."""
    sums, streamed = {}, False
    for name, weight in named_weights(model):
        if isinstance(value := weight.get_value(), jax.ShapeDtypeStruct):
            streamed = True
        else:
            sums[name] = _checksum(value, unpadded_shape(weight))
    totals = np.array([sums[name] for name in sorted(sums)], np.uint64)
    if model.mesh and jax.process_count() > 1:
        parts = host_channel.all_gather(totals.tobytes())
        totals = np.stack([np.frombuffer(each, np.uint64) for each in parts]).sum(axis=0)
    digest = hashlib.sha256(totals.astype("<u8").tobytes())
    if streamed:  # streamed weights are identified by their files' sizes and times
        digest.update(repr(origin.stamps).encode())
    return digest.hexdigest()[:32]


def adapter_settings(model: Model) -> dict[str, str]:
    """Returns a hash of where LoRA adapters are and of their scales, if there are any."""
    scales = {path: float(np.float32(weight.scale)) for path, weight in lora_weights(model).items()}
    digest = hashlib.sha256(json.dumps(scales, sort_keys=True).encode()).hexdigest()[:16]
    return {"adapter": digest} if scales else {}


def architecture(origin: Origin) -> dict[str, Any]:
    """Returns the layer range, and a hash of config.json, which is stable across library versions."""
    numbers = origin.release.config.numbers
    text = decode_text(origin.files["config.json"], "config.json", CheckpointError)
    config = json.dumps(parse_object(text, "config.json"), sort_keys=True)
    digest = hashlib.sha256(config.encode()).hexdigest()[:16]
    return {"config": digest, "layers": f"{numbers.start}:{numbers.stop}"}


def _checksum(array: Any, shape: tuple[int, ...]) -> int:
    """Sums each value's bits times a factor for its position, so that the shards' checksums add up."""
    shards = array.addressable_shards if isinstance(array, jax.Array) else None
    whole = [(tuple(slice(None) for _ in shape), array)]
    total = 0
    for index, part in whole if shards is None else [(s.index, s.data) for s in shards if s.replica_id == 0]:
        places = [np.arange(*at.indices(size)[:2]) for at, size in zip(index, shape, strict=True)]
        values = np.asarray(part)[tuple(slice(len(each)) for each in places)]
        factors = list(map(_factors, places, range(len(places))))
        total += _weighted_sum(values.view(f"u{values.itemsize}"), factors)
    return total % 2**64


def _weighted_sum(bits: np.ndarray, factors: list[np.ndarray]) -> int:
    if bits.ndim > 2:
        slices = zip(bits, factors[0], strict=True)
        return sum(int(factor) * _weighted_sum(each, factors[1:]) for each, factor in slices)
    sums = np.einsum("...j,j->...", bits, factors[-1], dtype=np.uint64)
    return int(sums @ factors[0] if bits.ndim == 2 else sums)


def _factors(places: np.ndarray, axis: int) -> np.ndarray:
    """Returns an odd pseudo-random factor for each position along an axis."""
    mixed = (places.astype(np.uint64) + np.uint64(axis + 1 << 40)) * np.uint64(0x9E3779B97F4A7C15)
    mixed = (mixed ^ mixed >> np.uint64(31)) * np.uint64(0xBF58476D1CE4E5B9)
    return mixed ^ mixed >> np.uint64(29) | np.uint64(1)
