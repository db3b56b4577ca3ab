"""The mock ACL. It checks each call against the kernel's HIVM, and launches on the core simulator.

It reads the HIVM itself, and shares no code with the lowering rule or the handler.
"""

import ctypes
import gzip
import inspect
import math
import re
import struct

import ml_dtypes
import numpy as np

from pallas_kernels.ascend import simulator

failing = set()
"""The calls that report an error."""
binaries = []
"""The HIVM of each binary that was loaded."""
launches = []
"""The name and the grid of each."""

ERROR = 507015
_SYNC_ADDRESS, _FUNCTION = 0x5C0000, 1000
_MAGIC = {"AIV": 0x41415246, "AIC": 0x43554245, "MIX": 0x43554245}
_DTYPES = {
    "f32": np.float32,
    "f16": np.float16,
    "bf16": ml_dtypes.bfloat16,
    "i1": np.bool_,
    "i8": np.int8,
    "i16": np.int16,
    "i32": np.int32,
    "i64": np.int64,
}
_library = ctypes.CDLL("libascendcl.so")


def connect():
    ctypes.c_void_p.in_dll(_library, "mock_call").value = ctypes.cast(_call, ctypes.c_void_p).value


@ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_char_p, ctypes.POINTER(ctypes.c_size_t))
def _call(name, arguments):
    try:
        _require(name.decode() not in failing, "the mock was told to fail")
        function = _CALLS[name.decode()]
        function(*arguments[: len(inspect.signature(function).parameters)])
    except Exception as error:  # ctypes would print it, and return no status
        (ctypes.c_char * 1000).in_dll(_library, "mock_error").value = repr(error).encode()[:999]
        return ERROR
    return 0


def _require(condition, message):
    if not condition:
        raise ValueError(message)


def _read(layout, address):
    return struct.unpack(layout, ctypes.string_at(address, struct.calcsize(layout)))


def _load(data, size, options, result):
    hivm = gzip.decompress(ctypes.string_at(data, size)).decode()
    _require(hivm not in binaries, "this binary is already loaded")
    first, count = _read("PN", options)
    values = dict(_read("iI12x", first + 20 * i) for i in range(count))
    core = re.search(r"module_core_type<(\w+)>", hivm)[1]
    _require(values == {1: 0, 2: _MAGIC[core]}, f"options {values} do not suit a kernel of type {core}")
    binaries.append(hivm)
    ctypes.c_size_t.from_address(result).value = len(binaries)


def _entry(hivm):
    """Its name in ACL, and its arguments."""
    line = next(line for line in hivm.splitlines() if "hacc.entry" in line)
    name = line.partition("@")[2].partition("(")[0].removesuffix("_mix_aic").removesuffix("_mix_aiv")
    return name, line.partition(" attributes ")[0].split("%arg")[1:]


def _get_function(binary, name, result):
    _require(ctypes.string_at(name).decode() == _entry(binaries[binary - 1])[0], "there is no such kernel")
    ctypes.c_size_t.from_address(result).value = _FUNCTION + binary


def _get_sync_address(result):
    ctypes.c_size_t.from_address(result).value = _SYNC_ADDRESS


def _workspace_bytes(hivm):
    _, found, rest = hivm.partition("_infer_workspace_shape_function(")
    return int(re.search(r"arith.constant (\d+)", rest)[1]) if found else 0


def _launch(function, blocks, stream, config, arguments, size, placeholders, placeholder_count):
    hivm = binaries[function - _FUNCTION - 1]
    name, parameters = _entry(hivm)
    layout = "".join("i" if re.match(r"\d+: i32", parameter) else "P" for parameter in parameters) + "0P"
    _require(size == struct.calcsize(layout), f"{size} bytes of arguments do not fit {layout}")
    _require(not (config or placeholders or placeholder_count), "the mock knows no launch options")
    *pointers, x, y, z = _read(layout, arguments)
    _require(0 < blocks == math.prod(grid := (x, y, z)) < 2**16, f"{blocks} blocks for a grid of {grid}")
    sizes = dict(sorted(_read("Pq", stream + 8 + 16 * i) for i in range(_read("q", stream)[0])))

    arrays = []
    for parameter, pointer in zip(parameters, pointers, strict=False):
        if "ffts_base_address" in parameter:
            _require(pointer == _SYNC_ADDRESS or "set_ffts_base_addr" not in hivm, "no sync address")
        elif "<workspace>" in parameter:
            needed = blocks * _workspace_bytes(hivm)
            _require(sizes.get(pointer, 0) >= needed, f"the workspace has less than {needed} bytes")
            _require(not needed or pointers.count(pointer) == 1, "the workspace is another argument too")
            ctypes.memset(pointer, 0xFF, needed)
        elif "<sync_block_lock>" not in parameter:
            _require(pointer in sizes, f"argument {parameter[:40]} is not a buffer of this call")
            dtype = _DTYPES[re.search(r"memref<\?x(\w+)", parameter)[1]]
            arrays.append(np.frombuffer((ctypes.c_char * sizes[pointer]).from_address(pointer), dtype))
    simulator.launch(hivm, grid, arrays)
    launches.append((name, grid))


_CALLS = {
    "aclrtBinaryLoadFromData": _load,
    "aclrtBinaryGetFunction": _get_function,
    "aclrtGetHardwareSyncAddr": _get_sync_address,
    "aclrtLaunchKernelWithHostArgs": _launch,
}
