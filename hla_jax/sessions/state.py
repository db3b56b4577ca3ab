"""A session at one moment, and how a request takes it to the next."""

from typing import NamedTuple

from hla_jax.cache.session_cache import SessionCache
from hla_jax.engine.requests import Prefill, Request
from hla_jax.prompts.inputs import PromptReader, Span, Tokens

_EMPTY = Tokens([])


class SessionState(NamedTuple):
    """A session's tokens and cache. The last token is not cached: the next generation needs its logits."""

    context: Tokens = _EMPTY
    cache: SessionCache | None = None

    def followed_by(self, piece: Tokens, prompts: PromptReader) -> Tokens:
        ids, spans = self.context
        prompts.require_length(len(ids) + len(piece.ids))
        return Tokens(ids + piece.ids, [*spans, *(Span(len(ids) + at, each) for at, each in piece.images)])

    def prefill(self, context: Tokens) -> Prefill:
        """Builds the request that computes what the cache lacks of `context`."""
        request = Prefill(Tokens(context.ids[:-1], context.images))
        cached = self.cache.tokens if self.cache and not self.cache.dropped else 0
        request.done = len(request.tokens) == cached
        return request


def state_after(request: Request, context: Tokens, cache: SessionCache | None) -> SessionState:
    ids = max(context.ids, request.tokens, key=len)
    return SessionState(Tokens(ids, context.images), cache)
