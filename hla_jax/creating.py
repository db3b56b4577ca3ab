"""Creates a model with fresh weights from a config."""

import contextlib
import dataclasses
import itertools
import json
import logging
import os
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax

from hla_jax import loading
from hla_jax.checkpoint.declaration import declaring_float32, read_declaration, unquantised
from hla_jax.checkpoint.description import describe_model, expected_tensors
from hla_jax.checkpoint.origin import Origin, vectors_checksum
from hla_jax.checkpoint.prompt_files import prompt_reader, stop_ids_of
from hla_jax.checkpoint.shards import header_for, index_for, tensor_bytes
from hla_jax.checkpoint.source import open_config, read_small_files, write_small_files
from hla_jax.config import ModelConfig, MoeConfig
from hla_jax.engine.compile_cache import enable_compile_cache
from hla_jax.engine.engine import Engine
from hla_jax.engine.mesh_scope import mesh_scope
from hla_jax.engine.options import EngineConfig
from hla_jax.engine.sizing import plan_cache
from hla_jax.errors import ConfigError, brief, require_integer
from hla_jax.families import Release, own, read_release
from hla_jax.families.layout import Tensor
from hla_jax.families.overrides import json_value, overridden, resolve_overrides
from hla_jax.families.quantised.modelopt import SETTINGS_FILE
from hla_jax.families.quantised.modelslim import DESCRIPTION
from hla_jax.layers.initialisers import initialise
from hla_jax.layers.weights import named_weights
from hla_jax.llm import LLM
from hla_jax.prompts.tokenizer import TOKENIZER_FILES, Tokenizer

_SHARD_BYTES = 5 * 10**9
_log = logging.getLogger("hla_jax")


def create(
    config: ModelConfig | Mapping[str, Any] | str | os.PathLike[str],
    seed: int = 0,
    tokenizer: Tokenizer | str | os.PathLike[str] | None = None,
    *,
    dtype: Any = "auto",
    backend: str = "auto",
    mesh: Any = None,
    engine: EngineConfig | None = None,
    overrides: Mapping[str, Any] | None = None,
    prefill_mesh: Any = None,
) -> LLM:
    """Builds a model with fresh float32 weights, none of them packed. The keywords are those of `load`.

    config: a `ModelConfig`, the dict of a config.json, that file, or any source that `load` takes.
    seed: the same seed gives the same weights on any mesh.
    tokenizer: a `Tokenizer`, or a source that has one. By default, that of a `config` which is a source.
    """
    require_integer("seed", seed, 0, 2**63 - 1)
    dtype, backend, engine = loading.checked_settings(dtype, backend, engine)
    declared, files = _declared(config)
    declared = declaring_float32(overridden(declared, resolve_overrides(declared, overrides)))
    whole = read_release(declared, "the config")
    if tokenizer is not None:
        files = {name: data for name, data in files.items() if name not in TOKENIZER_FILES}
        files |= _tokenizer_files(tokenizer)
    files["config.json"] = json.dumps(declared, indent=2).encode()
    with tempfile.TemporaryDirectory(prefix="hla-create-") as folder:
        write_small_files(Path(folder), files)  # so that they are read just as after `save`
        prompts = prompt_reader(whole, Path(folder))
        stop_ids = stop_ids_of(whole, Path(folder), prompts)
    if tokenizer is not None and prompts.tokenizer:
        _require_room_for(prompts.tokenizer, whole.config.vocab_size)
    with mesh_scope(mesh is not None or prefill_mesh is not None):
        release = dataclasses.replace(whole, config=engine.applied_to(whole.config))
        meshes = loading.device_meshes(mesh, prefill_mesh, release, backend, dtype, engine)
        models = [describe_model(release, backend, dtype) for _ in meshes]
        placed = loading.placed_on(models, meshes)
        caches = [
            plan_cache(each, engine, [placed.get(id(x), x.get_value()) for _, x in named_weights(each)])
            for each in models
        ]
        for each in models:
            initialise(each, seed, placed=placed)
        enable_compile_cache()
        core, model = loading.engine_core(jax.block_until_ready(models), caches, engine), models[0]
        origin = _origin(release, whole.config, files, seed)._replace(vectors_crc32=vectors_checksum(model))
        return LLM(Engine(core, loading.as_loaded(prompts, models, caches), stop_ids), origin)


def _declared(config: Any) -> tuple[dict[str, Any], dict[str, bytes]]:
    """Returns a config.json without quantisation, and the files that go with it."""
    if isinstance(config, ModelConfig):
        if config.vision:
            _log.warning("A ModelConfig does not say how images are read, so the model has no vision tower.")
        return own.config_of(_unpacked(config)), {}
    if isinstance(config, Mapping):
        return unquantised(json_value(dict(config), "config")), {}
    if not isinstance(config, str | os.PathLike):
        raise ConfigError(
            f"config must be a ModelConfig, a config.json's dict or a source, not {brief(config)}"
        )
    with open_config(config) as (path, source):
        files = read_small_files(source.folder) if source else {}
        kept = {name: data for name, data in files.items() if name not in (DESCRIPTION, SETTINGS_FILE)}
        return unquantised(read_declaration(path).config), kept


def _unpacked(config: ModelConfig) -> ModelConfig:
    def unpacked(layer: Any) -> Any:
        if not isinstance(moe := getattr(layer, "feed_forward", None), MoeConfig):
            return layer
        return dataclasses.replace(layer, feed_forward=dataclasses.replace(moe, mxfp4=False))

    with contextlib.suppress(TypeError):  # reading the config names what is wrong with `layers`
        config = dataclasses.replace(config, layers=tuple(map(unpacked, config.layers)))
    return config


def _tokenizer_files(tokenizer: Any) -> dict[str, bytes]:
    if not isinstance(tokenizer, Tokenizer | str | os.PathLike):
        raise ConfigError(f"tokenizer must be an hla_jax.Tokenizer or a source, not {brief(tokenizer)}")
    return (tokenizer if isinstance(tokenizer, Tokenizer) else loading.load_tokenizer(tokenizer)).files


def _require_room_for(tokenizer: Tokenizer, vocab_size: int) -> None:
    size, names = tokenizer.vocab_size, tokenizer.vocabulary.marker_names
    while size > vocab_size and names.get(size - 1, "").startswith("<|reserved_"):
        size -= 1
    if size > vocab_size:
        raise ConfigError(f"the tokenizer has {size:,} tokens, but the config's vocab_size is {vocab_size:,}")


def _origin(release: Release, whole: ModelConfig, files: dict[str, bytes], seed: int) -> Origin:
    """Describes the checkpoint that the model would have been loaded from."""
    tensors = [tensor._replace(dtype="F32") for tensor in expected_tensors(release).values()]
    groups: dict[int, list[Tensor]] = {}
    for tensor, end in zip(tensors, itertools.accumulate(map(tensor_bytes, tensors)), strict=True):
        groups.setdefault(end // _SHARD_BYTES, []).append(tensor)
    shards = {f"model-{n:05d}-of-{len(groups):05d}.safetensors": x for n, x in enumerate(groups.values(), 1)}
    headers = {name: header_for(held) for name, held in shards.items()}
    return Origin(
        release, Path("<created>"), files, headers, index_for(shards), whole, False, [(seed, 0)], {}
    )
