"""`hla serve`."""

import functools
import importlib.util
import logging
import os
import re
from typing import Annotated, Any

import jax
import typer

from hla_jax.cli import options
from hla_jax.errors import ConfigError, brief, require_integer, without_surrogates
from hla_jax.server.settings import CANARY, MAIN, CanarySettings, Settings

_ENGINE = ["max_sequences=16", "max_waiting=256"]
_OPTIONAL_CHOICES = ("mesh", "prefill_mesh", "activations", "adapter", "draft", "draft_tokens")
_CHOICES = ("source", "dtype", "backend", *_OPTIONAL_CHOICES)
# Splits the settings of --canary, but not the axes of a mesh, which also have commas between them.
_SEPARATOR = re.compile(r"(?i)[,;\s]+(?=(?!(?:dp|sp|ep|tp|pp|attn_tp)\s*=)[a-z][\w-]*\s*=)")
_canary, _processes = options.panel("Canary"), options.panel("Several processes")


def require_serve_extra() -> None:
    for name in ("aiohttp", "fastapi", "prometheus_client", "uvicorn"):
        if not importlib.util.find_spec(name):
            raise ConfigError(f"this needs {name}, which comes with the `serve` extra")


def serve(
    source: options.Source,
    host: Annotated[
        str, typer.Option(help="Any but loopback needs --api-key or --allow-open.")
    ] = Settings.host,
    port: Annotated[int, typer.Option(help="0 takes a free one, which the log names.")] = Settings.port,
    name: Annotated[
        str | None, typer.Option(help="The model's name in requests. By default, SOURCE.")
    ] = None,
    api_key: Annotated[
        list[str] | None, typer.Option(envvar="HLA_API_KEYS", help="A key for clients. May be repeated.")
    ] = None,
    admin_key: Annotated[str | None, typer.Option(envvar="HLA_ADMIN_KEY", help="The key for /admin.")] = None,
    allow_open: Annotated[bool, typer.Option("--allow-open", help="Serve anyone, without a key.")] = False,
    max_new_tokens: Annotated[
        int | None, typer.Option(help="The most new tokens that a request may ask for, and a chat's default.")
    ] = Settings.max_new_tokens,
    session_seconds: Annotated[
        float, typer.Option(help="Idle time after which a session expires.")
    ] = Settings.session_seconds,
    drain_seconds: Annotated[
        float, typer.Option(help="Time that open requests get after SIGTERM.")
    ] = Settings.drain_seconds,
    stall_seconds: Annotated[
        float, typer.Option(help="Time that a client may take to send its headers, or leave a reply unread.")
    ] = Settings.stall_seconds,
    dtype: options.Dtype = "auto",
    activations: options.Activations = None,
    adapter: options.Adapter = None,
    override: options.Override = None,
    backend: options.Backend = "auto",
    mesh: options.Mesh = None,
    prefill_mesh: options.PrefillMesh = None,
    redundant_experts: options.RedundantExperts = None,
    rebalance_steps: options.RebalanceSteps = None,
    engine: options.Engine = None,
    draft: options.Draft = None,
    draft_tokens: options.DraftTokens = None,
    canary: Annotated[
        str | None, _canary("A source, or settings such as backend=xla,top_k_blocks=16.")
    ] = None,
    canary_share: Annotated[float, _canary("The share of requests that it gets.")] = CanarySettings.share,
    canary_max_errors: Annotated[float, _canary("Its highest error rate.")] = CanarySettings.max_errors,
    canary_max_slowdown: Annotated[
        float, _canary("The highest ratio of its time per token to the main model's.")
    ] = CanarySettings.max_slowdown,
    canary_max_wait: Annotated[
        float, _canary("Seconds that a request may wait for a token.")
    ] = CanarySettings.max_wait_seconds,
    coordinator: Annotated[str | None, _processes("Process 0's HOST:PORT, for JAX.")] = None,
    processes: Annotated[int | None, _processes("The number of processes.")] = None,
    process_id: Annotated[int | None, _processes("This process's index. Process 0 serves HTTP.")] = None,
) -> None:
    """Serve a model through OpenAI's API."""
    require_serve_extra()
    from hla_jax.server import launch

    main = {"source": source, "dtype": dtype, "backend": backend, "mesh": mesh, "activations": activations}
    engine = options.with_flags(engine, redundant_experts=redundant_experts, rebalance_steps=rebalance_steps)
    further: dict[str, Any] = {"prefill_mesh": prefill_mesh, "adapter": adapter, "overrides": override}
    further |= {"draft": draft, "draft_tokens": draft_tokens}
    chosen: dict[str, dict[str, Any]] = {MAIN: {**main, **further, "settings": [*_ENGINE, *engine]}}
    trial = CanarySettings(canary_share, canary_max_errors, canary_max_slowdown, canary_max_wait)
    if canary is not None:
        chosen[CANARY] = with_changes(chosen[MAIN], canary)
    elif trial != CanarySettings():
        raise ConfigError("the canary's options have no effect without --canary")
    config, *_ = [options.engine_config(each["settings"]) for each in chosen.values()]
    if config.max_waiting is None:
        raise ConfigError("a server's queue must be bounded; give max_waiting a number")
    settings = Settings(
        without_surrogates(name or source),
        host.strip(),
        port,
        [key.strip() for key in api_key or ()],
        admin_key and admin_key.strip(),
        allow_open,
        config.max_sequences + config.max_waiting,
        max_new_tokens,
        session_seconds,
        drain_seconds,
        trial if CANARY in chosen else None,
        stall_seconds,
    )
    _init_distributed(coordinator, processes, process_id)
    if jax.process_count() > 1 and not all(each["mesh"] or each["prefill_mesh"] for each in chosen.values()):
        raise ConfigError("several processes need a --mesh over their devices")
    loaders = {name: functools.partial(options.load_model, **choices) for name, choices in chosen.items()}
    if jax.process_index() > 0:
        return launch.follow(loaders)
    _log_to_terminal()
    (server := launch.Server(settings, loaders)).run()
    if server.has_stray_threads:
        os._exit(0)  # it is still loading, and Python cannot end cleanly under XLA


