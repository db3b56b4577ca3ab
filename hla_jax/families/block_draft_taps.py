"""Reads which of the target's hidden states a block draft takes, as names of hook points."""

import logging

from hla_jax.config import AttentionResiduals, ModelConfig
from hla_jax.families.fields import Fields
from hla_jax.layers.user_hooks import point_name

_log = logging.getLogger("hla_jax")


def holder_of(fields: Fields, key: str) -> Fields:
    """Returns `dflash_config` if it has the key, and else the top of the config."""
    return inner if key in (inner := fields.section("dflash_config")) else fields


def read_hook_points(top: Fields, key: str, first: int, target: ModelConfig) -> tuple[str, ...]:
    """Reads the taps from `key`, in which the state after the target's first layer has the number `first`."""
    fields = holder_of(top, key)
    layers = [number - first for number in fields.integers(key, least=first)]
    if not layers:
        fields.refuse(key, "a draft must read at least one of the target's layers")
    if outside := [number for number in layers if number not in target.numbers]:
        have = f"{target.numbers.start} to {target.numbers.stop - 1}"
        fields.refuse(key, f"that reads the output of layer {outside[0]}, and the target has layers {have}")
    if _stream(top, target) == "prefix":
        return tuple(point_name(number, "hidden") for number in layers)
    if (last := target.numbers[-1]) in layers:
        fields.refuse(key, f"attn_res reads the next layer's input, and layer {last} is the target's last")
    return tuple(point_name(number + 1, "attn_mix") for number in layers)


def _stream(top: Fields, target: ModelConfig) -> str:
    """Says which state a tap is: the running sum after a layer, or the next layer's attention residuals."""
    fields = holder_of(top, key := "aux_hidden_stream")
    stream = fields.choice(key, "prefix", "attn_res", default=None)
    if not isinstance(target.residuals, AttentionResiduals):
        if stream == "attn_res":
            fields.refuse(key, "the target has no attention residuals")
    elif stream is None:
        _log.warning(
            'The draft\'s config.json does not say which hidden state it reads, so it gets "prefix", the '
            "running sum after each tapped layer, as in vLLM. If it was trained on the next layer's mix of "
            'attention residuals, as in SGLang, add "aux_hidden_stream": "attn_res" to that file.'
        )
    return stream or "prefix"
