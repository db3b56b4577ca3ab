"""Joins the scheduler and the runner under one lock, and recovers from errors and interrupts."""

import contextlib
import copy
import dataclasses
import logging
import secrets
import threading
from collections.abc import Generator, Iterator, Sequence
from typing import NoReturn

import numpy as np

from hla_jax.cache.session_cache import SessionCache
from hla_jax.cache.tiers.disk_pages import LostPages
from hla_jax.engine import hooking
from hla_jax.engine.abstract_step import AbstractStep
from hla_jax.engine.clock import Clock
from hla_jax.engine.mesh_scope import mesh_scope
from hla_jax.engine.options import EngineConfig
from hla_jax.engine.pacing import Pacer
from hla_jax.engine.requests import Request
from hla_jax.engine.runner import ModelRunner
from hla_jax.engine.scheduler import Scheduler
from hla_jax.engine.sizing import CachePlan
from hla_jax.engine.speculation.settings import Speculation
from hla_jax.engine.speculation.speculator import Speculator
from hla_jax.engine.stats import Stats
from hla_jax.engine.step_loop import StepLoop
from hla_jax.engine.storage import Storage
from hla_jax.engine.streaming import WeightReader
from hla_jax.engine.updated_requests import UpdatedRequests
from hla_jax.engine.warm_up import warm_up
from hla_jax.engine.weight_watch import WeightWatch
from hla_jax.errors import BusyError, ConfigError, DeadlineError
from hla_jax.forks import require_unforked
from hla_jax.layers import program_cache
from hla_jax.layers.hook_blocks import active_hooks
from hla_jax.layers.hook_runner import require_outside_hook
from hla_jax.layers.model import Model
from hla_jax.memory import format_bytes
from hla_jax.prompts.pictures import Picture
from sharding.transfers import min_over_processes

_log = logging.getLogger("hla_jax")