def with_changes(choices: dict[str, Any], text: str) -> dict[str, Any]:
    """Applies `--canary`, which is a source or a list of settings, to the main configuration."""
    if not (text := text.lstrip("\ufeff").strip()):
        raise ConfigError("--canary takes a source, or settings such as backend=xla")
    if "=" not in text or os.path.exists(text):  # noqa: PTH110 (Path's form raises on a long name)
        return choices | {"source": text}
    changed = choices | {"settings": list(choices["settings"])}
    for setting in _SEPARATOR.split(text.rstrip(",;")):
        name, _, value = map(str.strip, setting.partition("="))
        if (name := name.lower().replace("-", "_")) in _CHOICES:
            changed |= _choice(name, value)
        elif name in options.ENGINE_SETTINGS:
            changed["settings"].append(setting)
        else:
            known = f"{', '.join(_CHOICES)} and those of --engine"
            raise ConfigError(f"--canary has no setting {brief(name)}; it takes {known}")
    return changed


def _choice(name: str, value: str) -> dict[str, Any]:
    if name in _OPTIONAL_CHOICES and value.lower() == "none":
        return dict.fromkeys([name, "draft_tokens"] if name == "draft" else [name])
    if name != "draft_tokens":
        return {name: value}
    if not re.fullmatch(r"\d{1,9}", value):
        raise ConfigError(f"in --canary, draft_tokens takes a whole number, not {brief(value)}")
    return {name: int(value)}


def _init_distributed(coordinator: str | None, processes: int | None, number: int | None) -> None:
    if coordinator is None and processes is None and number is None:
        return
    if coordinator is None or processes is None or number is None:
        raise ConfigError("give all of --coordinator, --processes and --process-id, or none")
    if not re.fullmatch(r"\S+:\d{1,5}", coordinator):
        raise ConfigError(f"--coordinator takes HOST:PORT, not {brief(coordinator)}")
    require_integer("--processes", processes, 1)
    require_integer("--process-id", number, 0, processes - 1)
    jax.distributed.initialize(
        coordinator,
        processes,
        number,
        coordinator_bind_address=coordinator,  # and not every interface
        cluster_detection_method="deactivate",
    )


def _log_to_terminal() -> None:
    handler, log = logging.StreamHandler(), logging.getLogger("hla_jax.server")
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
    log.handlers, log.propagate = [handler], False
    log.setLevel(logging.INFO)
