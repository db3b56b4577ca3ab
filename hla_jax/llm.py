"""A loaded model, as users meet it."""

import contextlib
import dataclasses
import itertools
import os
from collections.abc import Callable, Collection, Generator, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
from jaxtyping import Float

from hla_jax import memory
from hla_jax.checkpoint.saving import Origin, save_model
from hla_jax.display import as_html
from hla_jax.engine.completion import Completion, Stream, completion_of
from hla_jax.engine.engine import Engine
from hla_jax.engine.images import require_room_for
from hla_jax.engine.mesh_scope import mesh_scope
from hla_jax.engine.options import SamplingParams
from hla_jax.engine.requests import Generation, Logits, Request, Scoring
from hla_jax.engine.stats import Stats
from hla_jax.engine.tracing import Trace, Tracing, trace_bytes
from hla_jax.errors import ConfigError, PromptError
from hla_jax.layers.model import Model
from hla_jax.outline import schedule, schedule_table
from hla_jax.prompts.inputs import Prompt, PromptReader, Tokens, images_by_prompt, is_batch
from hla_jax.prompts.messages import is_list
from hla_jax.prompts.replies import Delta, NewReply
from hla_jax.prompts.tokenizer import Messages, Thinking, Tokenizer, Tools
from hla_jax.sessions.identity import architecture, weights_digest
from hla_jax.sessions.session import Session, resume

OPERATORS = ("kda", "select", "attention", "matmul", "residual")
_OPTIONS = tuple(field.name for field in dataclasses.fields(SamplingParams))

AnyRequest = TypeVar("AnyRequest", bound=Request)
Piece = TypeVar("Piece")


