"""What `inspect` says of a model's own MTP layer, and of a draft that is named."""

from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp

from hla_jax.analysis.novelty import Novelty
from hla_jax.analysis.subject import CONFIG_ALONE, Subject, draft_subject
from hla_jax.cache.pools import shard_bytes
from hla_jax.checkpoint.drafts import MTP, OpenDraft, mtp_release, require_mtp_tensors
from hla_jax.display import Block, Table
from hla_jax.engine.options import EngineConfig
from hla_jax.errors import CheckpointError, ConfigError
from hla_jax.layers.cache_spec import CacheSpec
from hla_jax.layers.model import page_tokens
from hla_jax.memory import format_bytes
from hla_jax.planning.drafts import drafting_of, open_draft_config
from hla_jax.planning.inventory import abstract_speculation


def own_mtp(target: Subject) -> dict[str, Any] | None:
    """Describes the MTP layer that a model's config declares. Its `problem` is why `load` would refuse it."""
    if not (release := target.reading.release):
        return None
    try:
        layer = mtp_release(release)
    except ConfigError:
        return None
    problem = None
    try:
        with open_draft_config(MTP, release):
            if target.tensors_from != CONFIG_ALONE:
                require_mtp_tensors(layer, target.tensors, target.name)
    except (CheckpointError, ConfigError) as error:
        problem = str(error)
    return _sizes(draft_subject(target, OpenDraft(layer, None))) | {"problem": problem}


def named_draft(draft: Any, target: Subject) -> tuple[dict[str, Any], list[Novelty]]:
    """Describes a draft, and lists its tensors that are new, missing or of another shape."""
    if not (release := target.reading.release):
        raise ConfigError(f"no family reads the config of {target.name}, so its draft cannot be checked")
    with open_draft_config(draft, release) as opened:
        drafting = drafting_of(draft, None, opened)
        subject = opened and draft_subject(target, opened)
    assert drafting
    speculation, page = abstract_speculation(drafting, release.config), EngineConfig.page_size
    page = page_tokens(release.config, page, None)

    def cached(slots: int, pages: int) -> int:
        spec = CacheSpec(slots, pages, page, jnp.bfloat16)
        return shard_bytes(speculation.module.describe_cache(spec)) if speculation.module else 0

    described = {
        "kind": drafting.kind,
        "layers": len(drafting.release.config.layers) if drafting.release else 0,
        "taps": list(speculation.draft.hook_points),
        "draft_tokens": speculation.tokens,
        **_sizes(subject),
        "cache_bytes_per_token": cached(0, 1) // page,
        "state_bytes": cached(1, 0),
    }
    findings = subject.tensor_novelties() if subject else ()
    return described, [each._replace(kind="draft") for each in findings]


def mtp_text(mtp: dict[str, Any], after_figures: bool) -> str:
    if mtp["problem"]:
        return f'Its config declares an MTP layer, which draft="{MTP}" cannot use: {mtp["problem"]}.'
    counted = "leave it out" if mtp["tensors_from"] == CONFIG_ALONE else "include it"
    text = f'It has an MTP layer, which only draft="{MTP}" loads: {_sizes_text(mtp)}.'
    return f"{text} The figures above {counted}." if after_figures else text


def draft_blocks(draft: dict[str, Any]) -> Iterator[Block]:
    rows = [("Drafted tokens, by default", str(draft["draft_tokens"]))]
    rows += [("Reads", ", ".join(draft["taps"]) or "only the tokens")]
    if draft["layers"]:
        rows += [
            ("Layers", str(draft["layers"])),
            ("Weights", f"{_sizes_text(draft)}, by {draft['tensors_from']}"),
        ]
    for title, name in ("Cache of a token", "cache_bytes_per_token"), ("State of a sequence", "state_bytes"):
        rows += [(f"{title}, in bfloat16", format_bytes(draft[name]))] if draft[name] else []
    yield Table(("Draft", draft["kind"]), rows, 2)


def _sizes(draft: Subject | None) -> dict[str, Any]:
    if not draft:
        return {"parameters": 0, "checkpoint_bytes": 0, "tensors": 0, "tensors_from": None}
    counts = {"parameters": draft.parameters, "checkpoint_bytes": draft.bytes, "tensors": len(draft.tensors)}
    return counts | {"tensors_from": draft.tensors_from}


def _sizes_text(sizes: dict[str, Any]) -> str:
    tensors = f"{sizes['tensors']:,} tensors"
    if not (sizes["parameters"] and sizes["checkpoint_bytes"]):
        return tensors
    return f"{sizes['parameters']:,} parameters in {tensors}, {format_bytes(sizes['checkpoint_bytes'])}"
