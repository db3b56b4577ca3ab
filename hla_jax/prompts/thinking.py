"""Reads the ways in which callers ask for thinking, and maps an effort to those that a model has."""

from collections.abc import Mapping, Sequence
from typing import Any

from hla_jax.errors import PromptError, brief

EFFORTS = "none", "minimal", "low", "medium", "high", "xhigh", "max"
THINKING_FLAGS = "enable_thinking", "thinking"  # templates' names for the switch
_EFFORT_NAMES = "reasoning_effort", "thinking_effort"


def read_thinking(
    thinking: Any, template_kwargs: Mapping[str, Any]
) -> tuple[bool | str | None, dict[str, Any]]:
    """Returns the switch or the effort, and the other `template_kwargs`. Those come before `thinking`."""
    others = {k: v for k, v in template_kwargs.items() if k not in (*THINKING_FLAGS, *_EFFORT_NAMES)}
    flags, efforts = (
        [_checked(name, template_kwargs[name]) for name in names if template_kwargs.get(name) is not None]
        for names in (THINKING_FLAGS, _EFFORT_NAMES)
    )
    if False in flags:
        return False, others
    wishes = [*efforts, *flags, _checked("thinking", thinking)]
    efforts = [each for each in wishes if isinstance(each, str) and not (flags and each == "none")]
    return [*efforts, *wishes][0], others


def nearest_effort(effort: str, known: Sequence[str]) -> str:
    """Returns the effort among `known` that is nearest to this one, or the higher of two."""
    return min(reversed(known), key=lambda each: abs(EFFORTS.index(each) - EFFORTS.index(effort)))


def _checked(name: str, value: Any) -> bool | str | None:
    if isinstance(value, bool | None):
        return value
    if (effort := str(value).strip().lower()) not in EFFORTS:
        raise PromptError(f"{name} must be True, False or one of {', '.join(EFFORTS)}, not {brief(value)}")
    return effort
