"""The most memory that this process has held."""

import contextlib
import re
import sys
from pathlib import Path


def forget_peak_memory() -> None:
    """Where the system allows it."""
    with contextlib.suppress(OSError):
        Path("/proc/self/clear_refs").write_text("5")


def memory_beyond(weight_bytes: int) -> dict[str, int]:
    """The peak is the whole process's, with Python, the framework and compilation."""
    peak = peak_memory()
    return {"peak_bytes": peak, "weight_bytes": weight_bytes, "bytes_beyond_weights": peak - weight_bytes}


def peak_memory() -> int:
    """The most resident bytes so far."""
    status = Path("/proc/self/status")  # on Linux, getrusage also counts the parent's peak
    if status.exists() and (peak := re.search(r"VmHWM:\s*(\d+) kB", status.read_text())):
        return int(peak[1]) * 1024
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
