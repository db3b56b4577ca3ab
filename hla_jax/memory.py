"""Measures free host and device memory."""

import contextlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import psutil

from hla_jax.errors import CapacityError

_CGROUP = Path("/sys/fs/cgroup")
# A container's limit, its use, and the part of that use which is only cached files: v2, then v1.
_CGROUP_FILES = (
    ("memory.max", "memory.current", "memory.stat", ("active_file", "inactive_file")),
    (
        "memory/memory.limit_in_bytes",
        "memory/memory.usage_in_bytes",
        "memory/memory.stat",
        ("total_active_file", "total_inactive_file"),
    ),
)


def host_bytes() -> int:
    """Free host memory, within a container's limit and the process's own (`ulimit -d`)."""
    free, process = psutil.virtual_memory().available, psutil.Process()
    if hasattr(process, "rlimit") and (most := process.rlimit(psutil.RLIMIT_DATA)[0]) != psutil.RLIM_INFINITY:
        free = min(free, most - process.memory_info().data)
    for limit, used, stat, cached in _CGROUP_FILES:
        with contextlib.suppress(OSError, ValueError, KeyError):  # no such files, or no limit
            counts = dict(line.split() for line in (_CGROUP / stat).read_text().splitlines())
            in_use = int((_CGROUP / used).read_text()) - sum(int(counts[name]) for name in cached)
            free = min(free, int((_CGROUP / limit).read_text()) - in_use)
    return free


def device_bytes(devices: Sequence[Any] = ()) -> int:
    """Returns the least free memory among these local devices, by default on JAX's first device."""
    stats = [device.memory_stats() or {} for device in devices or jax.local_devices()[:1]]
    if jax.default_backend() == "cpu" or "bytes_limit" not in stats[0]:
        return host_bytes() // len(stats)
    return min(each["bytes_limit"] - each["bytes_in_use"] for each in stats)


def format_bytes(size: float) -> str:
    for unit, name in ((1e12, "TB"), (1e9, "GB"), (1e6, "MB")):
        if size >= unit:
            return f"{size / unit:,.2f} {name}"
    return f"{size / 1e3:,.2f} kB"


def require_room(what: str, needed: int, free: int, advice: str = "") -> None:
    if needed > free:
        message = f"not enough memory for {what}: {format_bytes(needed)} needed, {format_bytes(free)} free"
        raise CapacityError(f"{message}; {advice}" if advice else message)
