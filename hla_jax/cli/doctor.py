"""`hla doctor`: what is installed, and whether each backend computes correctly here."""

import platform
from importlib.metadata import PackageNotFoundError, version
from typing import Any

import jax
import numpy as np
import typer

import hla_jax
import pallas_kernels as pk
from hla_jax import memory
from hla_jax.checkpoint.source import DEMO, open_source
from hla_jax.cli.terminal import AsJson, show_json
from hla_jax.engine.compile_cache import enable_compile_cache
from pallas_kernels.cpu.library import fastest_library

TOLERANCE = 3e-4
_PACKAGES = ("hla-jax", "jax", "jaxlib", "flax", "numpy", "transformers", "llama-cpp-python")


def doctor(as_json: AsJson = False) -> None:
    """Show the set-up, and check each backend against the reference on a small model."""
    library = fastest_library()
    report: dict[str, Any] = {
        "python": platform.python_version(),
        "packages": {name: _version(name) for name in _PACKAGES},
        "devices": [f"{device.platform}:{device.id}" for device in jax.devices()],
        "free_bytes": memory.device_bytes(),
        "compilation_cache": enable_compile_cache(),
        "instruction_set": library.name if library else None,
        "auto_backend": pk.resolve_backend(),
        "backends": _check_backends(),
    }
    (show_json if as_json else _show)(report)
    if any(check["status"] == "wrong" for check in report["backends"].values()):
        raise typer.Exit(1)


def _version(package: str) -> str | None:
    try:
        return version(package)
    except PackageNotFoundError:
        return None


def _check_backends() -> dict[str, dict[str, Any]]:
    checks: dict[str, dict[str, Any]] = {}
    with open_source(DEMO) as demo:

        def logits(backend: str) -> np.ndarray:
            engine = hla_jax.EngineConfig(max_sequences=1, device_tokens=64)
            return hla_jax.load(demo.folder, "float32", backend, engine=engine).logits(range(40))

        expected = logits("reference")
        for backend in ("native", "xla"):
            if problem := pk.backend_problem(backend):
                checks[backend] = {"status": "unavailable", "reason": problem}
                continue
            error = float(np.abs(logits(backend) - expected).max())
            checks[backend] = {"status": "ok" if error <= TOLERANCE else "wrong", "logit_error": error}
    return checks


def _show(report: dict[str, Any]) -> None:
    lines = {
        "Python": report["python"],
        "Packages": ", ".join(f"{name} {found}" for name, found in report["packages"].items() if found),
        "Devices": ", ".join(report["devices"]),
        "Free memory": memory.readable(report["free_bytes"]),
        "Compilation cache": report["compilation_cache"] or "off",
        "Native kernels": report["instruction_set"] or "none",
        "Backend auto": report["auto_backend"],
    }
    for backend, check in report["backends"].items():
        detail = check.get("reason") or f"logits are within {check['logit_error']:.1e} of the reference"
        lines[f"Backend {backend}"] = f"{check['status']}: {detail}"
    for label, value in lines.items():
        print(f"{label:<19}{value}")
