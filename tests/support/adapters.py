"""Small models with LoRA adapters that do something."""

import jax
import numpy as np

import hla_jax
from hla_jax.layers.initialisers import generator_for
from hla_jax.layers.lora import lora_weights

ENGINE = hla_jax.EngineConfig(page_size=16, step_tokens=64, max_sequences=4, device_tokens=512)


def load_with(folder, **options):
    """Has the sizes of `load_small`."""
    return hla_jax.load(folder, **{"dtype": "float32", "engine": ENGINE} | options)


def scramble(llm):
    """Fills each `lora_b`, with the same values on any mesh."""
    for path, weight in lora_weights(llm.model).items():
        old = weight.lora_b.get_value()
        shape, new = (
            weight.lora_b.get_metadata().get("unpadded_shape", old.shape),
            np.zeros(old.shape, old.dtype),
        )
        new[tuple(map(slice, shape))] = generator_for(0, path).normal(0, 0.1, shape)
        weight.lora_b.set_value(jax.device_put(new, old.sharding if llm.mesh else None))
    return llm
