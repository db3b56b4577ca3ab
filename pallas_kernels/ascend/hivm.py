"""Reads a compiled kernel's memory needs from the text of its HIVM."""

import math
import re

BUFFERS = {"ub": "UB", "cbuf": "L1", "cc": "L0C"}  # on-chip buffers, from the compiler's name to Huawei's

_CONSTANT = re.compile(r"(%\w+) = (?:arith.constant |llvm.mlir.constant\()(\d+) : i64")
_PLACED = re.compile(r"pointer_cast\(([^)]*)\).*: memref<((?:\d+x)*)[a-z]+(\d+),.*address_space<(\w+)>")


def workspace_bytes(text: str) -> int:
    size = re.search(r"infer_workspace_shape_function\(.*\n.*?constant[ (](\d+)", text)
    return int(size[1]) if size else 0


def buffer_use(text: str) -> dict[str, int]:
    """For each buffer, the end of the highest array that the compiler placed there."""
    use = dict.fromkeys(BUFFERS.values(), 0)
    for function in text.split("func.func"):
        constants = {name: int(value) for name, value in _CONSTANT.findall(function)}
        for addresses, sides, bits, space in _PLACED.findall(function):
            if space in BUFFERS:
                size = math.prod(map(int, sides.split("x")[:-1])) * int(bits) // 8
                start = max(constants.get(name, 0) for name in addresses.split(", "))
                use[BUFFERS[space]] = max(use[BUFFERS[space]], start + size)
    return use


def buffer_sizes(text: str) -> dict[str, int]:
    """Bytes in each on-chip buffer of the kernel's target chip."""
    bits = dict(re.findall(r'dl_entry<"(\w+)_SIZE", (\d+)', text))
    return {name: int(bits[name]) // 8 for name in BUFFERS.values()}
