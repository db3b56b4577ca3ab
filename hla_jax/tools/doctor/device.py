"""Describes the device that JAX computes on, and its limits."""

from typing import Any

import jax

import pallas_kernels as pk


def describe_device() -> dict[str, Any]:
    device = jax.local_devices()[0]
    return {
        "platform": jax.default_backend(),
        "kind": device.device_kind,
        "count": jax.local_device_count(),
        "runtime": " ".join(device.client.platform_version.split()),
    }


def is_emulated(backend: str) -> bool:
    return backend.endswith((":interpret", ":simulate"))


def xla_problem() -> str:
    """Returns why `xla` must not be tried, or "". An operation that a plugin lacks may abort the process."""
    if jax.default_backend() == "npu" and pk.backend_problem("ascend"):
        return "it needs loops, sorts and scatters, and this plugin has not passed the start-up test"
    return ""
