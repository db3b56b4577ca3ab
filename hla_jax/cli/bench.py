"""`hla bench`."""

import importlib.util
import os
import platform
import tempfile
import textwrap
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import typer

import pallas_kernels as pk
from hla_jax.cli.options import require_plottable
from hla_jax.cli.serve import require_serve_extra
from hla_jax.cli.tables import cache, kernels, serving, speculation, speed, training
from hla_jax.cli.terminal import AsJson, remark, show_json
from hla_jax.display import save_figure
from hla_jax.engine.options import arithmetic_dtype, rounds_activations
from hla_jax.errors import ConfigError, require_integer
from hla_jax.families.quantised.presets import WRITTEN, preset_name
from hla_jax.tools.bench.constraints import measure_constraints
from hla_jax.tools.bench.contenders import threads
from hla_jax.tools.bench.context import measure_context, require_longest
from hla_jax.tools.bench.conversion import measure_conversion
from hla_jax.tools.bench.data_parallel import measure_data_parallel
from hla_jax.tools.bench.depth import measure_depth
from hla_jax.tools.bench.finetuning import measure_backward, measure_lora
from hla_jax.tools.bench.gqa import measure_gqa
from hla_jax.tools.bench.harness import measure_harness
from hla_jax.tools.bench.kernels import measure_kernels, require_timeable
from hla_jax.tools.bench.llama_bench import LlamaBench
from hla_jax.tools.bench.plots import PLOTTED, plot_report
from hla_jax.tools.bench.prefixes import measure_prefixes
from hla_jax.tools.bench.settings import Say, Settings
from hla_jax.tools.bench.speculation import measure_speculation
from hla_jax.tools.bench.speed import SHAPES, measure_speed
from hla_jax.tools.bench.startup import measure_startup
from hla_jax.tools.bench.tiers import measure_tiers
from hla_jax.tools.bench.towers import measure_towers
from hla_jax.tools.bench.turns import measure_turns
from hla_jax.tools.bench.verification import measure_verification
from pallas_kernels.cpu.library import fastest_library

Report = dict[str, Any]


class _Benchmark(NamedTuple):
    measure: Callable[[Settings, Path, Say], Report]
    show: Callable[[str, Report], None]


def _speed(name: str, settings: Settings, folder: Path, say: Say) -> Report:
    return measure_speed(SHAPES[name], settings, folder, say)


def _serving(settings: Settings, folder: Path, say: Say) -> Report:
    from hla_jax.tools.bench.serving import measure_serving  # needs the `serve` extra

    return measure_serving(settings, folder, say)


_BENCHMARKS = {
    **{name: _Benchmark(partial(_speed, name), speed.show_speed) for name in SHAPES},
    "depth": _Benchmark(measure_depth, speed.show_depth),
    "dp": _Benchmark(measure_data_parallel, speed.show_data_parallel),
    "towers": _Benchmark(measure_towers, speed.show_towers),
    "startup": _Benchmark(measure_startup, speed.show_startup),
    "kernels": _Benchmark(measure_kernels, kernels.show_kernels),
    "gqa": _Benchmark(measure_gqa, kernels.show_gqa),
    "convert": _Benchmark(measure_conversion, speed.show_conversion),
    "harness": _Benchmark(measure_harness, speed.show_harness),
    "constraints": _Benchmark(measure_constraints, speed.show_constraints),
    "speculation": _Benchmark(measure_speculation, speculation.show_speculation),
    "verification": _Benchmark(measure_verification, speculation.show_verification),
    "context": _Benchmark(measure_context, cache.show_context),
    "tiers": _Benchmark(measure_tiers, cache.show_tiers),
    "prefixes": _Benchmark(measure_prefixes, cache.show_prefixes),
    "turns": _Benchmark(measure_turns, cache.show_turns),
    "lora": _Benchmark(measure_lora, training.show_lora),
    "backward": _Benchmark(measure_backward, training.show_backward),
    "serve": _Benchmark(_serving, serving.show_serving),
}
NAMES = tuple(_BENCHMARKS)


