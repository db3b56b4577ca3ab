"""The loop that joins the scheduler and the runner."""

import contextlib
import copy
import dataclasses
import functools
import itertools
import logging
import secrets
import threading
import time
from collections import deque
from collections.abc import Generator, Iterator, Sequence
from typing import NamedTuple, NoReturn

import numpy as np
from jaxtyping import Array

from hla_jax.cache.session_cache import SessionCache
from hla_jax.cache.tiers.disk_pages import LostPages
from hla_jax.engine import hooking
from hla_jax.engine.abstract_step import AbstractStep
from hla_jax.engine.buckets import HEAD_ROWS
from hla_jax.engine.mesh_scope import mesh_scope
from hla_jax.engine.options import EngineConfig
from hla_jax.engine.pacing import Pacer
from hla_jax.engine.requests import Request
from hla_jax.engine.runner import ModelRunner
from hla_jax.engine.sampling import SamplerOutput, sample
from hla_jax.engine.scheduler import Chunk, Scheduler
from hla_jax.engine.sequence import ScheduledSequence
from hla_jax.engine.sizing import CachePlan
from hla_jax.engine.stats import Stats
from hla_jax.engine.storage import Storage
from hla_jax.engine.streaming import WeightReader
from hla_jax.engine.tracing import Tracer
from hla_jax.engine.updated_requests import UpdatedRequests
from hla_jax.engine.weight_watch import WeightWatch
from hla_jax.errors import BusyError, ConfigError, DeadlineError, NonFiniteError
from hla_jax.forks import require_unforked
from hla_jax.layers import program_cache
from hla_jax.layers.hook_blocks import active_hooks
from hla_jax.layers.hook_runner import require_outside_hook
from hla_jax.layers.model import Model
from hla_jax.layers.programs import ALL_FINITE, BAD_EMBEDDING, BAD_IMAGE, StepOutput
from hla_jax.memory import format_bytes
from hla_jax.prompts.pictures import Picture
from sharding.transfers import min_over_processes

_BEFORE_LAYERS = {BAD_IMAGE: "the vision tower", BAD_EMBEDDING: "the embedding"}
_log = logging.getLogger("hla_jax")


class _InFlightStep(NamedTuple):
    chunks: list[Chunk]
    stages: Iterator[StepOutput | None]
    began: float | None
    """None if it was dispatched before the host had read its tokens. Its time then includes the caller's."""


