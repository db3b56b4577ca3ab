"""Which function reads the config of each `model_type`."""

from collections.abc import Callable, Mapping
from importlib.metadata import entry_points
from typing import Any

from hla_jax.errors import ConfigError, brief
from hla_jax.families import glm5_next, kimi_k3, kimi_k31, kimi_linear, llama, qwen3_5
from hla_jax.families.fields import Fields
from hla_jax.families.release import Release

Reader = Callable[[Fields], Release]
ENTRY_POINTS = "hla_jax.families"

FAMILIES: dict[str, Reader] = {
    "kimi_k31": kimi_k31.read,
    "kimi_k3": kimi_k3.read,
    "kimi_linear": kimi_linear.read,
    "glm5_next": glm5_next.read,
    **dict.fromkeys(qwen3_5.MODEL_TYPES, qwen3_5.read),
    **dict.fromkeys(llama.MODEL_TYPES, llama.read),
}


def register_family(model_type: str, read: Reader) -> None:
    """From now on, `load` gives `read` the config.json of any checkpoint of this `model_type`.

    It replaces an earlier family of that name, also one of ours. Loaded models are not affected.
    """
    if not isinstance(model_type, str) or not model_type.strip() or not callable(read):
        raise ConfigError(f"a family needs a model_type and a function, not {brief((model_type, read))}")
    FAMILIES[model_type.strip().lower()] = read


def read_release(config: Mapping[str, Any], file: str = "config.json") -> Release:
    fields = Fields(config, file)
    read = _reader(fields)
    if not isinstance(release := read(fields), Release):
        raise ConfigError(f"{brief(read)} must return a Release for {file}, not {brief(release)}")
    return release


def _reader(fields: Fields) -> Reader:
    try:
        return FAMILIES[fields.choice("model_type", *FAMILIES)]
    except ConfigError:
        installed = {entry.name.lower(): entry for entry in entry_points(group=ENTRY_POINTS)}
    return installed[fields.choice("model_type", *FAMILIES, *installed)].load()
