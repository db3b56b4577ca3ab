"""Loads a model from a checkpoint. Every check runs before the slow work."""

import contextlib
import dataclasses
import functools
import logging
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import pallas_kernels as pk
from hla_jax import memory
from hla_jax.cache.pools import free_bytes
from hla_jax.checkpoint.adapter_config import read_adapter_config
from hla_jax.checkpoint.description import describe_model, min_weight_bytes
from hla_jax.checkpoint.formats import open_adapter, read_adapted_contents
from hla_jax.checkpoint.lora_factors import attach
from hla_jax.checkpoint.origin import origin_of, stamps_of, vectors_checksum
from hla_jax.checkpoint.overriding import OverriddenConfig
from hla_jax.checkpoint.planning import PlannedWeight, plan_weights
from hla_jax.checkpoint.prompt_files import prompt_reader, stop_ids_of
from hla_jax.checkpoint.reading import read_weights
from hla_jax.checkpoint.source import open_source
from hla_jax.checkpoint.streamed import StreamedWeights
from hla_jax.checkpoint.subset import uses, with_layers
from hla_jax.config import ModelConfig
from hla_jax.draft_loading import DraftLoader
from hla_jax.engine.compile_cache import enable_compile_cache, mend_compile_cache
from hla_jax.engine.core import EngineCore
from hla_jax.engine.disaggregation import DisaggregatedCore
from hla_jax.engine.engine import Engine
from hla_jax.engine.mesh_scope import mesh_scope
from hla_jax.engine.options import EngineConfig, arithmetic_dtype, rounds_activations
from hla_jax.engine.sizing import CachePlan, plan_cache
from hla_jax.engine.speculation.draft import Draft
from hla_jax.engine.speculation.settings import Speculation
from hla_jax.errors import CapacityError, ConfigError, brief
from hla_jax.families import Release
from hla_jax.forks import require_unforked
from hla_jax.layers.draft_model import DraftModel
from hla_jax.layers.model import Model
from hla_jax.layers.placement import mesh_problem, place
from hla_jax.layers.quantised import round_activations
from hla_jax.llm import LLM
from hla_jax.planning.drafts import Drafting
from hla_jax.planning.own_devices import auto_mesh, mesh_that_fits
from hla_jax.prompts.inputs import PromptReader
from hla_jax.prompts.tokenizer import Tokenizer
from sharding import MeshError, all_reduce_problem
from sharding.mesh import DeviceMesh, make_mesh
from sharding.mesh_pair import make_mesh_pair
from sharding.transfers import min_over_processes

_log = logging.getLogger("hla_jax")


def load(
    source: str | os.PathLike[str],
    dtype: Any = "auto",
    backend: str = "auto",
    mesh: Any = None,
    engine: EngineConfig | None = None,
    *,
    layers: str | range | None = None,
    stream: bool = False,
    progress: bool | None = None,
    activations: str | None = None,
    overrides: Mapping[str, Any] | None = None,
    param_dtype: Any = None,
    adapter: str | os.PathLike[str] | None = None,
    prefill_mesh: Any = None,
    draft: str | os.PathLike[str] | Draft | None = None,
    draft_tokens: int | None = None,
) -> LLM:
    """Loads a checkpoint in its released layout or in Orbax. Weights stay as stored.

    source: a folder, a `gs://` URL, a Hugging Face id (`owner/name`, or `owner/name@revision`), or "demo".
        A PEFT LoRA adapter beside the weights is merged into them.
    dtype: of arithmetic and cache, "float32" or "bfloat16". On a CPU, "auto" is float32.
    backend: one of `pallas_kernels.BACKENDS`. "auto" picks the fastest; see `LLM.backends`.
    mesh: such as "sp=2,ep=2,tp=2" or "pp=2,tp=4,attn_tp=2", or a `jax.sharding.Mesh` with such axes.
        "auto" takes the planner's choice for all JAX's devices.
    layers: such as "0:4", for only that run of them between the embedding and the head.
    stream: whether the layers' weights stay on the disk, and are read in each step.
    progress: whether to show a progress bar. By default, for 256 MiB of weights or more.
    activations: "int8" rounds the inputs of INT8, INT4, MXFP4 and NVFP4 matrices, which changes results.
    overrides: new values for keys of config.json, at any depth, such as {"index_topk": 8}.
    param_dtype: "float32" widens the weights that are not packed, as training them needs.
    adapter: the folder or Hugging Face id of a PEFT LoRA adapter, which stays apart from the weights.
    prefill_mesh: a second mesh, on other devices, that computes prompts while `mesh` decodes.
    draft: turns on speculative decoding. It is "ngram", "mtp" for the checkpoint's own MTP layer, the folder
        or Hugging Face id of a DSpark or DFlash draft, "demo" for the demo model's, or a `Draft`.
    draft_tokens: the most tokens that are drafted at once. By default, the draft's own number.
    """
    settings = dtype, backend, mesh, engine, progress, layers, stream, activations
    changes = overrides, param_dtype, adapter, prefill_mesh
    return load_for(lambda prompts: None, source, *settings, *changes, draft=draft, draft_tokens=draft_tokens)


