"""Finds XLA-NPU, Huawei's PJRT plugin, and has JAX load it. Every process imports this: keep it light."""

import ctypes
import logging
import os
import warnings
from pathlib import Path
from typing import Any

import jax
from jax._src import xla_bridge
from jax._src.interpreters import mlir

PLATFORM = "npu"
LIBRARY = "pjrt_c_api_npu_plugin.so"
CANN_REMEDY = "Install CANN 8.5 or later, and run `source /usr/local/Ascend/cann/set_env.sh`"

_PLUGINS = "PJRT_NAMES_AND_LIBRARY_PATHS"
_BUILD_FOLDER = "build/code/xla/bazel-bin/xla/xla_npu/pjrt/c"
_UNUSED = "hla-jax does not use the Ascend plugin: %s."
_log = logging.getLogger("pallas_kernels")


def path() -> Path | None:
    """Returns the plugin named in PJRT_NAMES_AND_LIBRARY_PATHS, or else the first one found."""
    return _named_path() or _found_path()


def chip() -> str:
    """Returns SOC_VERSION as the compiler spells it, or empty if it is not set."""
    return os.environ.get("SOC_VERSION", "").strip().upper().replace("ASCEND", "Ascend")


def environment_problem() -> str:
    if not os.environ.get("ASCEND_HOME_PATH"):
        return f"CANN's environment is not set (ASCEND_HOME_PATH). {CANN_REMEDY}"
    if not chip():
        return "SOC_VERSION is not set. Set it to the chip that `npu-smi info` shows, such as Ascend910B3"
    return ""


def register() -> None:
    """Has JAX load the plugin when it starts its backends. A plugin that the user named is kept."""
    if _excluded():
        return
    if not (library := path()):
        if PLATFORM in _platforms():
            _log.warning("JAX_PLATFORMS asks for an Ascend card, but %s.", _why_unused())
        return
    if xla_bridge.backends_are_initialized():
        if PLATFORM not in xla_bridge.backends():
            _log.warning(_UNUSED, _why_unused())
        return
    if problem := _loading_problem(library):
        _log.warning("JAX may fail with the Ascend plugin: %s." if _named_path() else _UNUSED, problem)
    elif not _named_path():
        os.environ[_PLUGINS] = ",".join(filter(None, [os.environ.get(_PLUGINS), f"{PLATFORM}:{library}"]))
    if (platforms := _platforms()) and "cpu" not in platforms:
        jax.config.update("jax_platforms", ",".join([*platforms, "cpu"]))
    # Until `allow_donation`, JAX would warn for every executable, and a user can do nothing about it.
    warnings.filterwarnings("ignore", f"(?s)Some donated buffers.*not implemented for ..{PLATFORM}")
    optional = library == _found_path()  # also in a child process, which inherits the variable set above
    xla_bridge.register_plugin_callbacks(lambda c_api: _explain_failure_to_start(c_api, optional))


def inactive_reason() -> str:
    """Why JAX does not compute on an Ascend card; empty if it does."""
    try:
        platform = jax.default_backend()
    except RuntimeError as error:
        cause = _loading_problem(library) if (library := path()) else _why_unused()
        return f"JAX did not start: {cause or error}"
    if platform == PLATFORM:
        return ""
    return f"it is for Ascend cards, and JAX computes on a {platform}: {_why_unused()}"


def c_api() -> int:
    """The address of the running plugin's table of functions."""
    prototype = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    unwrap = prototype(("PyCapsule_GetPointer", ctypes.pythonapi))
    return int(unwrap(xla_bridge._backend_factories[PLATFORM].c_api, b"pjrt_c_api"))


def allow_donation(allowed: bool) -> None:
    """Adds `npu` to JAX's platforms with buffer donation, or removes it so each step copies its cache."""
    others = [platform for platform in mlir._platforms_with_donation if platform != PLATFORM]
    mlir._platforms_with_donation[:] = [*others, PLATFORM] if allowed else others


def _named_path() -> Path | None:
    entries = (entry.partition(os.pathsep) for entry in os.environ.get(_PLUGINS, "").split(","))
    return next((Path(file) for name, _, file in entries if name == PLATFORM), None)


def _found_path() -> Path | None:
    folders = [Path(root, _BUILD_FOLDER)] if (root := os.environ.get("XLA_NPU_ROOT_DIR")) else []
    folders += map(Path, os.environ.get("LD_LIBRARY_PATH", "").split(os.pathsep))
    # A relative folder would load code from wherever the process happens to start.
    files = (folder / LIBRARY for folder in folders if folder.is_absolute())
    return next((file for file in files if os.access(file, os.R_OK)), None)


def _platforms() -> list[str]:
    return [name for name in (jax.config.values["jax_platforms"] or "").split(",") if name]


def _excluded() -> bool:
    return bool(_platforms()) and PLATFORM not in _platforms()


def _loading_problem(library: Path) -> str:
    if problem := environment_problem():
        return problem
    try:
        if library.suffix != ".json":  # JAX also takes a file of options, which names the library
            ctypes.CDLL(str(library), os.RTLD_LAZY)
    except OSError as error:
        return f"the plugin does not load ({error}). Check its path. {CANN_REMEDY}"
    return ""


def _explain_failure_to_start(loaded: Any, optional: bool) -> None:
    """Adds a remedy to start-up errors. An `optional` plugin's failure must not keep JAX off the CPU."""
    registration = xla_bridge._backend_factories.get(PLATFORM)
    if registration is None or registration.c_api is not loaded:
        return
    start = registration.factory

    def start_or_explain() -> Any:
        try:
            return start()
        except RuntimeError as error:
            problem = (
                f"the plugin did not start ({error}). Check that `npu-smi info` shows a card, "
                "and that this user may open /dev/davinci*"
            )
            if optional:
                _log.warning(_UNUSED, problem)
            raise RuntimeError(problem) from error

    registration.factory, registration.fail_quietly = start_or_explain, optional


def _why_unused() -> str:
    if not (library := path()):
        return (
            f"{LIBRARY} was not found. Build XLA-NPU and run `source build/xla_npu_env`, or set "
            f"{_PLUGINS}={PLATFORM}:/path/to/{LIBRARY}. Without a card, use ascend:simulate"
        )
    if _excluded() or PLATFORM in xla_bridge.backends():
        return f"JAX_PLATFORMS prefers another platform. Set it to {PLATFORM},cpu"
    return (
        xla_bridge._backend_errors.get(PLATFORM)
        or _loading_problem(library)
        or f"JAX had started before the plugin was registered. Import hla_jax or pallas_kernels before "
        f"the first use of JAX, or set {_PLUGINS}={PLATFORM}:{library}"
    )
