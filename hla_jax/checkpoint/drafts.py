"""Finds the draft model that a `draft` argument names, and describes it without reading its weights."""

import contextlib
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from hla_jax.checkpoint.declaration import read_declaration
from hla_jax.checkpoint.source import BUNDLED, DEMO, Source, is_source, open_config
from hla_jax.checkpoint.subset import uses
from hla_jax.errors import CheckpointError, ConfigError, brief
from hla_jax.families import Fields, Release, block_draft
from hla_jax.families.mtp import KIND as MTP
from hla_jax.families.quantised import read_recipe
from hla_jax.families.release import DraftRelease, with_recipe

NGRAM = "ngram"
BUNDLED_DRAFT = BUNDLED.with_name("demo_draft")
_MTP_ROTATION = "rot.weight"
_ROTATED = (
    "QuaRot has rotated this checkpoint's hidden states, and hla-jax does not turn them back for a draft "
    'model; use draft="ngram", or a checkpoint that is not rotated'
)


class OpenDraft(NamedTuple):
    release: DraftRelease
    source: Source | None
    """The draft's own checkpoint. An MTP layer has none, nor has a config file alone."""


def draft_word(draft: Any) -> str | None:
    """Returns "ngram", "mtp" or "demo", if the argument is one of these in any letter case."""
    word = draft.lstrip("\ufeff").strip().lower() if isinstance(draft, str) else None
    return word if word in (NGRAM, MTP, DEMO) else None


@contextlib.contextmanager
def open_draft(draft: Any, target: Release, needs_weights: bool = True) -> Iterator[OpenDraft | None]:
    """Reads a draft model's config, and checks it against the whole target. "ngram" and None have none."""
    if draft is None or (word := draft_word(draft)) == NGRAM:
        yield None
        return
    if not word and not is_source(draft):
        raise ConfigError(
            f'draft must be "{NGRAM}", "{MTP}", "{DEMO}", the folder or Hugging Face id of a draft model, '
            f"or an instance of hla_jax.Draft, not {brief(draft)}"
        )
    if target.recipe and target.recipe.rotated:
        raise ConfigError(_ROTATED)
    if word == MTP:
        yield OpenDraft(mtp_release(target), None)
        return
    with open_config(BUNDLED_DRAFT if word else draft) as (file, source):
        if needs_weights and not source:
            raise CheckpointError(f"{file} is not a folder; name the folder of the draft model")
        declaration = read_declaration(file)
        fields = Fields(declaration.config, declaration.file)
        release = with_recipe(block_draft.read(fields, target.config), read_recipe(fields))
        yield OpenDraft(declaration.applied_to(release), source)


def mtp_release(target: Release) -> DraftRelease:
    """Describes the target's MTP layer, which is quantised by the same recipe."""
    if not target.mtp:
        raise ConfigError(
            f'a {target.family} model has no MTP layer for draft="{MTP}"; '
            f'use draft="{NGRAM}", or name the folder of a draft model'
        )
    return with_recipe(target.mtp(), target.recipe)


def require_mtp_tensors(release: DraftRelease, names: Collection[str], place: Path | str) -> None:
    """Refuses a checkpoint whose tensors, which have these names, do not make a usable MTP layer."""
    if _MTP_ROTATION in names:
        raise ConfigError(_ROTATED)
    if not any(map(uses(release), names)):
        raise CheckpointError(
            f"the config of {place} declares an MTP layer, but none of its tensors is there, such as "
            f"{release.layouts[0].outer['projection']}. A model that was loaded without its MTP layer is "
            f'saved without it, by transformers too. Use the original checkpoint, or draft="{NGRAM}"'
        )
