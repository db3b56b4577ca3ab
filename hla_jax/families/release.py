"""What a family says about a checkpoint: the architecture, and where each weight is stored."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeVar

from hla_jax.config import ModelConfig
from hla_jax.errors import ConfigError, brief
from hla_jax.families.fields import Fields
from hla_jax.families.layout import Layout
from hla_jax.families.quantised.fp8 import Fp8Storage
from hla_jax.families.quantised.recipe import Recipe
from hla_jax.layers.draft_model import DraftModel
from hla_jax.prompts.pictures import ImageFormat


@dataclass(frozen=True)
class Release:
    family: str
    config: ModelConfig
    layouts: Sequence[Layout]
    """The released layout, then other known ones. Each weight uses the first that matches the files."""
    stop_ids: Sequence[int] = ()
    unused: Sequence[str] = ()
    """Regular expressions that match the start of the names of tensors to ignore."""
    fp8: Fp8Storage | None = None
    images: Callable[[Fields], ImageFormat] | None = None
    """Builds the image preprocessor from the image processor's config."""
    recipe: Recipe | None = field(default=None, kw_only=True, compare=False)
    """Which matrices are quantised, and how. The library sets it from what the checkpoint declares."""
    modules: Layout | None = field(default=None, kw_only=True, compare=False)
    """The layout with the names of `transformers`' modules, which PEFT uses, if it is not the first."""
    mtp: Callable[[], "DraftRelease"] | None = field(default=None, kw_only=True, compare=False)
    """Reads the settings of the multi-token prediction (MTP) layer, if the family can have one."""

    def __post_init__(self) -> None:
        for name, kind in (("layouts", Layout), ("stop_ids", int), ("unused", str)):
            given = getattr(self, name)
            if not isinstance(given, list | tuple) or not all(isinstance(each, kind) for each in given):
                raise ConfigError(f"a Release's {name} must be a list of {kind.__name__}, not {brief(given)}")
        if not self.layouts:
            raise ConfigError("a Release's layouts must hold at least one Layout")


@dataclass(frozen=True)
class DraftRelease(Release):
    """Says where a draft model's weights are stored. Its `config` describes the draft's own layers."""

    build: Callable[[], DraftModel] = field(kw_only=True, compare=False)
    """Makes a module of shapes only, whose attributes have the paths that the layouts know."""


AnyRelease = TypeVar("AnyRelease", bound=Release)


def with_recipe(release: AnyRelease, recipe: Recipe | None) -> AnyRelease:
    if recipe is None:
        return release
    fp8 = recipe if isinstance(recipe, Fp8Storage) else None
    return replace(release, recipe=recipe, fp8=fp8, unused=[*release.unused, *recipe.unused])
