"""`hla eval`."""

import gc
import importlib.util
from pathlib import Path
from typing import Annotated

import typer

from hla_jax import evaluation
from hla_jax.checkpoint.source import open_source
from hla_jax.cli import options
from hla_jax.cli.against import changed_options
from hla_jax.cli.compare import Against, Detect, Metric, show_comparison
from hla_jax.cli.eval_kinds import KINDS, Job, Options
from hla_jax.cli.terminal import AsJson, remark, show_json, show_text
from hla_jax.errors import ConfigError
from hla_jax.evaluation.differences import require_detectable
from hla_jax.evaluation.exports import strict_json
from hla_jax.evaluation.needles import DEPTHS
from hla_jax.evaluation.results import report_of
from hla_jax.evaluation.scoring.rules import MATCHES
from hla_jax.files import expanded

_PANELS = "Your own file", "Its replies", "Perplexity", "Needles and RULER", "lm-evaluation-harness"
_own, _replies, _text, _long, _harness = map(options.panel, _PANELS)
_MODEL_OPTIONS = (
    *("source", "dtype", "activations", "adapter", "override", "backend", "mesh", "prefill_mesh"),
    *("layers", "stream", "engine", "draft", "draft_tokens"),
)


def evaluate(
    context: typer.Context,
    source: options.Source,
    file: Annotated[
        Path | None, _own("Questions and answers: CSV, TSV, JSON, JSON Lines, Parquet or Excel.")
    ] = None,
    columns: Annotated[str | None, _own("The file's own names, such as prompt=text,answer=label.")] = None,
    sheet: Annotated[str | None, _own("The sheet of a workbook.")] = None,
    match: Annotated[str | None, _own(f"{', '.join(MATCHES)}. The default suits the row.")] = None,
    extract: Annotated[
        str | None, _own("The part of a reply to judge: auto, none or a regular expression.")
    ] = None,
    tolerance: Annotated[str | None, _own("Of numbers: absolute, as 0.01, or relative, as 1%.")] = None,
    all_of: Annotated[bool, _own("A reply needs all of a row's answers.", "--all-of")] = False,
    answer_as: Annotated[
        str | None, _own("How answers name a choice: label, text, index0 or index1.")
    ] = None,
    by: Annotated[str | None, _own("Columns to break the metrics down by, with commas.")] = None,
    max_new_tokens: Annotated[
        int | None, _replies("By default 64, or 8,192 with reasoning.", "--max-new-tokens", "-n")
    ] = None,
    stop: Annotated[list[str] | None, _replies("A string that ends an answer. May be repeated.")] = None,
    n: Annotated[int | None, _replies("Samples of each question.", "--samples", "--n")] = None,
    temperature: Annotated[float | None, _replies("By default 0, which is greedy.")] = None,
    top_p: Annotated[
        float | None, _replies("Sample among the top tokens with this total probability.")
    ] = None,
    top_k: Annotated[int | None, _replies("Sample among this many likeliest tokens.")] = None,
    pass_k: Annotated[str | None, _replies("The k of each pass@k. By default the powers of two.")] = None,
    perplexity: Annotated[Path | None, _text("A text file.")] = None,
    window: Annotated[int | None, _text("In tokens. By default 2,048.")] = None,
    needle: Annotated[bool, _long("Hide pass keys in long texts.", "--needle")] = False,
    ruler: Annotated[bool, _long("Generate tasks of RULER's kinds; --tasks picks some.", "--ruler")] = False,
    lengths: Annotated[str | None, _long("In tokens, such as 1024,65536.")] = None,
    depths: Annotated[str, _long("Of the needles, from 0 to 1.")] = ",".join(map(str, DEPTHS)),
    trials: Annotated[int | None, _long("Prompts in each cell: 2 for needles, and 10 for RULER.")] = None,
    haystack: Annotated[Path | None, _long("A text file. By default, generated prose.")] = None,
    tasks: Annotated[str | None, _harness("Task names, with commas. `hla lm-eval` has every option.")] = None,
    shots: Annotated[int | None, _harness("Worked examples before each question.")] = None,
    limit: Annotated[int | None, _harness("The most questions of each task.")] = None,
    include_path: Annotated[Path | None, _harness("A folder of your own tasks.")] = None,
    against: Against = None,
    metric: Metric = None,
    detect: Detect = None,
    chat: Annotated[bool, typer.Option("--chat", help="Put prompts into the chat format.")] = False,
    thinking: Annotated[
        str | None, typer.Option(help="With --chat: on, off or an effort. By default off.")
    ] = None,
    seed: Annotated[int | None, typer.Option(help="Seeds samples and generated tasks. By default 0.")] = None,
    encoding: Annotated[str | None, typer.Option(help="That of a text file, if it is not UTF-8.")] = None,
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
    output: options.Results = None,
    as_json: AsJson = False,
) -> None:
    """Score a model: on your own file, by perplexity, on long contexts, or with lm-evaluation-harness.

    See also `hla eval compare` and `hla eval sparsity`.
    """
    kind = KINDS[flag := _chosen_kind(context)]
    flags = {"redundant_experts": redundant_experts, "rebalance_steps": rebalance_steps}
    first = context.params | {"engine": options.with_flags(engine, **flags)}
    job = kind.job(first[flag], first)
    if not against:
        result = _run(job, first, output)
        if as_json:
            show_json(strict_json(result.as_dict()))
        else:
            show_text(f"{result}\n")
        _save_plot(result, output)
        return
    if detect is not None:
        require_detectable(detect, 0.8, is_share=False)
    second = changed_options(evaluate, first, against, _MODEL_OPTIONS + kind.run_options)
    if first["draft"] and not second["draft"]:
        second["draft_tokens"] = None
    is_same_job = all(first[name] == second[name] for name in kind.options)
    second_job = job if is_same_job else kind.job(second[flag], second)
    # B goes first, so that a mistake in its settings shows at once. One in A's source must not wait either.
    if second["source"] != source:
        with open_source(source) as opened:
            opened.config_path()
    b = _run_side(f"B: {' '.join(against)}", second_job, second, output and output / "b")
    a = _run_side("A", job, first, output and output / "a")
    try:
        comparison = evaluation.compare(a, b, metric)
    except ConfigError:
        if metric is not None:  # a mistyped name must not cost both runs
            show_comparison(evaluation.compare(a, b), None, output, as_json)
        raise
    show_comparison(comparison, detect, output, as_json)


