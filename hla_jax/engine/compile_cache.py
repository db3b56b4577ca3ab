"""Turns on JAX's persistent compilation cache, so that a second start does not compile."""

import os
from pathlib import Path

import jax
from jax.experimental.compilation_cache import compilation_cache


def cache_home() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "hla-jax"


def enable_compile_cache() -> str | None:
    """Returns the cache's folder. The user's own choice of folder, or of no cache, is kept."""
    settings = jax.config.values
    if not settings["jax_enable_compilation_cache"]:
        return None
    if not (folder := settings["jax_compilation_cache_dir"]):
        try:
            # The cache holds machine code, so no other user may write to it.
            (default := cache_home() / "xla").mkdir(mode=0o700, parents=True, exist_ok=True)
        except (OSError, RuntimeError):
            return None
        if not os.access(folder := str(default), os.W_OK):
            return None
        compilation_cache.set_cache_dir(folder)
        compilation_cache.reset_cache()  # JAX looks for a cache only once, at its first compilation
    if "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS" not in os.environ:
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    return folder
