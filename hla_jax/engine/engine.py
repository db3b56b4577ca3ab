"""The loop that joins the scheduler and the runner."""

import contextlib
import threading
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from jaxtyping import Array

import pallas_kernels as pk
from hla_jax.engine.options import EngineConfig
from hla_jax.engine.requests import Request
from hla_jax.engine.runner import HEAD_ROWS, Runner
from hla_jax.engine.scheduler import Chunk, Scheduler
from hla_jax.engine.tracing import Tracing
from hla_jax.errors import NonFiniteError
from hla_jax.layers.model import Model
from hla_jax.layers.step import ALL_FINITE, BAD_EMBEDDING, BAD_IMAGE, CacheSize, Flow
from hla_jax.prompts.pictures import Picture

_BEFORE_LAYERS = {BAD_IMAGE: "the vision tower", BAD_EMBEDDING: "the embedding"}


@dataclass(frozen=True)
class Stats:
    """Counts since loading, and the cache at this moment."""

    steps: int
    mixed_steps: int
    """Steps in which some sequences had one token and others several."""
    tokens: int
    """Computed, counting again those that a preemption threw away."""
    preemptions: int
    free_pages: int
    total_pages: int
    images_encoded: int
    """Images and clips that went through the vision tower."""
    image_cache_hits: int
    """Those that did not have to."""


class Engine:
    """Whoever waits for a request runs steps for all, so threads and open streams share batches."""

    def __init__(self, model: Model, size: CacheSize, options: EngineConfig) -> None:
        self.runner = Runner(model, size, options.step_tokens, options.image_cache_bytes)
        self._scheduler = Scheduler(size, options.step_tokens)
        self._lock = threading.RLock()
        self._interrupted = False
        self._steps = self._mixed_steps = self._tokens = 0

    def run(self, requests: Sequence[Request]) -> Generator[None, None, None]:
        """Yields after each step until the requests are done. Leaving early cancels them."""
        try:
            with self._lock:
                self._scheduler.waiting.extend(requests)
            pending = list(reversed(requests))
            while pending:
                if pending[-1].done:
                    if error := pending.pop().error:
                        raise error
                    continue
                with self._exclusive():
                    self._step()
                yield
        finally:
            # Only a flag: the garbage collector may close a stream in the middle of a step.
            for request in requests:
                request.done = True

    def image_features(self, picture: Picture) -> np.ndarray:
        assert self.runner.images
        with self._lock:
            return self.runner.images.features(picture).copy()

    def warm_up(self, most_patches: int) -> None:
        with self._exclusive():
            self.runner.warm_up()
            if self.runner.images:
                self.runner.images.warm_up(most_patches)

    def stats(self) -> Stats:
        with self._exclusive():
            scheduler = self._scheduler
            scheduler.retire()
            counts = self._steps, self._mixed_steps, self._tokens, scheduler.preemptions
            images, ledger = self.runner.images, scheduler.ledger
            pictures = (images.encoded, images.hits) if images else (0, 0)
            return Stats(*counts, ledger.free_pages, ledger.total_pages, *pictures)

    @contextlib.contextmanager
    def _exclusive(self) -> Iterator[None]:
        """Ctrl-C can land anywhere, in a clean-up too. So the next caller repairs, from scratch."""
        with self._lock:
            if self._interrupted:
                self._scheduler.restart()
                self.runner.replace_cache()
            self._interrupted = True
            yield
            self._interrupted = False

    def _step(self) -> None:
        chunks = self._scheduler.schedule()
        if not chunks:
            return
        traced = [(chunk.request, chunk) for chunk in chunks if isinstance(chunk.request, Tracing)]

        def observe(layer: int, flow: Flow) -> None:
            cache = self.runner.caches[layer]
            for request, chunk in traced:
                request.record(layer, flow, chunk.rows)
                if layer >= 0 and isinstance(cache, pk.KdaState):
                    request.record_state(layer, self.runner.recurrent_state(layer, chunk.holding.slot))

        hidden, first_bad = self.runner.forward(chunks, observe if traced else None)
        observe(-1, {"final_hidden": hidden})
        self._deliver(chunks, hidden, first_bad)
        for chunk in chunks:
            chunk.request.computed = chunk.stop
        self._steps += 1
        self._mixed_steps += len({chunk.stop - chunk.start == 1 for chunk in chunks}) > 1
        self._tokens += chunks[-1].rows.stop
        self._scheduler.retire()

    def _deliver(self, chunks: Sequence[Chunk], hidden: Array, first_bad: Array) -> None:
        """Gives each request the positions that it wants, a block at a time, in bounded memory."""
        bad_layers = np.asarray(first_bad)
        for chunk in chunks:
            if (layer := bad_layers[chunk.rows].min()) != ALL_FINITE:
                _fail(chunk.request, _BEFORE_LAYERS.get(layer, f"layer {layer}"))
        wanted = [
            (chunk.request, position, chunk.row + position - chunk.start)
            for chunk in chunks
            for position in range(max(chunk.start, chunk.request.first_wanted()), chunk.stop)
        ]
        for start in range(0, len(wanted), HEAD_ROWS[-1]):
            block = wanted[start : start + HEAD_ROWS[-1]]
            logits = self.runner.logits(hidden, [row for _, _, row in block])
            results = self.runner.choose(logits, [request.choice(position) for request, position, _ in block])
            for index, ((request, position, _), chosen) in enumerate(zip(block, results, strict=True)):
                if not chosen.finite:
                    _fail(request, "the final norm or the output head")
                if not request.done:
                    request.receive(
                        position, chosen, np.asarray(logits)[index] if request.needs_logits else None
                    )


def _fail(request: Request, where: str) -> None:
    if not request.done:
        request.error = NonFiniteError(
            f"non-finite values (NaN or infinity) first appear in {where}; check the weights there"
        )
        request.done = True
