"""Options and helpers shared by the commands that run a model."""

import dataclasses
import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

import hla_jax
from hla_jax.cli.terminal import remark
from hla_jax.display import new_figure
from hla_jax.engine.sampling_params import SamplingParams
from hla_jax.errors import ConfigError, PromptError, brief
from hla_jax.families.quantised.presets import PRESETS
from hla_jax.loading import load_for
from hla_jax.planning import drafts
from hla_jax.prompts.inputs import PromptReader

ENGINE_SETTINGS = [each.name for each in dataclasses.fields(hla_jax.EngineConfig)]

Source = Annotated[
    str,
    typer.Argument(help="A checkpoint's folder or gs:// path, a Hugging Face id, or demo."),
]
Backend = Annotated[str, typer.Option(help="auto, native, xla, reference, gpu, tpu or ascend.")]
Mesh = Annotated[
    str | None, typer.Option(help="Devices to spread the model over, such as sp=2,tp=4, or auto.")
]
PrefillMesh = Annotated[
    str | None, typer.Option(help="Other devices, which compute prompts while those of --mesh decode.")
]
RedundantExperts = Annotated[
    int | None, typer.Option(help="Spare places for copies of hot experts, on each device of a mesh.")
]
RebalanceSteps = Annotated[int | None, typer.Option(help="Steps between two placements of those copies.")]
Draft = Annotated[
    str | None,
    typer.Option(
        help="A draft for speculative decoding: ngram, mtp, demo, or a folder (./ngram) or Hugging Face id."
    ),
]
AssumedDraft = Annotated[
    str | None,
    typer.Option(
        help="A draft to count: ngram, mtp, demo, its config.json, folder or Hugging Face id, "
        f"or the known sizes of {', '.join(drafts.PRESETS)}."
    ),
]
DraftTokens = Annotated[
    int | None, typer.Option(help="The most tokens drafted at once. By default, the draft's own number.")
]
Layers = Annotated[str | None, typer.Option(help="Load only this range of layers, such as 0:4.")]
Stream = Annotated[
    bool, typer.Option("--stream", help="Read the layers' weights from the disk in each step.")
]
Engine = Annotated[
    list[str] | None,
    typer.Option(help="A setting of EngineConfig, such as top_k_blocks=16. May be repeated."),
]
Images = Annotated[
    list[str] | None, typer.Option(help="An image file, which goes before the text. May be repeated.")
]
Dtype = Annotated[str, typer.Option(help="For compute and the KV cache: auto, float32 or bfloat16.")]
Activations = Annotated[
    str | None,
    typer.Option(help="int8 rounds the inputs of INT8, INT4 and FP4 matrices. It changes results."),
]
Adapter = Annotated[str | None, typer.Option(help="A PEFT LoRA adapter's folder or Hugging Face id.")]
Override = Annotated[
    list[str] | None,
    typer.Option(help="A new value for a key of config.json, such as index_topk=8. May be repeated."),
]
Quantization = Annotated[
    str | None, typer.Option(help=f"Assume the model is quantised by this recipe: {', '.join(PRESETS)}.")
]
MaxNewTokens = Annotated[int, typer.Option("--max-new-tokens", "-n", help="The most tokens in a reply.")]
Temperature = Annotated[float | None, typer.Option(help="0 is greedy.")]
TopK = Annotated[int | None, typer.Option(help="Sample among this many likeliest tokens.")]
TopP = Annotated[float | None, typer.Option(help="Sample among the top tokens with this total probability.")]
MinP = Annotated[float | None, typer.Option(help="Leave out tokens below this share of the top probability.")]
RepetitionPenalty = Annotated[
    float | None, typer.Option(help="Above 1, makes the tokens of the prompt and the reply less likely.")
]
PresencePenalty = Annotated[float | None, typer.Option(help="Lowers the logit of each token in the reply.")]
FrequencyPenalty = Annotated[float | None, typer.Option(help="The same, for each time that it is there.")]
Seed = Annotated[int | None, typer.Option(help="Makes sampling repeatable.")]
Stop = Annotated[list[str] | None, typer.Option(help="A string that ends the text. May be repeated.")]
Results = Annotated[Path | None, typer.Option(help="A folder for results, from which a rerun resumes.")]


def panel(title: str) -> Callable[..., Any]:
    """Returns a factory of options that `--help` lists under this title."""
    return lambda text, *names: typer.Option(*names, help=text, rich_help_panel=title)


