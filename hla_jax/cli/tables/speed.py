"""Tables of speed and memory for models, vision towers, constraints, conversion, evaluation and start-up."""

from typing import Any

from hla_jax.cli.terminal import console, figures_table
from hla_jax.display import Table
from hla_jax.memory import format_bytes
from hla_jax.tools.bench.speed import OURS, PHASES


def show_speed(name: str, report: dict[str, Any]) -> None:
    title = f"{name}, {report['prompt_tokens']:,} tokens, per second"
    table = figures_table(title, "Prefill", "Decode", "Ours to it", "Agreement")
    for contender, result in report["contenders"].items():
        speeds = [f"{result[phase]:,.1f}" for phase in PHASES]
        ratios = ", ".join(f"{ratio:.2f}x" for ratio in report["ratios"].get(contender, {}).values())
        agreement = f"{result['logit_correlation']:.4f}" if ratios and "logit_correlation" in result else ""
        table.add_row(contender, *speeds, ratios, agreement)
    if limits := report.get("limits"):
        rates = limits["operations_per_second"] / 1e9, limits["bytes_per_second"] / 1e9
        label = "limits: {:.0f} Gop/s, {:.0f} GB/s".format(*rates)
        shares = ", ".join(f"{share:.0%}" for share in report["share_of_limits"].values())
        table.add_row(label, *(f"{limits[phase]:,.1f}" for phase in PHASES), shares)
    console().print(table)
    ours = report["contenders"][OURS]
    size, peak = format_bytes(report["checkpoint_bytes"]), format_bytes(ours["load_peak_bytes"])
    print(f"Loading {size} took {ours['load_seconds']:.1f} s and peaked at {peak}.")
    if planned := report.get("planned_bytes"):
        peak = format_bytes(ours["peak_bytes"])
        print(f"The whole run peaked at {peak}; `hla plan` says {format_bytes(planned)}.")
    print(f"Compilations after warm-up: {ours['compilations_after_warm_up']}.")
    for peer, result in report["contenders"].items():
        if beyond := result.get("bytes_beyond_weights"):
            weights = format_bytes(result["weight_bytes"])
            print(f"{peer} held {format_bytes(beyond)} beyond weights of {weights}.")
        if result.get("device") == "cuda":
            print(f"{peer} ran on the GPU, {'with' if result['fla_kernels'] else 'without'} fla's kernels.")
    for peer, trial in report["trials"].items():
        print(f"Trial of {peer}: prefill {trial['prefill']:,.1f}, decode {trial['decode']:,.1f}.")


def show_towers(name: str, report: dict[str, Any]) -> None:
    title = f"{name}, {report['patches']:,} patches"
    table = figures_table(title, "Weights", "Peak beyond them", "Seconds", "From ours")
    for family, results in report["towers"].items():
        for contender, result in results.items():
            sizes = format_bytes(result["weight_bytes"]), format_bytes(result["bytes_beyond_weights"])
            error = "" if contender == OURS else f"{result['feature_error']:.1e}"
            table.add_row(f"{family}, {contender}", *sizes, f"{result['seconds']:.1f}", error)
    console().print(table)


def show_conversion(name: str, report: dict[str, Any]) -> None:
    headers = "Tensors", "Peak anonymous memory", "Seconds", "Plain copy", "Ratio"
    table = figures_table(name, *headers, padding=(0, 1))
    for row in report["checkpoints"]:
        size, peak = format_bytes(row["checkpoint_bytes"]), format_bytes(row["peak_anonymous_bytes"])
        times = (f"{row[key]:.1f}" for key in ("convert_seconds", "copy_seconds", "ratio"))
        table.add_row(size, f"{row['tensors']:,}", peak, *times)
    console().print(table)


def show_harness(name: str, report: dict[str, Any]) -> None:
    table = figures_table(name, "Metric", "First run", "Seconds", "From ours")
    for task, results in report["tasks"].items():
        for contender, result in results.items():
            metric = "{} {:.4f}".format(*next(iter(result["metrics"].items())))
            times = (f"{result[key]:.1f}" for key in ("first_seconds", "seconds"))
            difference = f"{result['difference']:.1e}" * (contender != OURS)
            table.add_row(f"{task}, {contender}", metric, *times, difference)
    console().print(table)


def show_startup(name: str, report: dict[str, Any]) -> None:
    times = " and ".join(
        f"{seconds:.2f} s with {depth} layers" for depth, seconds in report["ready_seconds"].items()
    )
    print(f"\n{name}: ready in {times}, a ratio of {report['ratio']:.2f}.")
    first, second, imports, ratio = report["command"].values()
    print(
        f"`hla generate demo` gives its first token in {first:.2f} s, and from then on in {second:.2f} s: "
        f"{ratio:.2f}x the {imports:.2f} s of importing JAX and Flax."
    )


def show_depth(name: str, report: dict[str, Any]) -> None:
    short, long = (
        f"{1000 * seconds:.0f} ms at {report['tokens'][key]:,}"
        for key, seconds in report["token_seconds"].items()
    )
    print(f"\n{name}: a token takes {short} tokens and {long}, a ratio of {report['ratio']:.2f}.")


def show_constraints(name: str, report: dict[str, Any]) -> None:
    rows = [
        (variant, str(batch), f"{1000 * row['token_seconds']:.2f}", f"{row['added']:+.1%}")
        for batch, variants in report["batches"].items()
        for variant, row in variants.items()
    ]
    print(f"\n{Table((name, 'Batch', 'A step, ms', 'Added'), rows).as_text()}")
    times = (f"{kind} {1000 * seconds:.1f} ms" for kind, seconds in report["schema_seconds"].items())
    print(f"Preparing a prompt with a schema: {', '.join(times)}.")


def show_data_parallel(name: str, report: dict[str, Any]) -> None:
    rows = [
        (
            who,
            str(batch),
            f"{row['tokens_per_second']:.1f}",
            f"{row['speed_up']:.2f}x",
            f"{row['same_replies']:.0%}",
        )
        for batch, contenders in report["batches"].items()
        for who, row in contenders.items()
    ]
    if rows:
        headers = f"{name}, {report['shape']}", "Batch", "Tokens/s", "Speed-up", "Same replies"
        print(f"\n{Table(headers, rows).as_text()}")
