"""Reads the files that say what a checkpoint holds: its config, and those that quantisers put beside it."""

import dataclasses
import logging
import os
from pathlib import Path
from typing import Any, NamedTuple

from hla_jax.checkpoint.description import IMAGE_ROTATION
from hla_jax.checkpoint.shards import MODELSLIM_NAMES, file_names
from hla_jax.errors import CheckpointError, ConfigError
from hla_jax.families import Fields, Release, block_draft, read_release
from hla_jax.families.quantised import SECTION, modelopt, modelslim
from hla_jax.families.quantised.presets import PRESETS, preset_name
from hla_jax.families.release import AnyRelease, with_recipe
from hla_jax.files import read_json

_log = logging.getLogger("hla_jax")


class Declaration(NamedTuple):
    """Its fields are JSON values, so that another process can be given it."""

    file: str
    config: dict[str, Any]
    description: dict[str, Any] | None = None
    """ModelSlim's labels."""
    preset: str | None = None
    """The name of a recipe that is assumed in place of the checkpoint's own."""
    modelopt_settings: dict[str, Any] | None = None

    @property
    def is_draft(self) -> bool:
        return block_draft.is_draft(Fields(self.config, self.file))

    def release(self) -> Release:
        refuse_lone_draft(self.config, self.file)
        return self.applied_to(read_release(self.config, self.file))

    def applied_to(self, release: AnyRelease) -> AnyRelease:
        """Adds what is declared outside the config."""
        if self.preset:
            preset = PRESETS[self.preset](release.config)
            return with_recipe(release if preset.settings else _as_modelslim_saves(release), preset)
        if self.description is not None:
            recipe = modelslim.read_description(self.description, self._beside(modelslim.DESCRIPTION))
            return with_recipe(_without_unrotated_images(_as_modelslim_saves(release), recipe), recipe)
        if self.modelopt_settings is not None:
            fields = Fields(self.modelopt_settings, self._beside(modelopt.SETTINGS_FILE))
            return with_recipe(release, modelopt.read(fields.section("quantization", required=True)))
        return release

    def _beside(self, name: str) -> str:
        return str(Path(self.file).with_name(name))


def refuse_lone_draft(config: dict[str, Any], name: str) -> None:
    """Refuses a draft model's config in the place of a model's, since it has no meaning by itself."""
    if block_draft.is_draft(Fields(config, name)):
        raise ConfigError(
            f"{name} describes a draft model, which works only with its target. Name the target, and give "
            "this as its draft: TARGET --draft DRAFT, or in Python (target, draft=...)"
        )


def _as_modelslim_saves(release: AnyRelease) -> AnyRelease:
    return dataclasses.replace(release, layouts=list(map(modelslim.with_model_floats, release.layouts)))


def _without_unrotated_images(release: AnyRelease, recipe: modelslim.Description) -> AnyRelease:
    """Kimi's projector ends in a norm, so only an extra matrix can turn images into a rotated stream."""
    name = release.layouts[0].outer.get(IMAGE_ROTATION)
    if not (recipe.rotated and release.images and name) or name in recipe.labels:
        return release
    _log.warning("The checkpoint is rotated, but lacks %s for images, so it takes text only.", name)
    return dataclasses.replace(release, images=None)


def read_declaration(file: Path, quantization: str | None = None) -> Declaration:
    """Reads a config. Only one that is named config.json goes with the other files of its folder."""
    preset = None if quantization is None else preset_name("quantization", quantization)
    config, folder = read_json(file), file.parent
    if preset:
        return Declaration(str(file), unquantised(config), preset=preset)
    if file.name != "config.json":
        return Declaration(str(file), config)
    if os.path.lexists(description := folder / modelslim.DESCRIPTION):
        return Declaration(str(file), unquantised(config), read_json(description))
    if file_names(folder) == MODELSLIM_NAMES:
        raise CheckpointError(
            f"{folder} has ModelSlim's weights, but not {description.name}, which labels them"
        )
    if config == unquantised(config) and os.path.lexists(older := folder / modelopt.SETTINGS_FILE):
        return Declaration(str(file), config, modelopt_settings=read_json(older))
    return Declaration(str(file), config)


def declaring_float32(config: dict[str, Any], is_top: bool = True) -> dict[str, Any]:
    """Returns a config whose `dtype` is float32, in its sections too."""
    changed = {
        key: declaring_float32(value, False)
        if key in ("text_config", "vision_config") and isinstance(value, dict)
        else value
        for key, value in config.items()
    }
    keys = [key for key in config if key.strip().lower() in ("dtype", "torch_dtype")]
    return changed | dict.fromkeys(keys or ["dtype"] * is_top, "float32")


def unquantised(config: dict[str, Any]) -> dict[str, Any]:
    """Returns a config without its `quantization_config`, or that of its `text_config`."""
    return {
        key: unquantised(value) if key == "text_config" and isinstance(value, dict) else value
        for key, value in config.items()
        if key.strip().lower() != SECTION or value is None
    }
