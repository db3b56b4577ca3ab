"""The versions of the packages that a report depends on."""

from importlib.metadata import PackageNotFoundError, version

_PACKAGES = ("hla-jax", "jax", "jaxlib", "flax", "numpy", "transformers", "llama-cpp-python")
_GPU_PLUGINS = ("jax-cuda12-plugin", "jax-cuda13-plugin")


def packages() -> dict[str, str | None]:
    return {name: _version(name) for name in (*_PACKAGES, *_GPU_PLUGINS)}


def _version(package: str) -> str | None:
    try:
        return version(package)
    except PackageNotFoundError:
        return None
