"""`quant_method: awq` and `gptq`. Both store the transpose of a matrix, in 32-bit words of four-bit codes."""

import functools

import pallas_kernels as pk
from hla_jax.families.fields import Fields
from hla_jax.families.quantised.extras import Extra, GroupsInOrder, zeros
from hla_jax.families.quantised.packing import INPUTS, OUTPUTS, GroupIndex, Plain, Words
from hla_jax.families.quantised.recipe import ByModule, Target, any_module, pattern
from hla_jax.families.quantised.scheme import Scheme, grouping
from hla_jax.layers.quantised import Encoding

_words = functools.partial(Words, dtype="I32", transposed=True)
_SCALES = Plain("scales", "F16", transposed=True)
_AWQ_LANES = 0, 2, 4, 6, 1, 3, 5, 7
_NO_HEAD = Target(lambda module: module.endswith("lm_head"), None)


def read_awq(settings: Fields) -> ByModule:
    settings.expect(bits=4, version="gemm", format="gemm", zero_point=True)
    parts = settings.texts("modules_to_not_convert", [])
    left_out = Target(lambda module: any(part in module for part in parts), None)
    return ByModule([_NO_HEAD, left_out, Target(any_module, _awq(_group(settings)))])


def read_gptq(settings: Fields) -> ByModule:
    settings.expect(pack_dtype="int32", is_marlin_format=False, rotation=None, adapter=None)
    key = settings.first_of("checkpoint_format", "format")
    version = 1 + (settings.choice(key, "gptq", "gptq_v2", default="gptq") == "gptq_v2")
    targets = [] if settings.flag("lm_head", False) else [_NO_HEAD]
    # GPTQModel's exceptions: "-:pattern" leaves modules out, and "+:pattern" gives them other settings.
    for key in (exceptions := settings.section("dynamic")):
        matches = pattern(exceptions, key, key.removeprefix("-:").removeprefix("+:"))
        scheme = None if key.startswith("-:") else _gptq_of(version, settings, exceptions.section(key))
        targets.append(Target(matches, scheme))
    return ByModule([*targets, Target(any_module, _gptq_of(version, settings, settings))])


def _group(settings: Fields) -> int | None:
    if not (size := settings.integer("group_size", 128, least=-1)):
        settings.refuse("group_size", "it must be positive, or -1 for whole rows")
    return None if size < 0 else size


def _gptq_of(version: int, settings: Fields, own: Fields) -> Scheme:
    def source(key: str) -> Fields:
        return own if key in own else settings

    source("bits").expect(bits=4)
    # With static groups, the order only guided the rounding, and `g_idx` is in order.
    reordered = source("desc_act").flag("desc_act", False) and not settings.flag("static_groups", False)
    # Without `sym`, the zero points are read, which is right for either kind.
    return _gptq(version, _group(source("group_size")), source("sym").flag("sym", False), reordered)


@functools.cache
def _awq(group: int | None) -> Scheme:
    words = functools.partial(_words, along=OUTPUTS, bias=8, lanes=_AWQ_LANES)
    packings = {"packed": words("qweight"), "scale": _SCALES, "zero": words("qzeros")}
    return Scheme(f"AWQ INT4 {grouping(group)}", Encoding(pk.Int4, (1, group), has_zero=True), packings)


@functools.cache
def _gptq(version: int, group: int | None, symmetric: bool, reordered: bool) -> Scheme:
    packings = {"packed": _words("qweight", along=INPUTS, bias=8), "scale": _SCALES}
    zero = _words("qzeros", along=OUTPUTS, bias=7 if version == 1 else 8)  # version 1 stores one less
    extras: list[Extra] = []
    if symmetric:
        extras.append(zeros(zero))
    else:
        packings["zero"] = zero
    if reordered and group:
        packings["order"] = GroupIndex("g_idx", "I32", group=group)
    else:
        extras.append(GroupsInOrder("g_idx", "I32"))
    encoding = Encoding(pk.Int4, (1, group), not symmetric, "order" in packings)
    title = f"GPTQ INT4 {grouping(group)}" + ", desc_act" * encoding.reordered
    return Scheme(title, encoding, packings, tuple(extras))
