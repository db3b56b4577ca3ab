"""Computes expected values on the CPU, since the accelerator is what is under test."""

import contextlib
from collections.abc import Iterator
from typing import Any

import jax

from hla_jax.errors import ConfigError


def cpu_device() -> Any:
    try:
        return jax.devices("cpu")[0]
    except RuntimeError:
        raise ConfigError("expected values are computed on the CPU; add `cpu` to JAX_PLATFORMS") from None


@contextlib.contextmanager
def on_the_cpu() -> Iterator[None]:
    """Makes the CPU the default device in all threads, unlike `jax.default_device`."""
    before = jax.config.values["jax_default_device"]
    jax.config.update("jax_default_device", cpu_device())
    try:
        yield
    finally:
        jax.config.update("jax_default_device", before)
