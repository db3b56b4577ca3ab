"""A loaded model, as users meet it."""

import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Collection, Generator, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from hla_jax import memory
from hla_jax.completion import Completion, Stream, completion_of
from hla_jax.engine.engine import Engine, Stats
from hla_jax.engine.options import Sampling
from hla_jax.engine.requests import Generation, Logits, Request, Scoring
from hla_jax.engine.tracing import Trace, Tracing, trace_bytes
from hla_jax.errors import ConfigError, PromptError
from hla_jax.layers.model import Model
from hla_jax.prompts.inputs import Prompt, PromptReader, is_batch, refuse_images
from hla_jax.prompts.messages import is_list
from hla_jax.prompts.replies import Delta, Reply
from hla_jax.prompts.tokenizer import Messages, Thinking, Tokenizer, Tools, chat_reply, plain_reply

OPERATORS = ("kda", "select", "attention", "matmul", "residual")
_OPTIONS = tuple(field.name for field in dataclasses.fields(Sampling))

AnyRequest = TypeVar("AnyRequest", bound=Request)
Piece = TypeVar("Piece")


class LLM:
    """Made by `hla_jax.load`. A prompt is a string or token ids; a list of prompts gives a list."""

    def __init__(
        self,
        family: str,
        model: Model,
        tokenizer: Tokenizer | None,
        engine: Engine,
        stop_ids: Collection[int],
    ) -> None:
        self.family = family
        self._model, self._engine, self._stop_ids = model, engine, stop_ids
        config = model.config
        self._prompts = PromptReader(tokenizer, config.vocab_size, config.max_positions, engine.context_limit)

    def __repr__(self) -> str:
        return (
            f"LLM({self.family}, {len(self.model.layers)} layers, {self.model.dtype}, {self.model.backend})"
        )

    @property
    def model(self) -> Model:
        """The NNX module. New values in its weights also take effect here."""
        return self._model

    @property
    def tokenizer(self) -> Tokenizer | None:
        return self._prompts.tokenizer

    @property
    def backends(self) -> dict[str, str]:
        """The backend of each operator."""
        return dict.fromkeys(OPERATORS, self.model.backend)

    @property
    def stats(self) -> Stats:
        return self._engine.stats()

    @property
    def context_limit(self) -> int:
        """The most tokens in a prompt: the model's limit, or the cache's if that is lower."""
        return self._engine.context_limit

    def warm_up(self) -> None:
        """Compiles every shape of step now, so that no later call but `trace` has to."""
        self._engine.warm_up()

    def logits(self, prompt: Prompt | Sequence[Prompt], images: Sequence[Any] = ()) -> Any:
        """Float32 `[tokens, vocab]`, for every position."""
        refuse_images(images)
        prompts, vocab_size = self._read(prompt), self.model.config.vocab_size
        tokens = sum(map(len, prompts))
        advice = "score() works in bounded memory"
        memory.require_room(
            f"the logits of {tokens:,} tokens", 4 * tokens * vocab_size, memory.host_bytes(), advice
        )
        return _like(
            prompt, [request.logits for request in self._run([Logits(ids, vocab_size) for ids in prompts])]
        )

    def score(self, context: Prompt | Sequence[Prompt], continuation: Prompt | Sequence[Prompt]) -> Any:
        """The log-probability of each token of `continuation`, in float32. Strings are tokenised apart.

        Either may be a list of prompts, and a single one then serves every entry of the other.
        """
        contexts, continuations = self._read(context), self._read(continuation, may_be_empty=True)
        if not is_batch(context):
            contexts *= len(continuations)
        elif not is_batch(continuation):
            continuations *= len(contexts)
        if len(contexts) != len(continuations):
            raise PromptError(f"there are {len(contexts)} contexts, but {len(continuations)} continuations")
        requests = list(map(Scoring, contexts, continuations))
        self._prompts.require_length(max((len(request.tokens) for request in requests), default=0))
        scores: list[np.ndarray] = [request.logprobs for request in self._run(requests)]
        return scores if is_batch(context) else _like(continuation, scores)

    def trace(self, prompt: Prompt | Sequence[Prompt], images: Sequence[Any] = ()) -> Any:
        """A `Trace` of what each layer computed, selected and routed."""
        refuse_images(images)
        prompts, config = self._read(prompt), self.model.config
        memory.require_room(
            "the trace", sum(trace_bytes(config, len(ids)) for ids in prompts), memory.host_bytes()
        )
        traces: list[Trace] = [
            request.result() for request in self._run([Tracing(ids, config) for ids in prompts])
        ]
        return _like(prompt, traces)

    def generate(
        self,
        prompt: Prompt | Sequence[Prompt],
        images: Sequence[Any] = (),
        max_new_tokens: int = 256,
        temperature: float = 0.0,
        ignore_eos: bool = False,
        **options: Any,
    ) -> Any:
        """Continues a prompt, and gives a `Completion`. A temperature of 0 is greedy. Further options:

        top_k: sample among this many likeliest tokens.
        top_p: then among the fewest that make up this share of the probability.
        seed: for every prompt, or a list with one for each. A prompt's draws do not depend on the others.
        stop: strings that end the text.
        logprobs: True for each token's log-probability; n for the n likeliest tokens as well.
        """
        refuse_images(images)
        options |= {"max_new_tokens": max_new_tokens, "temperature": temperature, "ignore_eos": ignore_eos}
        requests = self._continuations(self._read(prompt), options)
        return _like(prompt, [completion_of(request) for request in self._run(requests)])

    def chat(
        self,
        messages: Messages | Sequence[Messages],
        tools: Tools = None,
        thinking: Thinking = None,
        **options: Any,
    ) -> Any:
        """The assistant's next turn, as a `Completion`. A list of conversations gives a list.

        It takes the options of `generate`, and those of `Tokenizer.encode_chat`.
        """
        batched = is_list(messages) and bool(messages) and is_list(messages[0])
        requests = self._turns(list(messages) if batched else [messages], tools, thinking, options)
        completions = [completion_of(request) for request in self._run(requests)]
        return completions if batched else completions[0]

    def stream(self, prompt: Prompt, images: Sequence[Any] = (), **options: Any) -> Stream[str]:
        """The text of `generate`, as it is made."""
        refuse_images(images)
        self._prompts.require_tokenizer("streaming text")
        (request,) = self._continuations([self._prompts.ids(prompt)], options)
        return Stream(self._pieces(request, lambda delta: delta.text))

    def stream_chat(
        self, messages: Messages, tools: Tools = None, thinking: Thinking = None, **options: Any
    ) -> Stream[Delta]:
        """The reasoning and the text of `chat`, as they are made."""
        (request,) = self._turns([messages], tools, thinking, options)
        return Stream(self._pieces(request, lambda delta: delta))

    def _read(self, prompt: Any, may_be_empty: bool = False) -> list[list[int]]:
        return [self._prompts.ids(each, may_be_empty) for each in (prompt if is_batch(prompt) else [prompt])]

    def _continuations(self, prompts: list[list[int]], options: Mapping[str, Any]) -> list[Generation]:
        return self._generations(prompts, options, lambda stop: plain_reply(self.tokenizer, stop))

    def _turns(
        self, conversations: list[Any], tools: Tools, thinking: Thinking, options: dict[str, Any]
    ) -> list[Generation]:
        tokenizer = self._prompts.require_tokenizer("chat")
        refuse_images(options.pop("images", ()))
        extras = {name: options.pop(name, None) for name in ("tool_choice", "response_format")}
        prompts = [
            self._prompts.ids(tokenizer.encode_chat(each, tools, thinking, **extras))
            for each in conversations
        ]
        return self._generations(prompts, options, lambda stop: chat_reply(tokenizer, stop, thinking))

    def _generations(
        self,
        prompts: list[list[int]],
        options: Mapping[str, Any],
        new_reply: Callable[[Sequence[str]], Reply],
    ) -> list[Generation]:
        if unknown := [name for name in options if name not in _OPTIONS]:
            raise ConfigError(f"there is no option {unknown[0]!r}; choose from {', '.join(_OPTIONS)}")
        seeds = options["seed"] if is_list(options.get("seed")) else [options.get("seed")] * len(prompts)
        if len(seeds) != len(prompts):
            raise ConfigError(f"there are {len(seeds)} seeds for {len(prompts)} prompts")
        requests = []
        for ids, seed in zip(prompts, seeds, strict=True):
            sampling = Sampling(**{**options, "seed": seed})
            if sampling.stop_strings:
                self._prompts.require_tokenizer("a stop string")
            requests.append(Generation(ids, sampling, new_reply, self._stop_ids, self.context_limit))
        return requests

    def _run(self, requests: list[AnyRequest]) -> list[AnyRequest]:
        with contextlib.closing(self._engine.run(requests)) as steps:
            for _ in steps:
                pass
        return requests

    def _pieces(
        self, request: Generation, shown: Callable[[Delta], Piece]
    ) -> Generator[Piece, None, Completion]:
        sent = 0
        with contextlib.closing(self._engine.run([request])) as steps:
            for _ in itertools.chain(steps, [None]):  # once more: another caller's steps may finish it
                for delta in request.reply.deltas[sent:]:
                    sent += 1
                    yield shown(delta)
        return completion_of(request)


def _like(prompt: Any, results: list[Any]) -> Any:
    return results if is_batch(prompt) else results[0]