def load_model(
    source: str,
    dtype: str,
    backend: str,
    mesh: str | None,
    check: Callable[[PromptReader], object] = id,
    layers: str | None = None,
    stream: bool = False,
    settings: list[str] | None = None,
    sequences: int = 1,
    activations: str | None = None,
    adapter: str | None = None,
    overrides: list[str] | None = None,
    prefill_mesh: str | None = None,
    draft: str | None = None,
    draft_tokens: int | None = None,
) -> hla_jax.LLM:
    engine = engine_config([f"max_sequences={sequences}", *(settings or ())])
    changes: dict[str, Any] = {"overrides": dict(map(_override, overrides or ())), "adapter": adapter}
    changes |= {"prefill_mesh": prefill_mesh, "draft": draft, "draft_tokens": draft_tokens}
    llm = load_for(check, source, dtype, backend, mesh, engine, None, layers, stream, activations, **changes)
    remark(f"{llm.family}: {len(llm.model.layers)} layers, {llm.model.dtype}, {llm.model.backend} backend")
    return llm


def acceptance(now: hla_jax.Stats, before: hla_jax.Stats | None = None) -> str:
    """Says how many drafted tokens the model has accepted, since `before` or since it was loaded."""
    drafted = now.drafted_tokens - (before.drafted_tokens if before else 0)
    accepted = now.accepted_tokens - (before.accepted_tokens if before else 0)
    if not drafted:
        return "No token was drafted."
    return f"The model accepted {accepted:,} of {drafted:,} drafted tokens ({accepted / drafted:.0%})."


def with_flags(settings: list[str] | None, **flags: int | None) -> list[str]:
    """Adds the flags that stand for settings of the engine to those of --engine."""
    return [*(settings or ()), *(f"{name}={value}" for name, value in flags.items() if value is not None)]


def engine_config(settings: list[str]) -> hla_jax.EngineConfig:
    """Parses NAME=VALUE settings. If a name is repeated, the last value wins."""
    return hla_jax.EngineConfig(**dict(map(_setting, settings)))


def _setting(text: str) -> tuple[str, Any]:
    name, equals, value = map(str.strip, text.lstrip("\ufeff").partition("="))
    if not equals or (name := name.lower().replace("-", "_")) not in ENGINE_SETTINGS:
        known = ", ".join(ENGINE_SETTINGS)
        raise ConfigError(f"--engine takes NAME=VALUE, not {brief(text)}; the names are {known}")
    return name, value if name == "disk_dir" else _plain_value(value)


def _override(text: str) -> tuple[str, Any]:
    """Parses KEY=VALUE. The value is JSON, or else a word."""
    key, equals, value = map(str.strip, text.lstrip("\ufeff").partition("="))
    if not (key and equals and value):
        raise ConfigError(f"--override takes KEY=VALUE, not {brief(text)}")
    try:
        return key.replace("-", "_"), json.loads(value)
    except (ValueError, RecursionError):
        return key.replace("-", "_"), _plain_value(value)


def _plain_value(value: str) -> Any:
    if re.fullmatch(r"-?\d{1,19}", digits := re.sub(r"(?<=\d)[,_](?=\d{3})", "", value)):
        return int(digits)
    if re.fullmatch(r"\d{1,19}\.\d{1,19}", value):
        return float(value)
    return {"true": True, "false": False, "none": None}.get(value.lower(), value.lower())


def parse_numbers(option: str, text: str, kind: type) -> list[Any]:
    try:
        return [kind(word) for word in re.findall(r"[^\s,;\ufeff]+", text)]
    except ValueError:
        raise ConfigError(f"{option} takes numbers with commas between them, not {brief(text)}") from None


def parse_thinking(text: str | None) -> bool | str | None:
    """Reads on, off or an effort."""
    return {"on": True, "true": True, "off": False, "false": False}.get(str(text).strip().lower(), text)


def parse_ids(text: str) -> list[int]:
    words = re.findall(r"[^\s,;\[\]]+", text)
    if bad := [word for word in words if not re.fullmatch(r"-?\d{1,18}", word)]:
        raise PromptError(f"--ids takes whole numbers, not {brief(bad[0])}")
    return list(map(int, words))


def require_plottable(plot: Path) -> None:
    """Fails before the work starts if matplotlib or the plot's folder is missing."""
    new_figure()
    if not plot.parent.is_dir():
        raise ConfigError(f"--plot: {plot.parent} is not a folder")


def checked_options(**options: Any) -> dict[str, Any]:
    """Returns the sampling options that were given, and validates them before the slow model load."""
    given = {name: value for name, value in options.items() if value is not None}
    SamplingParams(**given)
    return given
