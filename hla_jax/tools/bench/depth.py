"""Times decode by context length, with exact selection at K3.1 Pro's widths."""

from pathlib import Path
from typing import Any

import numpy as np

import hla_jax
from hla_jax.tools.bench.decoding import Decoding, create_engine, load_model, random_cache, time_interleaved
from hla_jax.tools.bench.settings import Say, Settings
from hla_jax.tools.bench.speed import SHAPES
from hla_jax.tools.bench.weights import write_weights

SHAPE, SHORT, LONG = "k31-cut", 2**12, 2**17


def measure_depth(settings: Settings, folder: Path, say: Say) -> dict[str, Any]:
    backend, tokens, steps = settings.backend, settings.prompt_tokens, settings.decode_tokens
    say("writing random weights")
    write_weights(SHAPES[SHAPE].model, folder)
    model, decodings = load_model(folder, backend), {}
    text = np.random.default_rng(0).integers(model.config.vocab_size, size=1 + steps).tolist()
    lengths = {"short": SHORT, "long": tokens or LONG}
    for name, length in lengths.items():
        say(f"filling a cache of {length:,} tokens")
        options = hla_jax.EngineConfig(max_sequences=1, device_tokens=length + len(text) + 128)
        engine, context = create_engine(model, options), [0] * length
        decodings[name] = Decoding(engine, context, random_cache(engine, context), text)
        decodings[name].time_steps(1)  # compiles
        decodings[name].seconds.clear()
    seconds = time_interleaved(decodings, 1)
    return {"tokens": lengths, "token_seconds": seconds, "ratio": seconds["long"] / seconds["short"]}
