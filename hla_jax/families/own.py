"""The family of models that were created from a `ModelConfig`. Its config.json spells that out."""

import typing
from typing import Any

from hla_jax.config import LayerConfig, ModelConfig
from hla_jax.errors import ConfigError
from hla_jax.families import names, settings
from hla_jax.families.config_json import as_json, from_json
from hla_jax.families.fields import Fields
from hla_jax.families.layout import Layout
from hla_jax.families.release import Release
from hla_jax.layers.layer import Layer
from hla_jax.layers.residuals import output_port
from hla_jax.layers.weights import metadata, named_weights

MODEL_TYPE, FORMAT = "hla_jax", 1
_OWNERS = {"mixer": "self_attn", "feed_forward": "mlp"}
# The usual names, so that LoRA's targets are the usual ones too. Other weights are named after their paths.
_LAYER: names.Rules = {
    **names.NORMS,
    **names.ATTENTION,
    **names.LATENT_ATTENTION,
    **names.KDA,
    **names.mlp("mlp", "mlp"),
    **names.mlp("moe.shared", "mlp.shared_experts"),
    "kda.taps": "self_attn.taps",
    "kda.decay": "self_attn.a_proj.weight",
}


def config_of(config: ModelConfig) -> dict[str, Any]:
    """Returns the config.json of a text model."""
    fields = as_json(config, "config")
    kept = {name: value for name, value in fields.items() if name not in ("type", "vision", "first_layer")}
    return {"model_type": MODEL_TYPE, "format": FORMAT, **kept}


def read(fields: Fields) -> Release:
    if (version := fields.integer("format")) > FORMAT:
        raise ConfigError(
            f"the config is in format {version}, and this hla-jax reads up to {FORMAT}; upgrade it"
        )
    hints = typing.get_type_hints(ModelConfig)
    layers = from_json(fields.value("layers"), hints["layers"], "layers")
    if not 1 <= len(layers) <= settings.MAX_LAYERS:
        fields.refuse("layers", f"it must have from 1 to {settings.MAX_LAYERS:,} entries")
    _require_selections(layers)
    section = fields.section("residuals", required=True)
    residuals = {key: section.value(key) for key in section}
    config = ModelConfig(
        vocab_size=fields.integer("vocab_size"),
        width=fields.integer("width"),
        eps=fields.number("eps"),
        layers=layers,
        max_positions=fields.integer("max_positions"),
        residuals=from_json(residuals, hints["residuals"], "residuals"),
        tied_head=fields.flag("tied_head", False),
    )
    outer = {path: f"model.{path}" for path, _ in named_weights(output_port(config), "output_port.")}
    layout = Layout(outer | names.outer(), "model.layers.{}.", _layer_rules(config) | _LAYER, "F32")
    return Release(MODEL_TYPE, config, [layout], settings.stop_ids(fields))


def _require_selections(layers: tuple[LayerConfig, ...]) -> None:
    is_shared = False
    for number, mixer in enumerate(layer.mixer for layer in layers):
        if mixer.reuses_selection and not is_shared:
            raise ConfigError(f"layers[{number}] reuses a selection, but the last indexer is not `shared`")
        is_shared = mixer.indexer.shared if mixer.indexer else is_shared


def _layer_rules(config: ModelConfig) -> names.Rules:
    """Names each weight after its path. A matrix between two named axes is taken for a linear layer."""
    rules: names.Rules = {}
    for layer in dict.fromkeys(config.layers):
        for path, weight in named_weights(Layer(layer, config), whole=True):
            (owner, name), axes = path.split(".", 1), metadata(weight)["logical_axes"]
            if not (kind := getattr(part := getattr(layer, owner, None), "kind", None)) and part:
                raise ConfigError(f'{type(part).__name__} needs a name, such as kind: ClassVar[str] = "mine"')
            suffix = ".weight" if len(axes) == 2 and all(axes) else ""
            rules[f"{kind or owner}.{name}"] = f"{_OWNERS.get(owner, owner)}.{name}{suffix}"
    return rules
