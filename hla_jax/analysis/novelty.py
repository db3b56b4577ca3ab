"""Finds the settings of a config that no family reads or implements, and the nearest family."""

import dataclasses
import json
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from hla_jax.errors import ConfigError
from hla_jax.families import Fields, Release, read_release
from hla_jax.families.fields import REQUIRED
from hla_jax.families.registry import FAMILIES, Reader, read_with

# Settings that do not affect the forward pass. The first are for training, generation or other programs.
_HARMLESS = """
_attn_implementation _attn_implementation_autoset _name_or_path architectures auto_map model_type torch_dtype
dtype transformers_version transformers.js_config is_llama_config id2label label2id use_cache return_dict
initializer_range attention_dropout router_aux_loss_coef pretraining_tp ignore_index bos_token_id
pad_token_id eos_token_id max_length min_length num_beams num_beam_groups num_return_sequences length_penalty
repetition_penalty temperature top_k top_p typical_p tokenizer_class chunk_size_feed_forward diversity_penalty
no_repeat_ngram_size encoder_no_repeat_ngram_size image_token_id video_token_id image_start_token_id
image_end_token_id video_start_token_id video_end_token_id vision_start_token_id vision_end_token_id
vision_token_id image_placeholder media_placeholder_token_id ignore targets quantization_status observer
"""
# Settings that others imply, by the prefix of the family's name.
_REDUNDANT = {
    "kimi": "head_dim scale_dtype rope_theta topk_group use_grouped_topk qk_head_dim",
    "glm": """head_dim qk_head_dim image_size moe_router_dtype index_share_for_mtp_iteration topk_group
        indexer_rope_interleave kda_layers full_attn_layers first_k_dense_replace linear_num_heads
        linear_head_dim linear_conv_kernel_dim linear_lower_bound index_skip_topk_offset index_topk_freq""",
    "qwen3_5": """vision_config mrope_section mrope_interleaved mamba_ssm_dtype mtp_num_hidden_layers
        full_attention_interval""",
    "qwen3_5_moe": "intermediate_size",
    "qwen": "max_window_layers",
}
# Within a `quantization_config`: how it was calibrated or exported, and the rounding of activations.
_HARMLESS_QUANTISATION = """
version producer global_compression_ratio observer_kwargs scale_dtype zp_dtype dynamic input_activations
kv_cache_scheme kv_cache_quant_algo config_groups backend do_fuse fuse_max_seq_len modules_to_fuse
exllama_config use_exllama use_cuda_fp16 damp_percent damp_auto_increment true_sequential batch_size dataset
tokenizer meta model_name_or_path model_file_base_name block_name_to_quantize cache_block_outputs model_seqlen
module_name_preceding_first_block modules_in_block_to_quantize max_input_length act_group_aware format
global_sparsity sparsity_structure registry_requires_subclass targets ignore
"""
_NOT_REACHED = "not reached"


class Novelty(NamedTuple):
    kind: str  # "config", "tensor", "adapter" or "draft"
    name: str
    value: str
    reason: str


class Reading(NamedTuple):
    family: str
    release: Release | None  # as `family` reads it without the unsupported settings, if it can
    loads: bool
    novelties: list[Novelty]


@dataclasses.dataclass
class _Notes:
    read: set[str] = dataclasses.field(default_factory=set)
    refused: dict[str, Novelty] = dataclasses.field(default_factory=dict)


