"""Turns the last layer's output into each request's results. Starting waits for nothing, and `wait` does."""

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import jax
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
    draft: int | None = None
    """The drafted token that the row has read, if it is one."""

    @property
    def is_accepted(self) -> bool:
        """The acceptance rule: a draft stands if it is the token that was sampled from the row before.

        So every token is sampled as in plain decoding. Ask this once the earlier rows have been received.
        """
        return self.draft is None or (
            not self.request.done and self.request.tokens[self.position :] == [self.draft]
        )


Result = tuple[Wanted, SamplerOutput, np.ndarray | None]
"""A position, with what was sampled there, and the logits if its request needs them."""


class Sampling(Protocol):
    next_ids: Int[Array, " rows"] | None
    """Each chunk's new token, if they are on the device in the form that the next step takes."""
    awaited: Any
    """An array that is ready once the step has run."""

    def wait(self) -> tuple[Int[np.ndarray, " rows"], Iterator[Result]]:
        """Returns each row's first layer that was not finite, and the results.

        Each result must be given to its request before the next is read. Rejected drafts have none.
        """


def start_sampling(
    runner: ModelRunner, clock: Clock, chunks: Sequence[Chunk], output: LayersOutput
) -> Sampling:
    by_chunk = list(map(_wanted, chunks))
    wanted = list(itertools.chain(*by_chunk))
    needs_host = output.hooks or any(chunk.request.needs_logits for chunk in chunks)
    is_scoring = any(len(own) > 1 + len(chunk.drafts) for chunk, own in zip(chunks, by_chunk, strict=True))
    if not runner.ends or needs_host or is_scoring or any(map(_waits_for_earlier_rows, wanted)):
        return InBlocks(runner, chunks, output, wanted)
    choices = [
        SamplingMetadata() if request.done else request.sampling_metadata(position)
        for request, position, *_ in wanted
    ]
    slots = [chunk.allocation.slot for chunk, own in zip(chunks, by_chunk, strict=True) for _ in own]
    return InOneProgram(runner, clock, output, wanted, choices, slots)


def _wanted(chunk: Chunk) -> list[Wanted]:
    request, offset = chunk.request, chunk.row - chunk.start
    certain = ((position, None) for position in range(max(chunk.start, request.first_wanted()), chunk.stop))
    pairs = itertools.chain(certain, enumerate(chunk.drafts, chunk.stop))
    return [Wanted(request, position, offset + position, draft) for position, draft in pairs]


def _waits_for_earlier_rows(wanted: Wanted) -> bool:
    """Penalties and constraints depend on the tokens so far, so such a drafted row is sampled by itself."""
    return wanted.draft is not None and wanted.request.changes_logits


class InOneProgram:
    """Each rank samples its own sequences' last rows and drafts. One fetch brings all the results."""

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
        rows = np.zeros(stage.ranks * (places := runner.sampled_rows(shape)), np.int32)
        placed = [SamplingMetadata()] * len(rows)
        for each, choice in zip(wanted, choices, strict=True):
            rank, row = divmod(each.row, shape.rows)
            self._places.append(place := rank * places + used[rank])
            rows[place], placed[place], used[rank] = row, choice, used[rank] + 1
        counts = np.array([used[rank] for rank in range(stage.ranks)], np.int32)
        stamps = np.tile(clock.stamp(), (stage.ranks, 1))
        owners = {
            place: (choice.processor, slot)
            for place, choice, slot in zip(self._places, choices, slots, strict=True)
            if choice.processor
        }
        tables, processed = runner.processors.lend(places, owners) if owners else (None, None)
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
        return first_bad, ((each, sampled.row(at), None) for each, at in pairs if each.is_accepted)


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
        choices = [SamplingMetadata() if _waits_for_earlier_rows(each) else _choice(each) for each in block]
        return logits, sampling.Samples(logits, choices)

    def _results(self) -> Iterator[Result]:
        wanted = iter(self._wanted)
        for first in range(0, len(self._wanted), _BLOCK):
            logits, samples = self._first or self._start(first)
            self._first, block = None, itertools.islice(wanted, _BLOCK)
            for index, (each, sampled) in enumerate(zip(block, samples.wait(), strict=True)):
                if each.is_accepted:
                    if _waits_for_earlier_rows(each):
                        sampled = jax.device_get(sampling.sample_processed(logits, index, _choice(each)))
                    yield each, sampled, np.asarray(logits)[index] if each.request.needs_logits else None


def _choice(wanted: Wanted) -> SamplingMetadata:
    return wanted.request.sampling_metadata(wanted.position)
