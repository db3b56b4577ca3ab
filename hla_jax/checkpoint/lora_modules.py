"""Maps the linear modules that PEFT names onto a model's weights."""

import dataclasses
import functools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from hla_jax.families.layout import Layout, Piece, Shape
from hla_jax.families.names import SEPARATE_EXPERTS
from hla_jax.families.release import Release
from hla_jax.layers.lora import LoraWeight
from hla_jax.layers.model import Model
from hla_jax.layers.weights import format_of, metadata, named_weights


class Slot(NamedTuple):
    """A weight that holds some rows of a module's matrix."""

    path: str
    rows: np.ndarray
    """Those rows' numbers: `[outputs]`, or `[heads, outputs]` if each head has a matrix."""
    transposed: bool = False
    expert: int | None = None
    """The matrix's place in the weight, if that is a stack of routed experts."""


class LinearModule(NamedTuple):
    """A `torch.nn.Linear` of a decoder layer."""

    names: tuple[str, ...]
    """Its name in `transformers`, and then those in the family's other layouts."""
    shape: Shape
    slots: list[Slot]

    @property
    def name(self) -> str:
        return self.names[0]

    @property
    def targets(self) -> set[str]:
        """The entries of PEFT's `target_modules` that mean this module, in lower case."""
        return endings(self.names)

    def is_named(self, target: str) -> bool:
        return target.lower() in self.targets

    def is_adapted(self, weights: Mapping[str, LoraWeight]) -> bool:
        held = ((weights[slot.path], slot.expert) for slot in self.slots if slot.path in weights)
        return any(expert is None or weight.expert_ranks[expert] for weight, expert in held)


class Factors(NamedTuple):
    """One module's adapter as PEFT holds it: its update is `scale * b @ a`."""

    a: np.ndarray
    b: np.ndarray
    scale: float


Adapted = Sequence[tuple[LinearModule, Factors]]


def endings(names: Iterable[str]) -> set[str]:
    """Returns the dotted names in lower case, each without any number of its first parts."""
    return {name.lower().split(".", cuts)[-1] for name in names for cuts in range(name.count(".") + 1)}


def linear_modules(release: Release) -> list[LinearModule]:
    """Lists the modules that can take a `LoraWeight`, but for routed experts. Routers take none."""
    layouts = [release.modules or release.layouts[0], *release.layouts]
    modules: dict[str, LinearModule] = {}
    for path, weight in named_weights(Model(release.config).layers, "layers.", whole=True):
        shape, axes = format_of(weight).shape, metadata(weight)["logical_axes"]
        if len(shape) < 2 or axes[0] == "experts" or "_port." in path or path.endswith(".router"):
            continue
        piece, *others = layouts[0].pieces(release.config, path, shape)
        is_matrix = piece.tensor.name.endswith(".weight") and len(piece.tensor.shape) == 2
        if is_matrix and not others and (slot := _slot(path, shape, piece)):
            stored = (next(layout.pieces(release.config, path, shape)).tensor for layout in layouts)
            names = [each.name.removesuffix(".weight") for each in stored if each.shape == piece.tensor.shape]
            new = LinearModule(tuple(dict.fromkeys(names)), piece.tensor.shape, [])
            modules.setdefault(new.name, new).slots.append(slot)
    return list(modules.values())


def expert_modules(release: Release) -> list[LinearModule]:
    """Lists each routed expert's matrices as modules, even where a checkpoint stores them stacked."""
    usual = dataclasses.replace(release.layouts[0], layer=SEPARATE_EXPERTS)
    modules = []
    for path, weight in named_weights(Model(release.config).layers, "layers.", whole=True):
        shape = format_of(weight).shape
        if len(shape) != 3 or metadata(weight)["logical_axes"][0] != "experts":
            continue
        pieces = functools.partial(Layout.pieces, config=release.config, path=path, shape=shape)
        separate = [each for each in release.layouts if next(pieces(each)).tensor.shape == shape[1:]]
        rows = np.arange(shape[1])
        for expert, spellings in enumerate(zip(*map(pieces, separate or [usual]), strict=True)):
            names = dict.fromkeys(piece.tensor.name.removesuffix(".weight") for piece in spellings)
            modules.append(LinearModule(tuple(names), shape[1:], [Slot(path, rows, expert=expert)]))
    return modules


def _slot(path: str, shape: Shape, piece: Piece) -> Slot | None:
    """Finds the stored rows that a weight holds, unless it holds something other than whole rows."""
    outputs, inputs = stored = piece.tensor.shape
    if piece.place:
        return None
    if piece.view is None:
        first, offset = divmod(piece.start or 0, inputs)
        rows = first + np.arange(math.prod(shape[:-1])).reshape(shape[:-1])
        return Slot(path, rows) if shape[-1] == inputs and not offset else None
    rows, columns = (
        piece.view(np.broadcast_to(numbers, stored)).reshape(shape) for numbers in np.ogrid[:outputs, :inputs]
    )
    for transposed in (False, True)[: len(shape) - 1]:
        row, column = (rows.mT, columns.mT) if transposed else (rows, columns)
        if column.shape[-1] == inputs and (column == np.arange(inputs)).all() and (row == row[..., :1]).all():
            return Slot(path, row[..., 0].copy(), transposed)
    return None
