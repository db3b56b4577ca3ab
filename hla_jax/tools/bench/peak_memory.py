"""Measures this process's peak memory."""

import contextlib
import ctypes
import re
import sys
from pathlib import Path


def reset_peak_memory() -> None:
    with contextlib.suppress(OSError):  # not every system allows it
        Path("/proc/self/clear_refs").write_text("5")


def release_freed_memory() -> None:
    """Has glibc give back what is free, which could otherwise be used again without raising the peak."""
    with contextlib.suppress(OSError, AttributeError, TypeError):  # other C libraries
        ctypes.CDLL(None).malloc_trim(0)


def memory_report(weight_bytes: int) -> dict[str, int]:
    """The peak covers the whole process, including Python, the framework and compilation."""
    peak = peak_memory()
    return {"peak_bytes": peak, "weight_bytes": weight_bytes, "bytes_beyond_weights": peak - weight_bytes}


def peak_memory() -> int:
    """Returns peak RSS in bytes."""
    status = Path("/proc/self/status")  # on Linux, getrusage also counts the parent's peak
    if status.exists() and (peak := re.search(r"VmHWM:\s*(\d+) kB", status.read_text())):
        return int(peak[1]) * 1024
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
