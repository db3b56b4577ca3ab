"""Registers the compiled FFI handler, launch.cc, with the PJRT plugin."""

import ctypes
import functools
from pathlib import Path
from typing import Any

import pallas_kernels.ascend
from pallas_kernels.ascend import plugin
from pallas_kernels.errors import BackendError

TARGET = "hla_ascend_launch"

_FFI_EXTENSION = 5
_Size, _Pointer, _Text = ctypes.c_size_t, ctypes.c_void_p, ctypes.c_char_p
_Function = ctypes.CFUNCTYPE(_Pointer, _Pointer)


def _structure(**fields: Any) -> Any:
    """Declares a PJRT C structure. All of them start with their size."""
    return type("Structure", (ctypes.Structure,), {"_fields_": [("size", _Size), *fields.items()]})


_Api = _structure(extensions=_Pointer, version=_Size * 3, destroy_error=_Function, read_error=_Function)
_Extension = _structure(type=ctypes.c_int, next=_Pointer, others=_Pointer * 2, register=_Function)
_Error = _structure(extensions=_Pointer, error=_Pointer, message=_Pointer, message_size=_Size)
_Registration = _structure(
    name=_Text, name_size=_Size, handler=_Pointer, platform=_Text, platform_size=_Size, traits=ctypes.c_int
)


def path() -> Path | None:
    # In an editable install the package spans two folders, the sources and the build's results.
    files = (Path(folder, "acl_launcher.so") for folder in pallas_kernels.ascend.__path__)
    return next((file for file in files if file.exists()), None)


def problem() -> str:
    """Why the handler cannot reach ACL; empty if it can."""
    if not (file := path()):
        return (
            "hla-jax was installed without its Ascend launcher. Install a C++17 compiler, then hla-jax again"
        )
    try:
        acl_problem = ctypes.CFUNCTYPE(_Text)(("hla_acl_problem", ctypes.CDLL(str(file))))()
    except OSError as error:
        return f"the Ascend launcher does not load ({error}). Install hla-jax again"
    return f"ACL does not load ({acl_problem.decode()}). {plugin.CANN_REMEDY}" if acl_problem else ""


@functools.cache
def register() -> None:
    """Registers the handler by the plugin's FFI extension, which `jax.ffi.register_ffi_target` misses."""
    if reason := problem():
        raise BackendError(reason)
    api = _Api.from_address(plugin.c_api())
    address = api.extensions
    while address and _Extension.from_address(address).type != _FFI_EXTENSION:
        address = _Extension.from_address(address).next
    if not address or (extension := _Extension.from_address(address)).size < ctypes.sizeof(_Extension):
        raise BackendError("the plugin takes no FFI handlers")
    handler = ctypes.cast(getattr(ctypes.CDLL(str(path())), TARGET), _Pointer)
    name, platform = TARGET.encode(), plugin.PLATFORM.encode()
    request = _Registration(ctypes.sizeof(_Registration), name, len(name), handler, platform, len(platform))
    if error := extension.register(ctypes.byref(request)):
        raise BackendError(f"the plugin refused the FFI handler: {_take_message(api, error)}")


def _take_message(api: Any, error: int) -> str:
    request = _Error(ctypes.sizeof(_Error), None, error)
    api.read_error(ctypes.byref(request))
    message = ctypes.string_at(request.message, request.message_size).decode(errors="replace")
    api.destroy_error(ctypes.byref(request))
    return message
