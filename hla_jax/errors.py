"""Errors that the caller can fix. Each message names the cause."""

import numbers
from typing import Any


class HlaError(Exception):
    """The base class of the library's errors."""


class ConfigError(HlaError, ValueError):
    """A model's config or a caller's option is invalid, or is not implemented."""


class CheckpointError(HlaError):
    """A checkpoint's files are absent or damaged, or do not match its config."""


class PromptError(HlaError, ValueError):
    """A prompt or a conversation cannot be given to this model."""


class CapacityError(HlaError):
    """The work does not fit in the available memory."""


class BusyError(CapacityError):
    """Too many requests are waiting. A later call may succeed."""


class DeadlineError(HlaError, TimeoutError):
    """A request was not finished within its `timeout`."""


class NonFiniteError(HlaError):
    """The model computed NaN or infinity."""


class DistributedError(HlaError):
    """Work that several processes share has failed, as when one of them stops."""


def is_integer(value: Any) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def is_number(value: Any) -> bool:
    """Whether the value is a real number within float32's range."""
    return isinstance(value, numbers.Real) and not isinstance(value, bool) and abs(value) <= 3e38  # type: ignore[operator]


def require_integer(name: str, value: Any, least: int, most: int = 2**31 - 1) -> None:
    if not is_integer(value) or not least <= value <= most:
        raise ConfigError(f"{name} must be a whole number from {least} to {most:,}, not {brief(value)}")


def require_share(name: str, value: Any) -> None:
    if not (is_number(value) and 0 <= value <= 1):
        raise ConfigError(f"{name} must be from 0 to 1, not {brief(value)}")


def require_above(name: str, value: Any, bound: float) -> None:
    if not (is_number(value) and value > bound):
        raise ConfigError(f"{name} must be above {bound:g}, not {brief(value)}")


def brief(value: Any, limit: int = 120) -> str:
    """Returns a value's repr, truncated for an error message."""
    text = repr(value)
    return text if len(text) <= limit else text[: limit - 3] + "..."


def failure_text(error: Exception) -> str:
    """Formats an error on one line, since compilers and plugins print whole programs."""
    return " ".join(f"{type(error).__name__}: {error}".split())


def without_surrogates(text: str) -> str:
    """Replaces each half of a UTF-16 pair that lacks its other half, which UTF-8 cannot hold, with U+FFFD."""
    return text if text.isascii() else text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
