"""`verify`: compares operators, then layers, then the whole model with a reference."""

import math
import os
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from hla_jax.analysis import peer
from hla_jax.analysis.end_to_end import BFLOAT16, FLOAT32, check_end_to_end
from hla_jax.analysis.layerwise import PARTS, check_layers
from hla_jax.analysis.operator_suite.cases import small_cases
from hla_jax.analysis.operator_suite.outcome import run_case
from hla_jax.analysis.recording import (
    GREEDY_TOKENS,
    Recording,
    architecture,
    changed_parts,
    parse_recording,
    read_recording,
    record,
    refuse_differences,
)
from hla_jax.analysis.verdict import END_TO_END, LAYERS, OPERATORS, STAGES, Check, Verification
from hla_jax.analysis.versions import packages
from hla_jax.config import ModelConfig, MoeConfig
from hla_jax.display import format_ranges
from hla_jax.errors import ConfigError, NonFiniteError, PromptError, brief, is_number, require_integer
from hla_jax.evaluation.filler import filler
from hla_jax.files import expanded
from hla_jax.layers.quantised import activation_settings
from hla_jax.llm import LLM
from hla_jax.prompts.inputs import Prompt

TRANSFORMERS, DEFAULT_TOKENS = "transformers", 128


def verify(
    llm: LLM,
    reference: LLM | str | os.PathLike[str] | Mapping[str, Any],
    prompt: Prompt | None = None,
    images: Sequence[Any] = (),
    *,
    tokens: int | None = None,
    stages: Sequence[str] = STAGES,
    tolerance: float | None = None,
    say: Callable[[str], object] = lambda text: None,
) -> Verification:
    """Checks that `llm` computes what the reference does, and finds the layer and part that differ.

    reference: another loaded model, "transformers", or a trace: its `.npz` file, or its arrays.
    prompt: by default the trace's own, or generated text of `tokens` tokens (128 by default).
    stages: any of "operators", "layers" and "end-to-end".
    tolerance: the error allowed in each part of a layer. By default 2e-4, or 0.1 if either side is bfloat16
        or rounds its activations.
    say: called with a message as each long step starts.
    """
    stages = parse_stages(stages, tolerance)
    if not isinstance(llm, LLM):
        raise ConfigError(f"the model to verify must come from hla_jax.load, and {brief(llm)} does not")
    say("running the reference")
    recording = _recording(llm, reference, prompt, images, tokens)
    config, whole, length = llm.model.config, llm.origin.whole, _length(llm, recording)
    recording.require_same_model(config, whole, length)
    _require_ids_in_range(recording, whole, length)
    is_exact = recording.in_float32 and llm.model.dtype == "float32" and not activation_settings(llm.model)
    limits = FLOAT32 if is_exact else BFLOAT16
    loaded, theirs = config.numbers, recording.ran(whole)
    runs = {
        OPERATORS: lambda: _check_operators(llm),
        LAYERS: lambda: check_layers(llm, recording, loaded[-1] == theirs[-1], tolerance or limits.layer),
        END_TO_END: lambda: check_end_to_end(llm, recording, limits),
    }
    checks, skipped = list[Check](), dict[str, str]()
    for stage in stages:
        if stage == END_TO_END and loaded != theirs:
            skipped[stage] = "the model and the reference do not have the same layers loaded"
            continue
        say(f"checking {stage}")
        try:
            checks += (found := list(runs[stage]()))
        except NonFiniteError as error:
            checks += (found := [Check(stage, "values that are not finite", math.inf, 0, note=str(error))])
        if not found:
            skipped[stage] = "the reference has nothing to compare"
    if LAYERS in stages:
        skipped |= _unchecked(recording, whole, checks)
    if stages != [OPERATORS] and all(c.stage == OPERATORS or c.part == "embedding" for c in checks):
        reasons = "; ".join(map(": ".join, skipped.items()))
        raise ConfigError(f"nothing of the model can be checked: {reasons}")
    if config.indexers and length <= (top_k := max(indexer.top_k for indexer in config.indexers)):
        skipped["the indexer's ranking"] = f"it leaves no token out of a prompt of up to {top_k:,}"
    versions = {name: version for name, version in packages().items() if version}
    return Verification(describe(llm), recording.name, length, checks, skipped, versions)


def _unchecked(recording: Recording, whole: ModelConfig, checks: list[Check]) -> dict[str, str]:
    skipped = {}
    if layers := sorted(set(whole.numbers) - {check.layer for check in checks}):
        skipped[f"layers {format_ranges(layers)}"] = (
            "they are not loaded, or the reference has nothing of them"
        )
    fields = {name for number in recording.layers for name in recording.of_layer(number)}
    if unknown := sorted(fields - {*PARTS, "index_scores"}):
        skipped[", ".join(unknown[:8])] = "a layer's trace has no such field"
    return skipped


def parse_stages(stages: Sequence[str], tolerance: float | None) -> list[str]:
    if tolerance is not None and not (is_number(tolerance) and tolerance > 0):
        raise ConfigError(f"tolerance must be a positive number, not {brief(tolerance)}")
    given = [str(each).strip().lower() for each in (stages.split(",") if isinstance(stages, str) else stages)]
    if not given or not set(given) <= set(STAGES):
        raise ConfigError(f"stages must be any of {', '.join(STAGES)}, not {brief(stages)}")
    return [stage for stage in STAGES if stage in given]


