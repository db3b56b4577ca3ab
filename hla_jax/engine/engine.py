"""The engine's public face, `llm.engine`: `submit`, `step` and `abort`."""

import contextlib
import dataclasses
import itertools
from collections.abc import Collection, Generator, Iterator, Mapping, Sequence
from typing import Any, TypeVar, Unpack

import numpy as np

from hla_jax.cache.session_cache import SessionCache
from hla_jax.cache.tiers.disk_pages import LostPages
from hla_jax.engine import cache_transfer, hooking
from hla_jax.engine.completion import Completion
from hla_jax.engine.core import EngineCore
from hla_jax.engine.disaggregation import DisaggregatedCore
from hla_jax.engine.images import require_room_for
from hla_jax.engine.options import EngineConfig
from hla_jax.engine.requests import Generation, Request
from hla_jax.engine.sampling_params import CHAT_OPTIONS, SingleOptions, checked_params, require_one_sample
from hla_jax.engine.stats import Stats
from hla_jax.errors import ConfigError, PromptError
from hla_jax.layers.hook_blocks import active_hooks
from hla_jax.layers.model import Model
from hla_jax.layers.user_hooks import HookSet
from hla_jax.prompts.inputs import PreparedPrompt, Prompt, PromptReader, Tokens, is_batch
from hla_jax.prompts.messages import is_list
from hla_jax.prompts.pictures import Picture
from hla_jax.prompts.replies import CallDelta, Delta
from sharding.mesh import DeviceMesh

AnyRequest = TypeVar("AnyRequest", bound=Request)


@dataclasses.dataclass(frozen=True)
class Event:
    """What is new in one request since its last event."""

    request_id: int
    tokens: list[int]
    finished: bool
    deltas: list[Delta | CallDelta]
    """The new text, in pieces. It may lag behind the tokens, as when a stop string may be starting."""
    completion: Completion | None = None
    """The whole result, once the request has finished without an error."""
    error: Exception | None = None
    """Why the request finished early, such as a `DeadlineError`."""


@dataclasses.dataclass
class _Reported:
    """How much of a request its events have covered."""

    request: Request
    tokens: int
    deltas: int = 0

    def next_event(self, request_id: int) -> Event | None:
        request, finished = self.request, self.request.done
        if not finished and len(request.tokens) == self.tokens:
            return None
        tokens, deltas = request.tokens[self.tokens :], request.deltas[self.deltas :]
        self.tokens, self.deltas = self.tokens + len(tokens), self.deltas + len(deltas)
        completion = request.completion() if finished and not request.error else None
        return Event(request_id, tokens, finished, deltas, completion, request.error)


