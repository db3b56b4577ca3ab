"""Turns on JAX's persistent compilation cache, so that a second start does not compile."""

import os
from pathlib import Path

import jax
from jax.experimental.compilation_cache import compilation_cache

from hla_jax import jax_internals


def cache_home() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "hla-jax"


def mend_compile_cache() -> None:
    """From now on, a damaged entry is deleted and compiled again. JAX alone never replaces one."""
    jax_internals.on_unreadable_executable(_discard)


def _discard(key: str) -> bool:
    try:
        Path(jax.config.values["jax_compilation_cache_dir"], f"{key}-cache").unlink()
    except OSError:
        return False
    return True


def enable_compile_cache() -> str | None:
    """Returns the cache's folder. The user's own choice of folder, or of no cache, is kept."""
    mend_compile_cache()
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
