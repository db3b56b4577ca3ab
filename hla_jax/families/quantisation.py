"""Reads `quantization_config`."""

from dataclasses import dataclass

from hla_jax.families.fields import Fields
from pallas_kernels.matmul.formats import MXFP4_GROUP


@dataclass(frozen=True)
class Fp8Storage:
    """FP8 storage: E4M3 matrices, each with a tensor of block scales whose name ends in `_scale_inv`."""

    block: tuple[int, int]
    left_out: frozenset[str]  # `modules_to_not_convert`: parts of the names of unquantised modules

    def announces(self, tensor: str) -> bool:
        """Whether the config says that this matrix is FP8. Loading uses the files' dtypes."""
        *words, last = _plain(tensor).split(".")
        runs = (".".join(words[start:end]) for end in range(len(words) + 1) for start in range(end))
        return last == "weight" and self.left_out.isdisjoint(runs)


def _plain(name: str) -> str:
    return name.replace("language_model.", "")


def read_fp8(*candidates: Fields) -> Fp8Storage | None:
    """Reads the FP8 settings of the first candidate that has a `quantization_config`."""
    for fields in candidates:
        if "quantization_config" in fields:
            settings = fields.section("quantization_config")
            settings.choice("quant_method", "fp8")
            settings.expect(fmt="e4m3", activation_scheme="dynamic")
            if len(block := settings.integers("weight_block_size", least=1)) != 2:
                settings.refuse("weight_block_size", "it must be two numbers")
            left_out = settings.texts("modules_to_not_convert", ["lm_head"])
            return Fp8Storage((block[0], block[1]), frozenset(map(_plain, left_out)))
    return None


def is_mxfp4(fields: Fields) -> bool:
    """Whether routed experts, and only they, are MXFP4. The `ignore` list is incomplete, so is not read."""
    if "quantization_config" not in fields:
        return False
    quantization = fields.section("quantization_config")
    quantization.choice("quant_method", "compressed-tensors")
    quantization.choice("format", "mxfp4-pack-quantized")
    quantization.expect(kv_cache_scheme=None)
    for group in quantization.section("config_groups").sections():
        group.expect(format="mxfp4-pack-quantized", input_activations=None, output_activations=None)
        group.section("weights").expect(
            num_bits=4, group_size=MXFP4_GROUP, type="float", symmetric=True, strategy="group", actorder=None
        )
    return True
