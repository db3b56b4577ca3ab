"""Matches a model's weights with the tensors in its files."""

import logging
import math
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
from flax import nnx

from hla_jax.checkpoint.description import Found, StoredPiece, array_piece, describe_storage
from hla_jax.checkpoint.quantised import StoredMatrix, read_box
from hla_jax.checkpoint.shards import DTYPES, FLOATS, StoredTensor
from hla_jax.checkpoint.subset import uses
from hla_jax.errors import CheckpointError
from hla_jax.families.layout import Piece, Tensor
from hla_jax.families.quantised.scheme import Form, is_spare_bias
from hla_jax.families.release import Release
from hla_jax.layers.quantised import QuantisedWeight

_log = logging.getLogger("hla_jax")


class Part(NamedTuple):
    piece: Piece
    stored: StoredTensor


class PlannedWeight(NamedTuple):
    """One weight, and the stored tensors that fill it."""

    variable: nnx.Variable
    dtype: np.dtype
    parts: list[Part]

    @property
    def size(self) -> int:
        return math.prod(self.variable.get_value().shape) * self.dtype.itemsize


def plan_weights(release: Release, model: nnx.Module, found: Found, folder: Path) -> list[PlannedWeight]:
    """Matches weights to tensors. A missing, misshapen or unexpected tensor is an error."""
    plan, matcher, is_used = [], _TensorMatcher(found), uses(release)
    reordered: list[str] = []
    for _, weight, pieces in describe_storage(release, model, found):
        matched = [(each.piece, stored) for each in pieces if (stored := matcher.match(each))]
        if isinstance(weight, QuantisedWeight):
            for variable, array in zip(weight.variables, weight.arrays, strict=True):
                parts = [
                    Part(array_piece(array, piece), matrix.array(array.attribute))
                    for piece, matrix in matched
                    if isinstance(matrix, StoredMatrix)
                ]
                plan.append(PlannedWeight(variable, np.dtype(variable.get_value().dtype), parts))
            continue
        if len(weight.get_value().shape) > 2:
            matrices = (x for piece, x in matched if isinstance(x, StoredMatrix) and not piece.view)
            reordered += (x.name for x in matrices if x.scheme.encoding.reordered)
        parts = [Part(piece, x.decoded() if isinstance(x, StoredMatrix) else x) for piece, x in matched]
        # Weights stay as stored. Float16, or a stack of mixed types, widens exactly to float32.
        dtype = DTYPES["BF16" if {part.stored.dtype for part in parts} == {"BF16"} else "F32"]
        plan.append(PlannedWeight(weight, dtype, parts))
    unclaimed = (found[name] for name in found if name not in matcher.claimed and is_used(name))
    unexpected = [f"{each.name} is unexpected" for each in unclaimed if not matcher.is_zero_bias(each)]
    if matcher.problems or unexpected:
        listed = _first_few(list(dict.fromkeys(matcher.problems))) + _first_few(unexpected)
        heading = f"the tensors in {folder} do not match its config.json:"
        raise CheckpointError("\n  ".join([heading, *listed]))
    if reordered:
        _log.warning(
            "%s and the other experts with reordered columns (desc_act, or actorder) cannot stay packed. "
            "In memory they are float32, which is eight times as large.",
            reordered[0],
        )
    return plan


def tensor_reader(found: Found) -> Callable[[StoredPiece], StoredTensor]:
    """Returns a function from a piece to its tensor as floats. `plan_weights` must have passed."""
    matcher = _TensorMatcher(found)

    def as_floats(wanted: StoredPiece) -> StoredTensor:
        stored = matcher.match(wanted)
        assert stored
        return stored.decoded() if isinstance(stored, StoredMatrix) else stored

    return as_floats


class _TensorMatcher:
    def __init__(self, found: Found) -> None:
        self._found = found
        self.claimed: set[str] = set()
        self.problems: list[str] = []

    def match(self, wanted: StoredPiece) -> StoredTensor | StoredMatrix | None:
        """Returns a piece's tensor, or those of its quantised matrix, unless there is a problem."""
        matrix, scheme, known = wanted.piece.tensor, wanted.scheme, len(self.problems)
        if scheme is None:
            return self._claim(matrix, FLOATS)
        claimed = {
            form.name: stored
            for form, tensor in scheme.tensors(matrix, self._found)
            if (stored := self._claim(tensor, _dtypes(form)))
        }
        return (
            StoredMatrix(matrix.name, matrix.shape, scheme, claimed) if len(self.problems) == known else None
        )

    def is_zero_bias(self, stored: StoredTensor) -> bool:
        is_spare = is_spare_bias(stored.name, self.claimed) and stored.dtype in FLOATS
        return is_spare and not read_box(stored).any()

    def _claim(self, wanted: Tensor, dtypes: tuple[str, ...]) -> StoredTensor | None:
        if (stored := self._found.get(wanted.name)) is None:
            self.problems.append(f"{wanted.name} is missing")
            return None
        self.claimed.add(stored.name)
        if not wanted.has_shape(stored.shape):
            self.problems.append(f"{stored.name} has shape {list(stored.shape)}, not {list(wanted.shape)}")
        elif stored.dtype not in dtypes:
            self.problems.append(f"{stored.name} is {stored.dtype}, not {wanted.dtype}")
        return stored


def _dtypes(form: Form) -> tuple[str, ...]:
    """Returns the dtypes that files may have for a tensor. Extras vary, unless they are words of codes."""
    if form.extra and form.dtype != "I32":
        return tuple(DTYPES)
    return *(FLOATS if not form.dtype or form.dtype in FLOATS else [form.dtype]), *form.other_dtypes


def _first_few(problems: list[str], most: int = 8) -> list[str]:
    return problems[:most] + ([f"and {len(problems) - most:,} more"] if len(problems) > most else [])
