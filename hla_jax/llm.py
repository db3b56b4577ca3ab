"""`LLM`, the user's interface to a loaded model."""

import contextlib
import functools
import itertools
import os
from collections.abc import Callable, Generator, Mapping, Sequence
from typing import Any, Literal, Never, TypeVar, Unpack, overload

import numpy as np
from jaxtyping import Float

from hla_jax import memory
from hla_jax.checkpoint.origin import Origin
from hla_jax.checkpoint.saving import save_model
from hla_jax.config import ModelConfig
from hla_jax.display import as_html
from hla_jax.engine.capturing import Captured, Positions, capture
from hla_jax.engine.completion import Completion, Stream
from hla_jax.engine.engine import Engine
from hla_jax.engine.logit_lens import logit_lens
from hla_jax.engine.mesh_scope import mesh_scope
from hla_jax.engine.requests import Generation, Logits, Scoring
from hla_jax.engine.sampling_params import (
    CHAT_OPTIONS,
    OPTIONS,
    ChatOptions,
    KeywordOptions,
    SingleOptions,
    publisher_defaults,
    require_one_sample,
)
from hla_jax.engine.stats import Stats
from hla_jax.engine.tracing import Trace, TraceRequest, trace_bytes
from hla_jax.errors import CheckpointError, PromptError
from hla_jax.files import decode_text, parse_object
from hla_jax.forks import require_unforked
from hla_jax.layers.hook_points import listed_points
from hla_jax.layers.model import Model
from hla_jax.layers.user_hooks import HookFunction
from hla_jax.outline import schedule, schedule_table
from hla_jax.prompts.inputs import Prompt, Prompts, Tokens, images_by_prompt, is_batch
from hla_jax.prompts.messages import is_list
from hla_jax.prompts.model_inputs import model_inputs
from hla_jax.prompts.replies import CallDelta, Delta
from hla_jax.prompts.tokenizer import Messages, Thinking, Tokenizer, Tools
from hla_jax.sessions.identity import Fingerprint
from hla_jax.sessions.session import Session, resume

Piece = TypeVar("Piece")
Images = Sequence[Any]
LogitsArray = Float[np.ndarray, "tokens vocab"]
Lens = Float[np.ndarray, "layers tokens vocab"]
Scores = Float[np.ndarray, " tokens"]


