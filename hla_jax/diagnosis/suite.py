"""Runs the operator suite on the device at hand, against `reference` on the CPU."""

import functools
import math
import platform
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

import pallas_kernels as pk
from hla_jax.diagnosis import installation
from hla_jax.diagnosis.agreement import largest_error
from hla_jax.diagnosis.cases import Case
from hla_jax.diagnosis.device import describe_device
from hla_jax.diagnosis.host import cpu_device, on_the_cpu
from hla_jax.diagnosis.privacy import anonymous
from hla_jax.diagnosis.report import Report
from hla_jax.errors import ConfigError, failure_text

_LONGEST_MESSAGE = 2000


def run_suite(
    cases: Sequence[Case], backend: str, report: Report, show: Callable[[str, dict[str, Any]], None]
) -> None:
    """The report is saved before each step that might end the process, and says which that was."""
    report.update(
        python=platform.python_version(),
        system=" ".join([platform.system(), platform.machine(), *platform.libc_ver()]).strip(),
        packages=installation.packages(),
        device=anonymous(describe_device()),
        tools=anonymous(installation.ascend_tools()),
        running="the start-up test",
    )
    report.update(ascend=anonymous(installation.ascend_facts()), running=None)
    try:
        backend = pk.resolve_backend(backend)
        cpu_device()
    except (pk.BackendError, ConfigError) as error:
        report.update(problem=anonymous(str(error)))
        raise ConfigError(f"{error}\nThe set-up is in {report.path}.") from None
    outcomes: dict[str, dict[str, Any]] = {}
    report.update(backend=backend, planned=len(cases), cases=outcomes)
    for case in cases:
        report.update(running=case.name)
        start = time.perf_counter()
        outcomes[case.name] = outcome_of(case, backend) | {"seconds": round(time.perf_counter() - start, 1)}
        show(case.name, outcomes[case.name])
    report.update(running=None, finished=True)


def outcome_of(case: Case, backend: str) -> dict[str, Any]:
    stage = "on the CPU, before the device was used: "
    try:
        arrays = case.arrays()
        with on_the_cpu():
            expected = jax.tree.map(np.asarray, _compiled(case.function, "reference")(*arrays))
        stage = ""
        error = largest_error(_compiled(case.function, backend)(*arrays), expected)
    except Exception as failure:  # whatever a compiler or a driver raises is the finding
        return {"status": "failed", "message": stage + anonymous(failure_text(failure))[:_LONGEST_MESSAGE]}
    if not math.isfinite(error):
        return {"status": "wrong", "message": "results differ in shape, in type or in where they are finite"}
    status = "passed" if error <= case.tolerance else "wrong"
    return {"status": status, "error": error, "tolerance": case.tolerance}


@functools.lru_cache(maxsize=2)  # neighbouring cases often differ only in their values
def _compiled(function: Callable[..., Any], backend: str) -> Callable[..., Any]:
    return jax.jit(functools.partial(function, backend=backend))
