"""The logit lens: the model's own final norm and head, applied to the residual stream after each layer.

With attention residuals the final norm mixes the sums of all blocks so far, and with hyper-connections it
reads the mean of the streams. So the whole stream is rebuilt from each layer's `hidden`.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from hla_jax import memory
from hla_jax.engine.buckets import HEAD_ROWS
from hla_jax.engine.capturing import Positions, capture, checked_positions
from hla_jax.engine.engine import Engine
from hla_jax.engine.mesh_scope import mesh_scope
from hla_jax.layers.batch import ForwardBatch
from hla_jax.layers.stream import ResidualStream
from hla_jax.layers.user_hooks import point_name
from hla_jax.prompts.inputs import Tokens


def logit_lens(
    engine: Engine, prompt: Tokens, positions: Positions, place: int
) -> Float[np.ndarray, "layers tokens vocab"]:
    """`place` is the prompt's index in its call, which hooks are told."""
    model, config, size = engine.model, engine.model.config, HEAD_ROWS[-1]
    shape = len(config.layers), len(checked_positions(positions, len(prompt.ids))), config.vocab_size
    memory.require_room(
        "the logit lens", 4 * int(np.prod(shape)), memory.host_bytes(), "ask for fewer positions"
    )
    names = [point_name(number, "hidden") for number in config.numbers]
    (values,) = capture(engine, [prompt], ["embedded", *names[:-1], "logits"], positions, place)
    lens, read = np.empty(shape, np.float32), model.programs.jit(_read_stream, static=2)
    lens[-1] = values.pop("logits")  # with any hooks after the last layer
    with mesh_scope(model.mesh is not None):
        port = jax.tree.map(model.stage_contexts(split=False)[-1].fetch, model.output_port)
        for start in range(0, shape[1], size):
            rows = np.arange(start, min(start + size, shape[1]))
            padded = np.resize(rows, size)
            sums = port.start(values["embedded"][padded], config.depth)
            for index, name in enumerate(names[:-1]):
                depth = np.int32(2 * (config.numbers[index] + 1))
                sums, hidden = read(model.backend, model.dtype, port, sums, depth, values[name][padded])
                lens[index, rows] = engine.head(np.asarray(hidden))[: len(rows)]
    return lens


def _read_stream(backend: str, dtype: str, port: Any, sums: Array, depth: Array, hidden: Array) -> Any:
    """Returns the stream's sums after a layer whose output is `hidden`, and the head's input for them."""
    stream = port.with_running_sum(ResidualStream(sums, depth), hidden)
    return stream.sums, port.read(stream, ForwardBatch.of_rows(jnp.int32(len(hidden)), backend, dtype))[0]
