"""Recipes by name: those that `hla quantize` writes, and those of published checkpoints."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from hla_jax.config import ModelConfig
from hla_jax.errors import ConfigError, brief
from hla_jax.families.layout import Tensor
from hla_jax.families.quantised import compressed_tensors
from hla_jax.families.quantised.modelslim_schemes import ROW_PARALLEL_RUNS, scheme_for
from hla_jax.families.quantised.recipe import Recipe, is_linear
from hla_jax.families.quantised.scheme import Scheme

# Routers, KDA's low-rank gates and the indexer's keys are small, and steer what is large. `kv_b_proj` is
# cut up and transposed, so it could not stay packed.
_LARGE = re.compile(
    r"layers\.\d+\.(mixer\.(query(_down|_up)?|key|value|latent_down|indexer\.query|gate|output)"
    r"|feed_forward\.((shared\.)?(gate|up|down)|latent_down|latent_up))"
)
_EXPERT = re.compile(r"\.experts\.\d+\.")
INT4_GROUP = 32


@dataclass(frozen=True)
class Preset(Recipe):
    """Quantises the large matrices of mixers, MLPs and experts. A row that does not divide stays float."""

    choose: Callable[[str, Tensor], Scheme | None]
    settings: dict[str, Any] | None = None
    """compressed-tensors' group of settings, without its targets. With None, the format is ModelSlim's."""

    def announced(self, path: str, matrix: Tensor) -> Scheme | None:
        scheme = self.choose(path, matrix) if _LARGE.fullmatch(path) and is_linear(path, matrix) else None
        # Other programs need an expert's three matrices in one format, and `down` has the sides swapped.
        lengths = matrix.shape if _EXPERT.search(matrix.name) else matrix.shape[-1:]
        return scheme if scheme and all(map(scheme.encoding.holds, lengths)) else None

    def quantization_config(self, matrices: Iterable[Tensor], floats: Iterable[Any]) -> dict[str, Any]:
        """Returns compressed-tensors' section of a config, for a checkpoint with these tensors.

        Targets are the ends of names, since `transformers` gives some modules other parents than files do.
        """
        assert self.settings
        ends = {".".join(re.split(r"\.(?!\d)", matrix.name)[-3:-1]) for matrix in matrices}
        patterns = sorted({re.sub(r"\\\.\d+", r"\\.\\d+", rf".*\.{re.escape(end)}$") for end in ends})
        modules = (each.name.removesuffix(".weight") for each in floats if len(each.shape) == 2)
        ignored = sorted(filter(re.compile("|".join(patterns)).match, modules))
        return {
            "quant_method": compressed_tensors.METHOD,
            "format": self.settings["format"],
            "quantization_status": "compressed",
            "config_groups": {"group_0": {"targets": [f"re:{each}" for each in patterns], **self.settings}},
            "ignore": ["lm_head", *ignored],
        }


def _compressed(scheme: Scheme, stored: str, inputs: dict[str, Any] | None = None, **weights: Any) -> Preset:
    weights |= {"symmetric": True, "dynamic": False}
    settings = {"format": stored, "weights": weights, "input_activations": inputs}
    return Preset(lambda path, matrix: scheme, settings)


def _w4a8(config: ModelConfig) -> Preset:
    """Four bits go to the routed experts, as in ModelSlim's own recipes, or without any to the MLPs."""
    has_experts = any(layer.feed_forward.active for layer in config.layers)

    def choose(path: str, matrix: Tensor) -> Scheme:
        is_narrow = _EXPERT.search(matrix.name) if has_experts else ".feed_forward." in path
        packs = not any(size % ROW_PARALLEL_RUNS for size in matrix.shape)
        return scheme_for("W4A8_DYNAMIC" if is_narrow and packs else "W8A8_DYNAMIC", matrix.name)

    return Preset(choose)


def _published(experts: str, others: str) -> Preset:
    """The recipe of Kimi K3.1 Pro's checkpoints for Ascend, which leave a mixer's gate and output alone."""

    def choose(path: str, matrix: Tensor) -> Scheme | None:
        if path.endswith(("mixer.gate", "mixer.output")):
            return None
        return scheme_for(experts if _EXPERT.search(matrix.name) else others, matrix.name)

    return Preset(choose)


_BY_TOKEN = {"num_bits": 8, "type": "int", "strategy": "token", "symmetric": True, "dynamic": True}
_GROUPS: dict[str, Any] = {"num_bits": 4, "strategy": "group", "group_size": INT4_GROUP}
WRITTEN: dict[str, Callable[[ModelConfig], Preset]] = {
    "w8a8": lambda _: _compressed(
        compressed_tensors.integers(8, None, in_words=False),
        "int-quantized",
        _BY_TOKEN,
        num_bits=8,
        type="int",
        strategy="channel",
    ),
    "w4a8": _w4a8,
    "int4": lambda _: _compressed(
        compressed_tensors.integers(4, INT4_GROUP, in_words=True), "pack-quantized", type="int", **_GROUPS
    ),
    "mxfp4": lambda _: _compressed(
        compressed_tensors.MXFP4,
        compressed_tensors.MXFP4_FORMAT,
        type="float",
        scale_dtype="torch.uint8",
        **_GROUPS,
    ),
}
PRESETS: dict[str, Callable[[ModelConfig], Preset]] = {
    **WRITTEN,
    "modelslim-w4a8": lambda _: _published("W4A8_DYNAMIC", "W8A8_DYNAMIC"),
    "modelslim-w4a8-mxfp": lambda _: _published("W4A8_MXFP", "W8A8_MXFP8"),
}


def preset_name(option: str, given: Any, known: Any = PRESETS) -> str:
    if not isinstance(given, str) or (name := given.strip().lower()) not in known:
        raise ConfigError(f"{option} must be one of {', '.join(known)}, not {brief(given)}")
    return name
