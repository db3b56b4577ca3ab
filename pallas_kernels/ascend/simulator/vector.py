"""The vector unit's arithmetic routines."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from pallas_kernels.ascend.simulator.errors import SimulationError
from pallas_kernels.ascend.simulator.memory import Bits
from pallas_kernels.ascend.simulator.routines import TYPE, Library, Routine

LIBRARY = Library()

_ELEMENTWISE: dict[str, np.ufunc] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "max": np.maximum,
    "min": np.minimum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "not": np.invert,
    "shl": np.left_shift,
    "abs": np.absolute,
    "exp": np.exp,
    "ln": np.log,
    "sqrt": np.sqrt,
    "rec": np.reciprocal,
}
_COMPARISONS: dict[str, np.ufunc] = {
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
}
_REDUCTIONS: dict[str, np.ufunc] = {
    "sum": np.add,
    "prod": np.multiply,
    "max": np.maximum,
    "min": np.minimum,
    "andi": np.bitwise_and,
    "ori": np.bitwise_or,
    "xori": np.bitwise_xor,
}
_NEAREST_EVEN, _TOWARDS_ZERO, _WRAP = 0, 4, 6
_ROUNDINGS: dict[int, Callable[[np.ndarray], np.ndarray]] = {
    _NEAREST_EVEN: np.rint,
    1: lambda x: np.trunc(x + np.copysign(0.5, x)),
    2: np.floor,
    3: np.ceil,
    _TOWARDS_ZERO: np.trunc,
}
_BITWISE = "and", "or", "xor", "not"
_FLOATS = "half", "float", "bfloat16_t"


def _unsigned(value: Any, size: int) -> Any:
    """Reinterprets a value as unsigned. A memref's integers are signless: the routine's name decides."""
    return value.view(f"u{size}") if isinstance(value, np.ndarray) else value % 256**size


def _on_unsigned(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *operands: function(*(_unsigned(x, operands[-1].itemsize) for x in operands))


@LIBRARY.named(rf"v({'|'.join(_ELEMENTWISE)})(?:s?_vs|_sv)?_\dd_({TYPE})")
def _elementwise(name: str, element: str) -> Routine:
    function = _ELEMENTWISE[name]

    def on_bits(*operands: Bits) -> None:
        *inputs, out = operands
        if all(operand.fills_its_bytes and operand.shape == out.shape for operand in operands):
            function(*[operand.bytes for operand in operands])
        else:
            out.write(function(*[operand.read() for operand in inputs]))

    def by_keyword(*operands: Any) -> None:
        function(*operands[:-1], out=operands[-1])

    # NumPy deprecates a positional `out` for these two.
    call = by_keyword if name in ("max", "min") else function
    if element == "bool" and name in _BITWISE:
        return Routine(on_bits, function.nin + 1)
    if element.startswith("u") or (name in _BITWISE and element in _FLOATS):
        return Routine(_on_unsigned(call), function.nin + 1)
    return Routine(call, function.nin + 1)


@LIBRARY.named(rf"vshrs_vs_\dd_({TYPE})")
def _shift_right(element: str) -> Routine:
    shift = _on_unsigned(np.right_shift) if element.startswith("u") else np.right_shift
    return Routine(shift, 3)


@LIBRARY.named(r"vrsqrt_\dd_(?:half|float)")
def _reciprocal_root() -> Routine:
    return Routine(lambda value, out: np.reciprocal(np.sqrt(value), out), 2)


@LIBRARY.named(rf"vrelu_\dd_{TYPE}")
def _relu() -> Routine:
    return Routine(lambda value, out: np.maximum(value, 0, out=out), 2)


@LIBRARY.named(rf"vcmps?_({'|'.join(_COMPARISONS)})_\dd_(?:half|float|int\d+_t)")
def _compare(name: str) -> Routine:
    test = _COMPARISONS[name]
    return Routine(lambda left, right, out: out.write(test(left, right)), 3)


@LIBRARY.named(rf"vsel_[sv][sv]_\dd_(?:bool_)?{TYPE}")
def _select() -> Routine:
    def select(mask: Bits, chosen: Any, other: Any, out: np.ndarray) -> None:
        out[...] = np.where(mask.read(), chosen, other)

    return Routine(select, 4)


@LIBRARY.named(rf"(?:enablevc_)?reduce_({'|'.join(_REDUCTIONS)})_(r|ar|ra|ra0a1)_(?:half|float|int\d+_t)")
def _reduce(name: str, axes: str) -> Routine:
    """Makes a reduction. In `axes`, `r` is the reduced axis and `a` is one that stays."""
    reduce, axis = _REDUCTIONS[name].reduce, axes.index("r")
    return Routine(lambda value, out: reduce(value, axis, out.dtype, out, keepdims=True), 2)


@LIBRARY.named(rf"cum(sum|prod)_ra_{TYPE}")
def _accumulate(name: str) -> Routine:
    accumulate = _REDUCTIONS[name].accumulate
    return Routine(lambda value, out: accumulate(value, 0, out.dtype, out), 2)


@LIBRARY.named(rf"vcast_bool_to_{TYPE}_\dd_with_temp")
def _cast_bits() -> Routine:
    return Routine(lambda bits, out: np.copyto(out, bits.read(), "unsafe"), 2)


@LIBRARY.named(r"vcast_u?int\d+_t_to_u?int\d+_t_\dd_with_overflow")
def _cast_wrapping() -> Routine:
    def cast(value: np.ndarray, out: np.ndarray, scratch: np.ndarray, mode: int) -> None:
        if mode != _WRAP:
            raise SimulationError(f"unknown rounding mode {mode} in a cast that may overflow")
        out[...] = value

    return Routine(cast, 4)


@LIBRARY.named(rf"vcast_({TYPE})_to_({TYPE})_\dd_with_mode")
def _cast(before: str, after: str) -> Routine:
    def look_up(value: np.ndarray, out: np.ndarray, mode: int) -> None:
        table = _cast_table(before, after, value.dtype, out.dtype, mode)
        table.take(_unsigned(value, value.itemsize), out=out, mode="wrap")

    # NumPy converts float16 slowly, and the compiler takes every byte through it.
    by_table = before in ("half", "int8_t", "uint8_t")
    return Routine(look_up if by_table else functools.partial(_convert, before, after), 3)


@functools.cache
def _cast_table(before: str, after: str, given: np.dtype[Any], out: np.dtype[Any], mode: int) -> np.ndarray:
    values = np.arange(256**given.itemsize, dtype=f"u{given.itemsize}").view(given)
    _convert(before, after, values, table := np.empty(len(values), out), mode)
    return table


def _convert(before: str, after: str, value: np.ndarray, out: np.ndarray, mode: int) -> None:
    value = _unsigned(value, value.itemsize) if before.startswith("u") else value
    out = _unsigned(out, out.itemsize) if after.startswith("u") else out
    if before in _FLOATS and (after not in _FLOATS or after == before) and mode in _ROUNDINGS:
        whole = _ROUNDINGS[mode](value.astype(np.float64))
        out[...] = whole if after == before else _saturated(whole, out.dtype)
    elif before not in _FLOATS and after not in _FLOATS:
        out[...] = _saturated(value, out.dtype) if out.itemsize < value.itemsize else value
    elif after in _FLOATS and after != before and mode == _NEAREST_EVEN:
        out[...] = value
    elif np.array_equal(converted := value.astype(out.dtype), value, equal_nan=True) and after != before:
        out[...] = converted  # exact, so the mode makes no difference
    else:
        raise SimulationError(f"unknown rounding mode {mode} from {before} to {after}")


def _saturated(whole: np.ndarray, dtype: np.dtype[Any]) -> np.ndarray:
    limits = np.iinfo(dtype)
    result = np.minimum(np.maximum(whole, limits.min), limits.max)
    result[result != result] = 0
    return np.asarray(result)
