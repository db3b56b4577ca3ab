"""Disaggregated prefill: one engine whose prompts are computed on one mesh, and whose replies on another.

One thread steps both meshes, in every process. It waits for a prefill step only when nothing decodes.
"""

import contextlib
import dataclasses
import functools
import heapq
import itertools
import logging
import weakref
from collections import deque
from collections.abc import Generator, Iterable, Iterator, Sequence
from typing import Any, NoReturn

import numpy as np

from hla_jax.cache.session_cache import SessionCache
from hla_jax.cache.tiers.counts import TierStats
from hla_jax.engine import fairness, handover, hooking
from hla_jax.engine.core import EngineCore
from hla_jax.engine.handover import Handover, HandoverFailed
from hla_jax.engine.mesh_scope import mesh_scope
from hla_jax.engine.options import EngineConfig
from hla_jax.engine.pool_core import PoolCore
from hla_jax.engine.prompt_prefill import PromptPrefill
from hla_jax.engine.requests import Generation, Request
from hla_jax.engine.sizing import CachePlan
from hla_jax.engine.speculation.settings import Speculation
from hla_jax.engine.stats import Stats
from hla_jax.engine.weight_copy import WeightCopy
from hla_jax.errors import BusyError, ConfigError, DeadlineError
from hla_jax.layers.hook_blocks import active_hooks
from hla_jax.layers.model import Model
from hla_jax.prompts.pictures import Picture
from sharding.transfers import min_over_processes, shared_with_all

PIECES_PER_STEP = 32
_MAX_FAILURES = 2  # then the decode mesh computes the prompt itself
_log = logging.getLogger("hla_jax")


@dataclasses.dataclass
class _Progress:
    order: tuple[int, int]
    failures: int = 0
    on_decode: "weakref.ref[SessionCache] | None" = None  # its session's cache, whose pages need no copy


@dataclasses.dataclass(eq=False)
class _Transfer:
    """A cache from which these requests will start on the other mesh."""

    requests: Sequence[Request]
    source: PoolCore
    cache: SessionCache
    is_own: bool  # whether it was made for this, and is no session's
    handover: Handover | None = None

    @property
    def unfinished(self) -> list[Request]:
        return [request for request in self.requests if not request.done]

    @property
    def priority(self) -> int:
        return self.requests[0].scheduling.priority


