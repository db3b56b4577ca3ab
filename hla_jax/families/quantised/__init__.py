"""Reads what a checkpoint declares about its quantisation: see docs/quantisation.md.

A `Recipe` gives each matrix a `Scheme`, which says how its tensors map onto an `Encoding` in memory.
Each of the files that are named after a tool has that tool's recipe and schemes.
"""

from collections.abc import Callable

from hla_jax.families.fields import Fields
from hla_jax.families.quantised import awq_gptq, compressed_tensors, fp8, modelopt
from hla_jax.families.quantised.fp8 import Fp8Storage
from hla_jax.families.quantised.recipe import Recipe

SECTION = "quantization_config"
_METHODS: dict[str, Callable[[Fields], Recipe]] = {
    "fp8": fp8.read,
    compressed_tensors.METHOD: compressed_tensors.read,
    "modelopt": modelopt.read,
    "awq": awq_gptq.read_awq,
    "gptq": awq_gptq.read_gptq,
}


def read_recipe(*candidates: Fields) -> Recipe | None:
    """Reads the `quantization_config` of the first candidate that has one."""
    settings = _settings(*candidates)
    return _METHODS[settings.choice("quant_method", *_METHODS)](settings) if settings else None


def read_fp8(*candidates: Fields) -> Fp8Storage | None:
    """Reads the FP8 settings of the first candidate that has a `quantization_config`, if it is FP8's."""
    return recipe if isinstance(recipe := read_recipe(*candidates), Fp8Storage) else None


def is_mxfp4(*candidates: Fields) -> bool:
    """Whether the config declares compressed-tensors' MXFP4, and no other format."""
    if not (settings := _settings(*candidates)):
        return False
    declared = settings.choice("quant_method", *_METHODS), *settings.texts("format", [])
    return [each.strip().lower() for each in declared] == [
        compressed_tensors.METHOD,
        compressed_tensors.MXFP4_FORMAT,
    ]


def _settings(*candidates: Fields) -> Fields | None:
    return next((fields.section(SECTION) for fields in candidates if SECTION in fields), None)
