"""Output of the commands: results go to stdout, and remarks to stderr."""

import json
import re
import sys
from typing import Annotated, Any

import typer
from rich import box
from rich.console import Console
from rich.table import Column, Table

AsJson = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]

_CONTROL_CHARACTERS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def console(stderr: bool = False) -> Console:
    return Console(stderr=stderr, markup=False, highlight=False, emoji=False)


def figures_table(label: str, *headers: str, padding: Any = (0, 0, 0, 1)) -> Table:
    columns = (Column(header, justify="right") for header in headers)
    return Table(label, *columns, box=box.SIMPLE_HEAD, padding=padding)


def remark(text: str) -> None:
    console(stderr=True).print(text, style="dim", soft_wrap=True)


def show_text(text: str, aside: bool = False) -> None:
    """Prints model output, to stderr if `aside`. On a terminal, control characters are replaced."""
    file = sys.stderr if aside else sys.stdout
    if file.isatty():
        text = typer.style(_CONTROL_CHARACTERS.sub("\N{REPLACEMENT CHARACTER}", text), dim=aside)
    encoding = file.encoding or "utf-8"
    print(text.encode(encoding, "replace").decode(encoding), end="", file=file, flush=True)


def show_report(report: Any, as_json: bool) -> None:
    if as_json:
        show_json(report.as_dict())
    else:
        show_text(f"{report}\n")


def show_json(result: Any) -> None:
    print(json.dumps(result, indent=2))
