"""Reads the `draft` of a plan or an inspection, neither of which needs its weights."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from hla_jax.checkpoint.drafts import NGRAM, OpenDraft, draft_word, open_draft
from hla_jax.engine.speculation.draft import Draft
from hla_jax.engine.speculation.ngram import NgramDraft
from hla_jax.errors import ConfigError, brief
from hla_jax.families import Fields, Release, block_draft, presets
from hla_jax.families.release import DraftRelease

PRESETS = {"k31-dspark": presets.k31_dspark}
"""Published drafts whose sizes are known without their files."""
_KEYS_OF_DRAFTS = "speculators_model_type", "dflash_config", "target_layer_ids"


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
    """Takes what `load` does, a config file, or one of the `PRESETS`. Yields None but for a draft model."""
    name = draft.lstrip("\ufeff").strip().lower().replace("_", "-") if isinstance(draft, str) else None
    if name in PRESETS:
        yield OpenDraft(block_draft.read(Fields(PRESETS[name](), name), target.config), None)
        return
    with open_draft(None if isinstance(draft, Draft) else draft, target, needs_weights=False) as opened:
        yield opened


def read_drafting(draft: Any, tokens: Any, target: Release) -> Drafting | None:
    with open_draft_config(draft, target) as opened:
        return drafting_of(draft, tokens, opened)


def drafting_of(draft: Any, tokens: Any, opened: OpenDraft | None) -> Drafting | None:
    if draft is None:
        if tokens is not None:
            raise ConfigError(f'draft_tokens={brief(tokens)} needs a draft, such as draft="{NGRAM}"')
        return None
    return Drafting(opened.release if opened else NgramDraft() if draft_word(draft) else draft, tokens)


def refuse_lone_draft(config: Mapping[str, Any], source: Any, command: str) -> None:
    """Refuses a draft model's config in the place of a model's, since it has no meaning by itself."""
    if any(key in Fields(config, str(source)) for key in _KEYS_OF_DRAFTS):
        raise ConfigError(
            f"{source} is a draft model, which works only with its target. "
            f"Name the target, and give this as its draft: hla {command} TARGET --draft {source}"
        )
