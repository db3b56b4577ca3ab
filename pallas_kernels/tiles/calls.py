"""A traced `pallas_call`, apart from the program around it."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
from jax._src.core import jaxprs_in_params
from jax._src.pallas.pallas_call import pallas_call_p as pallas_call_p


@dataclasses.dataclass(frozen=True)
class KernelCall:
    params: Mapping[str, Any]  # `pallas_call_p`'s parameters
    inputs: tuple[jax.ShapeDtypeStruct, ...]

    @classmethod
    def of(cls, params: Mapping[str, Any], avals: Sequence[Any]) -> "KernelCall":
        return cls(params, _shapes(avals))

    @property
    def outputs(self) -> tuple[jax.ShapeDtypeStruct, ...]:
        return _shapes(self.params["out_avals"])

    @property
    def aliases(self) -> dict[int, int]:
        """Maps inputs to the outputs that share their memory."""
        return dict(self.params["input_output_aliases"])

    @property
    def name(self) -> str:
        return str(self.params["jaxpr"].debug_info.func_name)

    @property
    def tile(self) -> str:
        """The kernel's tile sizes, as text for messages."""
        return str(dict(self.params.get("metadata") or {}).get("tile", "not stated"))

    def bind(self, *arrays: Any) -> Any:
        return pallas_call_p.bind(*arrays, **self.params)


def kernel_calls(function: Callable[..., Any], *arguments: Any) -> list[KernelCall]:
    """Finds every `pallas_call` in a function, at any depth. The arguments may be shapes."""

    def within(jaxpr: Any) -> Iterator[KernelCall]:
        for equation in jaxpr.eqns:
            if equation.primitive is pallas_call_p:
                yield KernelCall.of(equation.params, [variable.aval for variable in equation.invars])
            else:
                for inner in jaxprs_in_params(equation.params):
                    yield from within(inner)

    return list(within(jax.make_jaxpr(function)(*arguments).jaxpr))


def _shapes(avals: Sequence[Any]) -> tuple[jax.ShapeDtypeStruct, ...]:
    return tuple(jax.ShapeDtypeStruct(aval.shape, aval.dtype) for aval in avals)