class EngineCore:
    """Any caller that waits for a request runs steps for all, so threads and open streams share batches."""

    def __init__(
        self,
        model: Model,
        plan: CachePlan,
        options: EngineConfig,
        reader: WeightReader | None = None,
        speculation: Speculation | None = None,
    ) -> None:
        shapes = model.config, model.backend, model.dtype, model.mesh, plan.size, options.step_tokens
        model.programs = program_cache.shared_by(*shapes, reader is None)
        self.options, self.speculation = options, speculation
        storage = Storage(model, plan.size, plan.tiers, speculation.module if speculation else None)
        budget, taps = (speculation.budget(options), speculation.taps) if speculation else (None, {})
        self.runner = ModelRunner(model, storage, options, reader, budget, taps)
        stages, ranks = (model.mesh.degrees.pp, model.mesh.degrees.dp) if model.mesh else (1, 1)
        max_snapshots = (
            plan.snapshot_bytes // ranks // storage.snapshot_bytes if storage.snapshot_bytes else None
        )
        if options.prefix_cache and max_snapshots == 0:
            size = format_bytes(storage.snapshot_bytes) + f" on each of {ranks} ranks" * (ranks > 1)
            _log.warning("No prefixes are shared: snapshot_bytes has no room for one snapshot of %s.", size)
        self.clock, pacer = Clock(model.mesh is not None), None
        if options.max_slowdown:
            is_encoded = self.runner.images.is_encoded if self.runner.images else lambda picture, scope: True
            pacer = Pacer(float(options.max_slowdown), options.step_tokens, is_encoded, self.clock.agreed)
        self._scheduler = Scheduler(
            plan.size,
            options.step_tokens,
            stages,
            max_snapshots if options.prefix_cache else 0,
            pacer,
            ranks,
            budget,
        )
        self._speculator = Speculator(speculation, self.runner, self._scheduler) if speculation else None
        self._weights, self.weight_changes = WeightWatch(model), 0
        self._lock, self.updated = threading.RLock(), UpdatedRequests()
        self._loop = StepLoop(self.runner, self._scheduler, pacer, self.clock, self.updated, self._speculator)
        self._interrupted, self._losses = False, 0

    def __reduce__(self) -> NoReturn:
        raise ConfigError(
            "an LLM cannot be pickled or deep-copied, since it holds device memory and compiled programs; "
            "call hla_jax.load again, after llm.save if the weights have changed"
        )

    @property
    def lock(self) -> contextlib.AbstractContextManager[bool]:
        require_unforked()  # first, since the thread that holds the lock may not exist here
        return self._lock

    @property
    def has_unfinished(self) -> bool:
        with self.lock:
            return self._scheduler.has_unfinished

    def steps(self, requests: Sequence[Request]) -> Generator[None, None, None]:
        """Yields after each step until the requests are done. Leaving early cancels them."""
        try:
            self.submit(requests)
            pending = list(reversed(requests))
            while pending:
                if pending[-1].done:
                    if error := pending.pop().error:
                        raise error
                    continue
                self.step()
                yield
        finally:
            for request in requests:
                request.abort()

    def submit(self, requests: Sequence[Request]) -> None:
        """Queues the requests of one call, or raises `BusyError` if too many are waiting."""
        with self.lock:
            self.notice_new_weights()
            hooking.bind(requests, active_hooks(self.runner.model))
            if (most := self.options.max_waiting) is not None:
                count = len(self._scheduler.unfinished)
                if count >= self.options.max_sequences + most and not all(each.done for each in requests):
                    raise BusyError(f"{count} requests are running or waiting, and max_waiting is {most}")
            now = self.now() if any(each.scheduling.timeout for each in requests) else 0.0
            self._scheduler.submit(requests, now)

    def step(self) -> None:
        with self._stepping():
            self._expire()
            self._loop.dispatch()
            self._loop.collect()

    def dispatch(self) -> None:
        """Does the first half of `step`, which waits for no result. Until `collect`, it does no more."""
        with self._stepping():
            self._expire()
            self._loop.dispatch()

    @property
    def is_collectable(self) -> bool:
        """Whether `collect` would not wait for this process's devices."""
        with self.lock:
            return self._interrupted or self._loop.is_collectable

    def collect(self) -> None:
        """Does the second half of `step`: it finishes the oldest step, if that has left the last stage."""
        with self._stepping():
            self._loop.collect()

    def now(self) -> float:
        """Returns the seconds since the engine started, the same in every process of the mesh."""
        return self.clock.now()

    def handle_error(self, error: Exception) -> None:
        """Handles an error from `step`: a lone request fails, and several are retried one by one."""
        with self.lock:
            stops = self._loop.suspects()
            for sequence in stops or self._scheduler.running or self._scheduler.unfinished:
                if len(stops) <= 1 or sequence.suspect_until == stops[sequence]:
                    sequence.request.fail(error)
                    self.updated.add([sequence.request])
                sequence.suspect_until = stops.get(sequence, 0)

    def image_features(self, picture: Picture) -> np.ndarray:
        assert self.runner.images
        self.notice_new_weights()
        with self.lock, mesh_scope(self.runner.model.mesh is not None):
            return self.runner.images.features(picture).copy()

    def head(self, hidden: np.ndarray) -> np.ndarray:
        self.notice_new_weights()
        with self.exclusive():
            return self.runner.head(hidden)

    def backends(self) -> dict[str, str]:
        self.notice_new_weights()
        model, size = self.runner.model, dataclasses.replace(self.runner.storage.size, hot_pages=None)
        with mesh_scope(model.mesh is not None):
            return AbstractStep(model, size, 1, 1, model.config.max_positions, split=False).backends()

    def shared_seed(self) -> int:
        """Returns a random seed that is the same in every process of the mesh."""
        with self.exclusive():
            return min_over_processes(secrets.randbits(62))

    def warm_up(self, max_patches: int) -> None:
        self.notice_new_weights()
        with self.exclusive():
            warm_up(self.runner, self.clock, self._speculator)
            if self.runner.images:
                self.runner.images.warm_up(max_patches)

    def stats(self) -> Stats:
        with self.exclusive():
            scheduler, images, counts = self._scheduler, self.runner.images, self.runner.storage.counts
            scheduler.retire()
            ranks, managers = scheduler.ranks, [rank.block_manager for rank in scheduler.ranks]
            return Stats(
                steps=self._loop.steps,
                mixed_steps=self._loop.mixed_steps,
                sliced_steps=self._loop.sliced_steps,
                running=len(scheduler.running),
                waiting=sum(not request.done for request in scheduler.waiting),
                tokens=self._loop.tokens,
                preemptions=sum(rank.preemptions for rank in ranks),
                free_pages=sum(each.free_pages for each in managers),
                held_pages=sum(each.held_pages for each in managers),
                idle_pages=sum(each.idle_pages for each in managers),
                total_pages=sum(each.total_pages for each in managers),
                prefix_hits=sum(rank.prefix_hits for rank in ranks),
                cached_tokens=sum(rank.cached_tokens for rank in ranks),
                evicted_pages=sum(each.evicted_pages for each in managers),
                copied_pages=scheduler.copied_pages,
                snapshots=sum(len(each.tree.snapshots) for each in managers),
                sessions_dropped=sum(rank.session_caches.dropped for rank in ranks),
                tiers={name: copy.copy(getattr(counts, name)) for name in ("device", "host", "disk")},
                prefetched_rows=counts.prefetched_rows,
                cache_losses=self._losses,
                images_encoded=images.encoded if images else 0,
                image_cache_hits=images.hits if images else 0,
                expert_load=self.runner.experts.by_device(),
                experts_copied=self.runner.experts.copied,
                most_steps_in_flight=self._loop.most_in_flight,
                experts_streamed=self.runner.streamer.experts_streamed if self.runner.streamer else 0,
                drafted_tokens=self._speculator.drafted_tokens if self._speculator else 0,
                accepted_tokens=self._speculator.accepted_tokens if self._speculator else 0,
            )

    def notice_new_weights(self) -> None:
        with self.lock:
            changes = self._weights.changes()  # a refusal must not count as an interrupted step
            with self.exclusive():
                if changes:
                    self._scheduler.forget()
                    self.weight_changes += 1
                    self._weights.accept(changes)

    @contextlib.contextmanager
    def restructuring(self) -> Iterator[Model]:
        with self.lock:
            self.notice_new_weights()  # refuses what was changed outside this block
            try:
                with mesh_scope(self.runner.model.mesh is not None):
                    yield self.runner.model
            finally:
                with self.exclusive():
                    self._scheduler.forget()
                    self.runner.notice_new_structure()
                    self._weights = WeightWatch(self.runner.model)
                    self.weight_changes += 1

    def forget_prefixes(self) -> None:
        with self.exclusive():
            self._scheduler.forget_prefixes()

    def allocate_session(self, tokens: int) -> SessionCache | None:
        """Allocates pages for the caller to fill. Returns None if running requests hold too many."""
        self.notice_new_weights()
        with self.exclusive():
            self._loop.dispatch_all_stages()  # a step in flight may still write to pages that are free
            return self._scheduler.allocate_session(tokens)

    def note_loss(self, loss: LostPages) -> None:
        """Records a disk tier failure, which empties the cache. A request fails if it meets a second."""
        _log.warning("The cache is computed again: %s.", loss.error)
        with self.lock:
            self._losses += 1
            for sequence in self._scheduler.running:
                if sequence.has_lost_pages:
                    sequence.request.fail(loss.error)
                sequence.has_lost_pages = True

    @contextlib.contextmanager
    def exclusive(self) -> Iterator[None]:
        """Locks the engine. Ctrl-C can interrupt even a clean-up, so the next caller resets all state."""
        with self.lock, mesh_scope(self.runner.model.mesh is not None):
            if self._interrupted:
                require_outside_hook()  # whose call would start a step in the middle of another
                if self._speculator:
                    self._speculator.require_outside_draft()
                self._loop.clear()
                self._scheduler.restart()
                self.runner.storage.reset()
            self._interrupted = True
            yield
            self._interrupted = False

    @contextlib.contextmanager
    def _stepping(self) -> Iterator[None]:
        with self.lock:
            try:
                with self.exclusive():
                    yield
            except LostPages as loss:
                self.note_loss(loss)
            except Exception:
                self._weights.changes()  # names the cause, if the model was changed under a running request
                raise

    def _expire(self) -> None:
        deadlines = self._scheduler.deadlines
        now = self.clock.recent() if deadlines.first() else 0.0
        while (first := deadlines.first()) and now >= first[0]:
            message = f"the request did not finish within its {first[1].params.timeout:g} s"
            first[1].request.fail(DeadlineError(message))
            self.updated.add([first[1].request])
