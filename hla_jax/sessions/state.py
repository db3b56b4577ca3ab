"""A session at one moment, and how a request takes it to the next."""

from typing import NamedTuple

from hla_jax.cache.session_cache import SessionCache
from hla_jax.engine.requests import Reading, Request
from hla_jax.prompts.inputs import PromptReader, Span, Tokens

_EMPTY = Tokens([])


class State(NamedTuple):
    """The last token is never computed, since the next generation needs its logits."""

    context: Tokens = _EMPTY
    kept: SessionCache | None = None

    def followed_by(self, piece: Tokens, prompts: PromptReader) -> Tokens:
        ids, spans = self.context
        prompts.require_length(len(ids) + len(piece.ids))
        return Tokens(ids + piece.ids, [*spans, *(Span(len(ids) + at, each) for at, each in piece.images)])

    def reading(self, context: Tokens) -> Reading:
        """Computes what it lacks of `context`."""
        request = Reading(Tokens(context.ids[:-1], context.images))
        request.done = len(request.tokens) == (self.kept.tokens if self.kept and not self.kept.dropped else 0)
        return request


def after(request: Request, context: Tokens) -> State:
    ids = max(context.ids, request.tokens, key=len)
    return State(Tokens(ids, context.images), request.kept or request.origin)
