"""What the rewriter must know about JAX's own primitives, which changes between its versions."""

from jax.extend.core import ClosedJaxpr, JaxprEqn
from jaxtyping import Array

# Primitives that only run a program, and the parameter that holds it.
_CALLS = {"jit": "jaxpr", "closed_call": "call_jaxpr", "custom_jvp_call": "call_jaxpr"}


def called_program(equation: JaxprEqn) -> ClosedJaxpr | None:
    name = equation.primitive.name
    return equation.params[_CALLS[name]] if name in _CALLS else None


def parts_of_scan(
    scan: JaxprEqn, operands: list[Array]
) -> tuple[ClosedJaxpr, list[Array], list[Array], list[Array]]:
    """Its body; and its operands that are fixed, carried and scanned."""
    if "ft_in" in scan.params:  # newer JAX
        fixed, carried, scanned = map(list, scan.params["ft_in"].update(operands).unpack())
        return scan.params["jaxpr"], fixed, carried, scanned
    start = scan.params["num_consts"]
    stop = start + scan.params["num_carry"]
    return scan.params["jaxpr"], operands[:start], operands[start:stop], operands[stop:]
