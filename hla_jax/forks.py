"""Refuses work in a child of `fork`, where JAX's threads are gone and a computation would hang."""

import os

from hla_jax import jax_internals
from hla_jax.errors import ConfigError

_lost_threads = False


def _note_fork() -> None:
    global _lost_threads
    _lost_threads = jax_internals.has_started()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)


def require_unforked() -> None:
    if _lost_threads:
        raise ConfigError(
            "this process was forked after JAX had started, so it cannot run a model; start processes with "
            'multiprocessing.get_context("spawn") and load the model in each, or share it between threads'
        )