class LLM:
    """Made by `hla_jax.load`. A prompt is a string or token ids; a list of prompts gives a list.

    An image is a path, bytes, a PIL image or a uint8 array, and a clip is a list of them. Among ids,
    one placeholder stands for each. In text, `image_placeholder` does; without any, the images go
    first. A list of prompts takes a list of images for each.
    """

    def __init__(
        self, model: Model, prompts: PromptReader, engine: Engine, stop_ids: Collection[int], origin: Origin
    ) -> None:
        self.family, self._origin = prompts.family, origin
        self._model, self._prompts, self._engine, self._stop_ids = model, prompts, engine, stop_ids
        self._digest: tuple[int, str] | None = None  # of the weights, after so many changes

    def __repr__(self) -> str:
        return (
            f"LLM({self.family}, {len(self.model.layers)} layers, {self.model.dtype}, {self.model.backend})"
        )

    def _repr_html_(self) -> str:
        return as_html([repr(self), schedule_table(schedule(self.model.config))])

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
    def mesh(self) -> str | None:
        """As `load` takes it, or None on one device."""
        return str(self.model.mesh) if self.model.mesh else None

    @property
    def stats(self) -> Stats:
        return self._engine.stats()

    @property
    def context_limit(self) -> int:
        """The most tokens in a prompt: the model's limit, or the cache's if that is lower."""
        return self._prompts.context_limit

    @property
    def image_placeholder(self) -> str | None:
        """What stands for an image in a text prompt. None if the model takes no images."""
        return self._prompts.image_format.spellings[-1] if self._prompts.image_format else None

    def warm_up(self) -> None:
        """Compiles every shape of step and of image now, so that no later call but `trace` has to."""
        self._engine.warm_up(self._prompts.most_patches)

    def save(self, path: str | os.PathLike[str], force: bool = False) -> None:
        """Writes the present weights, with the config and tokenizer, as an Orbax checkpoint for `load`.

        `force` replaces what is at `path`, once the new checkpoint is whole. Every process must call this.
        """
        with mesh_scope(self.model.mesh is not None):
            save_model(self._origin, self.model, path, force)

    def image_features(self, image: Any) -> Float[np.ndarray, "tokens width"]:
        """What the text model gets in place of embeddings, for one image or clip."""
        require_room_for(picture := self._prompts.picture(image, "the image"))
        return self._engine.image_features(picture)

    def logits(self, prompt: Prompt | Sequence[Prompt], images: Sequence[Any] = ()) -> Any:
        """Float32 `[tokens, vocab]`, for every position."""
        prompts, vocab_size = self._read(prompt, images), self.model.config.vocab_size
        tokens = sum(len(each.ids) for each in prompts)
        advice = "score() works in bounded memory"
        memory.require_room(
            f"the logits of {tokens:,} tokens", 4 * tokens * vocab_size, memory.host_bytes(), advice
        )
        return _like(
            prompt, [request.logits for request in self._run([Logits(each, vocab_size) for each in prompts])]
        )

    def score(
        self,
        context: Prompt | Sequence[Prompt],
        continuation: Prompt | Sequence[Prompt],
        images: Sequence[Any] = (),
    ) -> Any:
        """The log-probability of each token of `continuation`, in float32. Strings are tokenised apart.

        Either may be a list of prompts, and a single one then serves every entry of the other.
        The images belong to the context.
        """
        contexts = self._read(context, images)
        continuations = list(
            map(self._prompts.ids, continuation if is_batch(continuation) else [continuation])
        )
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
        prompts, config = self._read(prompt, images), self.model.config
        memory.require_room(
            "the trace", sum(trace_bytes(config, len(each.ids)) for each in prompts), memory.host_bytes()
        )
        traces: list[Trace] = [
            request.result() for request in self._run([Tracing(each, config) for each in prompts])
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
        priority: from -100 to 100. Among calls that share the model, the higher goes first.
        timeout: seconds, after which the call raises `DeadlineError`.
        """
        options |= {"max_new_tokens": max_new_tokens, "temperature": temperature, "ignore_eos": ignore_eos}
        requests = self._continuations(self._read(prompt, images), options)
        return _like(prompt, [completion_of(request) for request in self._run(requests)])

    def chat(
        self,
        messages: Messages | Sequence[Messages],
        tools: Tools = None,
        thinking: Thinking = None,
        *,
        images: Sequence[Any] = (),
        **options: Any,
    ) -> Any:
        """The assistant's next turn, as a `Completion`. A list of conversations gives a list.

        It takes the options of `generate`, and those of `Tokenizer.encode_chat`.
        """
        batched = is_list(messages) and bool(messages) and is_list(messages[0])
        shown = images_by_prompt(images, len(messages)) if batched else [images]
        requests = self._turns(messages if batched else [messages], shown, tools, thinking, options)
        completions = [completion_of(request) for request in self._run(requests)]
        return completions if batched else completions[0]

    def stream(self, prompt: Prompt, images: Sequence[Any] = (), **options: Any) -> Stream[str]:
        """The text of `generate`, as it is made."""
        self._prompts.require_tokenizer("streaming text")
        (request,) = self._continuations([self._prompts.read(prompt, images)], options)
        return Stream(self._pieces(request, lambda delta: delta.text))

    def stream_chat(
        self,
        messages: Messages,
        tools: Tools = None,
        thinking: Thinking = None,
        *,
        images: Sequence[Any] = (),
        **options: Any,
    ) -> Stream[Delta]:
        """The reasoning and the text of `chat`, as they are made."""
        (request,) = self._turns([messages], [images], tools, thinking, options)
        return Stream(self._pieces(request, lambda delta: delta))

    def session(self) -> Session:
        """An empty context, which stays computed as it grows."""
        return Session(self)

    def resume(self, path: str | os.PathLike[str]) -> Session:
        """What `Session.save` wrote with this model, on any mesh or backend. Every process must call this."""
        return resume(self, path)

    def clear_prefixes(self) -> None:
        """So that the next prompts are computed from their start, as for timing."""
        self._engine.forget_prefixes()

    def _identity(self) -> dict[str, Any]:
        engine = self._engine
        engine.notice_new_weights()
        if not self._digest or self._digest[0] != engine.weight_changes:
            with mesh_scope(self.model.mesh is not None):
                self._digest = engine.weight_changes, weights_digest(self.model, self._origin)
        settings = {"dtype": self.model.dtype, **engine.options.approximations}
        return {"family": self.family, **architecture(self._origin), "weights": self._digest[1], **settings}

    def _read(self, prompt: Any, images: Any) -> list[Tokens]:
        if not is_batch(prompt):
            return [self._prompts.read(prompt, images)]
        return list(map(self._prompts.read, prompt, images_by_prompt(images, len(prompt))))

    def _continuations(self, prompts: list[Tokens], options: Mapping[str, Any]) -> list[Generation]:
        return self._generations([(prompt, self._prompts.plain_reply) for prompt in prompts], options)

    def _turns(
        self,
        conversations: Sequence[Any],
        images: Sequence[Any],
        tools: Tools,
        thinking: Thinking,
        options: dict[str, Any],
    ) -> list[Generation]:
        extras = {name: options.pop(name, None) for name in ("tool_choice", "response_format")}
        pairs = zip(conversations, images, strict=True)
        return self._generations(
            [self._prompts.read_chat(each, tools, thinking, shown, **extras) for each, shown in pairs],
            options,
        )

    def _generations(
        self,
        prompts: list[tuple[Tokens, NewReply]],
        options: Mapping[str, Any],
        kind: type[Generation] = Generation,
    ) -> list[Generation]:
        if unknown := [name for name in options if name not in _OPTIONS]:
            raise ConfigError(f"there is no option {unknown[0]!r}; choose from {', '.join(_OPTIONS)}")
        seeds = options["seed"] if is_list(options.get("seed")) else [options.get("seed")] * len(prompts)
        if len(seeds) != len(prompts):
            raise ConfigError(f"there are {len(seeds)} seeds for {len(prompts)} prompts")
        requests = []
        for (prompt, new_reply), seed in zip(prompts, seeds, strict=True):
            sampling = SamplingParams(**{**options, "seed": seed})
            if seed is None and sampling.temperature and self.mesh:
                sampling = dataclasses.replace(sampling, seed=self._engine.shared_seed())
            if sampling.stop_strings:
                self._prompts.require_tokenizer("a stop string")
            requests.append(kind(prompt, sampling, new_reply, self._stop_ids, self.context_limit))
        return requests

    def _steps(self, requests: Sequence[Request]) -> Generator[None, None, None]:
        if pictures := [span.picture for request in requests for span in request.images]:
            require_room_for(max(pictures, key=lambda picture: picture.pixels.size))
        return self._engine.run(requests)

    def _run(self, requests: list[AnyRequest]) -> list[AnyRequest]:
        with contextlib.closing(self._steps(requests)) as steps:
            for _ in steps:
                pass
        return requests

    def _pieces(
        self, request: Generation, shown: Callable[[Delta], Piece]
    ) -> Generator[Piece, None, Completion]:
        sent = 0
        with contextlib.closing(self._steps([request])) as steps:
            for _ in itertools.chain(steps, [None]):  # once more: another caller's steps may finish it
                for delta in request.reply.deltas[sent:]:
                    sent += 1
                    yield shown(delta)
        return completion_of(request)


def _like(prompt: Any, results: list[Any]) -> Any:
    return results if is_batch(prompt) else results[0]
