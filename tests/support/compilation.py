"""Makes XLA compile several times as fast, for tests whose time goes into compiling.

LLVM's optimiser and XLA's MLIR emitters are turned off. XLA's own passes stay.
"""

import functools
import os

import jax
from jax._src import compiler

_QUICK_OPTIONS = {"xla_cpu_use_fusion_emitters": False, "xla_cpu_parallel_codegen_split_count": 1}
_get_compile_options, _USER_FLAGS = compiler.get_compile_options, os.environ.get("XLA_FLAGS", "")


@functools.cache
def _known_options():
    """Each version of XLA has its own. The first compilation also makes it read XLA_FLAGS for good."""
    known = {}
    for name, value in _QUICK_OPTIONS.items():
        try:
            jax.jit(lambda: 0, compiler_options={name: value})()
        except jax.errors.JaxRuntimeError:
            continue
        known[name] = value
    return known


def _with_quick_options(*arguments, env_options_overrides=None, **others):
    overrides = _known_options() | (env_options_overrides or {})
    return _get_compile_options(*arguments, env_options_overrides=overrides, **others)


def compile_quickly(quick):
    """From now on, in this process and in those that it starts."""
    flags = [f"--{name}={str(value).lower()}" for name, value in _known_options().items() if quick]
    if not quick and compiler.get_compile_options is _with_quick_options:
        jax.clear_caches()  # JAX would go on using the quick executables
    compiler.get_compile_options = _with_quick_options if quick else _get_compile_options
    jax.config.update("jax_disable_most_optimizations", quick)
    os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = str(int(quick))
    os.environ["XLA_FLAGS"] = " ".join([_USER_FLAGS, *flags]).strip()
