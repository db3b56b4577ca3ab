"""`/tokenize` and `/detokenize`, in vLLM's shapes."""

import dataclasses
from typing import Annotated, Any, ClassVar

from pydantic import Discriminator, Tag

from hla_jax.errors import PromptError
from hla_jax.prompts.inputs import PromptReader
from hla_jax.server import settings
from hla_jax.server.bodies import ChatBody, Ids
from hla_jax.server.gate import Body
from hla_jax.server.logprobs import token_name
from hla_jax.server.messages import ChatPrompt
from hla_jax.server.prompts import read_chat, refuse_long_text


class Tokenizing(Body):
    # So that a request can be counted just as it will be sent.
    without_effect = frozenset(ChatBody.model_fields.keys() - ChatPrompt.model_fields.keys())
    model: str | None = None
    return_token_strs: bool = False


class TextToTokenize(Tokenizing):
    prompt: str
    add_special_tokens: bool = True


class ChatToTokenize(Tokenizing, ChatPrompt):
    neutral_values: ClassVar = {"add_special_tokens": [False]}
    add_generation_prompt: bool = True


def _kind(given: Any) -> str:
    return "chat" if isinstance(given, dict) and given.get("messages") is not None else "text"


TokenizeBody = Annotated[
    Annotated[TextToTokenize, Tag("text")] | Annotated[ChatToTokenize, Tag("chat")], Discriminator(_kind)
]


class DetokenizeBody(Body):
    model: str | None = None
    tokens: Ids
    skip_special_tokens: bool = False


class TokenizerApi:
    def __init__(self, reader: PromptReader) -> None:
        # More than the context holds, because clients count tokens to learn what they must cut.
        self._context_limit, self._limit = (
            reader.context_limit,
            max(reader.context_limit, settings.MAX_TOKENIZED),
        )
        self._reader = dataclasses.replace(reader, context_limit=self._limit, max_positions=self._limit)

    def tokenize(self, body: TextToTokenize | ChatToTokenize) -> dict[str, Any]:
        """Gives the ids that a completion or a chat with this prompt starts from."""
        tokenizer = self._reader.require_tokenizer("/tokenize")
        if isinstance(body, ChatToTokenize):
            ids = read_chat(self._reader, body, body.add_generation_prompt).tokens.ids
        else:
            refuse_long_text(self._reader, {"prompt": body.prompt})
            ids = (tokenizer.start_ids if body.add_special_tokens else []) + tokenizer.encode(body.prompt)
            self._require_count(len(ids))
        names = [token_name(tokenizer.vocabulary, token) for token in ids] if body.return_token_strs else None
        return {"count": len(ids), "max_model_len": self._context_limit, "tokens": ids, "token_strs": names}

    def detokenize(self, body: DetokenizeBody) -> dict[str, Any]:
        self._require_count(len(body.tokens))
        tokenizer = self._reader.require_tokenizer("/detokenize")
        return {"prompt": tokenizer.decode(body.tokens, skip_special=body.skip_special_tokens)}

    def _require_count(self, tokens: int) -> None:
        if tokens > self._limit:
            raise PromptError(f"the request has {tokens:,} tokens, past the limit of {self._limit:,}")
