"""Kimi K3: Kimi Linear's stack with attention residuals, latent experts and a vision tower."""

import dataclasses
import functools

from hla_jax.families import kimi_vision
from hla_jax.families.fields import Fields
from hla_jax.families.kimi_config import read_text_config
from hla_jax.families.kimi_tensors import kimi_layouts
from hla_jax.families.names import LEFT_BY_TRAINING
from hla_jax.families.release import Release
from hla_jax.families.settings import stop_ids, stored_dtype

_FLOAT32 = ("A_log", "dt_bias", "conv1d.weight", "o_norm.weight", "e_score_correction_bias")


def read(fields: Fields) -> Release:
    return read_as("kimi_k3", fields, latent_eps=1e-6)


def read_as(family: str, fields: Fields, latent_eps: float) -> Release:
    text = fields.section("text_config", required=True)
    text.expect(model_type="kimi_linear")
    config, images = read_text_config(text, fields, latent_eps), None
    if "vision_config" in fields:
        vision = kimi_vision.read_tower(fields.section("vision_config"), config.width)
        config = dataclasses.replace(config, vision=vision)
        images = functools.partial(kimi_vision.read_images, fields, vision)
    dtype = stored_dtype(text, fields)
    layouts = kimi_layouts("language_model.", kimi_vision.NAMES, dtype, _FLOAT32, pads_log_rate=True)
    return Release(family, config, layouts, stop_ids(fields, text), LEFT_BY_TRAINING, images=images)