def load_for(
    check: Callable[[PromptReader], object],
    source: str | os.PathLike[str],
    dtype: Any,
    backend: str,
    mesh: Any,
    engine: EngineConfig | None,
    progress: bool | None = None,
    layers: str | range | None = None,
    stream: bool = False,
    activations: str | None = None,
    overrides: Mapping[str, Any] | None = None,
    param_dtype: Any = None,
    adapter: str | os.PathLike[str] | None = None,
    prefill_mesh: Any = None,
    *,
    draft: str | os.PathLike[str] | Draft | None = None,
    draft_tokens: int | None = None,
) -> LLM:
    """Loads as `load` does, but lets `check` refuse the job before weights are fetched or read."""
    dtype, backend, engine = checked_settings(dtype, backend, engine)
    int8_inputs, widens = rounds_activations(activations), _widens_parameters(param_dtype)
    if (on_mesh := mesh is not None or prefill_mesh is not None) and stream:
        raise ConfigError("streamed weights go to one device; leave out either stream or mesh")
    draft_loader = DraftLoader(draft, draft_tokens)
    with open_source(source) as opened, open_adapter(adapter) as named, mesh_scope(on_mesh), draft_loader:
        folder, declared = opened.folder, OverriddenConfig(opened.config_path(), overrides)
        whole, lora = declared.release(), read_adapter_config(folder)
        if stream and opened.url:
            raise ConfigError(f"streamed weights are read from a disk; copy or mount {opened.url} first")
        release = whole if layers is None else with_layers(whole, layers)
        wanted = None if release is whole else uses(release)
        release = dataclasses.replace(release, config=engine.applied_to(release.config))
        drafting = draft_loader.open(whole, release.config)
        meshes = device_meshes(mesh, prefill_mesh, release, backend, dtype, engine, drafting)
        advised = functools.partial(
            _naming_a_mesh_that_fits, meshes, release, backend, dtype, engine, drafting
        )
        least = min_weight_bytes(describe_model(release)) + draft_loader.check(meshes)
        advice = "stream, or load only some layers"
        for own in () if stream else meshes:
            with advised(own):
                room = free_bytes(own) * (own.degrees.devices if own else 1)
                memory.require_room(f"the weights of {source}", least, room, advice)
        check(prompts := prompt_reader(release, folder))
        stop_ids = stop_ids_of(release, folder, prompts)
        draft_loader.fetch(opened)
        opened.fetch_weights(wanted)
        contents, apart, merged = read_adapted_contents(opened, release, lora, named, wanted, not stream)
        found = contents.tensors
        models = [describe_model(release, backend, dtype, found) for _ in meshes]
        with declared.matching_weights():
            plans = [plan_weights(release, each, found, folder) for each in models]
        declared.warn_if_untied(model := models[0])
        plans = [list(map(_as_float32, plan)) for plan in plans] if widens else plans
        speculations, drafts, draft_plans = zip(*draft_loader.plan(opened, found), strict=True)
        plans = [[*own, *more] for own, more in zip(plans, draft_plans, strict=True)]
        partial = bool(wanted or stream)
        origin = origin_of(release, folder, contents, whole.config, partial, opened.place, plans[0])
        origin = origin._replace(
            files=origin.files | declared.files(),
            stamps=origin.stamps + (stamps_of(named.source.folder) if named else []),
            name=opened.hub_id or str(opened.place),
            merged=merged,
            mtp=draft_loader.mtp,
        )
        if int8_inputs and not any(list(map(round_activations, [*models, *filter(None, drafts)]))):
            _log.warning('activations="int8" has no effect: %s has no INT8, INT4 or FP4 matrix.', source)
        as_placed = functools.partial(_as_placed, placed_on(models, meshes, drafts))
        if streamed := StreamedWeights(model, plans[0]) if stream else None:
            plans = [streamed.resident]
        buffers = streamed.peak_buffers if streamed else ()
        caches = []
        for each, plan, speculation in zip(models, plans, speculations, strict=True):
            with advised(each.mesh):
                caches.append(plan_cache(each, engine, [*map(as_placed, plan), *buffers], speculation))
        limited = as_loaded(prompts, models, caches)
        if (limited.image_format, limited.context_limit) != (prompts.image_format, prompts.context_limit):
            check(limited)
        read_weights([each for plan in plans for each in plan], progress, as_placed if model.mesh else None)
        for each in models:
            attach(each, apart)
        origin = origin._replace(vectors_crc32=vectors_checksum(model))
        enable_compile_cache()
        core = engine_core(models, caches, engine, streamed, speculations)
        llm = LLM(Engine(core, limited, stop_ids), origin)
    _log.info("Loaded %s in %s on the %s backend.", release.family, dtype, backend)
    return llm


