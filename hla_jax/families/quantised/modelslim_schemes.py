"""The tensors that each of ModelSlim's labels stands for."""

import functools
import math
from dataclasses import dataclass

import numpy as np

import pallas_kernels as pk
from hla_jax.families.layout import Shape
from hla_jax.families.quantised import compressed_tensors
from hla_jax.families.quantised.extras import Extra, Zeros, zeros
from hla_jax.families.quantised.packing import OUTPUTS, Plain, Tensors, WholeNumbers, Words, divisor
from hla_jax.families.quantised.scheme import Scheme, grouping
from hla_jax.families.quantised.values import Arrays, decode
from hla_jax.layers.quantised import MXFP4, Encoding

_INTEGERS = "W8A8_DYNAMIC", "W4A8_DYNAMIC", "W8A8", "W8A8_MIX", "W8A16", "W4A4_DYNAMIC"
LABELS = *_INTEGERS, "WFP8AFP8_DYNAMIC", "W8A8_MXFP8", "W4A8_MXFP", "W4A4_MXFP4"
ROW_PARALLEL_RUNS = 16
_ROW_PARALLEL = "down_proj.weight", "o_proj.weight", "w2.weight"
_BYTES, _SCALE, _OFFSET = Plain("weight", "I8"), Plain("weight_scale", "F32"), Plain("weight_offset", "F32")
_STATIC = Extra("input_offset", "F32"), Extra("quant_bias", "I32", shape=(None,))


@dataclass(frozen=True)
class _DeqScale(Plain):
    """Static W8A8's product of each row's scale and the input's. In I64, it is the bits of a float32."""

    other_dtypes = ("I64",)

    def shape_for(self, grid: Shape) -> Shape:
        return grid[:-1]

    def read(self, tensors: Tensors, rows: range, columns: range) -> np.ndarray:
        stored = tensors.read(self.name, rows)
        product = stored.astype(np.uint32).view(np.float32) if stored.dtype == np.int64 else stored
        return product / divisor(tensors, "input_scale")

    def pack(self, values: np.ndarray, tensors: Tensors) -> np.ndarray:
        product = values.astype(np.float32) * tensors.read("input_scale").astype(np.float32)
        return product.view(np.int32) if tensors.dtype(self.name) == "I64" else product


@dataclass(frozen=True)
class _SecondScale(Plain):
    """The scales of the groups in older W4A8 files. Each is multiplied by its row's `weight_scale`."""

    def read(self, tensors: Tensors, rows: range, columns: range) -> np.ndarray:
        if not np.isfinite(first := tensors.read(_SCALE.name, rows).astype(np.float32)).all():
            tensors.refuse(_SCALE.name, "a scale is not finite")
        return tensors.read(self.name, rows, columns).astype(np.float32) * first

    def pack(self, values: np.ndarray, tensors: Tensors) -> np.ndarray:
        first = tensors.read(_SCALE.name).astype(np.float32)
        return values / np.where(first == 0, 1, first)


@dataclass(frozen=True)
class _RowZeros(Zeros):
    """The zero points of whole rows, in a matrix whose scales have groups."""

    def shape_for(self, encoding: Encoding, matrix: Shape) -> Shape:
        return *matrix[:-1], 1

    def fits(self, stored: Shape, encoding: Encoding, matrix: Shape) -> bool:
        return stored == self.shape_for(encoding, matrix)

    def check(self, tensors: Tensors, encoding: Encoding, rows: range, groups: range) -> None:
        super().check(tensors, encoding, rows, range(1))

    def make(self, tensors: Tensors, encoding: Encoding, arrays: Arrays, matrix: Shape) -> np.ndarray:
        return np.zeros(self.shape_for(encoding, matrix))


@dataclass(frozen=True)
class _ScaleBias(Extra):
    """Eight times the sums of equal runs of each row, for Ascend's kernel, which splits inputs in two."""

    is_copied = False

    def fits(self, stored: Shape, encoding: Encoding, matrix: Shape) -> bool:
        """ModelSlim chooses the number of runs by words in the module's name, so files have several."""
        return all(stored) and math.prod(stored) % math.prod(matrix[:-1]) == 0

    def make(self, tensors: Tensors, encoding: Encoding, arrays: Arrays, matrix: Shape) -> np.ndarray:
        values, size = decode(encoding, arrays, matrix[-1]), tensors.size(self.name)
        runs = size // math.prod(matrix[:-1]) if size else self.shape_for(encoding, matrix)[-1]
        return 8 * np.stack([run.sum(-1) for run in np.array_split(values, runs, -1)], -1)


def scheme_for(
    label: str, matrix: str, group: int | None = None, two_scales: bool = False, unpacked: bool = False
) -> Scheme:
    """Returns the scheme of the matrix with this label and name. The flags are for older W4A8 files."""
    runs = ROW_PARALLEL_RUNS if label == "W4A8_DYNAMIC" and matrix.endswith(_ROW_PARALLEL) else 1
    return _scheme(label, runs, group, two_scales, unpacked)


@functools.cache
def _scheme(label: str, runs: int, group: int | None, two_scales: bool, unpacked: bool) -> Scheme:
    if label in ("W4A8_MXFP", "W4A4_MXFP4"):
        return Scheme(label, MXFP4, {**compressed_tensors.MXFP4.packings, "packed": Plain("weight", "U8")})
    if label == "W8A8_MXFP8":
        return Scheme(label, compressed_tensors.MXFP8.encoding, compressed_tensors.MXFP8.packings)
    if label == "WFP8AFP8_DYNAMIC":
        packings = {"packed": Plain("weight", "F8_E4M3"), "scale": _SCALE}
        return Scheme(label, Encoding(pk.Fp8, (1, None)), packings, (zeros(_OFFSET),))
    if label == "W8A8":
        unread = Extra(_SCALE.name, "F32", usual=False), zeros(_OFFSET, usual=False)
        extras = Extra("input_scale", "F32", required=True), *_STATIC, *unread
        packings = {"packed": _BYTES, "scale": _DeqScale("deq_scale", "F32")}
        return Scheme(label, Encoding(pk.Int8, (1, None)), packings, extras)
    title, packings = f"{label} {grouping(group)}" if group else label, {"packed": _BYTES, "scale": _SCALE}
    if label in ("W8A16", "W4A4_DYNAMIC"):
        packings["zero"] = WholeNumbers(_OFFSET.name, "F32")
        return Scheme(title, Encoding(pk.Int8, (1, group), has_zero=True), packings)
    others: list[Extra] = [zeros(_OFFSET)]
    if label == "W8A8_MIX":
        others += Extra("input_scale", "F32"), *_STATIC, Extra("deq_scale", "F32", shape=(None,))
    if label != "W4A8_DYNAMIC":
        return Scheme(title, Encoding(pk.Int8, (1, group)), packings, tuple(others))
    if two_scales:
        packings["scale"] = _SecondScale("weight_scale_second", "F32")
        others = [Extra(_SCALE.name, "F32", required=True, shape=(None, 1))]
        others += _RowZeros(_OFFSET.name, "F32", packing=_OFFSET), zeros(Plain("weight_offset_second", "F32"))
    if not unpacked:
        packings["packed"] = Words("weight", "I8", along=OUTPUTS, bias=0)
    others.append(_ScaleBias("scale_bias", "F32", shape=(None, runs)))
    return Scheme(title, Encoding(pk.Int8 if unpacked else pk.Int4, (1, group)), packings, tuple(others))