class Engine:
    """Continuous batching: requests join and leave the running batch between steps.

    `submit`, `step`, `abort` and `busy` are public. The other members serve `LLM`, sessions, evaluation and
    the server, and may change. Any thread may call them, and all callers share the same steps.
    """

    def __init__(
        self, core: EngineCore | DisaggregatedCore, prompts: PromptReader, stop_ids: Collection[int]
    ) -> None:
        self._core, self.prompts, self.stop_ids = core, prompts, stop_ids
        self._open: dict[int, _Reported] = {}
        self._ids = itertools.count()

    def submit(self, prompt: Prompt, images: Sequence[Any] = (), **options: Unpack[SingleOptions]) -> int:
        """Queues one prompt with the options of `LLM.generate`, and returns the request's id."""
        if is_batch(prompt):
            raise PromptError("submit takes one prompt; call it once for each")
        require_one_sample(options, "submit")
        return self.submit_requests(self.continuations([self.prompts.read(prompt, images)], options))[0]

    def step(self) -> list[Event]:
        """Runs one step, and returns an event for each submitted request that has new tokens or has finished.

        Tokens that were made in the steps of another call, such as `LLM.generate`, are reported here too.
        After an unforeseen error, the next steps retry the requests one by one, to fail only its cause.
        """
        if self._core.has_unfinished:
            try:
                self._core.step()
            except Exception as error:
                self._core.handle_error(error)
                raise
        with self._core.lock:  # another thread's step may be halfway through a request
            due = ((each, self._open.get(each)) for each in self._core.updated.take(self._open))
            events = [event for each, own in due if own and (event := own.next_event(each))]
            for event in events:
                if event.finished:
                    self._open.pop(event.request_id, None)
        return events

    def abort(self, request_id: int) -> None:
        """Cancels a request, which has no more events. An id that is not open is ignored."""
        if reported := self._open.pop(request_id, None):
            reported.request.abort()

    @property
    def busy(self) -> bool:
        """Whether any request has steps to run, or events to report."""
        return bool(self._open) or self._core.has_unfinished

    def submit_requests(self, requests: Sequence[Request]) -> list[int]:
        """Queues requests as one call, which is taken whole or not at all. `step` reports their events."""
        reported = {next(self._ids): _Reported(request, len(request.tokens)) for request in requests}
        _require_room_for_images(requests)
        with self._core.lock:
            self._core.submit(requests)
            for request_id, own in reported.items():
                self._core.updated.watch(request_id, own.request)
            self._open.update(reported)
        return list(reported)

    def steps(self, requests: Sequence[Request]) -> Generator[None, None, None]:
        """Yields after each step until these requests are done, and raises the error of any that fails.

        Leaving early aborts them. They have no events, and the events of others are left for `step`.
        """
        _require_room_for_images(requests)
        return self._core.steps(requests)

    def run(self, requests: list[AnyRequest]) -> list[AnyRequest]:
        """Takes all the `steps` of these requests, and returns them."""
        with contextlib.closing(self.steps(requests)) as steps:
            for _ in steps:
                pass
        return requests

    def run_from(
        self, cache: SessionCache | None, request: Request, keep: bool, others: Sequence[Request] = ()
    ) -> SessionCache | None:
        """Runs requests that continue a session's cache. With `keep`, returns the cache after the first."""
        request.scheduling = dataclasses.replace(request.scheduling, keeps_cache=keep)
        try:
            for each in (request, *others):
                each.start_cache = cache
            self.run([request, *others])
            with self._core.lock:  # the thread that finished it may not be done with it
                return request.end_cache or cache
        finally:
            for each in (request, *others):
                each.start_cache = each.end_cache = cache = None  # or a traceback would hold their pages

    def export_cache(self, cache: SessionCache) -> Iterator[tuple[str, np.ndarray]]:
        core = self._core.holder(cache) if isinstance(self._core, DisaggregatedCore) else self._core
        with _noting_losses(core):
            yield from cache_transfer.export_cache(core, cache)

    def import_cache(self, tokens: int, saved: cache_transfer.SavedArrays) -> SessionCache | None:
        core = self._core.prefill if isinstance(self._core, DisaggregatedCore) else self._core
        with _noting_losses(core):
            return cache_transfer.import_cache(core, tokens, saved)

    @property
    def model(self) -> Model:
        return self._core.runner.model

    @property
    def prefill_mesh(self) -> DeviceMesh | None:
        return self._core.prefill.runner.model.mesh if isinstance(self._core, DisaggregatedCore) else None

    @property
    def config(self) -> EngineConfig:
        return self._core.options

    @property
    def streams_weights(self) -> bool:
        return self._core.runner.streamer is not None

    def weights_version(self) -> int:
        """Counts the changes of the model's weights, and drops what was cached before the last."""
        self._core.notice_new_weights()
        return self._core.weight_changes

    def restructuring(self) -> contextlib.AbstractContextManager[Model]:
        """Lets the caller change the formats of weights, as for LoRA, and then drops what is cached."""
        return self._core.restructuring()

    def stats(self) -> Stats:
        return self._core.stats()

    def backends(self) -> dict[str, str]:
        return self._core.backends()

    def warm_up(self) -> None:
        self._core.warm_up(self.prompts.max_patches)
        self.prompts.warm_up()

    def clear_prefixes(self) -> None:
        self._core.forget_prefixes()

    def image_features(self, picture: Picture) -> np.ndarray:
        require_room_for(picture)
        return self._core.image_features(picture)

    def head(self, hidden: np.ndarray) -> np.ndarray:
        """Returns the logits of at most `HEAD_ROWS[-1]` rows, with padding after them."""
        return self._core.head(hidden)

    @property
    def hooks(self) -> HookSet:
        """The hooks that the calling thread has set."""
        return active_hooks(self.model)

    def continuations(self, prompts: Sequence[Tokens], options: Mapping[str, Any]) -> list[Generation]:
        """Builds the requests that continue these prompts as plain text."""
        output = checked_params(options).output
        return self.generations([self.prompts.prepare(prompt, output) for prompt in prompts], options)

    def chats(
        self,
        conversations: Sequence[Any],
        tools: Any,
        thinking: Any,
        images: Sequence[Any],
        options: Mapping[str, Any],
    ) -> list[Generation]:
        """Builds the requests for each conversation's next turn. `images` has an entry for each."""
        instructions = {name: value for name, value in options.items() if name in CHAT_OPTIONS}
        options = {name: value for name, value in options.items() if name not in CHAT_OPTIONS}
        instructions["output"] = checked_params(options).output
        pairs = zip(conversations, images, strict=True)
        prompts = [self.prompts.read_chat(each, tools, thinking, own, **instructions) for each, own in pairs]
        return self.generations(prompts, options)

    def generations(
        self,
        prompts: Sequence[PreparedPrompt],
        options: Mapping[str, Any],
        kind: type[Generation] = Generation,
    ) -> list[Generation]:
        """Checks the options, and builds `n` requests for each prompt. Sample i gets the seed plus i."""
        shared = checked_params(options)
        if shared.stop_strings:
            self.prompts.require_tokenizer("a stop string")
        if outside := [token for token in shared.biases if not 0 <= token < self.prompts.vocab_size]:
            size = self.prompts.vocab_size
            raise ConfigError(f"logit_bias has the id {outside[0]}, outside the vocabulary of {size:,}")
        seeds = options["seed"] if is_list(options.get("seed")) else [options.get("seed")] * len(prompts)
        if len(seeds) != len(prompts):
            raise ConfigError(f"there are {len(seeds)} seeds for {len(prompts)} prompts")
        requests = []
        for prompt, seed in zip(prompts, seeds, strict=True):
            if seed is None and shared.temperature and self.model.mesh:
                seed = self._core.shared_seed()
            for params in shared.samples(seed):
                requests.append(kind(prompt, params, self.stop_ids, self.prompts.context_limit))
        hooking.bind(requests, self.hooks)  # now, since a stream submits its request only when it is read
        return requests


@contextlib.contextmanager
def _noting_losses(core: EngineCore) -> Iterator[None]:
    try:
        yield
    except LostPages as loss:
        if not isinstance(loss, cache_transfer.EvictedPages):
            core.note_loss(loss)
        raise


def _require_room_for_images(requests: Sequence[Request]) -> None:
    if pictures := [span.picture for request in requests for span in request.images]:
        require_room_for(max(pictures, key=lambda picture: picture.pixels.size))
