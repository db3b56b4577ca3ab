"""Matches a model's weights with the tensors in its files."""

import math
import re
from pathlib import Path
from typing import NamedTuple

import numpy as np
from flax import nnx

from hla_jax.checkpoint.description import Found, describe_weights, fp8_scales_of
from hla_jax.checkpoint.shards import DTYPES, FLOATS, FP8, StoredTensor
from hla_jax.errors import CheckpointError
from hla_jax.families.layout import Piece, Tensor
from hla_jax.families.release import Release
from hla_jax.layers.model import Model
from hla_jax.layers.weights import Packed


class Part(NamedTuple):
    piece: Piece
    stored: StoredTensor
    scales: tuple[StoredTensor, tuple[int, int]] | None = None
    """The FP8 scales and their block shape, if the tensor is dequantised on load."""


class PlannedWeight(NamedTuple):
    """One weight, and the stored tensors that fill it."""

    variable: nnx.Variable
    dtype: np.dtype
    parts: list[Part]

    @property
    def size(self) -> int:
        return math.prod(self.variable.get_value().shape) * self.dtype.itemsize


def plan_weights(release: Release, model: Model, found: Found, folder: Path) -> list[PlannedWeight]:
    """Matches weights to tensors. A missing, misshapen or unexpected tensor is an error."""
    plan, matcher = [], _TensorMatcher(found)
    for _, variable, pieces in describe_weights(release, model, found):
        parts = [part for piece in pieces if (part := _part(release, piece, matcher))]
        if isinstance(variable, Packed):
            dtype = np.dtype(variable.get_value().dtype)
        else:
            # Weights stay as stored. Float16, or a stack of mixed types, widens exactly to float32.
            dtype = DTYPES["BF16" if {part.stored.dtype for part in parts} == {"BF16"} else "F32"]
        plan.append(PlannedWeight(variable, dtype, parts))
    unexpected = [
        f"{name} is unexpected"
        for name in found
        if name not in matcher.claimed and not any(re.match(start, name) for start in release.unused)
    ]
    if matcher.problems or unexpected:
        listed = _first_few(list(dict.fromkeys(matcher.problems))) + _first_few(unexpected)
        heading = f"the tensors in {folder} do not match its config.json:"
        raise CheckpointError("\n  ".join([heading, *listed]))
    return plan


class _TensorMatcher:
    def __init__(self, found: Found) -> None:
        self._found = found
        self.claimed: set[str] = set()
        self.problems: list[str] = []

    def claim(self, wanted: Tensor, dtypes: tuple[str, ...]) -> StoredTensor | None:
        if (stored := self._found.get(wanted.name)) is None:
            self.problems.append(f"{wanted.name} is missing")
            return None
        self.claimed.add(stored.name)
        if stored.shape != wanted.shape and not (wanted.other_shapes and wanted.other_shapes(stored.shape)):
            self.problems.append(f"{stored.name} has shape {list(stored.shape)}, not {list(wanted.shape)}")
        elif stored.dtype not in dtypes:
            self.problems.append(f"{stored.name} is {stored.dtype}, not {wanted.dtype}")
        return stored


def _part(release: Release, piece: Piece, matcher: _TensorMatcher) -> Part | None:
    wanted = piece.tensor
    may_be_fp8 = release.fp8 and wanted.dtype in FLOATS and len(wanted.shape) > 1
    dtypes = (wanted.dtype,) if wanted.dtype not in FLOATS else (*FLOATS, FP8) if may_be_fp8 else FLOATS
    if (stored := matcher.claim(wanted, dtypes)) is None:
        return None
    if release.fp8 and may_be_fp8 and stored.dtype == FP8:
        scales = matcher.claim(fp8_scales_of(wanted, release.fp8.block), FLOATS)
        return Part(piece, stored, (scales, release.fp8.block)) if scales else None
    return Part(piece, stored)


def _first_few(problems: list[str], most: int = 8) -> list[str]:
    return problems[:most] + ([f"and {len(problems) - most:,} more"] if len(problems) > most else [])
