"""`plan`, and the automatic choice of a mesh for JAX's devices."""

import dataclasses
import os
from typing import Any

import jax

from hla_jax.checkpoint.declaration import read_declaration
from hla_jax.checkpoint.source import open_config
from hla_jax.engine.options import EngineConfig, arithmetic_dtype
from hla_jax.errors import CapacityError, ConfigError, brief, require_integer
from hla_jax.families import Release
from hla_jax.layers.placement import mesh_problem
from hla_jax.memory import format_bytes
from hla_jax.planning import compiled
from hla_jax.planning.chips import CHIPS, MAX_CHIPS, known_chip, read_chips
from hla_jax.planning.inventory import Inventory
from hla_jax.planning.report import Plan
from hla_jax.planning.search import Search
from hla_jax.planning.workload import Workload
from sharding import MeshError
from sharding.degrees import Degrees

_SHOWN, _DEFAULT_CONTEXT = 3, 32768


def plan(
    source: str | os.PathLike[str],
    chips: str | os.PathLike[str],
    context: int | None = None,
    batch: int = 1,
    *,
    mesh: str | None = None,
    dtype: Any = "auto",
    step_tokens: int = EngineConfig.step_tokens,
    compile: bool = False,
    quantization: str | None = None,
) -> Plan:
    """Estimates memory, meshes and roofline times for a model on some chips, from its config alone.

    source: as for `load`, or the path of a config.json.
    chips: such as "v5p:32", or "my-chip.json:8". Without a count, the fewest that fit.
    context: the tokens of each of `batch` sequences. By default, the most that the model takes.
    mesh: the mesh to estimate. By default, the best few.
    compile: whether to compile the engine's steps for those chips too, which can take minutes.
    quantization: a recipe, such as "int4" or "modelslim-w4a8", to assume in place of the model's own.
    """
    chip, count = read_chips(chips)
    with open_config(source) as (file, _):
        release = (declaration := read_declaration(file, quantization)).release()
    context = release.config.max_positions if context is None else context
    require_integer("context", context, 1, release.config.max_positions)
    require_integer("batch", batch, 1, 2**16)
    engine = EngineConfig(step_tokens=step_tokens)
    dtype = arithmetic_dtype(dtype, on_cpu=chip.name == "cpu")
    inventory = Inventory(release, chip.backend, dtype, engine.page_size)
    search = Search(inventory, chip, Workload(int(context), int(batch), engine.step_tokens))
    result = _plan(search, release, count, None if mesh is None else _degrees(mesh, search, count))
    if not compile:
        return result
    steps = compiled.in_subprocess(declaration, chip, result.mesh, dtype, search.work)
    return dataclasses.replace(result, compiled=steps)


def auto_mesh(release: Release, backend: str, dtype: str, engine: EngineConfig, free: int) -> str | None:
    """Returns the best mesh of all JAX's devices, each with `free` bytes, or None if there is one device."""
    if (count := jax.device_count()) == 1:
        return None
    kind = jax.devices()[0].device_kind
    named = (chip for name, chip in CHIPS.items() if name in kind.lower())
    chip = known_chip(kind) or next(named, CHIPS["h100"])  # only its ratios matter, to rank meshes
    linked = chip.linked_chips * chip.devices
    chip = dataclasses.replace(chip, name=kind.upper(), memory=free, devices=1, linked_chips=linked)
    context = min(release.config.max_positions, engine.device_tokens or _DEFAULT_CONTEXT)
    work = Workload(context, engine.max_sequences, engine.step_tokens, engine.device_tokens or context)
    search = Search(Inventory(release, backend, dtype, engine.page_size), chip, work)
    if not (best := search.best(count)[0]).fits and (engine.device_tokens or best.memory.weights > free):
        short = best.memory.total - free
        raise CapacityError(
            f"no mesh of these {count:,} devices holds {release.family}: on the nearest, {best.mesh}, "
            f"the fullest is {format_bytes(short)} short. `hla plan` says what would"
        )
    return best.mesh


def _degrees(mesh: str, search: Search, count: int | None) -> Degrees:
    try:
        degrees = Degrees.parse(mesh if isinstance(mesh, str) else "")
    except MeshError as error:
        raise ConfigError(f"mesh={brief(mesh)} cannot be used: {error}") from None
    each, problem = search.chip.devices, mesh_problem(search.inventory.config, degrees)
    chips, extra = divmod(degrees.devices, each)
    if extra or chips != (count or min(chips, MAX_CHIPS)):
        wanted = f"up to {MAX_CHIPS:,} chips have {each} each"
        if count:
            wanted = f"{count:,} chips have {count * each:,}"
        problem = f"it has {degrees.devices:,} devices, and {wanted}"
    if problem := degrees.problem or problem:
        raise ConfigError(f"mesh={brief(mesh)} cannot be used: {problem}")
    return degrees


def _plan(search: Search, release: Release, count: int | None, degrees: Degrees | None) -> Plan:
    chip, work = search.chip, search.work
    if degrees:
        count, meshes = degrees.devices // chip.devices, [search.estimate(degrees)]
    else:
        count = count or search.fewest_chips() or chip.counts[-1]
        meshes = search.best(count * chip.devices)[:_SHOWN]
    first, longest = Degrees.parse(meshes[0].mesh or "tp=1"), release.config.max_positions
    contexts = sorted({work.context, *(max(1, round(longest / 2 ** (n / 2))) for n in range(21))})
    by_context = {context: search.with_work(context=context).memory(first) for context in contexts}
    remedies = () if meshes[0].fits else _remedies(search, count, first)
    fields = release.family, chip, count, work.context, work.batch, search.inventory.dtype
    return Plan(*fields, tuple(meshes), remedies, by_context)


def _remedies(search: Search, count: int, degrees: Degrees) -> tuple[str, ...]:
    other = search.best(degrees.devices)[0]
    remedies = [f"with the mesh {other.mesh}"] * other.fits
    if not other.fits and (more := search.fewest_chips(count + 1)):
        remedies.append(f"on {more:,} chips")
    for field in ("context", "batch"):
        if most := search.most_that_fits(degrees, field):
            remedies.append(f"with a {field} of {most:,}")
    return tuple(remedies)
