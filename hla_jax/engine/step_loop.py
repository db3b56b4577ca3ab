"""Keeps steps in flight: dispatches the scheduler's steps, and gives their results to the requests."""

import dataclasses
import time
from collections import deque
from collections.abc import Iterator
from typing import Any

from hla_jax.engine.clock import Clock
from hla_jax.engine.pacing import Pacer
from hla_jax.engine.requests import Request
from hla_jax.engine.runner import LayersOutput, ModelRunner
from hla_jax.engine.scheduler import Chunk, Scheduler
from hla_jax.engine.sequence import ScheduledSequence
from hla_jax.engine.speculation.speculator import Speculator
from hla_jax.engine.step_sampling import Sampling, start_sampling
from hla_jax.engine.tracing import Tracer
from hla_jax.engine.updated_requests import UpdatedRequests
from hla_jax.errors import NonFiniteError
from hla_jax.layers.programs import ALL_FINITE, BAD_EMBEDDING, BAD_IMAGE

_BEFORE_LAYERS = {BAD_IMAGE: "the vision tower", BAD_EMBEDDING: "the embedding"}


@dataclasses.dataclass
class _Step:
    chunks: list[Chunk]
    stages: Iterator[LayersOutput | None]
    began: float | None
    """None if it was dispatched before the host had read its tokens. Its time then includes the caller's."""
    output: LayersOutput | None = None
    """Set once its last stage is dispatched."""
    sampling: Sampling | None = None


class StepLoop:
    """A turn is a `dispatch`, which queues work on the devices, and a `collect`, which waits for a step."""

    def __init__(
        self,
        runner: ModelRunner,
        scheduler: Scheduler,
        pacer: Pacer | None,
        clock: Clock,
        updated: UpdatedRequests,
        speculator: Speculator | None = None,
    ) -> None:
        self._runner, self._scheduler, self._pacer = runner, scheduler, pacer
        self._clock, self._updated, self._speculator = clock, updated, speculator
        self.in_flight: deque[_Step] = deque()
        self._encoding_for: ScheduledSequence | None = None
        self.steps = self.mixed_steps = self.sliced_steps = self.tokens = self.most_in_flight = 0

    def dispatch(self) -> None:
        """Starts a step, and moves each step in flight to its next stage. The oldest is then sampled."""
        steps = self.in_flight
        if steps and steps[0].sampling:
            return
        while steps and steps[0].began is None and all(chunk.request.done for chunk in steps[0].chunks):
            steps.popleft()
        if not (steps and steps[0].output):
            self._start(self._scheduler.schedule())
            self.most_in_flight = max(self.most_in_flight, len(steps))
            self._advance()
        if not steps or not (output := (oldest := steps[0]).output):
            return
        self._runner.storage.require_intact()
        oldest.sampling = start_sampling(self._runner, self._clock, oldest.chunks, output)
        can_run_ahead = self._runner.can_run_ahead and oldest.sampling.next_ids is not None
        if can_run_ahead and (chunks := self._scheduler.schedule_ahead(oldest.chunks)):
            self._start(chunks, oldest.sampling.next_ids)
            self._advance()

    @property
    def is_collectable(self) -> bool:
        """Whether `collect` would not wait for this process's devices."""
        if not (sampling := self.in_flight[0].sampling if self.in_flight else None):
            return True
        return not sampling.awaited.sharding.addressable_devices or sampling.awaited.is_ready()

    def collect(self) -> None:
        """Finishes the oldest step, if it has left the last stage."""
        if self.in_flight and (sampling := self.in_flight[0].sampling):
            self._finish(self.in_flight[0].chunks, sampling)
            self._pace(self.in_flight.popleft())
            self._scheduler.retire()
        if self._pacer and self._runner.images and (wanted := self._pacer.take_picture()):
            self._encoding_for, picture = wanted
            self._runner.images.advance(picture, self._encoding_for.params.scope)
            self._encoding_for = None

    def dispatch_all_stages(self) -> None:
        """Queues the rest of every step in flight, so that later work on the cache runs after them."""
        while not all(step.output for step in self.in_flight):
            self._advance()

    def suspects(self) -> dict[ScheduledSequence, int]:
        """Returns the sequences that may have caused an error, and the position at which each one stopped."""
        if self._encoding_for:
            return {self._encoding_for: 0}
        return {chunk.sequence: chunk.stop for step in self.in_flight for chunk in step.chunks}

    def clear(self) -> None:
        self.in_flight.clear()
        self._encoding_for = None

    def _start(self, chunks: list[Chunk], input_ids: Any = None) -> None:
        if chunks := self._runner.laid_out(chunks):
            stages = self._runner.execute(chunks, Tracer.of(self._runner, chunks), input_ids=input_ids)
            self.in_flight.append(_Step(chunks, stages, time.perf_counter() if input_ids is None else None))

    def _advance(self) -> None:
        for step in self.in_flight:
            step.output = step.output or next(step.stages)

    def _finish(self, chunks: list[Chunk], sampling: Sampling) -> None:
        self._updated.add(chunk.request for chunk in chunks)
        bad_layers, results = sampling.wait()
        for chunk in chunks:
            _require_finite(chunk.request, bad_layers[chunk.row : chunk.rows.stop - len(chunk.drafts)].min())
        live = [c for c in chunks if not c.request.done and c.sequence.allocation is c.allocation]
        for (request, position, row, _), sampled, logits in results:
            _require_finite(request, bad_layers[row])  # a drafted row matters only once it is accepted
            if not sampled.finite:
                _fail(request, "the final norm or the output head")
            if not request.done:
                request.receive(position, sampled, logits)
        if self._speculator and (output := self.in_flight[0].output):
            live = self._speculator.finish(live, output)
        for chunk in live:
            self._scheduler.publish(chunk)
            sequence = chunk.sequence
            is_last = sequence.done and chunk.stop == sequence.computed
            if is_last and sequence.params.keeps_cache and not sequence.is_stale:
                self._keep_for_session(chunk)
        tokens = sum(chunk.length for chunk in chunks)
        self.steps += 1
        self.mixed_steps += len({chunk.stop - chunk.start == 1 for chunk in chunks}) > 1
        self.tokens += tokens
        self._runner.experts.after_step(tokens, is_idle=not self._scheduler.has_unfinished)

    def _keep_for_session(self, chunk: Chunk) -> None:
        storage = self._runner.storage
        state = storage.snapshot(chunk.rank, chunk.allocation.slot, range(len(storage.parts)))
        chunk.request.end_cache = self._scheduler.keep_for_session(chunk, state)

    def _pace(self, step: _Step) -> None:
        shares = {chunk.sequence: chunk.share for chunk in step.chunks if chunk.share}
        self.sliced_steps += bool(shares)
        if not self._pacer or step.began is None:
            return
        if not self._scheduler.has_several_callers:
            self._pacer.forget()
        elif shares or all(chunk.stop - chunk.start == 1 for chunk in step.chunks):
            self._pacer.learn(shares, time.perf_counter() - step.began)


def _require_finite(request: Request, first_bad: int) -> None:
    if first_bad != ALL_FINITE:
        _fail(request, _BEFORE_LAYERS.get(first_bad, f"layer {first_bad}"))


def _fail(request: Request, where: str) -> None:
    cause = f"non-finite values (NaN or infinity) first appear in {where}; check the weights there"
    request.fail(NonFiniteError(cause))
