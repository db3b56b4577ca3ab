"""Options shared by all benchmarks."""

from collections.abc import Callable
from dataclasses import dataclass

Say = Callable[[str], None]  # a progress callback


@dataclass(frozen=True)
class Settings:
    prompt_tokens: int | None = None  # None for each benchmark's default
    decode_tokens: int = 64
    rounds: int = 3
    backend: str = "auto"
    peers: bool = True
