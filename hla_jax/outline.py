"""A model's architecture in words."""

import collections
import dataclasses
from collections.abc import Iterator
from typing import Any

from hla_jax.config import (
    AttentionResiduals,
    HyperConnections,
    MixerConfig,
    MlpConfig,
    ModelConfig,
    MoeConfig,
)
from hla_jax.display import Table, format_ranges

_RESIDUALS = {AttentionResiduals: "attention residuals", HyperConnections: "hyper-connections"}


def residuals_name(config: ModelConfig) -> str:
    return _RESIDUALS.get(type(config.residuals), "plain residuals")


def _mixer_text(mixer: MixerConfig) -> str:
    text = f"{mixer.title}, {mixer.heads} heads"
    if mixer.indexer:
        return f"{text}, top {mixer.indexer.top_k:,}"
    return text + ", shared selection" * mixer.reuses_selection


def _feed_forward_text(part: MlpConfig | MoeConfig) -> str:
    if isinstance(part, MlpConfig):
        return f"MLP of {part.width:,}"
    return f"{part.active} of {part.experts:,} experts" + ", MXFP4" * part.mxfp4


def schedule(config: ModelConfig) -> list[dict[str, Any]]:
    """Returns the `mixer`, the `feed_forward` and the indices (`layers`) of each kind of layer."""
    kinds = collections.defaultdict(list)
    for number, layer in enumerate(config.layers, config.first_layer):
        kinds[_mixer_text(layer.mixer), _feed_forward_text(layer.feed_forward)].append(number)
    return [{"mixer": mixer, "feed_forward": part, "layers": at} for (mixer, part), at in kinds.items()]


def schedule_table(kinds: list[dict[str, Any]]) -> Table:
    rows = [(format_ranges(k["layers"]), k["mixer"], k["feed_forward"], str(len(k["layers"]))) for k in kinds]
    return Table(("Layers", "Mixer", "Feed-forward", "Count"), rows, words=3)


def operators(config: ModelConfig) -> list[str]:
    """Returns the `pallas_kernels` operators that the model needs."""
    needed = ["matmul", "norm", *["mix_norm"] * isinstance(config.residuals, AttentionResiduals)]
    for layer in config.layers:
        needed += layer.mixer.operators
        part = layer.feed_forward
        if not isinstance(part, MlpConfig):
            needed.append("routed_mlp")
        if isinstance(part, MlpConfig) or part.shared:
            needed.append("gated_mlp")
    return list(dict.fromkeys(needed + ["attention"] * bool(config.vision)))


def parts(config: ModelConfig) -> dict[str, dict[str, Any]]:
    """Returns each part's settings by name. A setting that differs between layers is a list of its values."""
    found: dict[str, dict[str, list[Any]]] = collections.defaultdict(lambda: collections.defaultdict(list))
    outer = {name: getattr(config, name) for name in ("vocab_size", "width", "eps", "tied_head")}
    named: list[tuple[str, Any]] = [("embedding and head", outer), (residuals_name(config), config.residuals)]
    for number, layer in enumerate(config.layers, config.first_layer):
        feed_forward = "MLP" if isinstance(layer.feed_forward, MlpConfig) else "mixture of experts"
        own: list[tuple[str, Any]] = [(layer.mixer.title, layer.mixer), (feed_forward, layer.feed_forward)]
        own += [("indexer", indexer)] if (indexer := layer.mixer.indexer) else []
        named += [*own, *((name, {"layers": number}) for name, _ in own)]
    for name, part in [*named, *[("vision tower", config.vision)] * bool(config.vision)]:
        for key, value in _settings(part):
            if value not in found[name][key]:
                found[name][key].append(value)
    return {
        name: {key: values if key == "layers" or values[1:] else values[0] for key, values in own.items()}
        for name, own in found.items()
    }


def _settings(part: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in (part if isinstance(part, dict) else vars(part)).items():
        if key == "indexer":
            continue
        if dataclasses.is_dataclass(value):
            yield from _settings(value, f"{prefix}{key}.")
        else:
            yield prefix + key, list(value) if isinstance(value, tuple) else value
