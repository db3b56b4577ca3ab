"""`hla eval`."""

import functools
import importlib.util
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import typer

from hla_jax import evaluation
from hla_jax.cli import options
from hla_jax.cli.terminal import AsJson, remark, show_report
from hla_jax.errors import ConfigError
from hla_jax.evaluation.answers import parse_match, question_keys
from hla_jax.evaluation.needles import DEPTHS
from hla_jax.evaluation.questions import read_questions
from hla_jax.evaluation.tasks import resolve_tasks
from hla_jax.evaluation.texts import read_prose
from hla_jax.prompts.inputs import PromptReader

_PANELS = "Your own file", "Perplexity", "Needles", "lm-evaluation-harness"
_own, _text, _grid, _harness = map(options.panel, _PANELS)
_OPTIONS_OF = {
    "file": ("match", "max_new_tokens", "chat"),
    "perplexity": ("window",),
    "needle": ("lengths", "depths", "trials", "haystack", "seed"),
    "tasks": ("shots", "limit", "include_path", "chat"),
}


def evaluate(
    context: typer.Context,
    source: options.Source,
    file: Annotated[Path | None, _own("JSON Lines or CSV, with prompt, answer and perhaps image.")] = None,
    match: Annotated[str, _own("contains, starts or exact.")] = "contains",
    max_new_tokens: options.MaxNewTokens = 64,
    perplexity: Annotated[Path | None, _text("A text file.")] = None,
    window: Annotated[int | None, _text("In tokens. By default 2,048.")] = None,
    needle: Annotated[bool, _grid("Hide pass keys in long texts.", "--needle")] = False,
    lengths: Annotated[str | None, _grid("In tokens, such as 1024,65536.")] = None,
    depths: Annotated[str, _grid("From 0 to 1.")] = ",".join(map(str, DEPTHS)),
    trials: Annotated[int, _grid("Keys at each length and depth.")] = 2,
    haystack: Annotated[Path | None, _grid("A text file. By default, generated prose.")] = None,
    seed: Annotated[int, _grid("Seeds the keys.")] = 0,
    tasks: Annotated[str | None, _harness("Task names, with commas.")] = None,
    shots: Annotated[int | None, _harness("Worked examples before each question.")] = None,
    limit: Annotated[int | None, _harness("The most questions of each task.")] = None,
    include_path: Annotated[Path | None, _harness("A folder of your own tasks.")] = None,
    chat: Annotated[
        bool, typer.Option("--chat", help="Use the chat format, for --file and --tasks.")
    ] = False,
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
    output: options.Results = None,
    as_json: AsJson = False,
) -> None:
    """Score a model: on your own file, by perplexity, on a needle grid, or with lm-evaluation-harness."""
    _require_one_kind(context)
    run: Callable[..., evaluation.Evaluation]
    questions = read_questions(file) if file else []
    if file:
        kwargs = {"match": parse_match(match, max_new_tokens), "max_new_tokens": max_new_tokens}
        run = functools.partial(evaluation.answers, path=file, chat=chat, **kwargs)  # type: ignore[arg-type]
    elif perplexity:
        read_prose(perplexity)
        run = functools.partial(evaluation.perplexity, path=perplexity, window=window)
    elif tasks:
        resolve_tasks(tasks, include_path)
        run = functools.partial(
            evaluation.harness, tasks=tasks, shots=shots, limit=limit, chat=chat, include_path=include_path
        )
    else:
        if haystack:
            read_prose(haystack)
        grid = {
            "lengths": lengths and options.parse_numbers("--lengths", lengths, int),
            "depths": options.parse_numbers("--depths", depths, float),
        }
        run = functools.partial(evaluation.needle, trials=trials, haystack=haystack, seed=seed, **grid)  # type: ignore[arg-type]

    def check(prompts: PromptReader) -> None:
        question_keys(prompts, questions, chat and bool(file), file)

    llm = options.load_model(
        source,
        dtype,
        backend,
        mesh,
        check,
        layers,
        stream,
        options.with_flags(engine, redundant_experts=redundant_experts, rebalance_steps=rebalance_steps),
        sequences=16,
        activations=activations,
        adapter=adapter,
        overrides=override,
        prefill_mesh=prefill_mesh,
    )
    result = run(llm, output=output)
    show_report(result, as_json)
    if needle and output and importlib.util.find_spec("matplotlib"):
        result.plot(output / "needle.png")
    elif needle:
        remark("For a heat map, give --output" + ", and install the `viz` extra" * bool(output) + ".")


def _require_one_kind(context: typer.Context) -> None:
    if len(kinds := [kind for kind in _OPTIONS_OF if context.params[kind]]) != 1:
        raise ConfigError("choose one of --file, --perplexity, --needle and --tasks")
    for name in sorted({name for names in _OPTIONS_OF.values() for name in names} - {*_OPTIONS_OF[kinds[0]]}):
        if (source := context.get_parameter_source(name)) and source.name != "DEFAULT":
            raise ConfigError(f"--{name.replace('_', '-')} has no effect with --{kinds[0]}")
