"""Turns the last layer's output into each request's results. Starting waits for nothing, and `wait` does."""

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
from jaxtyping import Array, Int

from hla_jax.engine import hooking, sampling
from hla_jax.engine.buckets import HEAD_ROWS
from hla_jax.engine.clock import Clock
from hla_jax.engine.requests import Request
from hla_jax.engine.runner import LayersOutput, ModelRunner
from hla_jax.engine.sampling import SamplerOutput, SamplingMetadata
from hla_jax.engine.scheduler import Chunk
from hla_jax.engine.step_ends import SamplerInputs
from hla_jax.engine.tracing import Tracer
from sharding import transfers

_BLOCK = HEAD_ROWS[-1]


class Wanted(NamedTuple):
    """A position whose logits a request needs, and its row of the step."""

    request: Request
    position: int
    row: int


Result = tuple[Request, int, SamplerOutput, np.ndarray | None]
"""A request and its position, with what was sampled there, and the logits if it needs them."""


class Sampling(Protocol):
    next_ids: Int[Array, " rows"] | None
    """Each chunk's new token, if they are on the device in the form that the next step takes."""
    awaited: Any
    """An array that is ready once the step has run."""

    def wait(self) -> tuple[Int[np.ndarray, " rows"], Iterator[Result]]:
        """Returns each row's first layer that was not finite, and the results."""


def start_sampling(
    runner: ModelRunner, clock: Clock, chunks: Sequence[Chunk], output: LayersOutput
) -> Sampling:
    positions = [range(max(chunk.start, chunk.request.first_wanted()), chunk.stop) for chunk in chunks]
    wanted = [
        Wanted(chunk.request, position, chunk.row + position - chunk.start)
        for chunk, own in zip(chunks, positions, strict=True)
        for position in own
    ]
    needs_host = output.hooks or any(chunk.request.needs_logits for chunk in chunks)
    if not runner.ends or needs_host or any(len(own) > 1 for own in positions):
        return InBlocks(runner, chunks, output, wanted)
    choices = [
        SamplingMetadata() if request.done else request.sampling_metadata(position)
        for request, position, _ in wanted
    ]
    slots = [chunk.allocation.slot for chunk, own in zip(chunks, positions, strict=True) if own]
    return InOneProgram(runner, clock, output, wanted, choices, slots)


class InOneProgram:
    """Each rank samples its own rows, at most one for each sequence. One fetch brings all the results."""

    def __init__(
        self,
        runner: ModelRunner,
        clock: Clock,
        output: LayersOutput,
        wanted: Sequence[Wanted],
        choices: Sequence[SamplingMetadata],
        slots: Sequence[int],
    ) -> None:
        assert runner.ends
        self._clock, self._wanted, self._places = clock, wanted, list[int]()
        stage, shape, used = output.stage, output.shape, Counter[int]()
        rows = np.zeros(stage.ranks * shape.sequences, np.int32)
        placed = [SamplingMetadata()] * len(rows)
        for each, choice in zip(wanted, choices, strict=True):
            rank, row = divmod(each.row, shape.rows)
            self._places.append(place := rank * shape.sequences + used[rank])
            rows[place], placed[place], used[rank] = row, choice, used[rank] + 1
        counts = np.array([used[rank] for rank in range(stage.ranks)], np.int32)
        stamps = np.tile(clock.stamp(), (stage.ranks, 1))
        owners = {
            place: (choice.processor, slot)
            for place, choice, slot in zip(self._places, choices, slots, strict=True)
            if choice.processor
        }
        tables, processed = runner.processors.lend(shape.sequences, owners) if owners else (None, None)
        inputs = SamplerInputs(rows, sampling.as_columns(placed), counts, stamps, processed)
        self._results, ids, tables = runner.ends.end(stage, output.carry, output.sequences, inputs, tables)
        if tables:
            runner.processors.take_back(tables)
        self.next_ids, self.awaited = ids if shape.is_decode else None, self._results.words
        self._fetch = transfers.start_fetch(stage.mesh, self.awaited) if stage.mesh else None

    def wait(self) -> tuple[Int[np.ndarray, " rows"], Iterator[Result]]:
        words = self._fetch() if self._fetch else np.asarray(self.awaited)
        sampled, first_bad, stamps = self._results.with_words(words).opened()
        self._clock.receive(stamps)
        pairs = zip(self._wanted, self._places, strict=True)
        return first_bad, ((each.request, each.position, sampled.row(at), None) for each, at in pairs)


class InBlocks:
    """Samples any positions, a block at a time to bound memory, on one device of every process."""

    def __init__(
        self,
        runner: ModelRunner,
        chunks: Sequence[Chunk],
        output: LayersOutput,
        wanted: Sequence[Wanted],
    ) -> None:
        self._runner, self._wanted = runner, wanted
        normed = runner.final_norm(output)
        self._hidden, self.awaited = normed.hidden, normed.first_bad
        if tracer := Tracer.of(runner, chunks):
            tracer.receive(None, {"final_hidden": runner.fetch(self._hidden)})
        self._first = self._start(0) if wanted else None
        is_one_each = [each.row for each in wanted] == [chunk.rows.stop - 1 for chunk in chunks]
        is_whole = is_one_each and len(wanted) <= _BLOCK and not runner.ends
        self.next_ids = self._first[1].tokens if self._first and is_whole else None

    def wait(self) -> tuple[Int[np.ndarray, " rows"], Iterator[Result]]:
        return self._runner.fetch(self.awaited), self._results()

    def _start(self, first: int) -> tuple[Array, sampling.Samples]:
        block = self._wanted[first : first + _BLOCK]
        logits = hooking.hooked_logits(self._runner.logits(self._hidden, [each.row for each in block]), block)
        choices = [request.sampling_metadata(position) for request, position, _ in block]
        return logits, sampling.Samples(logits, choices)

    def _results(self) -> Iterator[Result]:
        wanted = iter(self._wanted)
        for first in range(0, len(self._wanted), _BLOCK):
            logits, samples = self._first or self._start(first)
            self._first, block = None, itertools.islice(wanted, _BLOCK)
            for index, ((request, position, _), sampled) in enumerate(
                zip(block, samples.wait(), strict=True)
            ):
                yield request, position, sampled, np.asarray(logits)[index] if request.needs_logits else None
