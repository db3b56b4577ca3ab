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
    dtype: str = "auto"
    activations: str | None = None
    quantize: str | None = None  # a format of `hla quantize`, to which a shape's weights are rounded first
    llama_bench: tuple[str, ...] = ()  # commands of further peers
