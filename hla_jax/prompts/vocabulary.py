"""The base class of vocabularies."""

import abc
import functools
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from hla_jax.errors import CheckpointError, PromptError, brief
from hla_jax.files import read_optional_json

CONFIG_FILE = "tokenizer_config.json"


class Marker(str):
    """A piece of a prompt that is a control token. A plain string with the same letters is text."""


class Vocabulary(abc.ABC):
    size: int
    markers: dict[str, int]
    start_ids: tuple[int, ...] = ()  # what the model expects before a text, such as BOS
    adds_space = False  # encoding puts a space before a text, and decoding drops it

    def __init__(self, folder: Path) -> None:
        self.config: dict[str, Any] = {}
        for name in ("special_tokens_map.json", CONFIG_FILE):
            self.config |= read_optional_json(folder / name)

    @abc.abstractmethod
    def encode(self, pieces: Iterable[str], continues: bool = False) -> list[int]:
        """Only a `Marker` becomes a control token. Text that `continues` another gains no space."""

    @abc.abstractmethod
    def token_bytes(self, token: int, skip_special: bool) -> bytes: ...

    def encode_after(self, previous: int, pieces: Sequence[str]) -> list[int]:
        """Tokenises what follows the token `previous`, with the spaces that it has in the whole text."""
        if name := self.marker_names.get(previous):
            return self.encode([Marker(name), *pieces])[1:]
        return self.encode(pieces, continues=True)

    @functools.cached_property
    def marker_names(self) -> dict[int, str]:
        return {number: name for name, number in self.markers.items()}

    @property
    def named_tokens(self) -> dict[str, str]:
        """The tokens that the config names, such as `eos_token`."""
        named = {}
        for key, value in self.config.items():
            text = value.get("content") if isinstance(value, dict) else value
            if key.endswith("_token") and isinstance(text, str):
                named[key] = text
        return named

    def marker_id(self, name: str) -> int:
        if name not in self.markers:
            raise PromptError(f"this prompt needs the token {name}, and the checkpoint's tokenizer has none")
        return self.markers[name]

    def with_markers(self, text: str) -> list[str]:
        """Splits `text` into pieces, making a `Marker` of everything that spells one."""
        pieces = self._any_marker.split(text)
        return [Marker(piece) if index % 2 else piece for index, piece in enumerate(pieces) if piece]

    @functools.cached_property
    def _any_marker(self) -> re.Pattern[str]:
        longest_first = sorted(self.markers, key=len, reverse=True)
        return re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")


def added_tokens(config: dict[str, Any], path: Path, first_id: int = 0) -> dict[int, dict[str, Any]]:
    entries = config.get("added_tokens_decoder") or {}
    if not isinstance(entries, dict):
        raise CheckpointError(f"{path}: added_tokens_decoder must be an object")
    return {checked_id(key, token, path, first_id): token for key, token in entries.items()}


def checked_id(key: str, token: Any, path: Path, first_id: int = 0) -> int:
    named = isinstance(token, dict) and isinstance(token.get("content"), str) and token["content"]
    if not (named and key.isdecimal() and first_id <= int(key) < 2**31):
        raise CheckpointError(
            f"{path}: added token {brief(key)} needs a content, and an id from {first_id} up"
        )
    return int(key)
