"""Describes the installed Huawei Ascend tools and plugin."""

import platform
from importlib.metadata import distributions
from typing import Any

from pallas_kernels.ascend import plugin, tools


def ascend_tools() -> dict[str, Any]:
    names = tools.ADAPTER, tools.COMPILER, tools.OPTIMISER, tools.linker(plugin.chip())
    problem = tools.problem()
    return {
        "paths": {name: tools.find(name) for name in names},
        "wheels": {wheel.name: wheel.version for wheel in distributions(path=[str(tools.home())])},
        "problem": problem or None,
        "install": tools.install_command() if problem and platform.system() == "Linux" else None,
    }


def ascend_info() -> dict[str, Any]:
    from pallas_kernels.ascend import device  # imports Pallas, which takes a while

    return device.metadata()
