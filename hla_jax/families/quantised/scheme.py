"""How a checkpoint stores one quantised matrix, and how that maps onto the arrays in memory."""

import functools
from collections.abc import Callable, Container, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

import pallas_kernels as pk
from hla_jax.families.layout import Shape, Tensor
from hla_jax.families.quantised.extras import Extra
from hla_jax.families.quantised.packing import Plain, Tensors
from hla_jax.families.quantised.values import Arrays, pack_int4, unpack_int4
from hla_jax.layers.quantised import Encoding

Found = Mapping[str, Any]
"""A checkpoint's tensors by name. Each has a `shape` and a `dtype`, which is "" if only its name is known."""


class Form(NamedTuple):
    """What a scheme expects of one tensor, for a matrix of some shape."""

    name: str
    shape: Shape
    dtype: str
    fits: Callable[[Shape], bool]
    extra: Extra | None
    other_dtypes: tuple[str, ...] = ()


def stored_name(matrix: str, name: str) -> str:
    """Returns the full name of a tensor, such as `weight_scale` or `qweight`, of a matrix."""
    if name.startswith("weight"):  # also for a stack of experts, whose name does not end in "weight"
        return matrix + name.removeprefix("weight")
    return matrix.removesuffix("weight") + name


def first_tensors(matrix: str) -> tuple[str, ...]:
    """Returns the names under which any scheme stores a matrix's values or codes."""
    return matrix, f"{matrix}_packed", stored_name(matrix, "qweight")


def is_spare_bias(name: str, used: Container[str]) -> bool:
    """Whether an unused tensor may be the bias of zeros that AutoGPTQ gives to a matrix without one."""
    return name.endswith(".bias") and f"{name.removesuffix('bias')}qweight" in used


@dataclass(frozen=True, eq=False)
class Scheme:
    title: str
    encoding: Encoding
    packings: Mapping[str, Plain]
    """How each of the encoding's arrays is stored, by its attribute. The codes come first."""
    extras: tuple[Extra, ...] = ()

    def tensors(self, matrix: Tensor, found: Found | None = None) -> list[tuple[Form, Tensor]]:
        """Returns the tensors that store a matrix, the codes first. Files need not have every extra."""
        tensors = []
        for form in _forms(self, matrix.shape):
            name, extra = stored_name(matrix.name, form.name), form.extra
            if not extra or extra.required or (extra.usual if found is None else name in found):
                tensors.append((form, Tensor(name, form.shape, form.dtype or matrix.dtype, form.fits)))
        return tensors

    def is_stored(self, matrix: Tensor, found: Found) -> bool:
        """Whether the files have this scheme's codes for a matrix."""
        codes, scale = self.packings["packed"], self.packings["scale"]
        if (stored := found.get(stored_name(matrix.name, codes.name))) is None:
            return False
        return stored.dtype == codes.dtype if stored.dtype else stored_name(matrix.name, scale.name) in found

    def fits(self, matrix: Tensor, found: Found) -> bool:
        """Whether the files have all this scheme's tensors for a matrix, in the right shapes."""
        pairs = ((tensor, found.get(tensor.name)) for _, tensor in self.tensors(matrix, found))
        return all(stored and (not stored.dtype or ours.has_shape(stored.shape)) for ours, stored in pairs)

    def accounts_for(self, matrix: Tensor, found: Found, others: Iterable["Scheme"]) -> bool:
        """Whether all that the files have of these schemes' tensors for a matrix fits this one."""
        ours = {tensor.name: tensor for _, tensor in self.tensors(matrix, found)}
        names = {tensor.name for other in others for _, tensor in other.tensors(matrix, found)}
        present = {name: found[name] for name in names if name in found}
        return all(
            name in ours and (not stored.dtype or ours[name].has_shape(stored.shape))
            for name, stored in present.items()
        )

    def is_verbatim(self, attribute: str) -> bool:
        """Whether an array's tensor has the very layout that it has in memory."""
        packing = self.packings[attribute]
        return type(packing) is Plain and not packing.transposed

    def read(self, attribute: str, tensors: Tensors, shape: Shape, rows: range, columns: range) -> np.ndarray:
        """Reads a box of one of the arrays of a matrix of this shape. A stack's rows are counted through."""
        packing = self.packings[attribute]
        if attribute != "packed" or self.encoding.kind is not pk.Int4:
            return packing.read(tensors, rows, columns)
        inputs = range(2 * columns.start, min(2 * columns.stop, shape[-1]))
        if not self.encoding.reordered:
            return packing.read_int4(tensors, rows, inputs)
        order = self.packings["order"].read(tensors, range(1), inputs)[0]
        return pack_int4(packing.read(tensors, rows, range(shape[-1])).take(order, axis=1))

    def check(self, tensors: Tensors, rows: range, groups: range) -> None:
        """Checks the extras that go with some of the scales."""
        for extra in self.extras:
            if tensors.dtype(extra.name):
                extra.check(tensors, self.encoding, rows, groups)

    def pack(self, form: Form, tensors: Tensors, shape: Shape, arrays: Arrays) -> np.ndarray:
        """Returns the values of one stored tensor. `tensors` must have the extras that are copied."""
        if form.extra:
            return form.extra.make(tensors, self.encoding, arrays, shape)
        attribute, packing = next(each for each in self.packings.items() if each[1].name == form.name)
        values = arrays[attribute]
        if attribute == "packed" and self.encoding.kind is pk.Int4:
            values = unpack_int4(values)[..., : shape[-1]]
            if self.encoding.reordered:
                values = values.take(np.argsort(arrays["order"].reshape(-1)), axis=-1)
        return packing.pack(values, tensors)


@functools.lru_cache(maxsize=1024)  # a large model has a million tensors, of a few dozen forms
def _forms(scheme: Scheme, shape: Shape) -> tuple[Form, ...]:
    forms, encoding = [], scheme.encoding
    for attribute, packing in scheme.packings.items():
        is_int4 = attribute == "packed" and encoding.kind is pk.Int4  # its packing takes single codes
        grid = shape if is_int4 else encoding.arrays[attribute].shape_for(shape)
        fits = functools.partial(packing.fits, grid=grid)
        forms.append(
            Form(packing.name, packing.shape_for(grid), packing.dtype, fits, None, packing.other_dtypes)
        )
    for extra in scheme.extras:
        fits = functools.partial(extra.fits, encoding=encoding, matrix=shape)
        forms.append(Form(extra.name, extra.shape_for(encoding, shape), extra.dtype, fits, extra))
    return tuple(forms)


def grouping(group: int | None) -> str:
    """Words a group size for a scheme's title."""
    return f"in groups of {group}" if group else "by row"
