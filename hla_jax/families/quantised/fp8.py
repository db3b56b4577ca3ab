"""`quant_method: fp8`: E4M3 matrices with a scale for each block, as DeepSeek, GLM and Qwen release them."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import pallas_kernels as pk
from hla_jax.families.fields import Fields
from hla_jax.families.layout import Tensor
from hla_jax.families.quantised.packing import Plain
from hla_jax.families.quantised.recipe import CACHE_SCALES, Recipe, is_linear, plain_name
from hla_jax.families.quantised.scheme import Scheme
from hla_jax.layers.quantised import Encoding


@dataclass(frozen=True)
class Fp8Storage(Recipe):
    """FP8 storage: E4M3 matrices, each with a tensor of block scales whose name ends in `_scale_inv`."""

    block: tuple[int, int]
    left_out: frozenset[str]  # `modules_to_not_convert`: parts of the names of unquantised modules
    unused = (CACHE_SCALES,)

    @property
    def schemes(self) -> Sequence[Scheme]:
        return [_scheme(self.block)]

    def announced(self, path: str, matrix: Tensor) -> Scheme | None:
        words = plain_name(matrix.name).split(".")[:-1]
        runs = (".".join(words[start:end]) for end in range(len(words) + 1) for start in range(end))
        return _scheme(self.block) if is_linear(path, matrix) and self.left_out.isdisjoint(runs) else None


@functools.cache
def _scheme(block: tuple[int, int]) -> Scheme:
    packings = {"packed": Plain("weight", "F8_E4M3"), "scale": Plain("weight_scale_inv", "F32")}
    return Scheme("FP8 in blocks of {} x {}".format(*block), Encoding(pk.Fp8, block), packings)


def read(settings: Fields) -> Fp8Storage:
    settings.expect(fmt="e4m3", activation_scheme="dynamic")
    if len(block := settings.integers("weight_block_size", least=1)) != 2:
        settings.refuse("weight_block_size", "it must be two numbers")
    left_out = settings.texts("modules_to_not_convert", ["lm_head"])
    return Fp8Storage((block[0], block[1]), frozenset(map(plain_name, left_out)))
