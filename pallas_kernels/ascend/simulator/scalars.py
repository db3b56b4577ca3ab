"""Translates scalar arithmetic. Integers are Python's, and signed; `i1` is 0 or 1; floats are NumPy's."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from pallas_kernels.ascend.simulator.errors import SimulationError
from pallas_kernels.ascend.simulator.ir import Operation, dtype_of
from pallas_kernels.ascend.simulator.source import Scalar, Source

# {0}, {1} and {2} are the operands, and {u0} and {u1} the same as unsigned.
_EXACT = {
    "arith.andi": "{0} & {1}",
    "arith.ori": "{0} | {1}",
    "arith.xori": "{0} ^ {1}",
    "arith.shrsi": "{0} >> {u1}",
    "arith.maxsi": "{0} if {0} > {1} else {1}",
    "arith.minsi": "{0} if {0} < {1} else {1}",
    "arith.maxui": "{0} if {u0} > {u1} else {1}",
    "arith.minui": "{0} if {u0} < {u1} else {1}",
    "arith.divsi": "{0} // {1} if ({0} < 0) == ({1} < 0) else -(-{0} // {1})",
    "arith.remsi": "{0} % {1} if ({0} < 0) == ({1} < 0) else -(-{0} % {1})",
    "arith.floordivsi": "{0} // {1}",
    "arith.ceildivsi": "-(-{0} // {1})",
    "arith.extui": "{u0}",
    "arith.select": "{1} if {0} else {2}",
}
_WRAPPING = {
    "arith.addi": "{0} + {1}",
    "arith.subi": "{0} - {1}",
    "arith.muli": "{0} * {1}",
    "arith.shli": "{0} << min({u1}, 64)",
    "arith.shrui": "{u0} >> {u1}",
    "arith.divui": "{u0} // {u1}",
    "arith.remui": "{u0} % {u1}",
    "arith.trunci": "{0}",
    "arith.index_castui": "{u0}",
    "math.absi": "abs({0})",
}
_FLOAT = {
    "arith.addf": "{0} + {1}",
    "arith.subf": "{0} - {1}",
    "arith.mulf": "{0} * {1}",
    "arith.divf": "{0} / {1}",
    "arith.negf": "-{0}",
    "arith.maximumf": "np.maximum({0}, {1})",
    "arith.minimumf": "np.minimum({0}, {1})",
    "arith.maxnumf": "np.fmax({0}, {1})",
    "arith.minnumf": "np.fmin({0}, {1})",
    "math.absf": "abs({0})",
    "math.sqrt": "np.sqrt({0})",
}
_TO_FLOAT = {"arith.extf": "{0}", "arith.truncf": "{0}", "arith.sitofp": "{0}", "arith.uitofp": "{u0}"}
_ORDERS = "<", "<=", ">", ">="
# Both lists are in the order of MLIR's predicates.
_INTEGER_TESTS = [f"{{0}} {sign} {{1}}" for sign in ("==", "!=", *_ORDERS)]
_INTEGER_TESTS += [f"{{u0}} {sign} {{u1}}" for sign in _ORDERS]
_ORDERED = [f"{{0}} {sign} {{1}}" for sign in ("==", ">", ">=", "<", "<=")]
_ORDERED += ["{0} < {1} or {0} > {1}", "{0} == {0} and {1} == {1}"]
_FLOAT_TESTS = ["False", *_ORDERED, *(f"not ({_ORDERED[i]})" for i in (5, 4, 3, 2, 1, 0, 6)), "True"]


def translate(source: Source, operation: Operation, operands: Sequence[Scalar]) -> Scalar:
    result_type = operation.result_types[0]
    if operation.name == "arith.constant":
        return _constant(source, operation.find(r"value = ([^ }]+)"), result_type)
    operand_type = operation.operand_types[0] if operands else result_type
    template = _template(source, operation, operand_type, result_type)
    if template == "{0}":
        return operands[0]
    if operation.name == "arith.select" and isinstance(operands[0], int):
        return operands[1 if operands[0] else 2]
    mask = 2 ** width(operand_type) - 1
    unsigned = {
        f"u{i}": x & mask if isinstance(x, int) else f"({x} & {mask})" for i, x in enumerate(operands)
    }
    expression = template.format(*operands, **unsigned)
    if result_type.startswith("i") and all(isinstance(operand, int) for operand in operands):
        return int(eval(expression))
    return source.compute(expression)


def width(scalar_type: str) -> int:
    return 1 if scalar_type == "i1" else 8 * dtype_of(scalar_type).itemsize


def _template(source: Source, operation: Operation, operand_type: str, result_type: str) -> str:
    name = operation.name
    if template := _EXACT.get(name) or _FLOAT.get(name):
        return template
    if name in _WRAPPING:
        return _wrapped(_WRAPPING[name], result_type)
    if name in ("arith.index_cast", "arith.extsi"):
        if width(result_type) < width(operand_type):
            return _wrapped("{0}", result_type)
        return "-{0}" if operand_type == "i1" else "{0}"
    if name == "arith.cmpi":
        return _INTEGER_TESTS[int(operation.find(r"predicate = (\d+)"))]
    if name == "arith.cmpf":
        return f"bool({_FLOAT_TESTS[int(operation.find('predicate = ([0-9]+)'))]})"
    before, after = (source.refer(dtype_of(kind).type) for kind in (operand_type, result_type))
    if name in _TO_FLOAT:
        return f"{after}({'-{0}' if (name, operand_type) == ('arith.sitofp', 'i1') else _TO_FLOAT[name]})"
    if name == "arith.fptosi":
        return f"{source.refer(_truncate)}({{0}}, {2 ** (width(result_type) - 1)})"
    if name == "arith.bitcast":
        return f"np.array({{0}}, {before}).view({after})" + (".item()" if result_type[0] == "i" else "[()]")
    raise SimulationError(f"unknown operation {name}")


def _wrapped(expression: str, scalar_type: str) -> str:
    if scalar_type == "index":  # sums of addresses, which come nowhere near 64 bits
        return expression
    if scalar_type == "i1":
        return f"({expression}) & 1"
    half = 2 ** (width(scalar_type) - 1)
    return f"(({expression}) + {half} & {2 * half - 1}) - {half}"


def _truncate(value: Any, limit: int) -> int:
    return 0 if value != value else int(max(-limit, min(float(value), limit - 1)))


def _constant(source: Source, text: str, scalar_type: str) -> Scalar:
    dtype = dtype_of(scalar_type)
    if scalar_type.startswith("i"):
        return int(text == "true" if scalar_type == "i1" else text)
    if text.startswith("0x"):
        return source.refer(np.array(int(text, 16), f"u{dtype.itemsize}").view(dtype)[()])
    return source.refer(dtype.type(float(text)))
