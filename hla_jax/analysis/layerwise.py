"""Compares each part of each layer with a recording. Every part is fed the recording's input."""

import functools
from collections.abc import Iterator

import numpy as np

from hla_jax.analysis.measures import compare_selections, relative_error
from hla_jax.analysis.recording import Arrays, Recording
from hla_jax.analysis.verdict import LAYERS, Check
from hla_jax.config import AttentionResiduals, HyperConnections, IndexerConfig, LayerConfig
from hla_jax.engine.tracing import TraceRequest, in_layer
from hla_jax.errors import ConfigError
from hla_jax.llm import LLM

# In the order in which a layer computes them.
PARTS = {
    "attn_in": "mixer input",
    "index_ids": "indexer",
    "kda_state": "recurrent state",
    "attn_out": "mixer",
    "ffn_in": "feed-forward input",
    "expert_ids": "router",
    "expert_weights": "router weights",
    "ffn_out": "feed-forward",
    "hidden": "output",
}
_ACTIVATIONS = "attn_in", "attn_out", "ffn_in", "ffn_out", "hidden"
_SCORES = "expert_scores", "index_queries", "index_weights", "index_keys"


class _WithScores(TraceRequest):
    recorded = TraceRequest.recorded.union(_SCORES)


def check_layers(llm: LLM, recording: Recording, is_whole: bool, tolerance: float) -> Iterator[Check]:
    """`is_whole` says that the reference and the model end at the same layer."""
    config, prompt = llm.model.config, llm.engine.prompts.read(recording.prompt, recording.images)
    numbers = config.numbers
    expected = [_sort_ids(recording.of_layer(number)) for number in numbers]
    patches = {
        f"layers.{number}.{name}": x
        for number, arrays in zip(numbers, expected, strict=True)
        for name, x in arrays.items()
        if name != "kda_state"
    }
    if (stream := _first_stream(llm, recording)) is not None:
        patches["stream"] = stream
    (ours,) = llm.engine.run([_WithScores(prompt, config, patches)])

    embedded = ours.arrays["embedded"]
    in_images = np.array([at for span in prompt.images for at in range(span.start, span.stop)], int)
    in_text, theirs = np.setdiff1d(np.arange(len(embedded)), in_images), recording.arrays.get("embedded")
    if theirs is not None and len(in_text):
        yield Check(LAYERS, "embedding", relative_error(embedded[in_text], theirs[in_text]), tolerance)
    features = recording.arrays.get("image_features") if theirs is None else theirs[in_images]
    if len(in_images) and features is not None:
        if features.shape != embedded[in_images].shape:
            raise ConfigError(
                f"{recording.name} is from another model: its image_features have another shape"
            )
        yield Check(LAYERS, "vision tower", relative_error(embedded[in_images], features), tolerance)
    for number, layer, wanted in zip(numbers, config.layers, expected, strict=True):
        yield from _check_layer(number, layer, in_layer(ours.arrays, number), wanted, tolerance)
    if is_whole and "hidden" in expected[-1]:
        outputs = ours.arrays | {"logits": ours.logits}
        for part, key in ("final norm", "final_hidden"), ("head", "logits"):
            if key in recording.arrays:
                check = Check(LAYERS, part, relative_error(outputs[key], recording.arrays[key]), tolerance)
                yield check
                if not check.passed:
                    break  # the head reads our own final norm, so it would fail too


def _sort_ids(given: Arrays) -> Arrays:
    """Sorts selected ids as the kernels take them: ascending, with -1 last."""
    arrays = {name: given[name] for name in PARTS if name in given}
    for name in arrays.keys() & {"index_ids", "expert_ids"}:
        order = np.argsort(arrays[name].astype(np.int64).astype(np.uint64))
        for each in arrays.keys() & {name, *["expert_weights"] * (name == "expert_ids")}:
            arrays[each] = np.take_along_axis(arrays[each], order, axis=1)
    return {name: x.astype(np.int32 if name.endswith("_ids") else np.float32) for name, x in arrays.items()}


def _first_stream(llm: LLM, recording: Recording) -> np.ndarray | None:
    """Returns the first loaded layer's residual stream, tokens first, or None to use our own embedding."""
    config = llm.model.config
    first, residuals, start = config.first_layer, config.residuals, recording.ran(llm.origin.whole).start

    def after(layer: int) -> np.ndarray:
        if 0 <= layer < start:  # the reference did not run it
            return np.zeros_like(after(-1))
        key = f"layers.{layer}.hidden" if layer >= 0 else "embedded"
        if key in recording.arrays:
            return recording.arrays[key].astype(np.float32)
        if layer >= 0:
            raise ConfigError(f"{recording.name} lacks {key}, which layer {first} reads")
        return llm.trace(recording.prompt, recording.images).embedded

    if first == start and "embedded" not in recording.arrays:
        return None
    last = -1 if first == start else first - 1
    if isinstance(residuals, HyperConnections):
        return after(last) if last >= 0 else np.repeat(after(-1)[:, None], residuals.streams, axis=1)
    if not isinstance(residuals, AttentionResiduals):
        return after(last)[:, None]
    sums = np.stack([after(end - 1) for end in (*range(0, first, residuals.block_layers), first)], axis=1)
    slots = -(-config.depth // (2 * residuals.block_layers)) + 1
    return np.pad(sums, [(0, 0), (0, slots - sums.shape[1]), (0, 0)])


def _check_layer(
    number: int, layer: LayerConfig, own: Arrays, wanted: Arrays, tolerance: float
) -> Iterator[Check]:
    unseen: list[str] = []
    for name, part in PARTS.items():
        if name in wanted and name in own:
            notes = [f"or before it: {', '.join(unseen)}"] * bool(unseen)
            if name.endswith("_ids"):
                indexer = layer.mixer.indexer if name == "index_ids" else None
                scores = functools.partial(_selection_scores, indexer, own)
                error, tokens = compare_selections(own[name], wanted[name], scores)
                finding = "tokens pick others" if error > tolerance else "near ties"
                ties = [f"{tokens} {finding}"] * bool(tokens)
            else:
                error, ties = relative_error(own[name], wanted[name]), []
            yield Check(LAYERS, part, error, tolerance, number, "; ".join(ties + notes * (error > tolerance)))
        if name in _ACTIVATIONS:
            unseen = [] if name in wanted else [*unseen, part]


def _selection_scores(indexer: IndexerConfig | None, own: Arrays, token: int, ids: np.ndarray) -> np.ndarray:
    """Returns the indexer's scores of the positions `ids`, or without one the router's scores of experts."""
    if not indexer:
        return own["expert_scores"][token, ids]
    # A pooled key is in the row of its group's last token. An unfinished group has none and is always picked.
    group = indexer.tokens_per_key
    keys = own["index_keys"][np.minimum((ids // group + 1) * group - 1, token)]
    return own["index_weights"][token] @ np.maximum(own["index_queries"][token] @ keys.T, 0)
