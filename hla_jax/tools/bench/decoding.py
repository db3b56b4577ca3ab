"""Teacher-forced decoding, so that all engines run the same steps."""

import time
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

import hla_jax
from hla_jax.cache.session_cache import SessionCache
from hla_jax.engine.core import EngineCore
from hla_jax.engine.engine import Engine
from hla_jax.engine.requests import Request
from hla_jax.engine.sampling import SamplerOutput
from hla_jax.engine.sizing import plan_cache
from hla_jax.layers.model import Model
from hla_jax.prompts.inputs import Tokens


def load_model(source: str | Path, backend: str) -> Model:
    engine = hla_jax.EngineConfig(max_sequences=1, device_tokens=1)
    return hla_jax.load(source, backend=backend, engine=engine, progress=False).model


def create_engine(model: Model, options: hla_jax.EngineConfig) -> EngineCore:
    """Engines can share one model's weights."""
    return EngineCore(model, plan_cache(model, options, ()), options)


def random_cache(engine: EngineCore, context: list[int]) -> SessionCache | None:
    """Fills a KV cache with random values, since a prefill at released widths would take hours."""
    storage, rng, cache = (
        engine.runner.storage,
        np.random.default_rng(0),
        engine.allocate_session(len(context)),
    )
    assert cache
    for layer, parts in enumerate(storage.parts):
        for nth, part in enumerate(parts):
            if not part.tokens_per_row:
                state = storage.state_from_host(cache.rank, layer, nth, np.zeros(part.shape, np.float32))
                cache.state.setdefault(layer, []).append(state)
                continue
            for piece in storage.pieces(layer, nth, len(context)):
                rows = rng.standard_normal((len(piece), *part.shape), np.float32)
                storage.write_rows(
                    cache.rank, layer, nth, cache.pages, piece, rows.astype(storage.size.dtype)
                )
    return cache


class Decoding(Request):
    """A request that decodes `text`, one token a step. `cache` is the state after `context`."""

    needs_logits = True

    def __init__(
        self,
        engine: Engine | EngineCore,
        context: Sequence[int],
        cache: SessionCache | None,
        text: Sequence[int],
    ) -> None:
        super().__init__(Tokens([*context, text[0]]))
        self.start_cache, self._text, self._steps = cache, text, engine.steps([self])
        self.logits: list[np.ndarray | None] = []
        self.seconds: list[float] = []

    def first_wanted(self) -> int:
        return len(self.tokens) - 1

    def receive(self, position: int, sampled: SamplerOutput, logits: np.ndarray | None) -> None:
        self.logits.append(np.array(logits))
        self.done = len(self.logits) == len(self._text)
        self.tokens += self._text[len(self.logits) : len(self.logits) + 1]

    def time_steps(self, count: int) -> None:
        for _ in range(min(count, len(self._text) - len(self.logits))):
            start = time.perf_counter()
            next(self._steps)
            self.seconds.append(time.perf_counter() - start)
        if self.done:
            self.start_cache = None  # its pages would be held until the garbage collector finds this cycle


def time_interleaved(decodings: Mapping[str, Decoding], steps_in_a_turn: int) -> dict[str, float]:
    """Returns seconds per token: the median of each turn's mean, so that occasional costs count."""
    while not all(each.done for each in decodings.values()):
        for each in decodings.values():
            each.time_steps(steps_in_a_turn)
    return {
        name: float(np.median(np.reshape(each.seconds, (-1, steps_in_a_turn)).mean(axis=1)))
        for name, each in decodings.items()
    }
