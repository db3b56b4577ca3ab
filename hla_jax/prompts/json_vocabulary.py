"""A vocabulary from tokenizer.json, through the `tokenizers` library.

That library turns any text which spells an added token into that token. So it is given the control
tokens under secret names, which no text spells.
"""

import functools
import json
import re
import secrets
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import tokenizers

from hla_jax.errors import CheckpointError, PromptError, without_surrogates
from hla_jax.files import read_json
from hla_jax.prompts.vocabulary import CONFIG_FILE, Marker, Vocabulary, added_tokens, checked_id

JSON_FILE = "tokenizer.json"

# Tokens such as <think> steer a model too, though they are not flagged as special.
_MARKUP = re.compile(r"<.+>|\[.+\]")
_ONE_BYTE = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_TEXT_STEPS = "normalizer", "pre_tokenizer"
_AT_START = {"prepend_scheme": "never", "add_prefix_space": False, "strip_left": False, "prepend": ""}
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
# Byte-level vocabularies spell printable bytes as themselves, and the others from U+0100 on.
_UNPRINTABLE = [byte for byte in range(256) if not chr(byte).isprintable() or byte == 32]
_BYTE_OF_LETTER = {256 + nth: byte for nth, byte in enumerate(_UNPRINTABLE)}


class JsonVocabulary(Vocabulary):
    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        path = folder / JSON_FILE
        definition, self._secret = read_json(path), secrets.token_hex(12)
        configured = added_tokens(self.config, folder / CONFIG_FILE)
        try:
            listed = definition.get("added_tokens") or []
            self._added = {checked_id(str(token.get("id")), token, path): token for token in listed}
            self._find_markers(configured, _ids_by_text(definition["model"]))
            self._library = tokenizers.Tokenizer.from_str(json.dumps(self._with_secret_names(definition)))
        except CheckpointError:
            raise
        except Exception as cause:  # the library raises nothing narrower
            raise CheckpointError(f"{path} does not describe a tokenizer: {cause!r}") from None
        self.size = max(self._library.get_vocab().values(), default=-1) + 1
        self._is_byte_level = '"ByteLevel"' in json.dumps(definition.get("decoder"))
        steps = [definition.get(name) for name in _TEXT_STEPS]
        self._edits_start = steps != _for_continuation(steps)
        self._byte_fallback = bool(definition["model"].get("byte_fallback"))
        probe = self._probe()
        self._anchor = probe.ids[probe.special_tokens_mask.index(0)] if 0 in probe.special_tokens_mask else 0
        self.start_ids = tuple(probe.ids[: [*probe.special_tokens_mask, 0].index(0)])
        first = self._library.decode([self._anchor]).encode()
        self.adds_space = self.token_bytes(self._anchor, skip_special=False) == b" " + first

    def _probe(self) -> tokenizers.Encoding:
        try:
            return self._library.encode("a")
        except Exception:  # a vocabulary of a few words, with no token for the unknown
            return self._library.encode("")

    def _find_markers(self, configured: dict[int, dict[str, Any]], plain: dict[str, int]) -> None:
        """The config may add tokens, change their flags, or make a plain token its `eos_token`."""
        known = {token["content"]: number for number, token in self._added.items()}
        named = set(self.named_tokens.values()) & plain.keys() - known.keys()
        self._added |= {
            plain[name]: {"content": name, "special": True} for name in named if _MARKUP.search(name)
        }
        self._added |= {
            number: token
            for number, token in configured.items()
            if known.get(token["content"], number) == number
        }
        self.markers = {}
        for number, token in self._added.items():
            text = token["content"]
            # A word of the language, such as a "!" that serves as padding, must stay usable in text.
            is_special = token.get("special") and (text not in plain or _MARKUP.search(text))
            if is_special or _MARKUP.fullmatch(text):
                self.markers[text] = number
                # If either flag made the library skip a marker, its secret name would become text.
                self._added[number] = token | {"normalized": False, "single_word": False}
            else:
                self._added[number] = token | {"special": False}

    def _secret_name(self, number: int) -> str:
        return f"~{self._secret}x{number}~"

    def _alias(self, name: str) -> str:
        return self._secret_name(self.markers[name]) if name in self.markers else name

    def _with_secret_names(self, definition: dict[str, Any]) -> dict[str, Any]:
        """Gives markers their secret names. Added tokens also join `vocab`, or the library renumbers them."""
        model, ids = dict(definition["model"]), _ids_by_text(definition["model"])
        texts = {number: text for text, number in ids.items()}
        texts |= {
            number: self._alias(token["content"])
            for number, token in self._added.items()
            if number not in texts or token["content"] in self.markers
        }
        if isinstance(model["vocab"], dict):
            model["vocab"] = {text: number for number, text in texts.items()}
        else:
            scores = dict(enumerate(score for _, score in model["vocab"]))
            numbers = range(min(max(texts), 2 * len(texts)) + 1)
            model["vocab"] = [(texts.get(n, self._secret_name(n)), scores.get(n, 0.0)) for n in numbers]
        if hidden := ids.keys() - _ids_by_text(model).keys():
            pairs = (each.split(" ") if isinstance(each, str) else each for each in model.get("merges", ()))
            model["merges"] = [pair for pair in pairs if hidden.isdisjoint([*pair, "".join(pair)])]
        model |= {"dropout": None, "unk_token": model.get("unk_token") and self._alias(model["unk_token"])}
        added = [
            {
                "id": number,
                "content": self._alias(token["content"]),
                **{flag: bool(token.get(flag)) for flag in _FLAGS},
            }
            for number, token in sorted(self._added.items())
        ]
        return definition | {"model": model, "added_tokens": added, "truncation": None, "padding": None}

    @functools.cached_property
    def _without_leading_space(self) -> tokenizers.Tokenizer:
        if not self._edits_start:
            return self._library
        definition = json.loads(self._library.to_str())
        steps = {name: _for_continuation(definition.get(name)) for name in _TEXT_STEPS}
        return tokenizers.Tokenizer.from_str(json.dumps(definition | steps))

    def encode(self, pieces: Iterable[str], continues: bool = False) -> list[int]:
        pieces = list(pieces)
        first_marker = next((at for at, each in enumerate(pieces) if isinstance(each, Marker)), len(pieces))
        if not (continues and first_marker):
            return self._encode(self._library, pieces)
        first = self._encode(self._without_leading_space, pieces[:first_marker])
        return first + self._encode(self._library, pieces[first_marker:])

    def _encode(self, library: tokenizers.Tokenizer, pieces: list[str]) -> list[int]:
        # Encoded as one text, since a piece's tokens can depend on what precedes it.
        named = [
            self._secret_name(self.marker_id(piece)) if isinstance(piece, Marker) else piece
            for piece in pieces
        ]
        try:  # as a batch, since only then does the library let other threads run
            return library.encode_batch_fast([without_surrogates("".join(named))], add_special_tokens=False)[
                0
            ].ids
        except Exception as cause:
            raise PromptError(f"the tokenizer cannot encode this text: {cause}") from None

    def token_bytes(self, token: int, skip_special: bool) -> bytes:
        if added := self._added.get(token):
            return b"" if skip_special and added.get("special") else added["content"].encode()
        if (text := self._library.id_to_token(token)) is None:  # a model's vocabulary is often padded
            return b""
        if self._is_byte_level:
            return text.translate(_BYTE_OF_LETTER).encode("latin-1", "replace")
        if self._byte_fallback and (byte := _ONE_BYTE.fullmatch(text)):
            return bytes.fromhex(byte[1])
        # Decoded after another token, since decoders treat the first one differently.
        both = self._library.decode([self._anchor, token])
        return both.removeprefix(self._library.decode([self._anchor])).encode()


def _for_continuation(step: Any) -> Any:
    """Returns a normaliser or a pre-tokeniser that neither adds nor strips a space at the start of a text."""
    if isinstance(step, dict):
        return {key: _AT_START.get(key, _for_continuation(value)) for key, value in step.items()}
    return list(map(_for_continuation, step)) if isinstance(step, list) else step


def _ids_by_text(model: dict[str, Any]) -> dict[str, int]:
    vocab = model["vocab"]
    return vocab if isinstance(vocab, dict) else {text: number for number, (text, _) in enumerate(vocab)}
