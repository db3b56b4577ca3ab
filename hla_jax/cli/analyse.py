"""`hla inspect`, `hla diff`, `hla trace` and `hla verify`."""

import json
import os
from pathlib import Path
from typing import Annotated, Any

import typer

import hla_jax
from hla_jax.analysis import peer
from hla_jax.analysis.recording import read_recording
from hla_jax.analysis.verdict import STAGES
from hla_jax.analysis.verification import TRANSFORMERS, default_prompt, describe, parse_stages
from hla_jax.cli.options import (
    Activations,
    AssumedDraft,
    Backend,
    Dtype,
    Images,
    Layers,
    Mesh,
    PrefillMesh,
    Quantization,
    Source,
    Stream,
    load_model,
    parse_ids,
)
from hla_jax.cli.terminal import AsJson, remark, show_report
from hla_jax.display import new_figure
from hla_jax.errors import CapacityError, ConfigError, PromptError
from hla_jax.files import make_folder, read_text, replacing

AnyModel = Annotated[
    str, typer.Argument(help="A config.json, a checkpoint's folder, a Hugging Face id, or demo.")
]
Prompt = Annotated[str | None, typer.Option("--prompt", "-p", help="By default, generated text.")]
PromptFile = Annotated[Path | None, typer.Option(help="A text file that holds the prompt.")]
Ids = Annotated[str | None, typer.Option(help="The prompt as token ids, such as 1,2,3.")]
Tokens = Annotated[int | None, typer.Option(help="The length of the generated prompt. By default 128.")]


def inspect(
    source: AnyModel, quantization: Quantization = None, as_json: AsJson = False, draft: AssumedDraft = None
) -> None:
    """Show a model's layers, size and operators, and whatever in it is new. It reads no weights."""
    show_report(hla_jax.inspect(source, quantization=quantization, draft=draft), as_json)


def diff(
    a: AnyModel,
    b: AnyModel,
    values: Annotated[bool, typer.Option("--values", help="Read and compare all the weights too.")] = False,
    as_json: AsJson = False,
) -> None:
    """Show what changed from one model to another, and which parts carry over."""
    show_report(hla_jax.diff(a, b, values=values), as_json)


def trace(
    source: Source,
    destination: Annotated[Path, typer.Argument(help="The .npz file to write.")],
    prompt: Prompt = None,
    prompt_file: PromptFile = None,
    ids: Ids = None,
    tokens: Tokens = None,
    image: Images = None,
    dtype: Dtype = "auto",
    activations: Activations = None,
    backend: Backend = "auto",
    mesh: Mesh = None,
    prefill_mesh: PrefillMesh = None,
    layers: Layers = None,
    stream: Stream = False,
    force: Annotated[bool, typer.Option("--force", help="Replace the file if it exists.")] = False,
) -> None:
    """Save what each layer computes for a prompt, as a reference for `hla verify`."""
    if os.path.lexists(destination) and not force:
        raise ConfigError(f"{destination} exists; --force replaces it")
    given, images = _prompt(prompt, prompt_file, ids, tokens), image or []
    llm = load_model(
        source,
        dtype,
        backend,
        mesh,
        layers=layers,
        stream=stream,
        activations=activations,
        prefill_mesh=prefill_mesh,
    )
    given = default_prompt(llm, tokens, len(images)) if given is None else given
    hla_jax.save_trace(llm, destination, given, images)
    remark(f"Wrote {destination}")


def verify(
    source: Source,
    reference: Annotated[
        str | None,
        typer.Option(help="transformers, a trace's .npz file, or a checkpoint. By default, SOURCE itself."),
    ] = None,
    reference_backend: Annotated[str, typer.Option(help="For a checkpoint as the reference.")] = "reference",
    reference_dtype: Annotated[str, typer.Option(help="For a checkpoint as the reference.")] = "float32",
    reference_mesh: Annotated[str | None, typer.Option(help="For a checkpoint as the reference.")] = None,
    prompt: Prompt = None,
    prompt_file: PromptFile = None,
    ids: Ids = None,
    tokens: Tokens = None,
    image: Images = None,
    stages: Annotated[str, typer.Option(help="Stages to run, with commas.")] = ",".join(STAGES),
    tolerance: Annotated[float | None, typer.Option(help="Error allowed in each part of a layer.")] = None,
    dtype: Dtype = "auto",
    activations: Activations = None,
    backend: Backend = "auto",
    mesh: Mesh = None,
    prefill_mesh: PrefillMesh = None,
    layers: Layers = None,
    stream: Stream = False,
    output: Annotated[Path | None, typer.Option(help="A folder for verify.json and verify.png.")] = None,
    as_json: AsJson = False,
) -> None:
    """Check operators, each layer and the whole model against a reference. Exits with 1 if one fails."""
    given, chosen = _prompt(prompt, prompt_file, ids, tokens), parse_stages(stages, tolerance)
    if output:
        new_figure()  # without matplotlib, fail before the work
        make_folder(output)
    against: Any = None
    if reference and reference.strip().lower() == TRANSFORMERS:
        against = TRANSFORMERS
        peer.require_transformers()
    elif reference and (reference.lower().endswith(".npz") or os.path.isfile(reference)):  # noqa: PTH113
        against = read_recording(Path(reference))
    llm = load_model(
        source,
        dtype,
        backend,
        mesh,
        layers=layers,
        stream=stream,
        activations=activations,
        prefill_mesh=prefill_mesh,
    )
    settings = reference_dtype, reference_backend, reference_mesh
    if not against:
        try:
            against = load_model(reference or source, *settings, layers=layers)
        except CapacityError:  # a last resort: a streaming bug on both sides would cancel out
            if not stream:
                raise
            against = load_model(reference or source, *settings, layers=layers, stream=True)
        if against.origin.folder == llm.origin.folder and describe(against) == (setup := describe(llm)):
            raise ConfigError(f"the model and its reference are the same, {setup}; change one of them")
    result = hla_jax.verify(
        llm, against, given, image or [], tokens=tokens, stages=chosen, tolerance=tolerance, say=remark
    )
    show_report(result, as_json)
    if output:
        with replacing(output / "verify.json") as file:
            file.write(json.dumps(result.as_dict(), indent=2).encode())
        result.plot(output / "verify.png")
    if not result.passed:
        raise typer.Exit(1)


def _prompt(
    text: str | None, file: Path | None, ids: str | None, tokens: int | None
) -> str | list[int] | None:
    if sum(given is not None for given in (text, file, ids, tokens)) > 1:
        raise PromptError("give the prompt in one way only: by --prompt, --prompt-file, --ids or --tokens")
    return read_text(file, PromptError) if file else text if ids is None else parse_ids(ids)