class LLM:
    """A model from `hla_jax.load`. A prompt is a string or token ids; a list of prompts gives a list.

    An image is a path, bytes, a PIL image or a uint8 array, and a clip is a list of them. Among ids,
    one placeholder stands for each. In text, `image_placeholder` does; without any, the images go
    first. A list of prompts takes a list of images for each.
    """

    def __init__(self, engine: Engine, origin: Origin) -> None:
        self._engine, self._prompts, self.family = engine, engine.prompts, engine.prompts.family
        self.origin = origin
        """The checkpoint's metadata, for the library's own tools. It may change between releases."""
        self._fingerprint = Fingerprint(engine, origin)

    def __repr__(self) -> str:
        model = self.model
        return f"LLM({self.family}, {len(model.layers)} layers, {model.dtype}, {model.backend})"

    def _repr_html_(self) -> str:
        return as_html([repr(self), schedule_table(schedule(self.model.config))])

    @property
    def model(self) -> Model:
        """The NNX module. New values in its weights also take effect here."""
        return self._engine.model

    @property
    def config(self) -> ModelConfig:
        """The architecture. `dataclasses.replace` makes a variant of it, which `hla_jax.create` takes."""
        return self.model.config

    @property
    def tokenizer(self) -> Tokenizer | None:
        return self._prompts.tokenizer

    @property
    def engine(self) -> Engine:
        """The engine that runs every call, for loops of your own: see `submit`, `step` and `abort`."""
        return self._engine

    @functools.cached_property
    def backends(self) -> dict[str, str]:
        """The backend of each operator, as found in the programs of a decode step.

        Where a backend has no kernel for a call and leaves it to XLA, that shows as "xla", or as "tpu+xla".
        An operator that the model never calls is listed with the model's backend.
        """
        return dict.fromkeys(("kda", "select", "attention"), self.model.backend) | self._engine.backends()

    @property
    def mesh(self) -> str | None:
        """The mesh in the form that `load` takes, or None on one device."""
        return str(self.model.mesh) if self.model.mesh else None

    @property
    def prefill_mesh(self) -> str | None:
        """The mesh that computes prompts, or None if `mesh` does that too."""
        return str(mesh) if (mesh := self._engine.prefill_mesh) else None

    @property
    def stats(self) -> Stats:
        return self._engine.stats()

    @property
    def context_limit(self) -> int:
        """The most tokens in a prompt: the model's limit, or the cache's if that is lower."""
        return self._prompts.context_limit

    @property
    def sampling_defaults(self) -> dict[str, Any]:
        """The publisher's settings in generation_config.json, as options to pass to `generate` or `chat`."""
        return dict(self._sampling_defaults)

    @property
    def image_placeholder(self) -> str | None:
        """The string that marks an image in a text prompt, or None if the model takes no images."""
        return self._prompts.image_format.spellings[-1] if self._prompts.image_format else None

    def warm_up(self) -> None:
        """Compiles every step size and image size, so that no later call but `trace` has to compile."""
        self._engine.warm_up()

    def save(self, path: str | os.PathLike[str], force: bool = False, *, format: str = "orbax") -> None:
        """Writes the present weights, with the config and tokenizer. Every process must call this.

        force: replaces what is at `path`, once the new checkpoint is whole.
        format: "orbax" keeps the model as it is, for `load`. "safetensors" has the released layout, with
            any LoRA adapter merged. "peft" has that adapter alone.
        """
        require_unforked()
        with mesh_scope(self.model.mesh is not None):
            save_model(self.origin, self.model, path, force, format)

    def image_features(self, image: Any) -> Float[np.ndarray, "tokens width"]:
        """Returns the features that replace the token embeddings for one image or clip."""
        return self._engine.image_features(self._prompts.picture(image, "the image"))

    @overload
    def logits(self, prompt: Prompt, images: Images = ()) -> LogitsArray: ...
    @overload
    def logits(self, prompt: Prompts, images: Images = ()) -> list[LogitsArray]: ...
    def logits(self, prompt: Prompt | Prompts, images: Images = ()) -> LogitsArray | list[LogitsArray]:
        """Returns the float32 logits of every position."""
        prompts, vocab_size = self._read(prompt, images), self.model.config.vocab_size
        tokens = sum(len(each.ids) for each in prompts)
        what, advice = f"the logits of {tokens:,} tokens", "score() works in bounded memory"
        memory.require_room(what, 4 * tokens * vocab_size, memory.host_bytes(), advice)
        requests = self._engine.run([Logits(each, vocab_size) for each in prompts])
        return _unbatch(prompt, [request.logits for request in requests])

    @overload
    def score(self, context: Prompt, continuation: Prompt, images: Images = ()) -> Scores: ...
    @overload
    def score(
        self, context: Prompts, continuation: Prompt | Prompts, images: Images = ()
    ) -> list[Scores]: ...
    @overload
    def score(self, context: Prompt, continuation: Prompts, images: Images = ()) -> list[Scores]: ...
    def score(self, context: Any, continuation: Any, images: Images = ()) -> Scores | list[Scores]:
        """Returns the float32 log-probability of each token of `continuation`. Strings are tokenised apart.

        Either may be a list of prompts, and a single one then serves every entry of the other.
        The images belong to the context.
        """
        contexts = self._read(context, images)
        targets = continuation if is_batch(continuation) else [continuation]
        if not is_batch(context):
            contexts *= len(targets)
        elif not is_batch(continuation):
            targets *= len(contexts)
        if len(contexts) != len(targets):
            raise PromptError(f"there are {len(contexts)} contexts, but {len(targets)} continuations")
        continuations = map(self._prompts.ids, targets, (each.ids for each in contexts))
        requests = list(map(Scoring, contexts, continuations))
        self._prompts.require_length(max((len(request.tokens) for request in requests), default=0))
        scores = [request.logprobs for request in self._engine.run(requests)]
        return scores if is_batch(context) else _unbatch(continuation, scores)

    @overload
    def trace(self, prompt: Prompt, images: Images = ()) -> Trace: ...
    @overload
    def trace(self, prompt: Prompts, images: Images = ()) -> list[Trace]: ...
    def trace(self, prompt: Prompt | Prompts, images: Images = ()) -> Trace | list[Trace]:
        """Records what each layer computed, selected and routed."""
        prompts, config = self._read(prompt, images), self.model.config
        needed = sum(trace_bytes(config, len(each.ids)) for each in prompts)
        memory.require_room("the trace", needed, memory.host_bytes())
        requests = self._engine.run([TraceRequest(each, config) for each in prompts])
        return _unbatch(prompt, [request.result() for request in requests])

    @property
    def hook_points(self) -> list[str]:
        """The names that `hooks` and `capture` take, in the order in which a token reaches them."""
        return listed_points(self.model.config)

    def hooks(self, functions: Mapping[str, HookFunction]) -> contextlib.AbstractContextManager[None]:
        """Reads or replaces values at hook points, in the calls that this thread makes in a `with` block.

        A name may have `*`. Its function gets the value, with a row for each token, and a `HookContext`.
        It returns an array of the same shape, or None to change nothing.
        """
        return self.model.hooks(functions)

    @overload
    def capture(
        self, prompt: Prompt, names: str | Sequence[str], images: Images = (), *, positions: Positions = None
    ) -> Captured: ...
    @overload
    def capture(
        self, prompt: Prompts, names: str | Sequence[str], images: Images = (), *, positions: Positions = None
    ) -> list[Captured]: ...
    def capture(
        self, prompt: Any, names: str | Sequence[str], images: Images = (), *, positions: Positions = None
    ) -> Captured | list[Captured]:
        """Returns the values at these hook points, with a row for each of `positions`, by default all.

        A name may have `*`. `positions` is a list or a slice, in which negative ones count from the end.
        """
        return _unbatch(prompt, capture(self._engine, self._read(prompt, images), names, positions))

    @overload
    def logit_lens(self, prompt: Prompt, images: Images = (), *, positions: Positions = None) -> Lens: ...
    @overload
    def logit_lens(
        self, prompt: Prompts, images: Images = (), *, positions: Positions = None
    ) -> list[Lens]: ...
    def logit_lens(
        self, prompt: Any, images: Images = (), *, positions: Positions = None
    ) -> Lens | list[Lens]:
        """Returns the logits that the model would give if it ended after each layer."""
        prompts = enumerate(self._read(prompt, images))
        return _unbatch(prompt, [logit_lens(self._engine, each, positions, place) for place, each in prompts])

    def model_inputs(self, prompt: Prompt | Prompts, images: Images = ()) -> dict[str, Any]:
        """Returns the `ids` and `images` for `llm.model(**inputs)`. Shorter prompts are padded at the end."""
        return model_inputs(self._read(prompt, images))

    @overload
    def generate(
        self,
        prompt: Prompt,
        images: Images = (),
        max_new_tokens: int = 256,
        temperature: float = 0.0,
        ignore_eos: bool = False,
        *,
        n: None = None,
        **options: Unpack[KeywordOptions],
    ) -> Completion: ...
    @overload
    def generate(
        self,
        prompt: Prompt,
        images: Images = (),
        max_new_tokens: int = 256,
        temperature: float = 0.0,
        ignore_eos: bool = False,
        *,
        n: int,
        **options: Unpack[KeywordOptions],
    ) -> list[Completion]: ...
    @overload
    def generate(
        self,
        prompt: Prompts,
        images: Images = (),
        max_new_tokens: int = 256,
        temperature: float = 0.0,
        ignore_eos: bool = False,
        *,
        n: None = None,
        **options: Unpack[KeywordOptions],
    ) -> list[Completion]: ...
    @overload
    def generate(
        self,
        prompt: Prompts,
        images: Images = (),
        max_new_tokens: int = 256,
        temperature: float = 0.0,
        ignore_eos: bool = False,
        *,
        n: int,
        **options: Unpack[KeywordOptions],
    ) -> list[list[Completion]]: ...
    def generate(
        self,
        prompt: Prompt | Prompts,
        images: Images = (),
        max_new_tokens: int = 256,
        temperature: float = 0.0,
        ignore_eos: bool = False,
        *,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | Sequence[int] | None = None,
        stop: str | Sequence[str] | None = None,
        logprobs: bool | int | None = None,
        priority: int = 0,
        timeout: float | None = None,
        n: int | None = None,
        min_p: float | None = None,
        repetition_penalty: float = 1.0,
        presence_penalty: float = 0.0,
        frequency_penalty: float = 0.0,
        logit_bias: Mapping[int, float] | None = None,
        json_schema: Any = None,
        regex: str | None = None,
        choices: Sequence[str] | None = None,
        grammar: str | None = None,
        **unknown: Never,
    ) -> Completion | list[Any]:
        """Continues a prompt.

        temperature: 0 is greedy.
        top_k: sample among this many likeliest tokens.
        top_p: then among the fewest that make up this share of the probability.
        seed: for every prompt, or a list with one for each. A prompt's draws do not depend on the others.
        stop: strings that end the text.
        logprobs: True for each token's log-probability; n for the n likeliest tokens as well.
        priority: from -100 to 100. Among calls that share the model, the higher goes first.
        timeout: seconds, after which the call raises `DeadlineError`.
        n: gives a list of this many samples in place of one. Sample i has the seed plus i.
        min_p: leaves out tokens whose probability is below this share of the likeliest one's.
        repetition_penalty: above 1, makes the tokens of the prompt and the reply less likely.
        presence_penalty: is subtracted from the logit of each token that the reply has.
        frequency_penalty: likewise, for each time that the reply has it.
        logit_bias: maps token ids to what is added to their logits.
        json_schema: a schema or a pydantic class. The text is then JSON that is valid under it.
        regex, choices, grammar: likewise a regular expression, a list of strings, or Lark or GBNF.
        """
        options = _pick_options(locals())
        requests = self._engine.run(self._engine.continuations(self._read(prompt, images), options))
        return _unbatch(prompt, _completions(requests, n))

    @overload
    def chat(
        self,
        messages: Messages,
        tools: Tools = None,
        thinking: Thinking = None,
        *,
        images: Images = (),
        n: None = None,
        **options: Unpack[ChatOptions],
    ) -> Completion: ...
    @overload
    def chat(
        self,
        messages: Messages,
        tools: Tools = None,
        thinking: Thinking = None,
        *,
        images: Images = (),
        n: int,
        **options: Unpack[ChatOptions],
    ) -> list[Completion]: ...
    @overload
    def chat(
        self,
        messages: Sequence[Messages],
        tools: Tools = None,
        thinking: Thinking = None,
        *,
        images: Images = (),
        n: None = None,
        **options: Unpack[ChatOptions],
    ) -> list[Completion]: ...
    @overload
    def chat(
        self,
        messages: Sequence[Messages],
        tools: Tools = None,
        thinking: Thinking = None,
        *,
        images: Images = (),
        n: int,
        **options: Unpack[ChatOptions],
    ) -> list[list[Completion]]: ...
    def chat(
        self,
        messages: Messages | Sequence[Messages],
        tools: Tools = None,
        thinking: Thinking = None,
        *,
        images: Images = (),
        tool_choice: str | Mapping[str, Any] | None = None,
        response_format: Mapping[str, Any] | type | None = None,
        parallel_tool_calls: bool = True,
        template_kwargs: Mapping[str, Any] | None = None,
        max_new_tokens: int = 256,
        temperature: float = 0.0,
        ignore_eos: bool = False,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | Sequence[int] | None = None,
        stop: str | Sequence[str] | None = None,
        logprobs: bool | int | None = None,
        priority: int = 0,
        timeout: float | None = None,
        n: int | None = None,
        min_p: float | None = None,
        repetition_penalty: float = 1.0,
        presence_penalty: float = 0.0,
        frequency_penalty: float = 0.0,
        logit_bias: Mapping[int, float] | None = None,
        json_schema: Any = None,
        regex: str | None = None,
        choices: Sequence[str] | None = None,
        grammar: str | None = None,
        **unknown: Never,
    ) -> Completion | list[Any]:
        """Writes the assistant's next turn. A list of conversations gives a list.

        It takes the options of `generate`, and those of `Tokenizer.encode_chat`. `response_format`, a
        `tool_choice` that forces a call, and tools that are `strict` constrain what follows the reasoning.
        """
        options = _pick_options(locals(), CHAT_OPTIONS)
        batched = is_list(messages) and bool(messages) and is_list(messages[0])
        shown = images_by_prompt(images, len(messages)) if batched else [images]
        requests = self._engine.chats(messages if batched else [messages], tools, thinking, shown, options)
        completions = _completions(self._engine.run(requests), n)
        return completions if batched else completions[0]

    def stream(self, prompt: Prompt, images: Images = (), **options: Unpack[SingleOptions]) -> Stream[str]:
        """Yields the text of `generate` as it is made."""
        self._prompts.require_tokenizer("streaming text")
        require_one_sample(options, "stream")
        (request,) = self._engine.continuations([self._prompts.read(prompt, images)], options)
        return Stream(self._stream(request, lambda delta: delta.text), request.abort)

    @overload
    def stream_chat(
        self,
        messages: Messages,
        tools: Tools = None,
        thinking: Thinking = None,
        *,
        images: Images = (),
        stream_calls: Literal[False] = False,
        **options: Unpack[ChatOptions],
    ) -> Stream[Delta]: ...
    @overload
    def stream_chat(
        self,
        messages: Messages,
        tools: Tools = None,
        thinking: Thinking = None,
        *,
        images: Images = (),
        stream_calls: bool,
        **options: Unpack[ChatOptions],
    ) -> Stream[Delta | CallDelta]: ...
    def stream_chat(
        self,
        messages: Messages,
        tools: Tools = None,
        thinking: Thinking = None,
        *,
        images: Images = (),
        stream_calls: bool = False,
        **options: Unpack[ChatOptions],
    ) -> Stream[Any]:
        """Yields the reasoning and text of `chat` as they are made, and with `stream_calls` its calls."""
        require_one_sample(options, "stream_chat")
        (request,) = self._engine.chats([messages], tools, thinking, [images], options)
        return Stream(self._stream(request, lambda delta: delta, stream_calls), request.abort)

    def session(self) -> Session:
        """Starts an empty session, which keeps its KV cache and recurrent state between calls."""
        return Session(self._engine, self._fingerprint)

    def resume(self, path: str | os.PathLike[str]) -> Session:
        """Opens what `Session.save` wrote with this model, on any mesh or backend. All processes call it."""
        return resume(self._engine, self._fingerprint, path)

    def clear_prefixes(self) -> None:
        """Empties the prefix cache, so that the next prompts are computed from their start, as for timing."""
        self._engine.clear_prefixes()

    @functools.cached_property
    def _sampling_defaults(self) -> dict[str, Any]:
        data = self.origin.files.get(name := "generation_config.json", b"{}")
        return publisher_defaults(parse_object(decode_text(data, name, CheckpointError), name))

    def _read(self, prompt: Any, images: Any) -> list[Tokens]:
        if not is_batch(prompt):
            return [self._prompts.read(prompt, images)]
        return list(map(self._prompts.read, prompt, images_by_prompt(images, len(prompt))))

    def _stream(
        self, request: Generation, shown: Callable[[Delta | CallDelta], Piece], with_calls: bool = False
    ) -> Generator[Piece, None, Completion]:
        sent = 0
        with contextlib.closing(self._engine.steps([request])) as steps:
            for _ in itertools.chain(steps, [None]):  # once more: another caller's steps may finish it
                for delta in request.deltas[sent:]:
                    sent += 1
                    if with_calls or isinstance(delta, Delta):
                        yield shown(delta)
        return request.completion()


def _pick_options(arguments: Mapping[str, Any], others: Sequence[str] = ()) -> dict[str, Any]:
    """Picks a call's generation options. Unknown ones are kept, for the engine to refuse by name."""
    return {name: arguments[name] for name in (*OPTIONS, *others)} | arguments["unknown"]


def _completions(requests: Sequence[Generation], n: int | None) -> list[Any]:
    """Returns each prompt's completion, or with `n` its list of them."""
    made = [request.completion() for request in requests]
    return made if n is None else [made[start : start + n] for start in range(0, len(made), n)]


def _unbatch(prompt: Any, results: list[Any]) -> Any:
    return results if is_batch(prompt) else results[0]
