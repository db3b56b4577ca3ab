"""`hla stress`."""

import asyncio
from contextlib import nullcontext
from pathlib import Path
from typing import Annotated

import typer

from hla_jax.cli.options import Draft, DraftTokens, require_plottable
from hla_jax.cli.serve import require_serve_extra
from hla_jax.cli.terminal import AsJson, remark, show_report
from hla_jax.errors import ConfigError

# Far less than the documents together, so that pages are evicted all the time.
_CACHE = "device_tokens=131072"


def stress(
    source: Annotated[
        str | None, typer.Argument(help="A model to start a server for. Without --url, demo by default.")
    ] = None,
    url: Annotated[str | None, typer.Option(help="A server that runs on this machine already.")] = None,
    api_key: Annotated[str | None, typer.Option(envvar="HLA_API_KEY", help="For --url.")] = None,
    clients: int = 16,
    seconds: float = 60,
    cases: Annotated[int, typer.Option(help="Distinct cases that the clients draw from.")] = 200,
    document_tokens: Annotated[int, typer.Option(help="Tokens in the longest document.")] = 16_384,
    disconnects: Annotated[float, typer.Option(help="The share of cases that a client leaves early.")] = 0.1,
    stalled_readers: Annotated[int, typer.Option(help="Further clients, which never read their stream.")] = 4,
    silent_connections: Annotated[int, typer.Option(help="Connections that never finish a request.")] = 64,
    first_token_seconds: Annotated[float, typer.Option(help="The p99 objective for the first token.")] = 10,
    token_seconds: Annotated[float, typer.Option(help="The p99 objective between tokens.")] = 0.25,
    seed: int = 0,
    draft: Draft = None,
    draft_tokens: DraftTokens = None,
    plot: Annotated[Path | None, typer.Option(help="A picture file for times and memory.")] = None,
    as_json: AsJson = False,
) -> None:
    """Load-test a local server with mixed requests and stalled clients. A missed objective exits with 1."""
    require_serve_extra()
    from hla_jax.tools.stress.load import Load, run_load
    from hla_jax.tools.stress.local import local_server, require_local
    from hla_jax.tools.stress.verdict import Objectives, judge

    if source and url:
        raise ConfigError("give a source or --url, not both")
    drafting = {"--draft": draft, "--draft-tokens": draft_tokens}
    flags = [f"{flag}={value}" for flag, value in drafting.items() if value is not None]
    if url and flags:
        raise ConfigError("a draft has no effect with --url; give it to that server's own command")
    load = Load(
        clients, seconds, cases, document_tokens, disconnects, seed, stalled_readers, silent_connections
    )
    objectives = Objectives(first_token_seconds, token_seconds)
    if plot:
        require_plottable(plot)
    flags += ["--engine", _CACHE]
    server = nullcontext(require_local(url)) if url else local_server(source or "demo", *flags)
    with server as address:
        report = judge(asyncio.run(run_load(address, api_key, load, remark)), objectives)
    show_report(report, as_json)
    if plot:
        report.plot(plot)
    if not report.passed:
        raise typer.Exit(1)
