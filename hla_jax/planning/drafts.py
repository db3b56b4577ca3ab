"""Reads the `draft` of a plan or an inspection, neither of which needs its weights."""

import contextlib
import difflib
from collections.abc import Iterator
from typing import Any, NamedTuple

from hla_jax.checkpoint.drafts import NGRAM, OpenDraft, draft_word, open_draft
from hla_jax.checkpoint.source import is_source
from hla_jax.engine.speculation.draft import Draft
from hla_jax.engine.speculation.ngram import NgramDraft
from hla_jax.errors import ConfigError, brief
from hla_jax.families import Fields, Release, block_draft, presets
from hla_jax.families.release import DraftRelease

PRESETS = {"k31-dspark": presets.k31_dspark}
"""Published drafts whose sizes are known without their files."""


class Drafting(NamedTuple):
    """The `draft` and `draft_tokens` of `load`, with a draft model's config read."""

    draft: DraftRelease | Draft
    tokens: int | None = None

    @property
    def release(self) -> DraftRelease | None:
        return self.draft if isinstance(self.draft, DraftRelease) else None

    @property
    def kind(self) -> str:
        if self.release:
            return self.release.family
        return NGRAM if type(self.draft) is NgramDraft else type(self.draft).__name__


@contextlib.contextmanager
def open_draft_config(draft: Any, target: Release) -> Iterator[OpenDraft | None]:
    """Takes what `load` does, a config file, or one of the `PRESETS`. Only a draft model yields a value."""
    name = draft.lstrip("\ufeff").strip().lower().replace("_", "-") if isinstance(draft, str) else None
    if name in PRESETS:
        yield OpenDraft(block_draft.read(Fields(PRESETS[name](), name), target.config), None)
        return
    if name and (near := difflib.get_close_matches(name, PRESETS, 1, 0.7)) and not is_source(draft):
        raise ConfigError(f'there is no draft {brief(draft)}; did you mean "{near[0]}"?')
    with open_draft(None if isinstance(draft, Draft) else draft, target, needs_weights=False) as opened:
        yield opened


def read_drafting(draft: Any, tokens: Any, target: Release) -> Drafting | None:
    """Reads the arguments `draft` and `draft_tokens` of a plan."""
    with open_draft_config(draft, target) as opened:
        return drafting_of(draft, tokens, opened)


def drafting_of(draft: Any, tokens: Any, opened: OpenDraft | None) -> Drafting | None:
    """Joins the arguments `draft` and `draft_tokens` with the draft model that was `opened` for them."""
    if draft is None:
        if tokens is not None:
            raise ConfigError(f'draft_tokens={brief(tokens)} needs a draft, such as draft="{NGRAM}"')
        return None
    if opened:
        return Drafting(opened.release, tokens)
    return Drafting(NgramDraft() if draft_word(draft) == NGRAM else draft, tokens)
