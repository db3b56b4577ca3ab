"""Kimi's byte-level BPE vocabulary, from tiktoken.model and tokenizer_config.json."""

import base64
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import tiktoken

from hla_jax.errors import CheckpointError, brief
from hla_jax.files import read_text
from hla_jax.prompts.vocabulary import CONFIG_FILE, Marker, Vocabulary, added_tokens

RANKS_FILE = "tiktoken.model"
RESERVED_IDS = 256

_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
_WORDS = (
    r"[\p{Han}]+",
    f"{_LEAD}{_UPPER}*{_LOWER}+{_CONTRACTION}",
    f"{_LEAD}{_UPPER}+{_LOWER}*{_CONTRACTION}",
    r"\p{N}{1,3}",
    r" ?[^\s\p{L}\p{N}]+[\r\n]*",
    r"\s*[\r\n]+",
    r"\s+(?!\S)",
    r"\s+",
)
# Moonshot's tokenizer cuts text at these lengths, in characters, and its ids depend on the cuts.
_LONGEST_PIECE, _LONGEST_RUN = 400_000, 25_000
_LONG_RUN = re.compile(rf"(?<!\s)\s{{{_LONGEST_RUN + 1},}}|(?<!\S)\S{{{_LONGEST_RUN + 1},}}")


class TiktokenVocabulary(Vocabulary):
    def __init__(self, folder: Path) -> None:
        ranks = _read_ranks(folder / RANKS_FILE)
        super().__init__(folder)
        added = _added_tokens(self.config, folder / CONFIG_FILE, len(ranks))
        ids = sorted({*range(len(ranks), len(ranks) + RESERVED_IDS), *added})
        self._names = {i: added[i]["content"] if i in added else f"<|reserved_token_{i}|>" for i in ids}
        self._ordinary = len(ranks)
        self._shown = {i for i, token in added.items() if not token.get("special", True)}
        self.size = ids[-1] + 1
        self.markers = {name: i for i, name in self._names.items()}
        pattern = "|".join(_WORDS)
        self._bpe = tiktoken.Encoding("kimi", pat_str=pattern, mergeable_ranks=ranks, special_tokens={})

    def encode(self, pieces: Iterable[str], continues: bool = False) -> list[int]:
        """Tokenises each piece separately."""
        ids = []
        for piece in pieces:
            if isinstance(piece, Marker):
                ids.append(self.marker_id(piece))
            else:
                ids += (number for cut in _cuts(piece) for number in self._bpe.encode_ordinary(cut))
        return ids

    def token_bytes(self, token: int, skip_special: bool) -> bytes:
        if token < self._ordinary:
            return self._bpe.decode_single_token_bytes(token)
        if token >= self.size or (skip_special and token not in self._shown):
            return b""
        return self._names.get(token, f"<|reserved_token_{token}|>").encode()


def _cuts(text: str) -> Iterator[str]:
    for offset in range(0, len(text), _LONGEST_PIECE):
        piece, start = text[offset : offset + _LONGEST_PIECE], 0
        for run in _LONG_RUN.finditer(piece):
            for cut in range(run.start() + _LONGEST_RUN, run.end(), _LONGEST_RUN):
                yield piece[start:cut]
                start = cut
        yield piece[start:]


def _read_ranks(path: Path) -> dict[bytes, int]:
    ranks = {}
    for number, line in enumerate(read_text(path).split("\n"), 1):
        if line.strip():
            try:
                token, rank = line.split()
                ranks[base64.b64decode(token, validate=True)] = int(rank)
            except ValueError:
                raise CheckpointError(
                    f"{path}, line {number}: {brief(line)} is not base64 and a rank"
                ) from None
    if sorted(ranks.values()) != list(range(len(ranks))):
        raise CheckpointError(f"{path} is damaged: its ranks do not run from 0 to {len(ranks) - 1}")
    if lacking := [byte for byte in range(256) if bytes([byte]) not in ranks]:
        raise CheckpointError(f"{path} is damaged: it has no token for byte {lacking[0]}")
    return ranks


def _added_tokens(config: dict[str, Any], path: Path, first_id: int) -> dict[int, dict[str, Any]]:
    added = added_tokens(config, path, first_id)
    # Otherwise a file cut at the end of a line would pass, and give other ids for the same text.
    if added and min(added) > first_id and max(added) >= first_id + RESERVED_IDS:
        raise CheckpointError(
            f"{path.with_name(RANKS_FILE)} is cut short: it has {first_id:,} tokens, "
            f"and the special ids in {path.name} start at {min(added):,}"
        )
    return added
