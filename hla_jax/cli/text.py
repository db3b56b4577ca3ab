"""`hla generate`."""

import dataclasses
import sys
from pathlib import Path
from typing import Annotated

import typer

from hla_jax.cli import options
from hla_jax.cli.terminal import AsJson, remark, show_json, show_text
from hla_jax.errors import PromptError
from hla_jax.files import read_all, read_text
from hla_jax.prompts.inputs import PromptReader


def generate(
    source: options.Source,
    text: Annotated[str | None, typer.Argument(help="The prompt. By default, standard input.")] = None,
    prompt: Annotated[str | None, typer.Option("--prompt", "-p", help="The prompt, as an option.")] = None,
    prompt_file: Annotated[Path | None, typer.Option(help="A text file that holds the prompt.")] = None,
    ids: Annotated[str | None, typer.Option(help="The prompt as token ids, such as 1,2,3.")] = None,
    image: options.Images = None,
    max_new_tokens: options.MaxNewTokens = 256,
    temperature: options.Temperature = 0.0,
    top_k: options.TopK = None,
    top_p: options.TopP = None,
    min_p: options.MinP = None,
    repetition_penalty: options.RepetitionPenalty = None,
    presence_penalty: options.PresencePenalty = None,
    frequency_penalty: options.FrequencyPenalty = None,
    seed: options.Seed = None,
    stop: options.Stop = None,
    ignore_eos: Annotated[bool, typer.Option("--ignore-eos", help="Go on past a stop token.")] = False,
    logprobs: Annotated[
        int | None, typer.Option(help="With --json: log-probabilities, and this many alternatives.")
    ] = None,
    dtype: options.Dtype = "auto",
    activations: options.Activations = None,
    adapter: options.Adapter = None,
    override: options.Override = None,
    backend: options.Backend = "auto",
    mesh: options.Mesh = None,
    prefill_mesh: options.PrefillMesh = None,
    redundant_experts: options.RedundantExperts = None,
    rebalance_steps: options.RebalanceSteps = None,
    layers: options.Layers = None,
    stream: options.Stream = False,
    engine: options.Engine = None,
    draft: options.Draft = None,
    draft_tokens: options.DraftTokens = None,
    as_json: AsJson = False,
) -> None:
    """Continue a prompt. Without a tokenizer, it prints token ids."""
    if sum(given is not None for given in (text, prompt, prompt_file, ids)) > 1:
        raise PromptError(
            "give the prompt in one way only: as an argument, or by --prompt, --prompt-file or --ids"
        )
    kwargs = options.checked_options(
        max_new_tokens=max_new_tokens,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        min_p=min_p,
        repetition_penalty=repetition_penalty,
        presence_penalty=presence_penalty,
        frequency_penalty=frequency_penalty,
        seed=seed,
        stop=stop,
        ignore_eos=ignore_eos,
        logprobs=logprobs,
    )
    given = (
        options.parse_ids(ids)
        if ids is not None
        else _prompt_text(prompt if text is None else text, prompt_file)
    )

    kwargs["images"] = image or []

    def check(prompts: PromptReader) -> None:
        kwargs["images"] = prompts.pictures(kwargs["images"])  # read once: a file may be a pipe
        prompts.read(given, kwargs["images"])
        if stop:
            prompts.require_tokenizer("a stop string")

    llm = options.load_model(
        source,
        dtype,
        backend,
        mesh,
        check,
        layers,
        stream,
        options.with_flags(engine, redundant_experts=redundant_experts, rebalance_steps=rebalance_steps),
        activations=activations,
        adapter=adapter,
        overrides=override,
        prefill_mesh=prefill_mesh,
        draft=draft,
        draft_tokens=draft_tokens,
    )
    if as_json:
        show_json(dataclasses.asdict(llm.generate(given, **kwargs)))
    elif llm.tokenizer is None:
        print(*llm.generate(given, **kwargs).tokens)
    else:
        for piece in llm.stream(given, **kwargs):
            show_text(piece)
        print()
    if draft:
        remark(options.acceptance(llm.stats))


def _prompt_text(text: str | None, file: Path | None) -> str:
    if file is not None:
        return read_text(file, PromptError)
    if text is not None and text != "-":
        return text
    if sys.stdin is None or (text is None and sys.stdin.isatty()):
        raise PromptError("there is no prompt: give one as an argument, or on standard input")
    return read_all(sys.stdin.buffer, "standard input", PromptError)