class EngineCore:
    """Any caller that waits for a request runs steps for all, so threads and open streams share batches."""

    def __init__(
        self, model: Model, plan: CachePlan, options: EngineConfig, reader: WeightReader | None = None
    ) -> None:
        shapes = model.config, model.backend, model.dtype, model.mesh, plan.size, options.step_tokens
        model.programs = program_cache.shared_by(*shapes, reader is None)
        self.options, storage = options, Storage(model, plan.size, plan.tiers)
        self.runner = ModelRunner(model, storage, options, reader)
        stages, ranks = (model.mesh.degrees.pp, model.mesh.degrees.dp) if model.mesh else (1, 1)
        max_snapshots = (
            plan.snapshot_bytes // ranks // storage.snapshot_bytes if storage.snapshot_bytes else None
        )
        if options.prefix_cache and max_snapshots == 0:
            size = format_bytes(storage.snapshot_bytes)
            _log.warning("No prefixes are shared: snapshot_bytes has no room for one snapshot of %s.", size)
        self._pacer = None
        if options.max_slowdown:
            is_encoded = self.runner.images.is_encoded if self.runner.images else lambda picture, scope: True
            self._pacer = Pacer(float(options.max_slowdown), options.step_tokens, is_encoded)
        self._scheduler = Scheduler(
            plan.size,
            options.step_tokens,
            stages,
            max_snapshots if options.prefix_cache else 0,
            self._pacer,
            ranks,
        )
        self._encoding_for: ScheduledSequence | None = None
        self._start_time = time.monotonic()
        self._weights, self.weight_changes = WeightWatch(model), 0
        self._in_flight: deque[_InFlightStep] = deque()
        self._lock, self.updated = threading.RLock(), UpdatedRequests()
        self._interrupted = False
        self._steps = self._mixed_steps = self._sliced_steps = 0
        self._tokens = self._max_in_flight = self._losses = 0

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
            sequences = itertools.chain(
                *(own for rank in self._scheduler.ranks for own in (rank.running, rank.waiting))
            )
            return not all(each.done for each in sequences)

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
            now = self._now() if any(each.scheduling.timeout for each in requests) else 0.0
            self._scheduler.submit(requests, now)

    def step(self) -> None:
        with self.lock:
            try:
                with self.exclusive():
                    self._expire()
                    self._step()
            except LostPages as loss:
                self.note_loss(loss)
            except Exception:
                self._weights.changes()  # names the cause, if the model was changed under a running request
                raise

    def handle_error(self, error: Exception) -> None:
        """Handles an error from `step`: a lone request fails, and several are retried one by one."""
        with self.lock:
            chunks = [chunk for flight in self._in_flight for chunk in flight.chunks]
            stops = {self._encoding_for: 0} if self._encoding_for else {c.sequence: c.stop for c in chunks}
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
            self.runner.warm_up()
            if self.runner.images:
                self.runner.images.warm_up(max_patches)

    def stats(self) -> Stats:
        with self.exclusive():
            scheduler, images, counts = self._scheduler, self.runner.images, self.runner.storage.counts
            scheduler.retire()
            ranks, managers = scheduler.ranks, [rank.block_manager for rank in scheduler.ranks]
            return Stats(
                steps=self._steps,
                mixed_steps=self._mixed_steps,
                sliced_steps=self._sliced_steps,
                running=len(scheduler.running),
                waiting=sum(not request.done for request in scheduler.waiting),
                tokens=self._tokens,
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
                most_steps_in_flight=self._max_in_flight,
                experts_streamed=self.runner.streamer.experts_streamed if self.runner.streamer else 0,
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
            while self._in_flight:  # such a step may still write to pages that are free
                self._advance()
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
                self._in_flight.clear()
                self._encoding_for = None
                self._scheduler.restart()
                self.runner.storage.reset()
            self._interrupted = True
            yield
            self._interrupted = False

    def _step(self) -> None:
        """Starts a step, and moves each step in flight to its next pipeline stage, the oldest first."""
        if self._is_ahead and all(chunk.request.done for chunk in self._in_flight[0].chunks):
            self._in_flight.clear()
        if not self._is_ahead and (chunks := self.runner.laid_out(self._scheduler.schedule())):
            stages = self.runner.execute(chunks, Tracer.of(self.runner, chunks))
            self._in_flight.append(_InFlightStep(chunks, stages, time.perf_counter()))
        self._max_in_flight = max(self._max_in_flight, len(self._in_flight))
        self._advance(self.runner.can_run_ahead)
        if self._pacer and self.runner.images and (wanted := self._pacer.take_picture()):
            self._encoding_for, picture = wanted
            self.runner.images.advance(picture, self._encoding_for.params.scope)
            self._encoding_for = None

    @property
    def _is_ahead(self) -> bool:
        return bool(self._in_flight) and self._in_flight[0].began is None

    def _advance(self, may_run_ahead: bool = False) -> None:
        outputs = [next(flight.stages) for flight in self._in_flight]
        if outputs and outputs[0]:
            self._finish(self._in_flight[0].chunks, outputs[0], may_run_ahead)
            self._pace(self._in_flight.popleft())
            self._scheduler.retire()

    def _run_ahead(self, current: Sequence[Chunk], input_ids: Array) -> None:
        """Dispatches the next decode step, so that the host's work overlaps with the device's."""
        if chunks := self.runner.laid_out(self._scheduler.schedule_ahead(current)):
            output = next(self.runner.execute(chunks, input_ids=input_ids))
            self._in_flight.append(_InFlightStep(chunks, iter([output]), began=None))

    def _pace(self, flight: _InFlightStep) -> None:
        shares = {chunk.sequence: chunk.share for chunk in flight.chunks if chunk.share}
        self._sliced_steps += bool(shares)
        if not self._pacer or flight.began is None:
            return
        if not self._scheduler.has_several_callers:
            self._pacer.forget()
        elif shares or all(chunk.stop - chunk.start == 1 for chunk in flight.chunks):
            self._pacer.learn(shares, self._synchronised(time.perf_counter() - flight.began))

    def _expire(self) -> None:
        deadlines = self._scheduler.deadlines
        now = self._now() if deadlines.first() else 0.0
        while (first := deadlines.first()) and now >= first[0]:
            message = f"the request did not finish within its {first[1].params.timeout:g} s"
            first[1].request.fail(DeadlineError(message))
            self.updated.add([first[1].request])

    def _now(self) -> float:
        return self._synchronised(time.monotonic() - self._start_time)

    def _synchronised(self, seconds: float) -> float:
        """Returns the least of all processes' times, since those of a mesh must take the same steps."""
        if not self.runner.model.mesh:
            return seconds
        with mesh_scope(True):
            return min_over_processes(round(seconds * 1e6)) / 1e6

    def _finish(self, chunks: list[Chunk], output: StepOutput, may_run_ahead: bool) -> None:
        self.updated.add(chunk.request for chunk in chunks)
        self.runner.storage.require_intact()
        if tracer := Tracer.of(self.runner, chunks):
            tracer.receive(None, {"final_hidden": self.runner.fetch(output.hidden)})
        results = self._sample(chunks, output.hidden, may_run_ahead)
        first = list(itertools.islice(results, 1))  # now, so that the head is queued behind the layers
        bad_layers = self.runner.fetch(output.first_bad)
        for chunk in chunks:
            if (layer := bad_layers[chunk.rows].min()) != ALL_FINITE:
                _fail(chunk.request, _BEFORE_LAYERS.get(layer, f"layer {layer}"))
        live = [c for c in chunks if not c.request.done and c.sequence.allocation is c.allocation]
        for request, position, sampled, logits in itertools.chain(first, results):
            if not sampled.finite:
                _fail(request, "the final norm or the output head")
            if not request.done:
                request.receive(position, sampled, logits)
        for chunk in live:
            self._scheduler.publish(chunk)
            sequence = chunk.sequence
            is_last = sequence.done and chunk.stop == sequence.computed
            if is_last and sequence.params.keeps_cache and not sequence.is_stale:
                self._keep_for_session(chunk)
        tokens = sum(chunk.stop - chunk.start for chunk in chunks)
        self._steps += 1
        self._mixed_steps += len({chunk.stop - chunk.start == 1 for chunk in chunks}) > 1
        self._tokens += tokens
        self.runner.experts.after_step(tokens, is_idle=not self.has_unfinished)

    def _keep_for_session(self, chunk: Chunk) -> None:
        storage = self.runner.storage
        state = storage.snapshot(chunk.rank, chunk.allocation.slot, range(len(storage.parts)))
        chunk.request.end_cache = self._scheduler.keep_for_session(chunk, state)

    def _sample(
        self, chunks: Sequence[Chunk], hidden: Array, may_run_ahead: bool
    ) -> Iterator[tuple[Request, int, SamplerOutput, np.ndarray | None]]:
        """Samples at the positions that requests want, a block at a time to bound memory."""
        wanted = [
            (chunk.request, position, chunk.row + position - chunk.start)
            for chunk in chunks
            for position in range(max(chunk.start, chunk.request.first_wanted()), chunk.stop)
        ]
        is_one_each = [row for _, _, row in wanted] == [chunk.rows.stop - 1 for chunk in chunks]
        may_run_ahead &= is_one_each and len(wanted) <= HEAD_ROWS[-1]
        on_tokens = functools.partial(self._run_ahead, chunks) if may_run_ahead else None
        for start in range(0, len(wanted), HEAD_ROWS[-1]):
            block = wanted[start : start + HEAD_ROWS[-1]]
            logits = hooking.hooked_logits(self.runner.logits(hidden, [row for _, _, row in block]), block)
            choices = [request.sampling_metadata(position) for request, position, _ in block]
            results = sample(logits, choices, on_tokens)
            for index, ((request, position, _), sampled) in enumerate(zip(block, results, strict=True)):
                yield request, position, sampled, np.asarray(logits)[index] if request.needs_logits else None


def _fail(request: Request, where: str) -> None:
    cause = f"non-finite values (NaN or infinity) first appear in {where}; check the weights there"
    request.fail(NonFiniteError(cause))
