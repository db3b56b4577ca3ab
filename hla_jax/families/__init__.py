"""The supported model families, and the API for adding one: see docs/adding-a-family.md."""

from hla_jax.families.fields import Fields
from hla_jax.families.layout import Layout, Piece, Wanted, reshaped
from hla_jax.families.quantised import read_fp8
from hla_jax.families.registry import read_release
from hla_jax.families.release import Release
from hla_jax.families.rotary import read_rotary

__all__ = [
    "Fields",
    "Layout",
    "Piece",
    "Release",
    "Wanted",
    "read_fp8",
    "read_release",
    "read_rotary",
    "reshaped",
]
