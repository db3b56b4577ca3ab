"""Turns the function of one unit into a Python generator, which yields while it waits for another unit."""

import dataclasses
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from pallas_kernels.ascend.simulator import cube, memrefs, moves, scalars, vector
from pallas_kernels.ascend.simulator.errors import SimulationError
from pallas_kernels.ascend.simulator.ir import Block, Operation, memref_type
from pallas_kernels.ascend.simulator.memory import POISON, Memory, Views
from pallas_kernels.ascend.simulator.memrefs import WORKSPACE, Memref
from pallas_kernels.ascend.simulator.routines import resolve
from pallas_kernels.ascend.simulator.source import Scalar, Source

Value = Scalar | Memref
UnitProgram = Callable[..., Iterator[None]]
"""A unit's program. It takes the block's index, the unit's index in it, flags, arrays and grid sizes."""

_NO_OPS = {
    f"hivm.hir.{name}"
    for name in ("set_flag", "wait_flag", "pipe_barrier", "set_mask_norm", "set_ffts_base_addr", "dcci")
}
_LIBRARIES = moves.LIBRARY, vector.LIBRARY, cube.LIBRARY
_OUT_OF_BOUNDS = 2**62
_GRID_AXES = 3


class Translation:
    def __init__(self, function: Operation, workspace_bytes: int) -> None:
        self._source = source = Source()
        self._values: dict[str, Any] = {}
        self._block, self._sub_block = source.variable(), source.variable()
        body = function.regions[0]
        signature = dataclasses.replace(function, text=" : " + function.find(r"function_type = (.*?-> \(\))"))
        # The first two arguments serve synchronisation in hardware, and the third is the workspace.
        array_types = signature.operand_types[3:-_GRID_AXES]
        self.array_count = len(array_types)
        parameters = [source.variable() for _ in range(self.array_count + _GRID_AXES)]
        arrays = [
            Memref(name, memref_type(text).dtype, 0, 0, (0,), (1,))
            for name, text in zip(parameters, array_types, strict=False)
        ]
        # Programs run one after another, so each finds its own part of the workspace in the same place.
        origin = source.product(self._block, -workspace_bytes)
        workspace = Memref(WORKSPACE, np.dtype(np.int8), origin, 0, (0,), (1,))
        self._run(body, [0, 0, workspace, *arrays, *parameters[self.array_count :]])
        source.do("yield from ()")
        self.text = source.text(f"def run({self._block}, {self._sub_block}, flags, {', '.join(parameters)})")
        self._code = compile(self.text, "<HIVM>", "exec")

    def bind(self, memories: Mapping[str, Memory]) -> UnitProgram:
        namespace: dict[str, Any] = {"np": np, "Views": Views, **self._source.objects, **memories}
        exec(self._code, namespace)
        program: UnitProgram = namespace["run"]
        return program

    def _run(self, block: Block, arguments: Sequence[Value]) -> list[Any]:
        """Translates a block, and returns what it yields."""
        self._values.update(zip(block.arguments, arguments, strict=True))
        for operation in block.operations:
            operands = [self._values[name] for name in operation.operands]
            if operation.name in ("scf.yield", "scf.condition", "func.return"):
                return operands
            if operation.name not in _NO_OPS:
                self._values.update(zip(operation.results, self._translate(operation, operands), strict=True))
        return []

    def _translate(self, operation: Operation, operands: list[Any]) -> Sequence[Value]:
        source = self._source
        match operation.name:
            case "func.call":
                self._call(operation.find(r"callee = @(\w+)"), operands)
            case "scf.for":
                return self._for(operation, operands)
            case "scf.while":
                return self._while(operation, operands)
            case "scf.if":
                return self._if(operation, operands[0])
            case "memref.load":
                return [self._load(operands[0].element(source, operands[1:]))]
            case "memref.store":
                self._store(operands[0], operands[1].element(source, operands[2:]))
            case "memref.dim":
                return [operands[0].shape[operands[1]]]
            case "memref.extract_strided_metadata":
                (memref,) = operands
                return [memref, memref.offset, *memref.shape, *memref.strides]
            case "hivm.hir.get_block_idx":
                return [self._block]
            case "hivm.hir.get_sub_block_idx":
                return [self._sub_block]
            case "hivm.hir.sync_block_set" | "hivm.hir.sync_block_wait":
                self._synchronise(operation, operands)
            case "arith.select" if isinstance(operands[1], Memref):
                condition, chosen, other = operands
                pairs = zip(chosen.fields, other.fields, strict=True)
                fields = [a if a == b else source.compute(f"{a} if {condition} else {b}") for a, b in pairs]
                return [chosen.with_fields(fields)]
            case name if name.startswith(("arith.", "math.")):
                return [scalars.translate(source, operation, operands)]
            case _ if operands and [kind[:6] for kind in operation.result_types] == ["memref"]:
                return [memrefs.translate(source, operation, operands)]
            case name:
                raise SimulationError(f"unknown operation {name}")
        return []

    def _call(self, name: str, operands: list[Value]) -> None:
        source, (function, arity) = self._source, resolve(name, _LIBRARIES)
        # Only transfers reach global memory, and they take their source first.
        arguments = [
            operand.array(source, written=place > 0) if isinstance(operand, Memref) else str(operand)
            for place, operand in enumerate(operands[:arity])
        ]
        source.do(f"{source.refer(function)}({', '.join(arguments)})")
        for scratch in operands[arity:]:
            if isinstance(scratch, Memref) and scratch.dtype != np.bool_ and 0 not in scratch.shape:
                as_integers = dataclasses.replace(scratch, dtype=np.dtype(f"u{scratch.dtype.itemsize}"))
                poison = int.from_bytes(bytes([POISON]) * scratch.dtype.itemsize)
                source.do(f"{as_integers.array(source, written=True)}.fill({poison})")

    def _cell(self, element: Memref, written: bool) -> str:
        source = self._source
        if element.dtype == np.bool_:
            raise SimulationError("unknown operation: a scalar access to packed booleans")
        if element.is_global:
            return f"{element.array(source, written)}[0]"
        base, size = element.base, element.dtype.itemsize
        first = base // size if isinstance(base, int) else source.compute(f"{base} // {size}")
        index = source.sum(first, element.offset)
        cells = source.once(f"{element.memory}.cells({source.refer(element.dtype)})")
        return f"{cells}[{index} if {index} >= 0 else {_OUT_OF_BOUNDS}]"

    def _load(self, element: Memref) -> str:
        cell = self._cell(element, written=False)
        return self._source.read(f"int({cell})" if element.dtype.kind == "i" else cell)

    def _store(self, value: Scalar, element: Memref) -> None:
        self._source.do(f"{self._cell(element, written=True)} = {value}")

    def _synchronise(self, operation: Operation, operands: list[Value]) -> None:
        if re.search(r"sync_instr_mode<(?!INTRA_BLOCK)", operation.text):
            raise SimulationError(f"unknown operation: {operation.name} between cores")
        static = "static_flag_id" in operation.text
        flag = operation.find(r"static_flag_id = (\d+)") if static else operands[0]
        if operation.name.endswith("set"):
            self._source.do(f"flags.signal({flag})")
        else:
            self._source.do(f"while not flags.take({flag}): yield")

    def _for(self, operation: Operation, operands: list[Any]) -> Sequence[Value]:
        start, stop, step, *initial = operands
        carried = self._carriers(operation.result_types, initial)
        self._assign(carried, initial)
        index = self._source.variable()
        with self._source.block(f"for {index} in range({start}, {stop}, {step})"):
            self._assign(carried, self._run(operation.regions[0], [index, *carried]))
        return carried

    def _while(self, operation: Operation, initial: list[Value]) -> Sequence[Value]:
        carried = self._carriers(operation.operand_types, initial)
        self._assign(carried, initial)
        with self._source.block("while True"):
            condition, *passed = self._run(operation.regions[0], carried)
            self._source.do(f"if not {condition}: break")
            self._assign(carried, self._run(operation.regions[1], passed))
        return passed

    def _if(self, operation: Operation, condition: Scalar) -> Sequence[Value]:
        results: list[Value] = []
        for header, region in zip((f"if {condition}", "else"), operation.regions, strict=True):
            with self._source.block(header):
                yielded = self._run(region, [])
                results = results or self._carriers(operation.result_types, yielded)
                self._assign(results, yielded)
        return results

    def _carriers(self, types: Sequence[str], examples: Sequence[Value]) -> list[Value]:
        """Makes variables for loop-carried values and branch results. A memref's static fields need none."""

        def carrier(text: str, example: Value) -> Value:
            if not isinstance(example, Memref):
                return self._source.variable()
            kind = memref_type(text)
            memory = None if example.is_global else example.memory
            known = memory, None, kind.offset, *kind.shape, *kind.strides
            fields = [self._source.variable() if field is None else field for field in known]
            return example.with_fields(fields)

        return list(map(carrier, types, examples))

    def _assign(self, carriers: Sequence[Value], values: Sequence[Value]) -> None:
        pairs: list[tuple[Any, Any]] = []
        for carrier, value in zip(carriers, values, strict=True):
            if isinstance(carrier, Memref) and isinstance(value, Memref):
                if value.memory != carrier.memory and not (value.is_global and carrier.is_global):
                    raise SimulationError("unknown operation: a choice between the workspace and an array")
                pairs += zip(carrier.fields, value.fields, strict=True)
            else:
                pairs.append((carrier, value))
        if pairs := [(name, value) for name, value in pairs if isinstance(name, str) and name != value]:
            self._source.do(" = ".join(", ".join(map(str, side)) for side in zip(*pairs, strict=True)))