def bench(
    names: Annotated[
        list[str] | None, typer.Argument(help=f"Any of {', '.join(NAMES)}. By default, all.")
    ] = None,
    prompt_tokens: Annotated[
        int | None,
        typer.Option(help="By default, each benchmark's own. For context and backward, the longest."),
    ] = None,
    decode_tokens: int = 64,
    rounds: Annotated[int, typer.Option(help="Each figure is the median of this many.")] = 3,
    backend: str = "auto",
    peers: Annotated[
        bool, typer.Option(help="Also run llama.cpp, transformers and flash-linear-attention, if installed.")
    ] = True,
    folder: Annotated[Path | None, typer.Option(help="Where to put temporary weights, up to 21 GB.")] = None,
    plot: Annotated[Path | None, typer.Option(help="A picture file for the shapes and for context.")] = None,
    as_json: AsJson = False,
    dtype: Annotated[str, typer.Option(help="The shapes' arithmetic: float32 or bfloat16.")] = "auto",
    quantize: Annotated[
        str | None, typer.Option(help=f"Round the shapes' weights first, to one of {', '.join(WRITTEN)}.")
    ] = None,
    activations: Annotated[
        str | None, typer.Option(help="int8 rounds the inputs of quantised matrices.")
    ] = None,
    llama_bench: Annotated[
        list[str] | None,
        typer.Option(help="A llama-bench program to time too, with any options of its own. May be repeated."),
    ] = None,
) -> None:
    """Measure speed and memory, against other engines and the hardware's limits."""
    names = [name.lower() for name in names or NAMES]
    if unknown := [name for name in names if name not in NAMES]:
        raise ConfigError(f"there is no benchmark {unknown[0]!r}; choose from {', '.join(NAMES)}")
    for option, value in (
        ("--prompt-tokens", 1 if prompt_tokens is None else prompt_tokens),
        ("--decode-tokens", decode_tokens),
        ("--rounds", rounds),
    ):
        require_integer(option, value, 1, 2**20 if names == ["context"] else 2**19)
    if "context" in names:
        require_longest(prompt_tokens)
    if plot:
        if not set(names) & set(PLOTTED):
            raise ConfigError(f"--plot has no effect without one of {', '.join(PLOTTED)}")
        require_plottable(plot)
    if "serve" in names:
        require_serve_extra()
    if {"kernels", "gqa"} & set(names):
        require_timeable(backend)
    # Read when JAX starts, which otherwise takes three quarters of a GPU before a contender asks for any.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    if backend != "auto" and (problem := pk.backend_problem(backend)):
        raise ConfigError(f"backend {backend!r} cannot run: {problem}")
    if folder and not folder.is_dir():
        raise ConfigError(f"--folder {folder} is not a folder")

    for_shapes = _shape_settings(names, peers, dtype, activations, quantize, llama_bench or [])
    settings, library = (
        Settings(prompt_tokens, decode_tokens, rounds, backend, peers, *for_shapes),
        fastest_library(),
    )
    instruction_set = backend.removeprefix("native:") if "native:" in backend else library and library.name
    machine = {"processor": platform.machine(), "threads": threads(), "instruction_set": instruction_set}
    report: dict[str, Any] = {"machine": machine, "settings": vars(settings)}
    if not as_json:
        for section in report.values():
            known = {key.replace("_", " "): value for key, value in section.items() if value is not None}
            known.pop("llama bench", None)
            print(textwrap.fill(", ".join(f"{key} {value}" for key, value in known.items()), 80))
        for number, command in enumerate(settings.llama_bench, 1):
            print(f"llama-bench {number} is {command}")
    for name in names:
        measure, show = _BENCHMARKS[name]
        with tempfile.TemporaryDirectory(prefix="hla-bench-", dir=folder) as scratch:
            report[name] = measure(settings, Path(scratch), partial(_say, name))
        if not as_json:
            show(name, report[name])
            for peer, reason in report[name].get("skipped", {}).items():
                print(f"Skipped {peer}: {reason}.")
    if as_json:
        show_json(report)
    if plot:
        save_figure(plot_report(report), plot)
    if any("failed" in row for row in report.get("kernels", {}).get("calls", ())):
        raise typer.Exit(1)


def _shape_settings(
    names: list[str],
    peers: bool,
    dtype: str,
    activations: str | None,
    quantize: str | None,
    commands: list[str],
) -> tuple[str, str | None, str | None, tuple[str, ...]]:
    """Checks the options that only the shapes take, and returns them as `Settings` holds them."""
    given = {
        "--dtype": dtype != "auto",
        "--activations": activations,
        "--quantize": quantize,
        "--llama-bench": commands,
    }
    others = [name for name in names if name not in SHAPES]
    for option in (option for option, value in given.items() if value and others):
        raise ConfigError(f"{option} does not apply to {others[0]}; name some of {', '.join(SHAPES)}")
    if commands and not peers:
        raise ConfigError("--llama-bench has no effect with --no-peers")
    for command in commands:
        LlamaBench(command)
    if commands and not importlib.util.find_spec("gguf"):
        raise ConfigError("--llama-bench needs the package gguf, which comes with the `bench` extra")
    return (
        dtype if dtype == "auto" else arithmetic_dtype(dtype, on_cpu=True),
        "int8" if rounds_activations(activations) else None,
        quantize and preset_name("--quantize", quantize, WRITTEN),
        tuple(commands),
    )


def _say(name: str, text: str) -> None:
    remark(f"{name}: {text}")
