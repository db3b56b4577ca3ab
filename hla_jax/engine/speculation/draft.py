"""The interface between the engine and a draft, which proposes tokens for the model to verify."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from jaxtyping import Array, Shaped


@dataclass(frozen=True)
class DraftSequence:
    """One sequence of the step that has just finished."""

    tokens: Sequence[int]
    """Its prompt, and all that it has generated. This is the engine's own list, so do not change it."""
    count: int
    """How many tokens to propose after those. It is 0 while the prompt is read, or if drafts do not pay."""
    positions: range
    """The positions that the model has read in this step, without the rejected drafts."""
    rows: slice
    """Where those positions are in each array of `DraftStep.values`."""
    state: dict[str, Any]
    """The draft may keep anything here, for as long as the request runs."""
    chunk: Any = field(repr=False)
    """The scheduler's record, for the library's own drafts. It may change between releases."""


@dataclass(frozen=True)
class DraftStep:
    sequences: Sequence[DraftSequence]
    values: Mapping[str, Shaped[Array, "rows ..."]]
    """The model's values at the draft's `hook_points`."""
    runner: Any = field(repr=False)
    shape: Any = field(repr=False)
    """With `runner`, what the library's own drafts need of the engine. Both may change between releases."""


class Draft:
    """Pass an instance of a subclass to `hla_jax.load(source, draft=...)`. It cannot change the output."""

    hook_points: Sequence[str] = ()
    """The points of `LLM.hook_points` that it reads: "final_hidden", or any inside a layer."""
    default_tokens: int = 3
    """The `draft_tokens` that it gets if `load` is not given any."""
    max_tokens: int | None = None
    probe_interval: int = 8
    """While its tokens are rejected, it is asked for one every so many steps, to see if that has ended."""

    def propose(self, step: DraftStep) -> Sequence[Sequence[int]]:
        """Returns at most `count` token ids for each of `step.sequences`. It is called after every step."""
        raise NotImplementedError
