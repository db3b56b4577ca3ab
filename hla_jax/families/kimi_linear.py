"""Kimi Linear: KDA with softplus decay, dense MLA, and plain residuals."""

from hla_jax.families.fields import Fields
from hla_jax.families.kimi_config import read_text_config
from hla_jax.families.kimi_tensors import kimi_layouts
from hla_jax.families.names import LEFT_BY_TRAINING
from hla_jax.families.release import Release
from hla_jax.families.settings import stop_ids, stored_dtype


def read(fields: Fields) -> Release:
    config = read_text_config(fields, fields, latent_eps=1e-6)
    layouts = kimi_layouts("", {}, stored_dtype(fields), ("A_log", "dt_bias"), pads_log_rate=False)
    return Release("kimi_linear", config, layouts, stop_ids(fields), LEFT_BY_TRAINING, modules=layouts[-1])
