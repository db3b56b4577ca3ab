"""What every benchmark is told."""

from collections.abc import Callable
from dataclasses import dataclass

Say = Callable[[str], None]
"""Reports progress."""


@dataclass(frozen=True)
class Settings:
    prompt_tokens: int | None = None
    """By default, each benchmark's own."""
    decode_tokens: int = 64
    rounds: int = 3
    backend: str = "auto"
    peers: bool = True
