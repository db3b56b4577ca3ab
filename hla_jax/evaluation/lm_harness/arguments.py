"""Loads a model from the harness's `--model_args`."""

import dataclasses
import inspect
import logging
from collections.abc import Mapping
from typing import Any

import jax

from hla_jax.engine.options import EngineConfig
from hla_jax.errors import ConfigError, brief
from hla_jax.llm import LLM
from hla_jax.loading import load
from sharding.degrees import AXES

_OF_LOAD = [name for name in inspect.signature(load).parameters if name not in ("source", "engine")]
_OF_ENGINE = [field.name for field in dataclasses.fields(EngineConfig)]
_NAMES = "pretrained", "max_length", "thinking", *_OF_LOAD, *_OF_ENGINE
_DEFAULT_DEVICE = "cuda:0"  # the harness's command passes it on every machine
_log = logging.getLogger("hla_jax")


def model_from_arguments(given: Mapping[str, Any]) -> LLM:
    """`given` has the arguments of `load` and `EngineConfig`, and those that the harness adds to them."""
    arguments = _with_whole_meshes({str(name).strip(): value for name, value in given.items()})
    sequences = _max_sequences(arguments.pop("batch_size", None), arguments.pop("max_batch_size", None))
    device = arguments.pop("device", None)
    arguments.pop("trust_remote_code", None)  # it is meant for data sets, since no model's code is run
    if unknown := [name for name in arguments if name not in _NAMES]:
        raise ConfigError(f"--model_args has no {brief(unknown[0])}; the names are {', '.join(_NAMES)}")
    if not (source := arguments.pop("pretrained", None)):
        raise ConfigError("--model_args needs pretrained=SOURCE, such as pretrained=demo")
    if device not in (None, _DEFAULT_DEVICE, jax.default_backend()):
        _log.warning(
            "--device has no effect. JAX runs on %s; JAX_PLATFORMS changes that.", jax.default_backend()
        )
    if isinstance(source, LLM):
        if arguments:
            raise ConfigError(f"{next(iter(arguments))} has no effect on a model that is already loaded")
        return source
    engine = sequences | {name: arguments.pop(name) for name in _OF_ENGINE if name in arguments}
    return load(str(source), engine=EngineConfig(**engine), **arguments)


def _with_whole_meshes(arguments: dict[str, Any]) -> dict[str, Any]:
    """The harness splits `mesh=sp=2,tp=4` at its comma. This joins it again, and reads `+` as a comma."""
    meshes = [name for name in ("mesh", "prefill_mesh") if isinstance(arguments.get(name), str)]
    axes = [f"{name}={arguments.pop(name)}" for name in (*AXES, "attn_tp") if name in arguments]
    if axes and len(meshes) != 1:
        raise ConfigError(f"--model_args has {axes[0]} outside a mesh; write one as mesh=sp=2+tp=4")
    return arguments | {name: ",".join([*arguments[name].split("+"), *axes]) for name in meshes}


def _max_sequences(batch_size: Any, max_batch_size: Any) -> dict[str, Any]:
    """The harness's default of 1 leaves batching to the engine, as "auto" does."""
    size = max_batch_size if str(batch_size).startswith("auto") else batch_size
    if size is None:
        return {}
    if not str(size).isdecimal() or int(size) < 1:
        raise ConfigError(f"--batch_size must be auto or a whole number from 1 up, not {brief(size)}")
    return {"max_sequences": int(size)} if int(size) > 1 else {}
