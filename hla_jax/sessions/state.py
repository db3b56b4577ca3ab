"""A session at one moment, and how a request takes it to the next."""

from typing import NamedTuple

from hla_jax.cache.session_cache import SessionCache
from hla_jax.engine.requests import Prefill, Request
from hla_jax.layers.user_hooks import HookSet
from hla_jax.prompts.inputs import PromptReader, Span, Tokens
from hla_jax.sessions.history import History

_EMPTY = Tokens([])


class SessionState(NamedTuple):
    """A session's tokens and cache. The last token is not cached: the next generation needs its logits."""

    context: Tokens = _EMPTY
    cache: SessionCache | None = None
    messages: History = ()  # the conversation that `context` renders, if `Session.chat` made it

    def followed_by(self, piece: Tokens, prompts: PromptReader) -> Tokens:
        ids, spans = self.context
        prompts.require_length(len(ids) + len(piece.ids))
        return Tokens(ids + piece.ids, [*spans, *(Span(len(ids) + at, each) for at, each in piece.images)])

    def under(self, hooks: HookSet) -> "SessionState":
        """Drops a cache that was computed under other hooks."""
        return self if self.cache and self.cache.serves(hooks) else self._replace(cache=None)

    def cache_for(self, context: Tokens) -> SessionCache | None:
        """Returns the session's cache if `context` extends its tokens, with the same images among them.

        Otherwise a request for `context` must start from the prefix cache.
        """
        if not (cache := self.cache) or cache.dropped or len(context.ids) <= cache.tokens:
            return None
        return cache if _head(context, cache.tokens) == _head(self.context, cache.tokens) else None

    def prefill(self, context: Tokens) -> Prefill:
        """Builds the request that computes what the cache lacks of `context`."""
        request = Prefill(Tokens(context.ids[:-1], context.images))
        request.left_out = context.ids[-1:]
        cached = self.cache.tokens if self.cache and not self.cache.dropped else 0
        request.done = len(request.tokens) == cached
        return request


def state_after(request: Request, context: Tokens, cache: SessionCache | None) -> SessionState:
    ids = max(context.ids, request.tokens, key=len)
    return SessionState(Tokens(ids, context.images), cache)


def _head(context: Tokens, tokens: int) -> tuple[list[int], list[tuple[int, bytes]]]:
    """Returns all that the cache of the first `tokens` tokens depends on."""
    images = [(start, picture.digest) for start, picture in context.images if start < tokens]
    return context.ids[:tokens], images