def load_tokenizer(folder: str | os.PathLike[str]) -> Tokenizer:
    """Loads the tokenizer of any source that `load` takes. It needs no weights."""
    with open_source(folder) as opened:
        return Tokenizer(opened.folder)


def checked_settings(dtype: Any, backend: str, engine: Any) -> tuple[str, str, EngineConfig]:
    """Resolves the settings that every model has, and readies the process to hold one."""
    if not isinstance(engine := EngineConfig() if engine is None else engine, EngineConfig):
        raise ConfigError(f"engine must be an EngineConfig, not {brief(engine)}")
    require_unforked()
    mend_compile_cache()
    dtype, backend = arithmetic_dtype(dtype, on_cpu=jax.default_backend() == "cpu"), _backend(backend)
    return dtype, backend, engine.for_backend(backend)


def as_loaded(prompts: PromptReader, models: Sequence[Model], caches: Sequence[CachePlan]) -> PromptReader:
    """Limits prompts to what the model and the cache on each of its meshes can take."""
    model, cache = min(zip(models, caches, strict=True), key=lambda each: sum(each[1].tokens_by_tier))
    return dataclasses.replace(
        prompts,
        image_format=prompts.image_format if model.config.vision else None,
        context_limit=min(prompts.context_limit, sum(cache.tokens_by_tier)),
        tokens_by_tier=cache.tokens_by_tier,
        ranks=model.mesh.degrees.dp if model.mesh else 1,
    )


def placed_on(
    models: Sequence[Model],
    meshes: Sequence[DeviceMesh | None],
    drafts: Sequence[DraftModel | None] = (None, None),
) -> dict[int, jax.ShapeDtypeStruct]:
    """Puts each described model and its draft on their mesh, as `place` does."""
    placed = (
        place(model, mesh, draft) for model, mesh, draft in zip(models, meshes, drafts, strict=False) if mesh
    )
    return {weight: shape for each in placed for weight, shape in each.items()}


def engine_core(
    models: Sequence[Model],
    caches: Sequence[CachePlan],
    engine: EngineConfig,
    streamed: StreamedWeights | None = None,
    speculations: Sequence[Speculation | None] = (None, None),
) -> EngineCore | DisaggregatedCore:
    if len(models) > 1:
        return DisaggregatedCore(models, caches, engine, speculations)
    return EngineCore(models[0], caches[0], engine, streamed, speculations[0])


