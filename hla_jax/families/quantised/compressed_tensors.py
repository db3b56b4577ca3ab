"""`quant_method: compressed-tensors`, which llm-compressor writes, and vLLM and `transformers` read."""

import dataclasses
import functools

import pallas_kernels as pk
from hla_jax.families.fields import Fields
from hla_jax.families.quantised.extras import Extra, GroupsInOrder, MatrixShape, zeros
from hla_jax.families.quantised.packing import INPUTS, OUTPUTS, GroupIndex, Plain, Scalar, Words
from hla_jax.families.quantised.recipe import ByModule, Target, any_module, one_of, pattern
from hla_jax.families.quantised.scheme import Scheme, grouping
from hla_jax.layers.quantised import MXFP4 as MXFP4_ENCODING
from hla_jax.layers.quantised import Encoding

METHOD, MXFP4_FORMAT, _MIXED = "compressed-tensors", "mxfp4-pack-quantized", "mixed-precision"
_INPUT_SCALES = tuple(
    Extra(name, dtype, usual=False)
    for name, dtype in (("input_scale", "F32"), ("input_zero_point", "I8"), ("input_global_scale", "F32"))
)
_FP8_CODES, _FP4_CODES = Plain("weight", "F8_E4M3"), Plain("weight_packed", "U8")
_POWERS_OF_TWO = Plain("weight_scale", "U8")

MXFP4 = Scheme("MXFP4", MXFP4_ENCODING, {"packed": _FP4_CODES, "scale": _POWERS_OF_TWO})
MXFP8 = Scheme("MXFP8", Encoding(pk.Mxfp8, pk.Mxfp8.block), {"packed": _FP8_CODES, "scale": _POWERS_OF_TWO})
NVFP4 = Scheme(
    "NVFP4",
    Encoding(pk.Nvfp4, pk.Nvfp4.block),
    {
        "packed": _FP4_CODES,
        "scale": Plain("weight_scale", "F8_E4M3"),
        "row_scale": Scalar("weight_global_scale", "F32", reciprocal=True),
    },
    _INPUT_SCALES,
)
_FIXED = {MXFP4_FORMAT: MXFP4, "mxfp8-quantized": MXFP8, "nvfp4-pack-quantized": NVFP4}
_FORMATS = *_FIXED, "pack-quantized", "int-quantized", "float-quantized", "naive-quantized"
_RECORDS = "quantization_status", "version", "global_compression_ratio"
_SETTINGS = "quant_method", "format", "config_groups", "ignore", *_RECORDS
_WEIGHT_SETTINGS = "num_bits", "type", "symmetric", "strategy", "group_size", "block_structure", "actorder"
_CALIBRATION = "observer", "observer_kwargs", "scale_dtype", "zp_dtype"


def read(settings: Fields) -> ByModule:
    whole_format = settings.choice("format", *_FORMATS, _MIXED)
    # With the format "dense", it only reports how many weights are zero.
    if settings.section("sparsity_config").texts("format", ["dense"]) != ["dense"]:
        settings.refuse("sparsity_config", "hla-jax does not implement sparse storage")
    if not settings.section("transform_config").is_empty:
        settings.refuse("transform_config", "hla-jax does not implement transforms of activations")
    settings.expect_only(*_SETTINGS, "sparsity_config", "transform_config", "kv_cache_scheme")
    groups = [group for group in settings.section("config_groups").sections() if "weights" in group]
    if not groups and whole_format != MXFP4_FORMAT:
        settings.refuse("format", "config_groups must then say how the weights are quantised")
    ignored, named, by_class = _targets(settings, "ignore", None), [], []
    for group in groups:
        scheme = _scheme(group, whole_format)
        named += _targets(group, "targets", scheme)
        by_class += [Target(any_module, scheme)] * ("Linear" in group.texts("targets", ["Linear"]))
    if not groups:
        by_class = [Target(any_module, MXFP4)]
    # As in `compressed-tensors`, names come first, and then patterns in the order of their texts.
    named.sort(key=lambda each: each[0])
    return ByModule([*(target for _, target in ignored + named), *by_class])


def _targets(fields: Fields, key: str, scheme: Scheme | None) -> list[tuple[str, Target]]:
    """Returns a target for all the plain names, and one for each pattern, with the pattern's text."""
    names = fields.texts(key, [])
    patterns = [(x, pattern(fields, key, x.removeprefix("re:"))) for x in names if x.startswith("re:")]
    return [(text, Target(matches, scheme)) for text, matches in (("", one_of(names)), *patterns)]