class _Lenient(Fields):
    """Records each setting that is read, and continues past one that is not implemented."""

    notes: _Notes

    def _like(self, values: Mapping[str, Any], prefix: str) -> "_Lenient":
        (made := _Lenient(values, self._file, prefix)).notes = self.notes
        return made

    def __contains__(self, key: str) -> bool:
        self.notes.read.add(self._prefix + key)
        return super().__contains__(key)

    def _note(self, key: str, reason: str) -> None:
        name = self._prefix + key
        self.notes.refused.setdefault(name, Novelty("config", name, shown(self._values.get(key)), reason))

    def refuse(self, key: str, reason: str) -> Any:
        self._note(key, reason)
        super().refuse(key, reason)

    def _get(self, key: str, default: Any, fits: Any, wanted: str) -> Any:
        try:
            return super()._get(key, default, fits, wanted)
        except ConfigError:
            if default is REQUIRED:
                raise
            return default

    def choice(self, key: str, *implemented: Any, default: Any = REQUIRED) -> Any:
        try:
            return super().choice(key, *implemented, default=default)
        except ConfigError:
            return implemented[0]

    def choices(self, key: str, count: int, *implemented: str) -> list[str]:
        given = self._values.get(key)
        if not isinstance(given, list) or not (new := [each for each in given if each not in implemented]):
            return super().choices(key, count, *implemented)
        self._note(key, f"hla-jax does not implement {shown(sorted(set(map(str, new))))}")
        known = [implemented[-1] if each in new else each for each in given]
        return self.replacing(**{key: known}).choices(key, count, *implemented)

    def expect_only(self, *known: str) -> None:
        for key, value in self._values.items():
            if key in self and key not in known and value is not False:
                self._note(key, "hla-jax does not implement that setting")


def shown(value: Any) -> str:
    text = "absent" if value is None else json.dumps(value, ensure_ascii=False)
    return text if len(text) <= 60 else text[:57] + "..."


def leaves(section: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yields each setting's dotted name, in lower case, and its value. Null counts as absent."""
    for key, value in section.items():
        name = prefix + key.strip().lower()
        if isinstance(value, dict) and name.count(".") < 16:
            yield from leaves(value, f"{name}.")
        elif value is not None:
            yield name, value


def nearest_reading(config: Mapping[str, Any], file: str) -> Reading:
    declared = str(dict(leaves(config)).get("model_type")).strip().lower()
    try:
        release = read_release(config, file)
    except ConfigError as error:
        refusal = str(error)
    else:
        read = FAMILIES.get(declared)
        unread = _as_family(config, file, declared, read).novelties if read else []
        return Reading(release.family, release, True, unread)
    readings = [_as_family(config, file, family, read) for family, read in FAMILIES.items()]
    best = min(readings, key=lambda r: (r.family != declared, len(r.novelties) + 3 * (not r.release)))
    if best.family != declared:
        best.novelties.insert(0, Novelty("config", "model_type", shown(declared), "no family has this name"))
    else:  # settings that were not reached may be the family's usual ones
        best.novelties[:] = [each for each in best.novelties if each.reason != _NOT_REACHED]
    return best._replace(novelties=best.novelties or [Novelty("config", file, "", refusal)])


def _as_family(config: Mapping[str, Any], file: str, family: str, read: Reader) -> Reading:
    notes, release = _Notes(), None
    (fields := _Lenient(config, file)).notes = notes
    try:
        release = read_with(read, fields.replacing(model_type=family), file)
        if release.images:
            release.images(Fields({}, file))
    except ConfigError:
        pass  # `notes` has the error
    harmless = {*_HARMLESS.split(), *["sliding_window"] * (family in ("qwen2", "qwen3"))}
    harmless.update(*(keys.split() for start, keys in _REDUNDANT.items() if family.startswith(start)))
    opened = {name.rpartition(".")[0] for name in notes.read}

    def is_new(name: str, value: Any) -> bool:
        """A harmless name is ignored only in a section that the family reads."""
        section = max((s for s in opened if not s or name.startswith(f"{s}.")), key=len, default="")
        rest = name.removeprefix(section).lstrip(".")
        keys = (
            harmless | set(_HARMLESS_QUANTISATION.split()) if "quantization_config" in section else harmless
        )
        is_harmless = any(rest == key or rest.startswith(f"{key}.") for key in keys)
        return value is not False and value not in ("", []) and name not in notes.read and not is_harmless

    reason = "hla-jax does not read it" if release else _NOT_REACHED
    unread = [Novelty("config", name, shown(x), reason) for name, x in leaves(config) if is_new(name, x)]
    return Reading(family, release, False, [*notes.refused.values(), *unread])
