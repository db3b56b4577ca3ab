"""Describes a multi-token prediction (MTP) layer that is stored among its target's tensors."""

import dataclasses
import functools
from collections.abc import Sequence

from hla_jax.config import LayerConfig, ModelConfig, PlainResiduals
from hla_jax.families import names
from hla_jax.families.fields import Fields
from hla_jax.families.layout import Layout
from hla_jax.families.release import DraftRelease
from hla_jax.layers.mtp import Mtp

KIND = "mtp"


def require_layer(text: Fields, key: str) -> None:
    """Refuses a config whose count of MTP layers, at `key`, is zero or absent."""
    if not text.integer(key, 0, least=0, most=64):
        text.refuse(key, 'draft="mtp" needs a checkpoint with an MTP layer; draft="ngram" works with any')


def outer(
    prefix: str, projection: str, embedding_norm: str, hidden_norm: str, output_norm: str
) -> names.Rules:
    """Rules for the weights around the decoder layer, given the names of their modules."""
    return {
        "projection": f"{prefix}{projection}.weight",
        "embedding_port.gain": f"{prefix}{embedding_norm}.weight",
        "hidden_port.gain": f"{prefix}{hidden_norm}.weight",
        "output_port.gain": f"{prefix}{output_norm}.weight",
    }


def release_of(
    target: ModelConfig,
    layer: LayerConfig,
    number: int,
    layouts: Sequence[Layout],
    own: str,
    gain_offset: float = 0.0,
) -> DraftRelease:
    """The layer has `number` in its tensors' names. The regular expression `own` matches their start."""
    config = dataclasses.replace(
        target,
        layers=(layer,),
        first_layer=number,
        residuals=PlainResiduals(gain_offset),
        tied_head=False,
        vision=None,
    )
    unused = f"(?!{own})", *names.LEFT_BY_TRAINING
    return DraftRelease(KIND, config, layouts, unused=unused, build=functools.partial(Mtp, config))
