"""The StableHLO operations that XLA-NPU's Graph Engine path converts, and a reader of lowered text."""

import contextlib
import re

import jax
from jax.extend.mlir import ir
from jax.interpreters import mlir

OPERATIONS = {
    *("add", "subtract", "multiply", "divide", "negate", "maximum", "power", "exponential", "tanh", "rsqrt"),
    *("sine", "cosine", "and", "compare", "select", "convert", "constant", "broadcast_in_dim", "reshape"),
    *("transpose", "slice", "concatenate", "gather", "dot_general", "reduce", "all_reduce", "all_gather"),
}
REDUCERS = {"add", "maximum", "minimum"}


def unlisted(text):
    """The operations of a module that the plugin lacks. A call of a function is one of them."""
    with mlir.make_ir_context():
        module = ir.Module.parse(text)
        inside = [operation for function in module.body for operation in _inside(function)]
        return {name for operation in inside if (name := _offence(operation))}


def _inside(operation):
    return [inner.operation for region in operation.regions for block in region for inner in block]


def _offence(operation):
    name = operation.name.removeprefix("stablehlo.")
    if name == "reduce":
        body = [inner.name.removeprefix("stablehlo.") for inner in _inside(operation)][:-1]
        # A maximum of booleans would be an `or` in all but name.
        listed = (
            len(body) == 1
            and body[0] in REDUCERS
            and not re.search(r"\bi1>|xi1>", str(operation.result.type))
        )
        return None if listed else f"reduce({', '.join(body)})"
    return None if name in OPERATIONS or name == "func.return" else name


@contextlib.contextmanager
def compiled_programs(folder):
    """Afterwards, the list holds the name and text of each program that ran, eager operations included."""
    programs, before = [], jax.config.read("jax_dump_ir_to")
    jax.clear_caches()
    jax.config.update("jax_dump_ir_to", str(folder))
    try:
        yield programs
    finally:
        jax.config.update("jax_dump_ir_to", before)
    for path in sorted(folder.glob("*.mlir")):
        text = path.read_text()
        programs.append((re.search(r"module @(\w+)", text)[1], text))
