"""The `hla` command."""

import sys

import typer

from hla_jax.cli import (
    analyse,
    bench,
    chat,
    convert,
    demo,
    doctor,
    evaluate,
    finetune,
    plan,
    quantize,
    serve,
    sparsity,
    stress,
    text,
    train,
)
from hla_jax.errors import HlaError

_NAMES = {"evaluate": "eval", "sparsity": "eval sparsity"}

app = typer.Typer(
    help="Inference for hybrid linear attention models.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in (
    *(demo.demo, text.generate, chat.chat, convert.convert, quantize.quantize, analyse.inspect, analyse.diff),
    *(plan.plan, analyse.trace, analyse.verify, evaluate.evaluate, sparsity.sparsity, train.train),
    *(finetune.finetune, bench.bench, serve.serve, stress.stress, doctor.doctor),
):
    app.command(_NAMES.get(command.__name__))(command)


def main(arguments: list[str] | None = None) -> None:
    arguments = sys.argv[1:] if arguments is None else arguments
    if " ".join(arguments[:2]) == _NAMES["sparsity"]:  # `eval` takes a source there, so it cannot be a group
        arguments = [_NAMES["sparsity"], *arguments[2:]]
    try:
        app(arguments, prog_name="hla")
    except HlaError as error:
        print(error, file=sys.stderr)
        sys.exit(2)
