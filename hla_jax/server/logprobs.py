"""Log-probabilities in OpenAI's completion and chat formats."""

import codecs
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from hla_jax.engine.requests import Generation, ScoredGeneration
from hla_jax.prompts.vocabulary import Vocabulary


class Scored(NamedTuple):
    token: int
    logprob: float | None
    top: dict[int, float]


def scored_prompt(request: Generation) -> Iterator[Scored]:
    if isinstance(request, ScoredGeneration):
        yield Scored(request.tokens[0], None, {})
        for token, score in zip(request.tokens[1:], request.prompt_scores, strict=False):
            yield Scored(token, *score)


def scored_reply(request: Generation, tokens: range) -> Iterator[Scored]:
    for nth in tokens:
        top = request.top_logprobs[nth] if request.options.alternatives else {}
        yield Scored(request.tokens[request.prompt_tokens + nth], request.logprobs[nth], top)


def token_name(vocabulary: Vocabulary | None, token: int) -> str:
    data = vocabulary.token_bytes(token, False) if vocabulary else b""
    try:
        return data.decode() or f"token_id:{token}"
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


class LogprobFormatter:
    """Formats the log-probabilities of one choice, whose tokens must come in order."""

    def __init__(self, vocabulary: Vocabulary | None) -> None:
        self._vocabulary, self._offset = vocabulary, 0
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def for_completion(self, scores: Sequence[Scored]) -> dict[str, Any]:
        return {
            "tokens": [self._name(each.token) for each in scores],
            "token_logprobs": [each.logprob for each in scores],
            "top_logprobs": [None if each.logprob is None else self._by_name(each) for each in scores],
            "text_offset": [self._advance(each.token) for each in scores],
        }

    def for_chat(self, scores: Sequence[Scored]) -> dict[str, Any]:
        def entry(token: int, logprob: float | None) -> dict[str, Any]:
            return {"token": self._name(token), "logprob": logprob, "bytes": list(self._bytes(token))}

        content = [
            entry(token, logprob) | {"top_logprobs": [entry(*pair) for pair in top.items()]}
            for token, logprob, top in scores
        ]
        return {"content": content}

    def _by_name(self, score: Scored) -> dict[str, float | None]:
        """The top tokens and the chosen one, by text. If two have the same text, the likelier is kept."""
        named: dict[str, float | None] = {}
        for token, logprob in (*score.top.items(), (score.token, score.logprob)):
            named.setdefault(self._name(token), logprob)
        return named

    def _bytes(self, token: int, skip_special: bool = False) -> bytes:
        return self._vocabulary.token_bytes(token, skip_special) if self._vocabulary else b""

    def _name(self, token: int) -> str:
        return token_name(self._vocabulary, token)

    def _advance(self, token: int) -> int:
        offset = self._offset
        self._offset += len(self._decoder.decode(self._bytes(token, skip_special=True)))
        return offset
