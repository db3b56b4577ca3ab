"""A checkpoint's weights from its config alone, and their match with the files."""

import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
from flax import nnx

from hla_jax.checkpoint.shards import DTYPES, Stored
from hla_jax.errors import CheckpointError
from hla_jax.families.release import Piece, Release, Tensor
from hla_jax.layers.model import Model
from hla_jax.layers.weights import named_weights


class Planned(NamedTuple):
    """One weight, and the stored tensors that fill it."""

    variable: nnx.Variable
    dtype: np.dtype
    parts: list[tuple[Piece, Stored]]

    @property
    def size(self) -> int:
        return math.prod(self.variable.get_value().shape) * self.dtype.itemsize


def _pieces(release: Release, model: Model) -> Iterator[tuple[nnx.Variable, Iterator[Piece]]]:
    for path, variable in named_weights(model):
        yield variable, release.pieces(path, variable.get_value().shape)


def expected_tensors(release: Release) -> dict[str, Tensor]:
    """Every tensor of the release, unused parts included."""
    used = (piece.tensor for _, pieces in _pieces(release, Model(release.config)) for piece in pieces)
    unused = (tensor for part in release.unused.values() for tensor in part)
    return {tensor.name: tensor for tensors in (used, unused) for tensor in tensors}


def least_weight_bytes(model: Model) -> int:
    """The size of the weights if no float takes more than two bytes."""
    shapes = [variable.get_value() for _, variable in named_weights(model)]
    return sum(shape.size * min(2, shape.dtype.itemsize) for shape in shapes)


def plan_weights(release: Release, model: Model, found: Mapping[str, Stored], folder: Path) -> list[Planned]:
    """Accounts for every tensor: one that is missing, misshapen or unexpected is an error."""
    plan, problems, claimed = [], [], set()
    for variable, pieces in _pieces(release, model):
        parts = []
        for piece in pieces:
            wanted = piece.tensor
            stored = next((found[name] for name in (wanted.name, *wanted.other_names) if name in found), None)
            if stored is None:
                problems.append(f"{wanted.name} is missing")
                continue
            claimed.add(stored.name)
            problems += _misfit(wanted, stored)
            parts.append((piece, stored))
        # Weights stay as stored. Float16, or a stack of mixed types, widens exactly to float32.
        dtypes = {stored.dtype for _, stored in parts}
        plan.append(Planned(variable, DTYPES[dtypes.pop() if dtypes in ({"BF16"}, {"U8"}) else "F32"], parts))
    unused = tuple(release.unused)
    unexpected = [
        f"{name} is unexpected" for name in found if name not in claimed and not name.startswith(unused)
    ]
    if problems or unexpected:
        listed = _first_few(list(dict.fromkeys(problems))) + _first_few(unexpected)
        raise CheckpointError(
            "\n  ".join([f"the tensors in {folder} do not match its config.json:", *listed])
        )
    return plan


def _misfit(wanted: Tensor, stored: Stored) -> list[str]:
    if stored.shape != wanted.shape and not (wanted.other_shapes and wanted.other_shapes(stored.shape)):
        return [f"{stored.name} has shape {list(stored.shape)}, not {list(wanted.shape)}"]
    if stored.dtype not in (("U8",) if wanted.dtype == "U8" else ("F32", "BF16", "F16")):
        return [f"{stored.name} is {stored.dtype}, not {wanted.dtype}"]
    return []


def _first_few(problems: list[str], most: int = 8) -> list[str]:
    return problems[:most] + ([f"and {len(problems) - most:,} more"] if len(problems) > most else [])
