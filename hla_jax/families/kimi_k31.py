"""Kimi K3.1 Pro: K3 with a DSA indexer in its attention layers."""

from hla_jax.families import kimi_k3
from hla_jax.families.fields import Fields
from hla_jax.families.release import Release


def read(fields: Fields) -> Release:
    text = fields.section("text_config", required=True)
    text.section("dsa_config", required=True)
    # Moonshot published no code for this model, and the engines that serve it use one epsilon.
    return kimi_k3.read_as("kimi_k31", fields, latent_eps=text.number("rms_norm_eps", 1e-5))
