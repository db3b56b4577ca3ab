"""What follows a step's results: the commit of the accepted drafts, and the draft's next proposals."""

import dataclasses
import itertools
import traceback
import weakref
from collections import Counter
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import Array

from hla_jax.engine.runner import LayersOutput, ModelRunner
from hla_jax.engine.scheduler import Chunk, Scheduler
from hla_jax.engine.sequence import ScheduledSequence
from hla_jax.engine.speculation.backoff import Acceptance, matching
from hla_jax.engine.speculation.draft import DraftSequence, DraftStep
from hla_jax.engine.speculation.model_draft import ModelDraft
from hla_jax.engine.speculation.settings import Speculation
from hla_jax.errors import ConfigError, brief, is_integer
from hla_jax.layers.stage import BY_RANK, PER_DEVICE, StageContext
from hla_jax.layers.user_hooks import point_name


@dataclasses.dataclass
class _Progress:
    acceptance: Acceptance = dataclasses.field(default_factory=Acceptance)
    state: dict[str, Any] = dataclasses.field(default_factory=dict)


class Speculator:
    def __init__(self, speculation: Speculation, runner: ModelRunner, scheduler: Scheduler) -> None:
        assert runner.budget
        self._speculation, self._runner, self._scheduler = speculation, runner, scheduler
        self._draft, self._budget = speculation.draft, runner.budget
        self._progress = weakref.WeakKeyDictionary[ScheduledSequence, _Progress]()
        self.drafted_tokens = self.accepted_tokens = 0

    def finish(self, chunks: Sequence[Chunk], output: LayersOutput) -> list[Chunk]:
        """Takes chunks whose requests have their new tokens, and adds chunks for the accepted drafts."""
        for chunk in chunks:
            generated = chunk.request.tokens[chunk.stop : chunk.stop + len(chunk.drafts)]
            self.drafted_tokens += len(chunk.drafts)
            self.accepted_tokens += matching(chunk.drafts, generated)
        runs = self._scheduler.accept(chunks)
        self._commit(runs, output)
        self._propose(
            chunks, [(own or [chunk])[-1].stop for chunk, own in zip(chunks, runs, strict=True)], output
        )
        kept, storage = [*chunks, *itertools.chain(*runs)], self._runner.storage
        for chunk in kept:
            if chunk.snapshot is not None:
                chunk.snapshot.update(
                    storage.snapshot(chunk.rank, chunk.allocation.slot, storage.draft_layers)
                )
        return kept

    def warm_up(self, output: LayersOutput) -> None:
        """Compiles what may follow a step of this shape, which has no sequences."""
        if output.drafts:
            output.drafts.commit(self._runner.storage, output.records, [])
        step = DraftStep([], self._values(output), self._runner, output.shape)
        if isinstance(self._draft, ModelDraft):
            self._draft.warm_up(step)

    def require_outside_draft(self) -> None:
        """Refuses a call from inside the draft. It may call another model."""
        frames = (frame for frame, _ in traceback.walk_stack(None) if frame.f_code is self._propose.__code__)
        if any(frame.f_locals["self"] is self for frame in frames):
            raise ConfigError("a draft cannot call the model that it drafts for, which is in mid-step")

    def _commit(self, runs: Sequence[Sequence[Chunk]], output: LayersOutput) -> None:
        """A sequence has several runs of accepted rows if the prefix cache wants the state between them."""
        storage = self._runner.storage
        for each in itertools.zip_longest(*runs) if output.drafts else ():
            assert output.drafts
            output.drafts.commit(storage, output.records, accepted := [chunk for chunk in each if chunk])
            for chunk in accepted:
                if chunk.snapshot is not None:
                    chunk.snapshot.update(
                        storage.snapshot(chunk.rank, chunk.allocation.slot, storage.model_layers)
                    )

    def _propose(self, chunks: Sequence[Chunk], stops: Sequence[int], output: LayersOutput) -> None:
        decoding = Counter(
            chunk.rank for chunk, stop in zip(chunks, stops, strict=True) if _is_anchor(chunk, stop)
        )
        sequences, counts = [], []
        for chunk, stop in zip(chunks, stops, strict=True):
            if not (progress := self._progress.get(chunk.sequence)):
                progress = self._progress[chunk.sequence] = _Progress()
            progress.acceptance.score(chunk.request.tokens)
            most = self._budget.per_sequence(decoding[chunk.rank]) if _is_anchor(chunk, stop) else 0
            least_chance = self._budget.least_chance(decoding[chunk.rank])
            asked, verified = self._counts(chunk, most, least_chance, progress.acceptance)
            rows, positions = slice(chunk.row, chunk.row + stop - chunk.start), range(chunk.start, stop)
            sequences.append(
                DraftSequence(chunk.request.tokens, asked, positions, rows, progress.state, chunk)
            )
            counts.append(verified)
        if not sequences:
            return
        proposals = self._draft.propose(
            DraftStep(sequences, self._values(output), self._runner, output.shape)
        )
        for each, proposal, count in zip(sequences, self._checked(proposals, sequences), counts, strict=True):
            sequence = each.chunk.sequence
            if each.count:
                self._progress[sequence].acceptance.expect(len(each.tokens), proposal)
            if _is_anchor(each.chunk, each.positions.stop):
                sequence.awaits_drafts = bool(proposal[:count])
                # With asynchronous scheduling, the anchor may be in a step already.
                sequence.drafts = proposal[:count] if sequence.remaining == 1 else ()

    def _counts(
        self, chunk: Chunk, most: int, least_chance: float, acceptance: Acceptance
    ) -> tuple[int, int]:
        """Returns how many tokens to ask for, and how many of those to verify. A probe is not verified."""
        request = chunk.request
        most, length = min(most, request.most_drafts()), len(request.tokens)
        most = min(most, self._runner.storage.rewritable_rows(length))
        verified = acceptance.worthwhile(most, least_chance)
        asked = verified or min(most, int(acceptance.is_probe_due(length, self._draft.probe_interval)))
        tokens = length - 1 + self._speculation.lookahead(asked)
        if (
            asked
            and tokens <= self._runner.model.config.max_positions
            and self._scheduler.reserve(chunk, tokens)
        ):
            return asked, verified
        return 0, 0

    def _values(self, output: LayersOutput) -> dict[str, Array]:
        """Brings the values at the draft's hook points to the last stage."""
        runner, values = self._runner, {}
        if "final_hidden" in self._draft.hook_points:
            values["final_hidden"] = runner.final_norm(output._replace(hooks=None)).hidden
        for layer in self._speculation.taps:
            last, number = runner.last_stage, runner.model.config.numbers[layer]
            taps = last.receive(output.records[layer].taps, runner.storage.stages[layer])
            taps = last.programs.get(_jitted_by_rank, last)(taps) if last.mesh else taps
            values |= {point_name(number, field): value for field, value in taps.items()}
        return values

    def _checked(self, proposals: Any, sequences: Sequence[DraftSequence]) -> list[tuple[int, ...]]:
        vocab, name = self._runner.model.config.vocab_size, f"{type(self._draft).__name__}.propose"
        try:
            pairs = zip(_as_python(proposals), sequences, strict=True)
            cut = [tuple(map(_as_python, _as_python(own)[: each.count])) for own, each in pairs]
        except (TypeError, ValueError, IndexError, KeyError):
            message = f"{name} must return a list of token ids for each of {len(sequences)} sequences"
            raise ConfigError(f"{message}, not {brief(proposals)}") from None
        for token in itertools.chain(*cut):
            if not (is_integer(token) and 0 <= token < vocab):
                raise ConfigError(
                    f"{name} returned {brief(token)}, which is no id in a vocabulary of {vocab:,}"
                )
        return [tuple(map(int, own)) for own in cut]


def _as_python(value: Any) -> Any:
    """A draft that computes with JAX may return arrays, or lists of them."""
    return value.tolist() if isinstance(value, jax.Array | np.ndarray) else value


def _is_anchor(chunk: Chunk, position: int) -> bool:
    """Whether a request goes on from a token that it has just sampled, at this position."""
    return not chunk.request.done and position == len(chunk.request.tokens) - 1


def _jitted_by_rank(stage: StageContext) -> Any:
    return jax.jit(stage.shard_map(lambda arrays: arrays, (PER_DEVICE,), BY_RANK))
