"""`hla plan`."""

from pathlib import Path
from typing import Annotated

import typer

import hla_jax
from hla_jax.cli.options import AssumedDraft, DraftTokens, Dtype, Quantization
from hla_jax.cli.terminal import AsJson, show_report
from hla_jax.planning.chips import CHIPS

_CHIPS_HELP = f"NAME:COUNT, or NAME for the fewest that fit: {', '.join(CHIPS)}, cpu, or a JSON file."


def plan(
    source: Annotated[str, typer.Argument(help="A config.json, its folder, a Hugging Face id, or demo.")],
    chips: Annotated[str, typer.Option(help=_CHIPS_HELP)] = "cpu:1",
    context: Annotated[
        int | None, typer.Option(help="Tokens per sequence. By default, the model's limit.")
    ] = None,
    batch: Annotated[int, typer.Option(help="Sequences at once.")] = 1,
    mesh: Annotated[str | None, typer.Option(help="The mesh to plan. By default, the best few.")] = None,
    prefill_mesh: Annotated[
        str | None, typer.Option(help="A mesh of further chips for prefill, or auto. --chips counts both.")
    ] = None,
    dtype: Dtype = "auto",
    quantization: Quantization = None,
    cache_bits: Annotated[int | None, typer.Option(help="8 plans an 8-bit KV cache.")] = None,
    headroom: Annotated[float, typer.Option(help="The share of each chip's memory to keep free.")] = 0.1,
    redundant_experts: Annotated[int, typer.Option(help="Spare places for hot experts on each device.")] = 0,
    step_tokens: Annotated[
        int, typer.Option(help="The most tokens in a step.")
    ] = hla_jax.EngineConfig.step_tokens,
    compile: Annotated[
        bool, typer.Option("--compile", help="Compile the engine's steps for those chips too.")
    ] = False,
    plot: Annotated[Path | None, typer.Option(help="Save a picture of memory against context.")] = None,
    as_json: AsJson = False,
    activations: Annotated[str | None, typer.Option(help="With --compile, int8 rounds activations.")] = None,
    draft: AssumedDraft = None,
    draft_tokens: DraftTokens = None,
    draft_step_tokens: Annotated[
        int | None, typer.Option(help="Drafts fill a step up to this many tokens, as in EngineConfig.")
    ] = None,
) -> None:
    """Show what a model needs on some chips, from its config alone. Exits with 1 if it does not fit."""
    result = hla_jax.plan(
        source,
        chips,
        context,
        batch,
        mesh=mesh,
        dtype=dtype,
        step_tokens=step_tokens,
        compile=compile,
        quantization=quantization,
        prefill_mesh=prefill_mesh,
        cache_bits=cache_bits,
        headroom=headroom,
        redundant_experts=redundant_experts,
        activations=activations,
        draft=draft,
        draft_tokens=draft_tokens,
        draft_step_tokens=draft_step_tokens,
    )
    show_report(result, as_json)
    if plot:
        result.plot(plot)
    if not result.fits or (result.compiled and result.compiled.total_bytes > result.usable_bytes):
        raise typer.Exit(1)