class DisaggregatedCore:
    """Has the interface of `EngineCore`. Of `models` and `plans`, the decode mesh's come first."""

    def __init__(
        self,
        models: Sequence[Model],
        plans: Sequence[CachePlan],
        options: EngineConfig,
        speculations: Sequence[Speculation | None] = (None, None),
    ) -> None:
        self.options, each = options, dataclasses.replace(options, max_waiting=None)
        self.decode = PoolCore(
            models[0], plans[0], dataclasses.replace(each, prefix_cache=False), speculations[0]
        )
        unpaced = dataclasses.replace(each, max_slowdown=None, async_scheduling=False)
        self.prefill = PoolCore(models[1], plans[1], unpaced, speculations[1])
        self.prefill.join(self.decode)
        self.runner, self.updated = self.decode.runner, self.decode.updated
        self._weights, self.weight_changes = WeightCopy(*models), 0
        # Weak, since a finished request may hold a session's pages.
        self._progress = weakref.WeakKeyDictionary[Request, _Progress]()
        self._deadlines: list[tuple[float, tuple[int, int], float, weakref.ref[Request]]] = []
        self._prefilled: deque[PromptPrefill] = deque()
        self._transfers: list[_Transfer] = []
        self._starting: dict[Request, int] = {}  # handed over, but not yet decoding; with its tokens
        self.prefill.pin(functools.partial(_awaiting_handover, self._prefilled, self._transfers))
        self._stepping: EngineCore | None = None
        self._is_prefilling = self._interrupted = False
        self._steps = self._submitted = self._cached_tokens = 0
        self._handovers = self._handover_bytes = self._failures = 0

    __reduce__ = EngineCore.__reduce__

    @property
    def lock(self) -> contextlib.AbstractContextManager[bool]:
        return self.decode.lock

    @property
    def has_unfinished(self) -> bool:
        with self.lock:
            return self.decode.has_unfinished or self.prefill.has_unfinished or bool(self._between_cores())

    def steps(self, requests: Sequence[Request]) -> Generator[None, None, None]:
        return EngineCore.steps(self, requests)  # type: ignore[arg-type]

    def submit(self, requests: Sequence[Request]) -> None:
        with self.lock:
            self.notice_new_weights()
            hooking.bind(requests, active_hooks(self.runner.model))
            requests = [request for request in requests if not request.done]
            if requests and (most := self.options.max_waiting) is not None:
                count = sum(not request.done for request in self._progress)
                if count >= self.options.max_sequences + most:
                    raise BusyError(f"{count} requests are running or waiting, and max_waiting is {most}")
            with self._bookkeeping():
                self._register(requests)
                self._route(requests)

    def step(self) -> None:
        """Gives an idle prefill mesh pieces to send or a step to start, and runs a decode step."""
        with self.lock:
            self._stepping, self._steps = None, self._steps + 1
            if self._has_old_weights:
                self.notice_new_weights()
            self._expire()
            if self._is_prefilling and (not self.decode.has_unfinished or self._has_prefill_step_ended()):
                self._stepping, self._is_prefilling = self.prefill, False
                self.prefill.collect()
                self._stepping = None
            with self._bookkeeping():
                # A copy that was queued behind a prefill step would hold up the decode mesh's devices too.
                is_idle = not self._is_prefilling and not self._hand_over()
            if is_idle and self.prefill.has_unfinished and not self._is_backed_up():
                self._stepping, self._is_prefilling = self.prefill, True
                self.prefill.dispatch()
            if self.decode.has_unfinished:
                self._stepping = self.decode
                self.decode.step()
            self._stepping = None
            with self._bookkeeping():
                self._route(self.decode.take_preempted())

    def handle_error(self, error: Exception) -> None:
        with self.lock:
            if self._stepping:
                return self._stepping.handle_error(error)
            for request in self._between_cores():
                request.fail(error)
                self.updated.add([request])

    def holder(self, cache: SessionCache) -> EngineCore:
        with self.lock:
            return self.decode if self.decode.holds(cache) else self.prefill

    def image_features(self, picture: Picture) -> np.ndarray:
        with self.lock:
            self.notice_new_weights()
            mesh = self.prefill.runner.model.mesh
            assert mesh
            return shared_with_all(mesh, self.prefill.image_features(picture).astype(np.float32)).copy()

    def head(self, hidden: np.ndarray) -> np.ndarray:
        return self.decode.head(hidden)

    def backends(self) -> dict[str, str]:
        return self.decode.backends()

    def shared_seed(self) -> int:
        return self.decode.shared_seed()

    def forget_prefixes(self) -> None:
        self.prefill.forget_prefixes()

    def warm_up(self, max_patches: int) -> None:
        self.notice_new_weights()
        for core in (cores := (self.prefill, self.decode)):
            core.warm_up(max_patches)
        # Last, since a step gives the pools' shardings another spelling, for which JAX compiles again.
        for source, target in itertools.permutations(cores):
            handover.warm_up(source, target)

    def stats(self) -> Stats:
        """Adds up both meshes' counters. A request that is between them counts as waiting."""
        with self._bookkeeping():
            decode, prefill = self.decode.stats(), self.prefill.stats()
            both = {name: _sum(value, getattr(prefill, name)) for name, value in vars(decode).items()}
            own = {
                "waiting": sum(not request.done for request in self._progress) - both["running"],
                "cached_tokens": prefill.cached_tokens + self._cached_tokens,
                "most_steps_in_flight": max(decode.most_steps_in_flight, prefill.most_steps_in_flight),
                "handovers": self._handovers,
                "handover_bytes": self._handover_bytes,
                "failed_handovers": self._failures,
            }
            return Stats(**both | own)

    def notice_new_weights(self) -> None:
        with self.lock:
            self.decode.notice_new_weights()
            if self._has_old_weights:
                with self._bookkeeping(), mesh_scope(True):
                    self._drop_transfers()
                    self._weights.update()
                    self.prefill.notice_new_weights()
                    self.weight_changes = self.decode.weight_changes
                    self._route(self._between_cores())

    def restructuring(self) -> NoReturn:
        raise ConfigError(
            "a model with a prefill_mesh cannot take a new adapter; add it with mesh alone, save it, "
            "and load that with adapter="
        )

    @property
    def _has_old_weights(self) -> bool:
        """Whether the decode core has noticed new weights, which the prefill mesh does not have yet."""
        return self.weight_changes != self.decode.weight_changes

    @contextlib.contextmanager
    def _bookkeeping(self) -> Iterator[None]:
        """Guards the queues. After an interrupt, the requests that neither core holds start again."""
        with self.lock:
            was_interrupted, self._interrupted = self._interrupted, True
            if was_interrupted:
                self.decode.pin(tuple)
                self._drop_transfers()
                self._route(self._between_cores())
            self._tidy()
            yield
            self._interrupted = False

    def _register(self, requests: Sequence[Request]) -> None:
        """Takes over the deadlines, which must also hold between the cores."""
        now = self.decode.now() if any(each.scheduling.timeout for each in requests) else 0.0
        for request in requests:
            params, self._submitted = request.scheduling, self._submitted + 1
            order = fairness.queue_order(params.priority, self._steps, self._submitted)
            if params.timeout:
                deadline = now + float(params.timeout) - params.waited
                heapq.heappush(self._deadlines, (deadline, order, params.timeout, weakref.ref(request)))
            request.scheduling = dataclasses.replace(params, timeout=None)
            self._progress[request] = _Progress(order)

    def _expire(self) -> None:
        now = None
        while self._deadlines:
            deadline, _, timeout, reference = self._deadlines[0]
            if (request := reference()) and not request.done:
                if (now := self.decode.now() if now is None else now) < deadline:
                    return
                request.fail(DeadlineError(f"the request did not finish within its {timeout:g} s"))
                self.updated.add([request])
            heapq.heappop(self._deadlines)

    def _route(self, requests: Sequence[Request]) -> None:
        """Sends each request to the core that should go on with it, or queues its cache for a hand-over."""
        to_decode: list[Request] = []
        to_prefill: list[Request] = []
        for group in _with_equal_prompts(requests, most=self.runner.storage.size.slots):
            first, cache = group[0], group[0].start_cache
            holder = next((core for core in (self.decode, self.prefill) if cache and core.holds(cache)), None)
            cache = cache if holder else None
            for request in group:
                request.start_cache = cache
                self._starting.pop(request, None)
            if self._stays_on_decode(first, cache if holder is self.decode else None):
                to_decode += group
                for request in group if holder is self.prefill else ():
                    request.start_cache = None
                self._count_cached(group, cache if holder is self.decode else None)
            elif cache and holder is self.decode:
                self._transfers.append(_Transfer(group, self.decode, cache, is_own=False))
            elif not isinstance(first, Generation):
                to_prefill += group
            elif cache and cache.tokens == len(first.tokens) - 1:
                self._transfers.append(_Transfer(group, self.prefill, cache, is_own=False))
                self._count_cached(group, cache)
            else:
                to_prefill.append(PromptPrefill(group, self._prefilled.append))
        for core, own in ((self.decode, to_decode), (self.prefill, to_prefill)):
            if own:
                core.submit(own)

    def _stays_on_decode(self, request: Request, cache: SessionCache | None) -> bool:
        """Whether the request is not worth a hand-over, or cannot have one. `cache` is on the decode mesh."""
        if request.hook_set or self._progress[request].failures >= _MAX_FAILURES:
            return True
        if cache:
            return len(request.tokens) - cache.tokens <= self.options.page_size
        return isinstance(request, Generation) and len(request.tokens) == 1

    def _count_cached(self, requests: Iterable[Request], cache: SessionCache | None) -> None:
        for request in requests:
            if cache and request.cached_tokens is None:
                request.cached_tokens = cache.tokens
                self._cached_tokens += cache.tokens

    def _tidy(self) -> None:
        """Queues the prompts that are computed, and lets go of every cache that is no longer needed."""
        while self._prefilled:
            prompt = self._prefilled[0]
            self.updated.add(prompt.requests)
            for request in prompt.requests:
                if request.cached_tokens is None:
                    request.cached_tokens = prompt.cached_tokens
            if prompt.end_cache:
                self._transfers.append(_Transfer(prompt.requests, self.prefill, prompt.end_cache, True))
            else:  # an interrupt came, or new weights
                prompt.abort()
                self._route([request for request in prompt.requests if not request.done])
            prompt.end_cache = None
            self._prefilled.popleft()
        for transfer in [each for each in self._transfers if not each.unfinished]:
            self._close(transfer)
        for request, tokens in list(self._starting.items()):
            if request.done or len(request.tokens) > tokens:
                request.start_cache = None  # it has its own state by now, and holds the pages itself
                del self._starting[request]

    def _has_prefill_step_ended(self) -> bool:
        return bool(min_over_processes(self.prefill.is_collectable))

    def _is_backed_up(self) -> bool:
        """Whether enough prompts wait for the decode mesh. Each holds a copy of its recurrent state."""
        if len(self._transfers) < self.options.max_sequences:
            return False
        priority = self.prefill.top_priority
        return sum(each.priority >= priority for each in self._transfers) >= self.options.max_sequences

    def _hand_over(self) -> bool:
        """Sends a step's share of pieces. Returns whether a hand-over is left halfway."""
        budget = PIECES_PER_STEP
        while budget > 0 and not self._has_old_weights and (transfer := self._next_transfer()):
            assert transfer.handover
            try:
                budget -= transfer.handover.advance(budget)
            except HandoverFailed as failure:
                self._give_up(transfer, str(failure))
                continue
            if not transfer.handover.is_complete:
                return True
            self._deliver(transfer, transfer.handover)
        return False

    def _next_transfer(self) -> _Transfer | None:
        """Returns the hand-over that is under way, or else starts the first for which there is room."""
        if begun := next((each for each in self._transfers if each.handover), None):
            return begun
        must_wait = False  # then later prompts wait too, so that a long one cannot starve
        for transfer in sorted(self._transfers, key=lambda each: self._progress[each.requests[0]].order):
            if not transfer.source.holds(transfer.cache):
                self._give_up(transfer, "its pages were evicted")
            elif transfer.source is self.decode:
                if self._begin(transfer, self.prefill):
                    return transfer
                self._close(transfer)  # the prefill mesh is full, and the cache can be used where it is
                self._count_cached(transfer.requests, transfer.cache)
                self.decode.submit(transfer.unfinished)
            elif not must_wait:
                if self._is_due(transfer) and self._begin(transfer, self.decode):
                    return transfer
                must_wait = True
        return None

    def _is_due(self, transfer: _Transfer) -> bool:
        """Whether the decode mesh has a slot for it, or else it would be the first in line for one."""
        has_slot = len(self._starting) < self.decode.free_slots
        return has_slot or all(each.scheduling.priority < transfer.priority for each in self._starting)

    def _begin(self, transfer: _Transfer, target: PoolCore) -> bool:
        known = self._progress[transfer.requests[0]].on_decode
        # Only here: later a running request may need their pages, and must be able to finish.
        self.decode.pin(lambda: [request.start_cache for request in self._starting])
        allocated = target.allocate_copy(transfer.cache.tokens, known() if known else None)
        self.decode.pin(tuple)
        if allocated:
            transfer.handover = Handover(transfer.source, transfer.cache, target, *allocated)
        return allocated is not None

    def _deliver(self, transfer: _Transfer, done: Handover) -> None:
        self._handovers, self._handover_bytes = self._handovers + 1, self._handover_bytes + done.nbytes
        requests, transfer.handover = transfer.unfinished, None
        for request in requests:
            request.start_cache = done.copy
        self._close(transfer)
        if transfer.source is self.prefill:
            self._starting |= {request: len(request.tokens) for request in requests}
            self.decode.submit(requests)
        else:
            for request in requests:
                self._progress[request].on_decode = weakref.ref(transfer.cache)
            self._route(requests)

    def _give_up(self, transfer: _Transfer, cause: str) -> None:
        _log.warning("A hand-over between the meshes has failed, and its prompt starts again: %s.", cause)
        self._failures += 1
        self._close(transfer)
        for request in transfer.unfinished:
            self._progress[request].failures += 1
        self._route(transfer.unfinished)

    def _close(self, transfer: _Transfer) -> None:
        """Frees what a transfer holds, with any copy that is not complete."""
        if transfer.handover:
            (self.decode if transfer.source is self.prefill else self.prefill).discard(transfer.handover.copy)
        if transfer.is_own:
            transfer.source.discard(transfer.cache)
        self._transfers.remove(transfer)

    def _drop_transfers(self) -> None:
        for prompt in self._prefilled:
            prompt.abort()
            if prompt.end_cache:
                self.prefill.discard(prompt.end_cache)
        self._prefilled.clear()
        for transfer in list(self._transfers):
            self._close(transfer)
        for core in (self.decode, self.prefill):
            core.discard_copies()

    def _between_cores(self) -> list[Request]:
        """Returns the unfinished requests that neither core holds."""
        held = set(self.decode.unfinished)
        for request in self.prefill.unfinished:
            held.update(request.requests if isinstance(request, PromptPrefill) else [request])
        return [request for request in self._progress if not request.done and request not in held]


def _awaiting_handover(prompts: Iterable[PromptPrefill], transfers: Iterable[_Transfer]) -> set[Any]:
    ended = {prompt.end_cache for prompt in prompts}
    return ended | {transfer.cache for transfer in transfers if transfer.unfinished}


def _with_equal_prompts(requests: Sequence[Request], most: int) -> Iterator[list[Request]]:
    """Groups up to `most` consecutive samples of one prompt, which then share its prefill and its pages."""

    def prompt_of(request: Request) -> Any:
        if not isinstance(request, Generation) or request.first_wanted() < len(request.tokens) - 1:
            return request
        images, params = [(at, picture.digest) for at, picture in request.images], request.scheduling
        return request.tokens, images, request.start_cache, request.hook_set, params.scope, params.priority

    for _, equal in itertools.groupby(requests, prompt_of):
        samples = list(equal)
        yield from (samples[start : start + most] for start in range(0, len(samples), most))


def _sum(first: Any, second: Any) -> Any:
    if isinstance(first, dict):
        return {name: _sum(value, second[name]) for name, value in first.items()}
    return TierStats(**_sum(vars(first), vars(second))) if isinstance(first, TierStats) else first + second
