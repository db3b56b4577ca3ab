"""Maps each `model_type` to the function that reads its config."""

import functools
from collections.abc import Callable, Mapping
from importlib.metadata import entry_points
from typing import Any

from hla_jax.errors import ConfigError, brief
from hla_jax.families import glm5_next, kimi_k3, kimi_k31, kimi_linear, llama, own, qwen3_5
from hla_jax.families.fields import Fields
from hla_jax.families.quantised import read_recipe
from hla_jax.families.quantised.recipe import ByModule
from hla_jax.families.release import Release, with_recipe

Reader = Callable[[Fields], Release]
ENTRY_POINTS = "hla_jax.families"

FAMILIES: dict[str, Reader] = {
    "kimi_k31": kimi_k31.read,
    "kimi_k3": kimi_k3.read,
    "kimi_linear": kimi_linear.read,
    "glm5_next": glm5_next.read,
    **dict.fromkeys(qwen3_5.MODEL_TYPES, qwen3_5.read),
    **dict.fromkeys(llama.MODEL_TYPES, llama.read),
    own.MODEL_TYPE: own.read,
}


def register_family(model_type: str, read: Reader | str) -> None:
    """Makes `load` pass `read` the config.json of any checkpoint of this `model_type`.

    `read` may also be a known `model_type`, to register an alias. The new family replaces any earlier
    one of the same name, even a built-in one. Loaded models are not affected.
    """
    if isinstance(read, str) and read in FAMILIES:
        read = functools.partial(_read_as, read, FAMILIES[read])
    if not isinstance(model_type, str) or not model_type.strip() or not callable(read):
        given = brief((model_type, read))
        raise ConfigError(f"a family needs a model_type and a function or a known model_type, not {given}")
    FAMILIES[model_type.strip().lower()] = read


def _read_as(model_type: str, read: Reader, fields: Fields) -> Release:
    return read(fields.replacing(model_type=model_type))


def read_release(config: Mapping[str, Any], file: str = "config.json") -> Release:
    return read_fields(Fields(config, file), file)


def read_fields(fields: Fields, file: str) -> Release:
    return read_with(_reader(fields), fields, file)


def read_with(read: Reader, fields: Fields, file: str) -> Release:
    """Runs a family's reader, and adds the config's quantisation, which is the same in every family."""
    if not isinstance(release := read(fields), Release):
        raise ConfigError(f"{brief(read)} must return a Release for {file}, not {brief(release)}")
    recipe = release.fp8 or read_recipe(fields, fields.section("text_config"))
    has_mxfp4_experts = any(getattr(layer.feed_forward, "mxfp4", False) for layer in release.config.layers)
    if has_mxfp4_experts and isinstance(recipe, ByModule):
        # Moonshot's configs target every linear layer, and do not list all those that they leave out.
        recipe = recipe.only_named()
    return with_recipe(release, recipe)


def _reader(fields: Fields) -> Reader:
    try:
        return FAMILIES[fields.choice("model_type", *FAMILIES)]
    except ConfigError:
        installed = {entry.name.lower(): entry for entry in entry_points(group=ENTRY_POINTS)}
    entry = installed[fields.choice("model_type", *FAMILIES, *installed)]
    try:
        return entry.load()
    except (ImportError, AttributeError) as cause:
        raise ConfigError(
            f"the family {entry.name} cannot be imported from {entry.value}: {cause}"
        ) from cause
