"""Kimi Linear: KDA with softplus decay, dense latent attention, and plain residuals."""

from hla_jax.families.fields import Fields
from hla_jax.families.kimi_config import read_text_config
from hla_jax.families.kimi_tensors import KimiTensors, stored_dtype
from hla_jax.families.release import Release


def read(fields: Fields) -> Release:
    config = read_text_config(fields, fields, latent_eps=1e-6)
    tensors = KimiTensors(config, "", stored_dtype(fields), ("A_log", "dt_bias"), pads_log_rate=False)
    return Release("kimi_linear", config, tensors, stop_ids=tuple(fields.integers("eos_token_id", [])))
