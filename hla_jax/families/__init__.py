"""Released families: each turns its config.json into a `Release`."""

from collections.abc import Mapping
from typing import Any

from hla_jax.families import kimi_k3, kimi_k31, kimi_linear
from hla_jax.families.fields import Fields
from hla_jax.families.release import Release

FAMILIES = {"kimi_k31": kimi_k31.read, "kimi_k3": kimi_k3.read, "kimi_linear": kimi_linear.read}


def read_release(config: Mapping[str, Any], file: str = "config.json") -> Release:
    fields = Fields(config, file)
    return FAMILIES[fields.choice("model_type", *FAMILIES)](fields)
