"""From a source to a model that is ready to use. Every check comes before the long work."""

import dataclasses
import logging
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

import pallas_kernels as pk
from hla_jax import memory
from hla_jax.cache.pools import size_cache
from hla_jax.checkpoint.description import least_weight_bytes, plan_weights
from hla_jax.checkpoint.reading import read_weights
from hla_jax.checkpoint.shards import list_tensors
from hla_jax.checkpoint.source import DEMO, open_source
from hla_jax.engine.compile_cache import enable_compile_cache
from hla_jax.engine.engine import Engine
from hla_jax.engine.options import EngineConfig
from hla_jax.errors import ConfigError, brief
from hla_jax.families import read_release
from hla_jax.families.fields import Fields
from hla_jax.files import read_json
from hla_jax.layers.model import Model
from hla_jax.llm import LLM
from hla_jax.prompts.inputs import PromptReader
from hla_jax.prompts.tokenizer import Tokenizer

_log = logging.getLogger("hla_jax")


def load(
    source: str | os.PathLike[str],
    dtype: Any = "auto",
    backend: str = "auto",
    mesh: Any = None,
    engine: EngineConfig | None = None,
    *,
    progress: bool | None = None,
) -> LLM:
    """Loads a checkpoint in its released layout. Weights stay as stored.

    source: a folder, a Hugging Face id (`owner/name`, or `owner/name@revision`), or "demo".
    dtype: of arithmetic and cache, "float32" or "bfloat16". On a CPU, "auto" is float32.
    backend: one of `pallas_kernels.BACKENDS`. "auto" picks the fastest; see `LLM.backends`.
    mesh: must be None. The model runs on one device.
    progress: whether to show a progress bar. By default, for 256 MiB of weights or more.
    """
    if mesh is not None:
        raise ConfigError(f"mesh={brief(mesh)} is not implemented: the model runs on one device")
    if not isinstance(engine := EngineConfig() if engine is None else engine, EngineConfig):
        raise ConfigError(f"engine must be an EngineConfig, not {brief(engine)}")
    return load_for(lambda prompts: None, source, dtype, backend, engine, progress)


def load_for(
    check: Callable[[PromptReader], object],
    source: str | os.PathLike[str],
    dtype: Any,
    backend: str,
    engine: EngineConfig,
    progress: bool | None = None,
) -> LLM:
    """`load`, where `check` can refuse the work ahead before weights are fetched, or read."""
    dtype, backend = _arithmetic_dtype(dtype), _backend(backend)
    with open_source(source) as opened:
        folder = opened.folder
        release = read_release(read_json(folder / "config.json"), str(folder / "config.json"))
        model = Model(release.config, backend, dtype)
        memory.require_room(f"the weights of {source}", least_weight_bytes(model), memory.device_bytes())
        tokenizer = Tokenizer(folder) if Tokenizer.exists_in(folder) else None
        stop_ids = {
            *release.stop_ids,
            *_generation_stop_ids(folder),
            *(tokenizer.stop_ids if tokenizer else ()),
        }
        limit = release.config.max_positions
        prompts = PromptReader(tokenizer, release.config.vocab_size, limit, limit)
        check(prompts)
        opened.fetch_weights()
        plan = plan_weights(release, model, list_tensors(folder), folder)
        weight_bytes = sum(weight.size for weight in plan)
        size = size_cache(model, engine.max_sequences, engine.page_size, engine.device_tokens, weight_bytes)
        if size.pages * size.page_size < limit:
            check(dataclasses.replace(prompts, context_limit=size.pages * size.page_size))
        read_weights(plan, progress)
    enable_compile_cache()
    if source == DEMO:
        _log.warning("The demo model is a small Kimi K3.1 with random weights, so its text means nothing.")
    _log.info("Loaded %s in %s on the %s backend.", release.family, dtype, backend)
    return LLM(release.family, model, tokenizer, Engine(model, size, engine.step_tokens), stop_ids)


def load_tokenizer(folder: str | os.PathLike[str]) -> Tokenizer:
    """The tokenizer of any source that `load` takes. It needs no weights."""
    with open_source(folder) as opened:
        return Tokenizer(opened.folder)


def _arithmetic_dtype(dtype: Any) -> str:
    name = dtype.strip().lower() if isinstance(dtype, str) else None
    if name == "auto":
        return "float32" if jax.default_backend() == "cpu" else "bfloat16"
    for known in ("float32", "bfloat16"):
        if name == known or (name is None and dtype in (jnp.dtype(known), getattr(jnp, known))):
            return known
    raise ConfigError(f"dtype must be auto, float32 or bfloat16, not {brief(dtype)}")


def _backend(name: str) -> str:
    try:
        return pk.resolve_backend(str(name).strip().lower())
    except pk.BackendError as error:
        raise ConfigError(str(error)) from None


def _generation_stop_ids(folder: Path) -> list[int]:
    path = folder / "generation_config.json"
    return Fields(read_json(path), str(path)).integers("eos_token_id", []) if path.exists() else []
