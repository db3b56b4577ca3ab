"""Names of backends, and the dispatch of an operator to one of them."""

import dataclasses
import functools
import logging
from collections.abc import Callable
from typing import Any

import jax

from pallas_kernels import loops
from pallas_kernels.cpu import library as cpu
from pallas_kernels.errors import BackendError

BACKENDS = ("reference", "xla", "native", *(f"native:{name}" for name in cpu.INSTRUCTION_SETS))


def backend_problem(backend: str) -> str:
    """Why a backend cannot run here; empty if it can."""
    if backend not in BACKENDS:
        return f"there is no such backend; choose from auto, {', '.join(BACKENDS)}"
    kind, _, instruction_set = backend.partition(":")
    if kind != "native":
        return ""
    if jax.default_backend() != "cpu":
        return f"it is for CPUs, and JAX computes on a {jax.default_backend()}"
    if not cpu.libraries():
        return cpu.why_absent()
    if instruction_set and instruction_set not in cpu.libraries():
        return f"this CPU does not have {instruction_set}"
    return ""


def resolve_backend(backend: str = "auto") -> str:
    """The backend that a name stands for. `auto` gives the fastest; any other runs or raises."""
    if backend == "auto":
        if not backend_problem("native"):
            return "native"
        if jax.default_backend() == "cpu":
            _say_once_that_native_is_absent()
        return "xla"
    if problem := backend_problem(backend):
        raise BackendError(f"backend {backend!r} cannot run: {problem}")
    return backend


@functools.cache
def _say_once_that_native_is_absent() -> None:
    logging.getLogger("pallas_kernels").warning(
        "hla-jax is on the slower `xla` path, without its native kernels: %s. "
        "Install a C++17 compiler, then install hla-jax again.",
        cpu.why_absent(),
    )


def native_library(backend: str) -> cpu.Library:
    instruction_set = resolve_backend(backend).partition(":")[2]
    return cpu.libraries()[instruction_set or list(cpu.libraries())[-1]]


@dataclasses.dataclass(frozen=True)
class Operator:
    """The forms of one operator. Arrays go by position, and static options by keyword.

    `xla` also takes a `loops.Loop` first, and `native` a library.
    """

    reference: Callable[..., Any]
    xla: Callable[..., Any]
    native: Callable[..., Any]

    def __call__(self, backend: str, *arrays: Any, **options: Any) -> Any:
        return _run(self, resolve_backend(backend), tuple(options.items()), *arrays)


@functools.partial(jax.jit, static_argnums=(0, 1, 2), inline=True)
def _run(operator: Operator, backend: str, options: tuple[tuple[str, Any], ...], *arrays: Any) -> Any:
    keywords = dict(options)
    if backend == "reference":
        return operator.reference(*arrays, **keywords)

    @jax.custom_jvp
    def forward(*arrays: Any) -> Any:
        if backend == "xla":
            return operator.xla(loops.as_needed, *arrays, **keywords)
        return operator.native(native_library(backend), *arrays, **keywords)

    # Neither a kernel nor a loop whose length is a value can be differentiated in reverse.
    differentiable = functools.partial(operator.xla, loops.to_the_bound, **keywords)
    forward.defjvp(lambda primals, tangents: jax.jvp(differentiable, primals, tangents))
    return forward(*arrays)