def device_meshes(
    mesh: Any,
    prefill_mesh: Any,
    release: Release,
    backend: str,
    dtype: str,
    engine: EngineConfig,
    drafting: Drafting | None = None,
) -> Sequence[DeviceMesh | None]:
    """Returns the mesh, or None for one device. Any prefill mesh comes after it."""
    if prefill_mesh is not None:
        if _is_auto(mesh) or _is_auto(prefill_mesh):
            raise ConfigError('"auto" takes all devices, so it cannot go with prefill_mesh; name both meshes')
        return _meshes(release.config, mesh="tp=1" if mesh is None else mesh, prefill_mesh=prefill_mesh)
    if _is_auto(mesh):
        free = min_over_processes(memory.device_bytes(jax.local_devices()))
        mesh = auto_mesh(release, backend, dtype, engine, free, drafting)
    return [None] if mesh is None else _meshes(release.config, mesh=mesh)


@contextlib.contextmanager
def _naming_a_mesh_that_fits(
    meshes: Sequence[DeviceMesh | None],
    release: Release,
    backend: str,
    dtype: str,
    engine: EngineConfig,
    drafting: Drafting | None,
    own: DeviceMesh | None,
) -> Iterator[None]:
    """Adds the planner's choice to a refusal of `own`, one of the `meshes`, for lack of memory."""
    try:
        yield
    except CapacityError as error:
        if not own or engine.has_tiers:  # the planner knows no tiers
            raise
        most = jax.device_count() - sum(each.degrees.devices for each in meshes if each and each is not own)
        other = mesh_that_fits(release, backend, dtype, engine, free_bytes(own), own.degrees, most, drafting)
        if not other:
            raise
        name = "mesh" if own is meshes[0] else "prefill_mesh"
        raise CapacityError(f'{error}. It would fit with {name}="{other}"') from None


def _is_auto(mesh: Any) -> bool:
    return isinstance(mesh, str) and mesh.strip().lower() == "auto"


def _meshes(config: ModelConfig, **wanted: Any) -> list[DeviceMesh]:
    for name, each in wanted.items():
        if not isinstance(each, str | jax.sharding.Mesh):
            raise ConfigError(f'{name} must be a string such as "sp=2,tp=4" or a jax Mesh, not {brief(each)}')
    given = " with ".join(f"{name}={brief(each)}" for name, each in wanted.items())
    problem_of, (first, *second) = functools.partial(mesh_problem, config), wanted.values()
    try:
        meshes = make_mesh_pair(first, second[0], problem_of) if second else [make_mesh(first, problem_of)]
    except MeshError as error:
        raise ConfigError(f"{given} cannot be used: {error}") from None
    # Another plugin may have no collectives, and not say so.
    devices = [device for mesh in meshes for device in mesh.whole.devices.flat]
    if jax.default_backend() == "npu" and (problem := all_reduce_problem(devices)):
        raise ConfigError(f"{given} cannot run on npu: {problem}. Leave mesh as None")
    return meshes


def _as_placed(placed: dict[int, jax.ShapeDtypeStruct], weight: PlannedWeight) -> jax.ShapeDtypeStruct:
    described = placed.get(id(weight.variable), weight.variable.get_value())
    return jax.ShapeDtypeStruct(described.shape, weight.dtype, sharding=described.sharding)


def _widens_parameters(param_dtype: Any) -> bool:
    name = param_dtype.strip().lower() if isinstance(param_dtype, str) else param_dtype
    if name is None or (isinstance(name, str) and name == "auto"):
        return False
    if not any(name is kind for kind in (np.float32, jnp.float32)) and str(name) != "float32":
        raise ConfigError(f'param_dtype must be "float32", or None for as stored, not {brief(param_dtype)}')
    return True


def _as_float32(weight: PlannedWeight) -> PlannedWeight:
    return weight._replace(dtype=np.dtype(np.float32)) if isinstance(weight.variable, nnx.Param) else weight


def _backend(name: str) -> str:
    try:
        return pk.resolve_backend(str(name).strip().lower())
    except pk.BackendError as error:
        raise ConfigError(str(error)) from None
