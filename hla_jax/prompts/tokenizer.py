"""The tokenizer as users meet it."""

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from hla_jax.errors import PromptError, brief, is_integer
from hla_jax.files import read_json
from hla_jax.prompts import kimi_chat
from hla_jax.prompts.kimi_reply import KimiReply
from hla_jax.prompts.messages import read_messages, read_tools
from hla_jax.prompts.replies import Reply
from hla_jax.prompts.vocabulary import CONFIG_FILE, RANKS_FILE, Vocabulary

Messages = Sequence[Mapping[str, Any]]
Tools = Sequence[Mapping[str, Any]] | None
Thinking = bool | str | None


class Tokenizer:
    """Kimi's vocabulary and chat format."""

    def __init__(self, folder: Path) -> None:
        self._vocabulary = Vocabulary(folder)
        config = read_json(folder / "config.json") if (folder / "config.json").exists() else {}
        lacks_medium = str(config.get("model_type")).lower() == "kimi_k3"
        self._efforts = [effort for effort in kimi_chat.EFFORTS if effort != "medium" or not lacks_medium]

    @staticmethod
    def exists_in(folder: Path) -> bool:
        return os.path.lexists(folder / RANKS_FILE)

    @property
    def vocab_size(self) -> int:
        return self._vocabulary.size

    @property
    def special_ids(self) -> dict[str, int]:
        return dict(self._vocabulary.markers)

    @property
    def stop_ids(self) -> set[int]:
        """The end of a message, and the end of text, with which K3 also ends turns."""
        return {
            i for i in (self._vocabulary.markers.get(kimi_chat.END), self._vocabulary.eos_id) if i is not None
        }

    def encode(self, text: str, *, allow_special: bool = False) -> list[int]:
        """Text that spells a control marker stays text, unless `allow_special`."""
        if not isinstance(text, str):
            raise PromptError(f"text must be a string, not {brief(text)}")
        return self._vocabulary.encode(text, allow_special)

    def decode(self, ids: Iterable[int] | int, *, skip_special: bool = False) -> str:
        given = _as_python(ids)
        tokens = map(_as_python, given) if isinstance(given, Iterable) else [given]
        pieces = []
        for token in tokens:
            if not is_integer(token) or not 0 <= token < self.vocab_size:
                raise PromptError(f"{brief(token)} is not an id in the vocabulary of {self.vocab_size:,}")
            pieces.append(self._vocabulary.token_bytes(token, skip_special))
        return b"".join(pieces).decode(errors="replace")

    def encode_chat(
        self,
        messages: Messages,
        tools: Tools = None,
        thinking: Thinking = None,
        *,
        tool_choice: str | None = None,
        response_format: Mapping[str, Any] | None = None,
    ) -> list[int]:
        """The prompt for the assistant's next turn.

        `thinking` is False, or an effort: "low", "medium", "high" or "max". None and True mean "max".
        """
        if lacking := [name for name in kimi_chat.MARKERS if name not in self._vocabulary.markers]:
            raise PromptError(
                f"{CONFIG_FILE} names no {lacking[0]}, and only Kimi K3's chat format is implemented; "
                "write the prompt out and give generate() its ids, from encode(text, allow_special=True)"
            )
        conversation = read_messages(messages), read_tools(tools, "tools"), self._effort(thinking)
        return kimi_chat.encode_conversation(self._vocabulary, *conversation, tool_choice, response_format)

    def _effort(self, thinking: Thinking) -> str | None:
        if thinking is None or isinstance(thinking, bool):
            return None if thinking is False else "max"
        if (effort := str(thinking).strip().lower()) not in self._efforts:
            raise PromptError(
                f"thinking must be True, False or one of {', '.join(self._efforts)}, not {brief(thinking)}"
            )
        return effort


def _as_python(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value


def plain_reply(tokenizer: Tokenizer | None, stop: Sequence[str]) -> Reply:
    return Reply(tokenizer._vocabulary if tokenizer else None, stop)


def chat_reply(tokenizer: Tokenizer, stop: Sequence[str], thinking: Thinking) -> Reply:
    return KimiReply(tokenizer._vocabulary, stop, thinking=thinking is not False)
