"""Reads RoPE settings, from `rope_scaling` or the newer `rope_parameters`."""

import math

import numpy as np

from hla_jax.config import RotaryConfig
from hla_jax.families.fields import Fields


def read_rotary(text: Fields, head_width: int, share: float | None = None) -> RotaryConfig:
    """Reads RoPE. `share` is the default `partial_rotary_factor`; None requires that whole heads rotate."""
    rope = text.section(text.first_of("rope_scaling", "rope_parameters"))
    base = rope.number("rope_theta", text.number("rope_theta", 10000.0))
    partial = rope if "partial_rotary_factor" in rope else text
    if share is None:
        partial.expect(partial_rotary_factor=1)
    width = int(head_width * partial.number("partial_rotary_factor", share or 1))
    if width % 2 or not 0 < width <= head_width:
        partial.refuse(
            "partial_rotary_factor", f"{width} of a head's {head_width} channels cannot turn in pairs"
        )
    # Rounded as the models' own code rounds them, since a position multiplies the error.
    exponents = np.arange(0, width, 2, dtype=np.float32) / np.float32(width)
    inv_freq = 1 / (base ** exponents.astype(np.float64)).astype(np.float32)
    type_key = rope.first_of("rope_type", "type")
    kind = rope.choice(type_key, "default", "linear", "llama3", "yarn", default="default")
    if kind == "default":
        return RotaryConfig(tuple(inv_freq.tolist()))

    factor, kept, scale = rope.number("factor"), np.zeros_like(inv_freq), 1.0
    if kind != "linear":
        key = "original_max_position_embeddings"
        section = rope if key in rope else text
        trained = section.integer(section.first_of(key, "max_position_embeddings"))
        if kind == "llama3":
            kept = _kept_by_llama3(rope, inv_freq * (trained / math.tau))
        else:
            kept, scale = _kept_by_yarn(rope, width, base, trained), _yarn_scale(rope, factor)
    return RotaryConfig(tuple((inv_freq * kept + inv_freq / factor * (1 - kept)).tolist()), scale)


# Both return a weight for each frequency: 1 keeps it as trained, and 0 divides it by the factor.


def _kept_by_llama3(rope: Fields, turns: np.ndarray) -> np.ndarray:
    low, high = rope.number("low_freq_factor"), rope.number("high_freq_factor")
    if high <= low:
        rope.refuse("high_freq_factor", "it must be above low_freq_factor")
    return np.clip((turns - low) / (high - low), 0, 1)


def _kept_by_yarn(rope: Fields, width: int, base: float, trained: int) -> np.ndarray:
    if base <= 1:
        rope.refuse("rope_theta", "it must be above 1")
    first, last = (
        width / 2 * math.log(trained / (math.tau * turns), base)
        for turns in (rope.number("beta_fast", 32), rope.number("beta_slow", 1))
    )
    if rope.flag("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, width - 1)
    return 1 - np.clip((np.arange(width // 2, dtype=np.float32) - first) / (last - first or 0.001), 0, 1)


def _yarn_scale(rope: Fields, factor: float) -> float:
    rope.expect(mscale=None, mscale_all_dim=None)
    return rope.number("attention_factor", 1 + 0.1 * math.log(max(factor, 1)))
