"""The `hla` command."""

import sys

import typer

from hla_jax.cli import (
    analyse,
    bench,
    chat,
    compare,
    convert,
    demo,
    doctor,
    evaluate,
    finetune,
    lm_eval,
    plan,
    quantize,
    serve,
    sparsity,
    stress,
    text,
    train,
)
from hla_jax.errors import HlaError

_NAMES = {"evaluate": "eval", "compare": "eval compare", "sparsity": "eval sparsity"}

app = typer.Typer(
    help="Inference for hybrid linear attention models.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in (
    *(demo.demo, text.generate, chat.chat, convert.convert, quantize.quantize, analyse.inspect, analyse.diff),
    *(plan.plan, analyse.trace, analyse.verify, evaluate.evaluate, compare.compare, sparsity.sparsity),
    *(train.train, finetune.finetune, bench.bench, serve.serve, stress.stress, doctor.doctor),
):
    app.command(_NAMES.get(command.__name__))(command)
# Every argument is the harness's, --help too.
app.command("lm-eval", add_help_option=False, context_settings={"ignore_unknown_options": True})(
    lm_eval.lm_eval
)


def main(arguments: list[str] | None = None) -> None:
    arguments = sys.argv[1:] if arguments is None else arguments
    if (name := " ".join(arguments[:2])) in _NAMES.values():  # `eval` takes a source, so it cannot be a group
        arguments = [name, *arguments[2:]]
    try:
        app(arguments, prog_name="hla")
    except HlaError as error:
        print(error, file=sys.stderr)
        sys.exit(2)