def describe(llm: LLM) -> str:
    how = f", mesh {llm.mesh}" if llm.mesh else ", streamed" * llm.engine.streams_weights
    how += f", prefill mesh {llm.prefill_mesh}" if llm.prefill_mesh else ""
    how += ", INT8 activations" * bool(activation_settings(llm.model))
    return f"{llm.family} on {llm.model.backend} in {llm.model.dtype}{how}"


def default_prompt(llm: LLM, tokens: int | None, images: int) -> list[int]:
    count = min(DEFAULT_TOKENS, max(1, llm.context_limit - GREEDY_TOKENS)) if tokens is None else tokens
    require_integer("tokens", count, 1, llm.context_limit)
    placeholder = llm.engine.prompts.image_format.placeholder_id if llm.engine.prompts.image_format else 0
    if llm.tokenizer:
        ids = llm.tokenizer.start_ids + llm.tokenizer.encode(filler(random.Random(0), 10 * count))
    else:
        drawn = np.random.default_rng(0).integers(llm.model.config.vocab_size, size=count)
        ids = np.where(drawn == placeholder, 0, drawn).tolist()
    return [placeholder] * images + ids[:count]


def _recording(
    llm: LLM, reference: Any, prompt: Prompt | None, images: Sequence[Any], tokens: Any
) -> Recording:
    if isinstance(reference, LLM) or (isinstance(reference, str) and reference == TRANSFORMERS):
        prompt = default_prompt(llm, tokens, len(images)) if prompt is None else prompt
        if isinstance(reference, LLM):
            architectures = (architecture(each.origin.whole) for each in (reference, llm))
            refuse_differences("the reference", changed_parts(*architectures))
            return Recording(describe(reference), record(reference, prompt, images))
        if len(images):
            raise ConfigError("with transformers as the reference, the prompt must be text alone")
        ids = llm.engine.prompts.read(prompt).ids
        return Recording(TRANSFORMERS, peer.record_transformers(llm.origin.folder, llm.origin.whole, ids))
    if isinstance(reference, Recording):
        recording = reference
    elif isinstance(reference, Mapping):
        recording = parse_recording("the trace", reference)
    elif isinstance(reference, str | os.PathLike):
        recording = read_recording(expanded(reference))
    else:
        raise ConfigError(
            f'the reference must be a loaded model, "transformers" or a trace, not {brief(reference)}'
        )
    if prompt is not None or len(images):
        _require_same_prompt(llm, recording, recording.prompt if prompt is None else prompt, images)
    if tokens not in (None, count := len(recording.prompt)):
        raise ConfigError(f"{recording.name} is from another prompt: it has {count:,} tokens, not {tokens}")
    return recording


def _length(llm: LLM, recording: Recording) -> int:
    try:
        return len(llm.engine.prompts.read(recording.prompt, recording.images).ids)
    except PromptError as error:
        raise ConfigError(
            f"{recording.name} is from another model, or does not fit this one: {error}"
        ) from None


def _require_same_prompt(llm: LLM, recording: Recording, prompt: Prompt, images: Sequence[Any]) -> None:
    _length(llm, recording)
    ours = llm.engine.prompts.read(prompt, images if len(images) else recording.images)
    theirs = llm.engine.prompts.read(recording.prompt, recording.images)
    start = f"{recording.name} is from another prompt"
    for at, (given, saved) in enumerate(zip(ours.ids, theirs.ids, strict=False)):
        if given != saved:
            raise ConfigError(f"{start}: at position {at:,} it has token {saved}, and this one has {given}")
    if len(ours.ids) != len(theirs.ids):
        raise ConfigError(f"{start}: it has {len(theirs.ids):,} tokens, and this one has {len(ours.ids):,}")
    for nth, (mine, other) in enumerate(zip(ours.images, theirs.images, strict=False)):
        if mine.picture.digest != other.picture.digest:
            raise ConfigError(f"{start}: its image {nth} has other pixels")


def _require_ids_in_range(recording: Recording, whole: ModelConfig, length: int) -> None:
    """Refuses a recording's ids that are out of range, since not every kernel checks bounds."""
    for number in recording.layers:
        arrays, part = recording.of_layer(number), whole.layers[number].feed_forward
        bounds: dict[str, Any] = {"index_ids": (-1, np.arange(length)[:, None])}
        bounds |= {"expert_ids": (0, part.experts - 1)} if isinstance(part, MoeConfig) else {}
        for name in arrays.keys() & bounds.keys():
            outside = np.clip(arrays[name].astype(int), *bounds[name]) != arrays[name]
            if len(rows := np.flatnonzero(outside.any(axis=1))):
                raise ConfigError(
                    f"{recording.name} is from another model: in layers.{number}.{name}, "
                    f"token {rows[0]} picks {brief(arrays[name][rows[0]].tolist())}, which is out of range"
                )


def _check_operators(llm: LLM) -> Iterator[Check]:
    for case in small_cases():
        if case.name.endswith(llm.model.dtype):
            outcome = run_case(case, llm.model.backend)
            error, note = outcome.get("error", math.inf), outcome.get("message", "")[:200]
            yield Check(OPERATORS, case.name, error, case.tolerance, note=note)
