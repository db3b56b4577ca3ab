"""Turns what callers pass as a prompt into checked token ids."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from hla_jax.errors import PromptError, brief, is_integer
from hla_jax.prompts.tokenizer import Tokenizer

Prompt = str | Sequence[int] | np.ndarray

# No token is this long, so longer text can be refused without tokenising it.
_CHARACTERS_PER_TOKEN = 1024


def is_batch(prompt: Any) -> bool:
    if hasattr(prompt, "ndim"):
        return prompt.ndim == 2
    if not isinstance(prompt, list | tuple) or not prompt:
        return False
    return isinstance(prompt[0], Sequence) or getattr(prompt[0], "ndim", 0) > 0


def refuse_images(images: Any) -> None:
    if images is not None and not (isinstance(images, list | tuple) and not images):
        raise PromptError("images are not implemented: hla-jax leaves the vision tower unused")


@dataclass(frozen=True)
class PromptReader:
    tokenizer: Tokenizer | None
    vocab_size: int
    max_positions: int
    context_limit: int
    """The model's limit, or the cache's if that is lower."""

    def require_tokenizer(self, purpose: str) -> Tokenizer:
        if self.tokenizer is None:
            raise PromptError(
                f"{purpose} needs a tokenizer, and this checkpoint has no tiktoken.model; use token ids"
            )
        return self.tokenizer

    def require_length(self, tokens: int) -> None:
        if tokens > self.max_positions:
            raise PromptError(
                f"the prompt has {tokens:,} tokens, past the model's limit of {self.max_positions}"
            )
        if tokens > self.context_limit:
            raise PromptError(
                f"the prompt has {tokens:,} tokens, past the cache's limit of {self.context_limit}; "
                "raise device_tokens"
            )

    def ids(self, prompt: Any, may_be_empty: bool = False) -> list[int]:
        if isinstance(prompt, str):
            tokenizer = self.require_tokenizer("a text prompt")
            if len(prompt) > _CHARACTERS_PER_TOKEN * self.context_limit:
                raise PromptError(
                    f"the prompt has {len(prompt):,} characters, "
                    f"past the limit of {self.context_limit} tokens"
                )
            prompt = tokenizer.encode(prompt)
        elif getattr(prompt, "ndim", None) == 1:
            prompt = prompt.tolist()
        if not isinstance(prompt, Sequence) or isinstance(prompt, bytes | bytearray):
            raise PromptError(f"a prompt is a string or a sequence of token ids, not {brief(prompt)}")
        if not prompt and not may_be_empty:
            raise PromptError("the prompt is empty")
        self.require_length(len(prompt))
        return [
            token
            if type(token) is int and 0 <= token < self.vocab_size
            else self._unusual_id(token, position)
            for position, token in enumerate(prompt)
        ]

    def _unusual_id(self, token: Any, position: int) -> int:
        token = token.item() if getattr(token, "ndim", None) == 0 else token
        if not is_integer(token):
            hint = "; give messages to chat()" if isinstance(token, Mapping) else ""
            raise PromptError(f"{brief(token)}, at position {position}, is not a token id{hint}")
        if not 0 <= token < self.vocab_size:
            raise PromptError(
                f"token id {token}, at position {position}, is outside the vocabulary of {self.vocab_size}"
            )
        return int(token)