def _run_side(label: str, job: Job, given: Options, output: Path | None) -> evaluation.Evaluation:
    """Runs one side, and shows it on stderr at once, since the other side or the pairing may fail."""
    remark(f"Running {label}")
    result = _run(job, given, output)
    show_text(f"{result}\n\n", aside=True)
    if output:
        _save_plot(result, output)
    gc.collect()  # two models may not fit
    return result


def _run(job: Job, given: Options, output: Path | None) -> evaluation.Evaluation:
    llm = options.load_model(
        given["source"],
        given["dtype"],
        given["backend"],
        given["mesh"],
        job.check,
        given["layers"],
        given["stream"],
        given["engine"],
        sequences=16,
        activations=given["activations"],
        adapter=given["adapter"],
        overrides=given["override"],
        prefill_mesh=given["prefill_mesh"],
        draft=given["draft"],
        draft_tokens=given["draft_tokens"],
    )
    result = job.run(llm, output=output)
    if given["draft"]:
        remark(options.acceptance(llm.stats))
    return result


def _save_plot(result: evaluation.Evaluation, output: Path | None) -> None:
    if not report_of(result).has_plot:
        return
    if output and importlib.util.find_spec("matplotlib"):
        result.plot(expanded(output) / f"{result.settings['kind']}.png")
    else:
        remark("For a plot, give --output" + ", and install the `viz` extra" * bool(output) + ".")


def _chosen_kind(context: typer.Context) -> str:
    """Returns the flag of the one kind that was chosen, and refuses the options of the others."""
    origins = {name: context.get_parameter_source(name) for name in context.params}
    given = {name for name, origin in origins.items() if origin and origin.name != "DEFAULT"}
    flags = [flag for flag in KINDS if context.params[flag]]
    # A kind's flag may be another's option, as --tasks is that of --ruler.
    flags = [flag for flag in flags if not any(flag in KINDS[other].options for other in flags)]
    if len(flags) != 1:
        raise ConfigError("choose one of --file, --perplexity, --needle, --ruler and --tasks")
    foreign = {name for kind in KINDS.values() for name in kind.options} - {*flags, *KINDS[flags[0]].options}
    if unused := sorted(given & foreign):
        raise ConfigError(f"--{unused[0].replace('_', '-')} has no effect with --{flags[0]}")
    if not context.params["against"] and (unused := sorted(given & {"metric", "detect"})):
        raise ConfigError(f"--{unused[0]} has no effect without --against")
    return flags[0]
