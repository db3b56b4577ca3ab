"""Runs the operator suite on the device at hand, against `reference` on the CPU."""

import platform
import time
from collections.abc import Callable, Sequence
from typing import Any

import pallas_kernels as pk
from hla_jax.analysis.operator_suite.cases import Case
from hla_jax.analysis.operator_suite.host import cpu_device
from hla_jax.analysis.operator_suite.outcome import run_case
from hla_jax.analysis.operator_suite.privacy import redact
from hla_jax.analysis.versions import packages
from hla_jax.errors import ConfigError
from hla_jax.tools.doctor import installation
from hla_jax.tools.doctor.device import describe_device
from hla_jax.tools.doctor.report import Report


def run_suite(
    cases: Sequence[Case], backend: str, report: Report, show: Callable[[str, dict[str, Any]], None]
) -> None:
    """Saves the report before each step that might crash, with that step's name."""
    report.update(
        python=platform.python_version(),
        system=" ".join([platform.system(), platform.machine(), *platform.libc_ver()]).strip(),
        packages=packages(),
        device=redact(describe_device()),
        tools=redact(installation.ascend_tools()),
        running="the start-up test",
    )
    report.update(ascend=redact(installation.ascend_info()), running=None)
    try:
        backend = pk.resolve_backend(backend)
        cpu_device()
    except (pk.BackendError, ConfigError) as error:
        report.update(problem=redact(str(error)))
        raise ConfigError(f"{error}\nThe set-up is in {report.path}.") from None
    outcomes: dict[str, dict[str, Any]] = {}
    report.update(backend=backend, planned=len(cases), cases=outcomes)
    for case in cases:
        report.update(running=case.name)
        start = time.perf_counter()
        outcomes[case.name] = run_case(case, backend) | {"seconds": round(time.perf_counter() - start, 1)}
        show(case.name, outcomes[case.name])
    report.update(running=None, finished=True)
