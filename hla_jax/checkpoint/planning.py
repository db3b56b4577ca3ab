"""Matches a model's weights with the tensors in its files."""

import math
import re
from pathlib import Path
from typing import NamedTuple

import numpy as np
from flax import nnx

from hla_jax.checkpoint.description import Found, describe_weights, fp8_scales_of
from hla_jax.checkpoint.shards import DTYPES, FP8, Stored
from hla_jax.errors import CheckpointError
from hla_jax.families.layout import Piece, Tensor
from hla_jax.families.release import Release
from hla_jax.layers.model import Model
from hla_jax.layers.weights import Packed

_FLOATS = ("F32", "BF16", "F16")


class Part(NamedTuple):
    piece: Piece
    stored: Stored
    scales: tuple[Stored, tuple[int, int]] | None = None
    """With their block, if the tensor is FP8 and the weight is not."""


class Planned(NamedTuple):
    """One weight, and the stored tensors that fill it."""

    variable: nnx.Variable
    dtype: np.dtype
    parts: list[Part]

    @property
    def size(self) -> int:
        return math.prod(self.variable.get_value().shape) * self.dtype.itemsize


def plan_weights(release: Release, model: Model, found: Found, folder: Path) -> list[Planned]:
    """Accounts for every tensor: one that is missing, misshapen or unexpected is an error."""
    plan, accounts = [], _Accounts(found)
    for _, variable, pieces in describe_weights(release, model, found):
        parts = [part for piece in pieces if (part := _part(release, piece, accounts))]
        if isinstance(variable, Packed):
            dtype = np.dtype(variable.get_value().dtype)
        else:
            # Weights stay as stored. Float16, or a stack of mixed types, widens exactly to float32.
            dtype = DTYPES["BF16" if {part.stored.dtype for part in parts} == {"BF16"} else "F32"]
        plan.append(Planned(variable, dtype, parts))
    unexpected = [
        f"{name} is unexpected"
        for name in found
        if name not in accounts.claimed and not any(re.match(start, name) for start in release.unused)
    ]
    if accounts.problems or unexpected:
        listed = _first_few(list(dict.fromkeys(accounts.problems))) + _first_few(unexpected)
        raise CheckpointError(
            "\n  ".join([f"the tensors in {folder} do not match its config.json:", *listed])
        )
    return plan


class _Accounts:
    def __init__(self, found: Found) -> None:
        self._found = found
        self.claimed: set[str] = set()
        self.problems: list[str] = []

    def claim(self, wanted: Tensor, dtypes: tuple[str, ...]) -> Stored | None:
        if (stored := self._found.get(wanted.name)) is None:
            self.problems.append(f"{wanted.name} is missing")
            return None
        self.claimed.add(stored.name)
        if stored.shape != wanted.shape and not (wanted.other_shapes and wanted.other_shapes(stored.shape)):
            self.problems.append(f"{stored.name} has shape {list(stored.shape)}, not {list(wanted.shape)}")
        elif stored.dtype not in dtypes:
            self.problems.append(f"{stored.name} is {stored.dtype}, not {wanted.dtype}")
        return stored


def _part(release: Release, piece: Piece, accounts: _Accounts) -> Part | None:
    wanted = piece.tensor
    may_widen = release.fp8 and wanted.dtype in _FLOATS and len(wanted.shape) > 1
    dtypes = (wanted.dtype,) if wanted.dtype not in _FLOATS else (*_FLOATS, FP8) if may_widen else _FLOATS
    if (stored := accounts.claim(wanted, dtypes)) is None:
        return None
    if release.fp8 and may_widen and stored.dtype == FP8:
        scales = accounts.claim(fp8_scales_of(wanted, release.fp8.block), _FLOATS)
        return Part(piece, stored, (scales, release.fp8.block)) if scales else None
    return Part(piece, stored)


def _first_few(problems: list[str], most: int = 8) -> list[str]:
    return problems[:most] + ([f"and {len(problems) - most:,} more"] if len(problems) > most else [])