def _scheme(group: Fields, whole_format: str) -> Scheme:
    group.expect(output_activations=None)
    group.expect_only("targets", "weights", "input_activations", "output_activations", "format")
    if whole_format == _MIXED:
        stored = group.choice("format", *_FORMATS)
    else:
        stored = group.choice("format", whole_format, default=whole_format)
    weights = group.section("weights")
    weights.expect_only(*_WEIGHT_SETTINGS, *_CALIBRATION)
    # With "weight", also called "static", the order only guided the rounding.
    order = weights.choice("actorder", False, True, "weight", "static", "group", "dynamic", default=False)
    reordered = order in (True, "group", "dynamic")
    if reordered and (stored != "pack-quantized" or weights.integer("num_bits", 8) != 4):
        weights.refuse("actorder", "only INT4 in the format pack-quantized can have its columns reordered")
    if scheme := _FIXED.get(stored):
        bits, strategy = 8 // scheme.encoding.codes_per_byte, "tensor_group" if scheme is NVFP4 else "group"
        weights.expect(num_bits=bits, group_size=scheme.encoding.block[1], strategy=strategy)
        weights.expect(type="float", symmetric=True)
        return scheme
    kinds = {"float-quantized": ["float"], "naive-quantized": ["int", "float"]}.get(stored, ["int"])
    if weights.choice("type", *kinds, default=kinds[0]) == "float":
        weights.expect(num_bits=8, symmetric=True)
        return _fp8(*_block(weights, "block"))
    bits, ((_, size), per_tensor) = weights.choice("num_bits", 4, 8, default=8), _block(weights)
    symmetric, in_words = weights.flag("symmetric", True), stored == "pack-quantized"
    return integers(int(bits), size, in_words, per_tensor, symmetric, reordered and bool(size))


def _block(weights: Fields, *other_strategies: str) -> tuple[tuple[int, int | None], bool]:
    """Returns the rows and columns that share a scale, and whether one scale serves the whole matrix."""
    size = weights.integer("group_size", 0, least=-1)
    implied = "group" if size > 0 else "channel" if size else "tensor"
    strategy = weights.choice("strategy", "tensor", "channel", "group", *other_strategies, default=implied)
    if strategy == "block":
        if len(sides := weights.integers("block_structure", least=1)) != 2:
            weights.refuse("block_structure", "it must be two numbers")
        return (sides[0], sides[1]), False
    return (1, weights.integer("group_size") if strategy == "group" else None), strategy == "tensor"


@functools.cache
def _fp8(block: tuple[int, int | None], per_tensor: bool) -> Scheme:
    scales = grouping(block[1]) if block[0] == 1 else "in blocks of {} x {}".format(*block)
    scale = (Scalar if per_tensor else Plain)("weight_scale")
    extras = *_INPUT_SCALES, zeros(dataclasses.replace(scale, name="weight_zero_point"), usual=False)
    title = f"FP8 {'by tensor' if per_tensor else scales}"
    return Scheme(title, Encoding(pk.Fp8, block), {"packed": _FP8_CODES, "scale": scale}, extras)


@functools.cache
def integers(
    bits: int,
    group: int | None,
    in_words: bool,
    per_tensor: bool = False,
    symmetric: bool = True,
    reordered: bool = False,
) -> Scheme:
    """Returns the scheme of `pack-quantized` if `in_words`, or else of `int-quantized`, a byte to a code."""
    scale = (Scalar if per_tensor else Plain)("weight_scale")
    zero = dataclasses.replace(scale, name="weight_zero_point", dtype="I8")
    packings: dict[str, Plain] = {"packed": Plain("weight", "I8"), "scale": scale}
    extras: list[Extra] = [*_INPUT_SCALES, *[zeros(zero, usual=False)] * symmetric]
    if in_words:
        words = functools.partial(Words, dtype="I32", bits=bits, bias=1 << bits - 1)
        packings["packed"] = words("weight_packed", along=INPUTS)
        zero = zero if per_tensor else words(zero.name, along=OUTPUTS)
        extras.append(MatrixShape("weight_shape", "I64"))
    if not symmetric:
        packings["zero"] = zero
    if reordered and group:
        packings["order"] = GroupIndex("weight_g_idx", "I32", group=group)
    else:
        extras.append(GroupsInOrder("weight_g_idx", "I32", usual=False))
    encoding = Encoding(pk.Int4 if in_words and bits == 4 else pk.Int8, (1, group), not symmetric, reordered)
    title = f"INT{bits} {'by tensor' if per_tensor else grouping(group)}" + ", asymmetric" * (not symmetric)
    return Scheme(title, encoding, packings, tuple(extras))
