"""The packages and tools that are installed."""

import platform
from importlib.metadata import PackageNotFoundError, distributions, version
from typing import Any

from pallas_kernels.ascend import plugin, tools

_PACKAGES = ("hla-jax", "jax", "jaxlib", "flax", "numpy", "transformers", "llama-cpp-python")
_GPU_PLUGINS = ("jax-cuda12-plugin", "jax-cuda13-plugin")


def packages() -> dict[str, str | None]:
    return {name: _version(name) for name in (*_PACKAGES, *_GPU_PLUGINS)}


def ascend_tools() -> dict[str, Any]:
    names = tools.ADAPTER, tools.COMPILER, tools.OPTIMISER, tools.linker(plugin.chip())
    problem = tools.problem()
    return {
        "paths": {name: tools.find(name) for name in names},
        "wheels": {wheel.name: wheel.version for wheel in distributions(path=[str(tools.home())])},
        "problem": problem or None,
        "install": tools.install_command() if problem and platform.system() == "Linux" else None,
    }


def ascend_facts() -> dict[str, Any]:
    from pallas_kernels.ascend import device  # imports Pallas, which takes a while

    return device.facts()


def _version(package: str) -> str | None:
    try:
        return version(package)
    except PackageNotFoundError:
        return None
