"""Limits chunked prefill and image encoding while other callers decode, by measured step times."""

import math
import statistics
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Mapping, Sequence

from hla_jax.engine.sequence import ScheduledSequence
from hla_jax.prompts.pictures import Picture

FIRST_SLICE, MIN_SLICE = 16, 4
_SAMPLES, _STEPS_BETWEEN_SAMPLES = 3, 8

IsEncoded = Callable[[Picture, bytes], bool]


class Pacer:
    """Lets a step take `slowdown` times as long as a decode-only one. The extra time is the prefill budget.

    A token's cost depends on the model, the device and its position. So each request learns its own slice:
    the tokens that fill the budget.
    """

    def __init__(
        self,
        slowdown: float,
        step_tokens: int,
        is_encoded: IsEncoded,
        agreed: Callable[[float], float] = float,
    ) -> None:
        """`agreed` makes a measurement the same in every process. Only sliced steps call it."""
        self._agreed = agreed
        self._slowdown, self._step_tokens, self._is_encoded = slowdown, step_tokens, is_encoded
        self._decoding_seconds: deque[float] = deque(maxlen=_SAMPLES)
        self._since_sample = 0
        self._to_encode: tuple[ScheduledSequence, Picture] | None = None

    def slices(self, prompts: Sequence[ScheduledSequence]) -> Iterator[tuple[ScheduledSequence, int, float]]:
        """Yields (prompt, tokens, share of the budget). Some steps get none, so that decode can be timed."""
        self._since_sample += 1
        if len(self._decoding_seconds) < _SAMPLES or self._since_sample > _STEPS_BETWEEN_SAMPLES:
            return
        # Data-parallel ranks work at the same time, so each has the whole budget.
        budgets, wanted, reads_picture = defaultdict[int | None, float](lambda: 1.0), None, False
        for sequence in prompts:
            if (left := budgets[sequence.rank]) < 1e-6:
                continue
            size = sequence.slice or FIRST_SLICE
            start = sequence.computed
            stop = start + min(sequence.remaining, math.ceil(left * size))
            for span in sequence.request.images:
                if span.start < stop and start < span.stop:
                    if self._is_encoded(span.picture, sequence.params.scope):
                        reads_picture = True
                    else:
                        stop, wanted = max(start, span.start), wanted or (sequence, span.picture)
            if stop > start:
                yield sequence, stop - start, (stop - start) / size
                budgets[sequence.rank] -= (stop - start) / size
        self._to_encode = None if reads_picture else wanted  # new features could evict those in use

    def take_picture(self) -> tuple[ScheduledSequence, Picture] | None:
        """Pops the image, if any, whose missing features held up a prompt in the last step."""
        wanted, self._to_encode = self._to_encode, None
        return wanted

    def learn(self, shares: Mapping[ScheduledSequence, float], seconds: float) -> None:
        """Updates the decode time, or the sizes of these slices, from a step that took `seconds`."""
        if not shares:
            self._decoding_seconds.append(seconds)
            self._since_sample = 0
        elif self._decoding_seconds:
            decoding = statistics.median(self._decoding_seconds)
            fullest = max(sum(x for each, x in shares.items() if each.rank == one.rank) for one in shares)
            allowed = fullest * (self._slowdown - 1) * decoding
            factor = self._agreed(min(max(allowed / max(seconds - decoding, 1e-9), 1 / 4), 2))
            for sequence in shares:
                size = (sequence.slice or FIRST_SLICE) * factor
                sequence.slice = min(max(size, MIN_SLICE), self._step_tokens)

    def forget(self) -> None:
        """Discards the decode times once only one caller is left, since the next may bring another load."""
        self._decoding_seconds.clear()
