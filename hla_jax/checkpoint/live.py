"""Presents a model's current weights as the checkpoint tensors that they were loaded from."""

import dataclasses
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from hla_jax.checkpoint.description import describe_model, describe_weights
from hla_jax.checkpoint.gathering import gather
from hla_jax.checkpoint.regions import Box, Runs, box_of, boxes_of, shape_of
from hla_jax.checkpoint.shards import DTYPES, FLOATS, FP8, StoredTensor
from hla_jax.errors import CheckpointError, ConfigError
from hla_jax.families.layout import Piece, Shape
from hla_jax.families.release import Release
from hla_jax.layers.model import Model
from hla_jax.layers.weights import Packed, named_weights

_FLOATS = {DTYPES[name]: name for name in FLOATS}


class _Weight(NamedTuple):
    array: Any
    shape: Shape  # without padding
    scales: "tuple[_Weight, tuple[int, int]] | None" = None  # with the block shape, to dequantise FP8

    def read_into(self, target: np.ndarray, box: Box) -> None:
        if self.scales is None:
            gather(target, self.array, box)
            return
        weight, block = self.scales
        rows, columns = (np.array(at) // side for at, side in zip(box[-2:], block, strict=True))
        blocks = (*box[:-2], *map(range, weight.shape[-2:]))
        weight.read_into(scales := np.empty(shape_of(blocks), np.float32), blocks)
        gather(codes := np.empty(target.shape, np.uint8), self.array, box)
        target[...] = codes.view(ml_dtypes.float8_e4m3fn)
        target *= scales[..., columns][..., rows, :]


@dataclasses.dataclass(frozen=True, slots=True)
class _LiveTensor(StoredTensor):
    sources: list[tuple[Piece, _Weight]]

    def read_into(self, target: np.ndarray, runs: Runs | None = None) -> None:
        """Reads a single run. Values that no weight holds, such as padding, are zero."""
        (first,), flat = runs.starts.tolist() if runs else [0], target.reshape(-1)
        if any(piece.view for piece, _ in self.sources):
            flat[:] = self._whole(target.dtype).reshape(-1)[first:][: flat.size]
            return
        flat[:] = 0
        for piece, weight in self.sources:
            _read_run(flat, first, piece, weight)

    def _whole(self, dtype: np.dtype) -> np.ndarray:
        whole = np.zeros(self.shape, dtype)
        for piece, weight in self.sources:
            if piece.view is None:
                _read_run(whole.reshape(-1), 0, piece, weight)
                continue
            if not np.may_share_memory(view := piece.view(whole), whole):
                raise ConfigError(f"{self.name} cannot be saved: the family's view of it makes a copy")
            covered = box_of(piece.place, weight.shape)
            weight.read_into(values := np.empty(shape_of(covered), dtype), covered)
            view[...] = values.reshape(view.shape)
        return whole


def live_tensors(
    release: Release, model: Model, loaded: Mapping[str, StoredTensor]
) -> dict[str, StoredTensor]:
    """Returns the `loaded` tensors that the model holds, each in a dtype that keeps its values."""
    variables, weights = dict(named_weights(model)), {}
    sources: dict[str, list[tuple[Piece, str]]] = {}
    for path, described, pieces in describe_weights(release, describe_model(release, found=loaded), loaded):
        weights[path] = _Weight(_savable_array(path, variables.get(path), described), described.shape)
        for piece in pieces:
            sources.setdefault(piece.tensor.name, []).append((piece, path))

    def type_of(piece: Piece, path: str) -> str:
        return _FLOATS.get(np.dtype(weights[path].array.dtype), piece.tensor.dtype)

    def dequantised(piece: Piece, path: str) -> _Weight:
        if not release.fp8 or piece.tensor.dtype != FP8:
            return weights[path]
        scales = weights[path.removesuffix("packed") + "scale"]
        return weights[path]._replace(scales=(scales, release.fp8.block))

    tensors: dict[str, StoredTensor] = {}
    unscaled = set()
    for name, held in sources.items():
        if len(types := {type_of(*each) for each in held}) == 1:
            dtype, parts = types.pop(), [(piece, weights[path]) for piece, path in held]
        else:  # a fused tensor whose parts differ in type
            dtype, parts = "F32", [(piece, dequantised(piece, path)) for piece, path in held]
            unscaled.add(f"{name}_scale_inv")
        size = math.prod(shape := loaded[name].shape) * DTYPES[dtype].itemsize
        tensors[name] = _LiveTensor(name, shape, dtype, Path(), 0, size, parts)
    return {name: tensor for name, tensor in tensors.items() if name not in unscaled}


def _savable_array(path: str, variable: Any, described: Any) -> Any:
    refusal = "the model cannot be saved:"
    if variable is None:
        raise CheckpointError(f"{refusal} it no longer has the weight {path}")
    array = variable.get_value()
    shape = tuple(variable.get_metadata().get("unpadded_shape", array.shape))
    if shape != described.shape or len(array.shape) != len(shape) or np.less(array.shape, shape).any():
        raise CheckpointError(f"{refusal} {path} has shape {list(array.shape)}, not {list(described.shape)}")
    allowed = [np.dtype(described.dtype)] if isinstance(described, Packed) else list(_FLOATS)
    if array.dtype not in allowed:
        raise CheckpointError(f"{refusal} {path} is {array.dtype}, not {' or '.join(map(str, allowed))}")
    return array


def _read_run(flat: np.ndarray, first: int, piece: Piece, weight: _Weight) -> None:
    """Reads this piece's share of `flat`, a run of the tensor's values from flat index `first` on."""
    covered, start = box_of(piece.place, weight.shape), piece.start or 0
    at = max(start - first, 0)
    for box in boxes_of(covered, range(first - start, first - start + flat.size)):
        size = math.prod(shape_of(box))
        weight.read_into(flat[at : at + size].reshape(shape_of(box)), box)
        at += size
