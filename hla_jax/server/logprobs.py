"""Log-probabilities in OpenAI's completion and chat formats."""

import bisect
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from hla_jax.engine.requests import Generation, ScoredGeneration
from hla_jax.prompts.vocabulary import Vocabulary
from hla_jax.server.offsets import Echo, Offsets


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


def token_name(vocabulary: Vocabulary | None, token: int, start: int = 0) -> str:
    """Returns a token's text from byte `start` on, or else its bytes or its id."""
    data = _bytes(vocabulary, token)
    try:
        return data[start:].decode() if data else f"token_id:{token}"
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data[start:])


def chat_logprobs(vocabulary: Vocabulary | None, scores: Iterable[Scored]) -> dict[str, Any]:
    def entry(token: int, logprob: float | None) -> dict[str, Any]:
        name, data = token_name(vocabulary, token), _bytes(vocabulary, token)
        return {"token": name, "logprob": logprob, "bytes": list(data)}

    content = [
        entry(token, logprob) | {"top_logprobs": [entry(*pair) for pair in top.items()]}
        for token, logprob, top in scores
    ]
    return {"content": content}


class _Placed(NamedTuple):
    offset: int
    name: str
    score: Scored


class CompletionLogprobs:
    """Formats the log-probabilities of one choice, whose tokens and text must come in order."""

    def __init__(self, vocabulary: Vocabulary | None, echo: Echo, prompt: Iterable[Scored]) -> None:
        self._vocabulary, self._length, self._offsets = vocabulary, len(echo.text), Offsets(len(echo.text))
        self._held = [
            _Placed(offset, token_name(vocabulary, score.token, position == echo.trimmed), score)
            for position, (offset, score) in enumerate(zip(echo.offsets, prompt, strict=False))
        ]

    def add(self, scores: Iterable[Scored], text: str, is_last: bool) -> dict[str, Any]:
        """Takes more of the reply. A token past the text so far waits, since a stop string may cut it off."""
        for score in scores:
            offset = self._offsets.add(_bytes(self._vocabulary, score.token, skip_special=True))
            self._held.append(_Placed(offset, token_name(self._vocabulary, score.token), score))
        self._length += len(text)
        reached = bisect.bisect_right(self._held, self._length, key=lambda each: each.offset)
        count = len(self._held) if is_last else reached
        ready, self._held = self._held[:count], self._held[count:]
        return {
            "tokens": [each.name for each in ready],
            "token_logprobs": [each.score.logprob for each in ready],
            "top_logprobs": [None if each.score.logprob is None else self._by_name(each) for each in ready],
            "text_offset": [min(each.offset, self._length) for each in ready],
        }

    def _by_name(self, placed: _Placed) -> dict[str, float | None]:
        """The top tokens and the chosen one, by text. If two have the same text, the likelier is kept."""
        chosen = placed.score
        named: dict[str, float | None] = {}
        for token, logprob in (*chosen.top.items(), (chosen.token, chosen.logprob)):
            name = placed.name if token == chosen.token else token_name(self._vocabulary, token)
            named.setdefault(name, logprob)
        return named


def _bytes(vocabulary: Vocabulary | None, token: int, skip_special: bool = False) -> bytes:
    return vocabulary.token_bytes(token, skip_special) if vocabulary else b""
