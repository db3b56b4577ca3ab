"""Presents a model's current weights as the checkpoint tensors that they were loaded from."""

import dataclasses
import functools
import math
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from flax import nnx

from hla_jax.checkpoint.description import StoredPiece, array_piece, describe_module, describe_storage
from hla_jax.checkpoint.gathering import gather
from hla_jax.checkpoint.packed_tensors import HeldMatrix
from hla_jax.checkpoint.quantised import read_box
from hla_jax.checkpoint.regions import Box, Runs, box_of, boxes_of, shape_of
from hla_jax.checkpoint.shards import DTYPES, FLOATS, StoredTensor, dtype_name
from hla_jax.errors import CheckpointError, ConfigError
from hla_jax.families.layout import Piece, Shape
from hla_jax.families.quantised.values import decode
from hla_jax.families.release import Release
from hla_jax.layers.lora import lora_weights
from hla_jax.layers.quantised import Encoding, QuantisedWeight
from hla_jax.layers.weights import Packed, named_weights, unpadded_shape

_FLOATS = [DTYPES[name] for name in FLOATS]


class _Array(NamedTuple):
    array: Any
    shape: Shape  # without padding

    def read_into(self, target: np.ndarray, box: Box) -> None:
        gather(target, self.array, box)


class _Quantised(NamedTuple):
    arrays: dict[str, _Array]
    shape: Shape
    encoding: Encoding

    def read_into(self, target: np.ndarray, box: Box) -> None:
        """Reads decoded values."""
        arrays, rows = {}, np.array(box[-2])
        for attribute, held in self.arrays.items():
            own = rows // (self.encoding.arrays[attribute].block[0] or self.shape[-2])
            part = (*box[:-2], range(own[0], own[-1] + 1), range(held.shape[-1]))
            held.read_into(values := np.empty(shape_of(part), held.array.dtype), part)
            arrays[attribute] = values if attribute == "order" else values[..., own - own[0], :]
        target[...] = decode(self.encoding, arrays, self.shape[-1])[..., box[-1].start : box[-1].stop]


_Weight = _Array | _Quantised


@dataclasses.dataclass(frozen=True, slots=True)
class _LiveTensor(StoredTensor):
    sources: list[tuple[Piece, _Weight]]

    def read_into(self, target: np.ndarray, runs: Runs | None = None) -> None:
        """Reads a single run. Values that no weight holds, such as padding, are zero."""
        (first,), flat = runs.starts.tolist() if runs else [0], target.reshape(-1).view(DTYPES[self.dtype])
        if any(piece.view for piece, _ in self.sources):
            flat[:] = self._whole(flat.dtype).reshape(-1)[first:][: flat.size]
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
    release: Release,
    model: nnx.Module,
    loaded: Mapping[str, StoredTensor],
    calibration: Mapping[str, np.ndarray] | None = None,
    decoded: Collection[str] = (),
) -> dict[str, StoredTensor]:
    """Returns the `loaded` tensors that the model holds, each in a dtype that keeps its values.

    Adapters are left out. The quantised weights at the paths `decoded` come as floats.
    """
    variables = dict(named_weights(model))
    for path, adapted in lora_weights(model).items():
        variables |= {f"{path}.{own}".rstrip("."): variable for own, variable in named_weights(adapted.base)}

    def array(path: str, described: Any) -> _Array:
        return _Array(_savable_array(path, variables.get(path), described), described.shape)

    sources: dict[str, list[tuple[StoredPiece, _Weight]]] = {}
    as_floats = set()
    for path, described, pieces in describe_storage(release, describe_module(release, loaded), loaded):
        weight: _Weight
        if isinstance(described, QuantisedWeight):
            arrays = {
                name: array(f"{path}.{name}", getattr(described, name)) for name in described.encoding.arrays
            }
            weight = _Quantised(arrays, described.shape, described.encoding)
        else:
            weight = array(path, described)
        for stored in pieces:
            sources.setdefault(stored.piece.tensor.name, []).append((stored, weight))
            if path in decoded:
                as_floats.add(stored.piece.tensor.name)

    tensors: list[StoredTensor] = []
    for name, held in sources.items():
        first, parts = held[0][0], [(stored.piece, weight) for stored, weight in held]
        packed = [(piece, weight) for piece, weight in parts if isinstance(weight, _Quantised)]
        if len(packed) == len(parts) and name not in as_floats:
            tensors += _packed_tensors(first, packed, loaded, calibration or {})
        else:
            shape = first.piece.tensor.shape if first.scheme else loaded[name].shape
            tensors.append(_live_tensor(name, shape, parts))
    return {tensor.name: tensor for tensor in tensors}


def _live_tensor(name: str, shape: Shape, parts: list[tuple[Piece, _Weight]]) -> _LiveTensor:
    """A fused tensor whose parts differ in type, or are quantised, becomes float32."""
    types = {dtype_name(weight.array.dtype) if isinstance(weight, _Array) else "F32" for _, weight in parts}
    dtype = types.pop() if len(types) == 1 else "F32"
    return _LiveTensor(name, shape, dtype, Path(), 0, math.prod(shape) * DTYPES[dtype].itemsize, parts)


def _packed_tensors(
    stored: StoredPiece,
    parts: list[tuple[Piece, _Quantised]],
    loaded: Mapping[str, StoredTensor],
    calibration: Mapping[str, np.ndarray],
) -> Iterator[StoredTensor]:
    """Yields the tensors of a quantised matrix, in the scheme that it was loaded from."""
    matrix, scheme = stored.piece.tensor, stored.scheme
    assert scheme
    arrays = {
        attribute: _live_tensor(
            matrix.name,
            array.shape_for(matrix.shape),
            [(array_piece(array, piece), weight.arrays[attribute]) for piece, weight in parts],
        )
        for attribute, array in scheme.encoding.arrays.items()
    }
    held = HeldMatrix(matrix, scheme, functools.partial(_read_all, arrays), loaded, calibration)
    attributes = {packing.name: attribute for attribute, packing in scheme.packings.items()}
    for form, tensor in scheme.tensors(matrix, loaded):
        shape, dtype, attribute = (
            loaded[tensor.name].shape,
            loaded[tensor.name].dtype,
            attributes.get(form.name),
        )
        if attribute and dtype in FLOATS and arrays[attribute].dtype in FLOATS:
            dtype = arrays[attribute].dtype  # scales that widened on load stay wide
        if attribute and scheme.is_verbatim(attribute):
            yield dataclasses.replace(arrays[attribute], name=tensor.name, shape=shape, dtype=dtype)
        else:
            yield held.tensor(form, tensor._replace(shape=shape, dtype=dtype))


def _read_all(arrays: Mapping[str, StoredTensor]) -> dict[str, np.ndarray]:
    return {attribute: read_box(array).reshape(array.shape) for attribute, array in arrays.items()}


def _savable_array(path: str, variable: Any, described: Any) -> Any:
    refusal = "the model cannot be saved:"
    if variable is None:
        raise CheckpointError(f"{refusal} it no longer has the weight {path}")
    array, shape = variable.get_value(), unpadded_shape(variable)
    if shape != described.shape or len(array.shape) != len(shape) or np.less(array.shape, shape).any():
        raise CheckpointError(f"{refusal} {path} has shape {list(array.shape)}, not {list(described.shape)}")
    allowed = [np.dtype(described.dtype)] if isinstance(described, Packed) else _FLOATS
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
