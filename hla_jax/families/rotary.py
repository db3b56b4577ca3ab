"""Reads RoPE settings, from `rope_scaling` or the newer `rope_parameters`."""

import logging
import math
from typing import Any

import numpy as np

from hla_jax.config import RotaryConfig
from hla_jax.families.fields import REQUIRED, Fields

_OLD, _NEW, _TRAINED = "rope_scaling", "rope_parameters", "original_max_position_embeddings"
_log = logging.getLogger("hla_jax")


def read_rotary(text: Fields, head_width: int, share: float | None = None) -> RotaryConfig:
    """Reads RoPE. `share` is the default `partial_rotary_factor`; None requires that whole heads rotate."""
    first, *others = (_rotary(text, rope, head_width, share) for rope in _sections(text))
    if others and others != [first]:
        text.refuse(_OLD, f"{_NEW} is given too, and differs; put all the settings in {_NEW} alone")
    return first


def scaled_limit(text: Fields, limit: int) -> int:
    """Returns the context limit: as in vLLM, YaRN and linear scaling multiply the trained length."""
    rope = _sections(text)[0]
    if _kind(rope) not in ("linear", "yarn"):
        return limit
    trained = _trained_length(text, rope, limit)
    return max(limit, min(int(trained * _factor(text, rope)), 2**31 - 1))


def warn_of_outer_settings(top: Fields) -> None:
    """Warns of RoPE settings beside `text_config`, where `transformers` does not read them either."""
    for key in (_OLD, _NEW):
        if top.mentions(key) and not top.section(key).is_empty:
            _log.warning("config.json has %s outside text_config, where it has no effect.", key)


def _sections(text: Fields) -> list[Fields]:
    sections = [text.section(key) for key in (_OLD, _NEW)]
    return [rope for rope in sections if not rope.is_empty] or sections[1:]


def _kind(rope: Fields) -> str:
    if "full_attention" in rope:
        rope.refuse("full_attention", "hla-jax does not implement RoPE settings for each type of layer")
    key = rope.first_of("rope_type", "type")
    return rope.choice(key, "default", "linear", "llama3", "yarn", default="default")


def _trained_length(text: Fields, rope: Fields, default: Any = REQUIRED) -> int:
    """As in `transformers`, a length beside the RoPE settings overrides the one in them."""
    length = text.integer(_TRAINED, rope.integer(_TRAINED, None))
    return length or text.integer("max_position_embeddings", default)


def _factor(text: Fields, rope: Fields) -> float:
    if _kind(rope) == "yarn" and "factor" not in rope and rope.mentions("factor"):
        return text.integer("max_position_embeddings") / _trained_length(text, rope)
    return rope.number("factor")


def _rotary(text: Fields, rope: Fields, head_width: int, share: float | None) -> RotaryConfig:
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
    if (kind := _kind(rope)) == "default":
        return RotaryConfig(tuple(inv_freq.tolist()))

    factor, kept, scale = _factor(text, rope), np.zeros_like(inv_freq), 1.0
    if kind != "linear":
        trained = _trained_length(text, rope)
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
