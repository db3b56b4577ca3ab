"""The public `Tokenizer`."""

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from hla_jax.errors import CheckpointError, PromptError, brief, is_integer
from hla_jax.files import read_optional_json
from hla_jax.prompts import kimi_chat
from hla_jax.prompts.chat_format import ChatFormat
from hla_jax.prompts.json_vocabulary import JSON_FILE, JsonVocabulary
from hla_jax.prompts.kimi_format import KimiChat
from hla_jax.prompts.messages import read_conversation
from hla_jax.prompts.pictures import outline
from hla_jax.prompts.template_chat import TEMPLATE_FILE, TemplateChat, find_templates
from hla_jax.prompts.tiktoken_vocabulary import RANKS_FILE, TiktokenVocabulary
from hla_jax.prompts.vocabulary import CONFIG_FILE, Vocabulary

Messages = Sequence[Mapping[str, Any]]
Tools = Sequence[Mapping[str, Any]] | None
Thinking = bool | str | None
FILES = f"{JSON_FILE} or {RANKS_FILE}"
TOKENIZER_FILES = (
    *(CONFIG_FILE, "special_tokens_map.json", JSON_FILE, RANKS_FILE),
    *(TEMPLATE_FILE, "chat_template.json", "additional_chat_templates/tool_use.jinja"),
)


class Tokenizer:
    """A checkpoint's vocabulary and chat format."""

    def __init__(self, folder: Path) -> None:
        if not self.exists_in(folder):
            raise CheckpointError(f"{folder} has no {FILES}")
        kind = TiktokenVocabulary if os.path.lexists(folder / RANKS_FILE) else JsonVocabulary
        self.vocabulary: Vocabulary = kind(folder)
        paths = {name: folder / name for name in TOKENIZER_FILES}
        self.files = {name: path.read_bytes() for name, path in paths.items() if path.is_file()}
        """What it was read from, which a model from `create` saves. It may change between releases."""
        config = read_optional_json(folder / "config.json")
        self._id_limit = max(self.vocab_size, _model_vocab_size(config))
        self.chat: ChatFormat | None = None
        if set(kimi_chat.MARKERS) <= self.vocabulary.markers.keys():
            self.chat = KimiChat(self.vocabulary, str(config.get("model_type")))
        elif (found := find_templates(folder, self.vocabulary.config))[1] is not None:
            self.chat = TemplateChat(self.vocabulary, *found)

    @staticmethod
    def exists_in(folder: Path) -> bool:
        return any(os.path.lexists(folder / name) for name in (RANKS_FILE, JSON_FILE))

    @property
    def vocab_size(self) -> int:
        return self.vocabulary.size

    @property
    def special_ids(self) -> dict[str, int]:
        return dict(self.vocabulary.markers)

    @property
    def start_ids(self) -> list[int]:
        """The ids that the model's calls put before a text prompt, such as BOS. `encode` adds nothing."""
        return list(self.vocabulary.start_ids)

    @property
    def stop_ids(self) -> set[int]:
        """The EOS token's id, and that of the end of a message in Kimi K3's format."""
        names = kimi_chat.END, self.vocabulary.named_tokens.get("eos_token")
        return {number for name, number in self.vocabulary.markers.items() if name in names}

    def encode(self, text: str, *, allow_special: bool = False) -> list[int]:
        """Tokenises text. Text that spells a control token stays text, unless `allow_special`."""
        if not isinstance(text, str):
            raise PromptError(f"text must be a string, not {brief(text)}")
        return self.vocabulary.encode(self.vocabulary.with_markers(text) if allow_special else [text])

    def decode(self, ids: Iterable[int] | int, *, skip_special: bool = False) -> str:
        """Returns the text of these ids. One in the padding of the model's vocabulary has none."""
        given = _as_python(ids)
        tokens = map(_as_python, given) if isinstance(given, Iterable) else [given]
        pieces = []
        for token in tokens:
            if not is_integer(token) or not 0 <= token < self._id_limit:
                raise PromptError(f"{brief(token)} is not an id in the vocabulary of {self._id_limit:,}")
            pieces.append(self.vocabulary.token_bytes(token, skip_special))
        return b"".join(pieces).decode(errors="replace").removeprefix(" " * self.vocabulary.adds_space)

    def encode_chat(
        self,
        messages: Messages,
        tools: Tools = None,
        thinking: Thinking = None,
        *,
        images: Sequence[Any] = (),
        tool_choice: str | Mapping[str, Any] | None = None,
        response_format: Mapping[str, Any] | type | None = None,
        template_kwargs: Mapping[str, Any] | None = None,
        add_generation_prompt: bool = True,
    ) -> list[int]:
        """Returns the prompt for the assistant's next turn, with one placeholder id for each image.

        `thinking` is True, False, or an effort from "none" to "max", of which the model gets the nearest
        that it has. None leaves the default. `template_kwargs` are further variables for a Jinja template.
        `images` fill the image parts that have no source, or else go at the start of the last user message.
        """
        conversation = read_conversation(
            *(messages, tools, thinking, images, outline),
            tool_choice=tool_choice,
            response_format=response_format,
            template_kwargs=template_kwargs,
            add_generation_prompt=add_generation_prompt,
        )
        return chat_format(self).encode(conversation)


def _model_vocab_size(config: Mapping[str, Any]) -> int:
    sections = [config, *(value for value in config.values() if isinstance(value, Mapping))]
    return max(size if isinstance(size := each.get("vocab_size"), int) else 0 for each in sections)


def _as_python(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value


def chat_format(tokenizer: Tokenizer) -> ChatFormat:
    if tokenizer.chat is None:
        raise PromptError(
            f"this checkpoint has no chat format: there is no {TEMPLATE_FILE}, and {CONFIG_FILE} has neither "
            f"a chat_template nor Kimi K3's {kimi_chat.OPEN}. Use generate(); markers can be written with "
            "encode(text, allow_special=True)"
        )
    return tokenizer.chat
