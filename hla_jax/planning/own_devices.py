"""Plans for the devices that JAX has: `mesh="auto"`, and what to name when a mesh is short of memory."""

import dataclasses

import jax

from hla_jax.engine.options import EngineConfig
from hla_jax.errors import CapacityError
from hla_jax.families import Release
from hla_jax.memory import format_bytes
from hla_jax.planning.chips import CHIPS, known_chip
from hla_jax.planning.drafts import Drafting
from hla_jax.planning.inventory import Inventory
from hla_jax.planning.search import Search
from hla_jax.planning.workload import DEFAULT_CONTEXT, Workload
from sharding.degrees import Degrees


def auto_mesh(
    release: Release,
    backend: str,
    dtype: str,
    engine: EngineConfig,
    free: int,
    drafting: Drafting | None = None,
) -> str | None:
    """Returns the best mesh of all JAX's devices, each with `free` bytes, or None if there is one device.

    It has `dp` only where `device_tokens` gives every rank room for the model's longest sequence.
    """
    if (count := jax.device_count()) == 1:
        return None
    search = _search(release, backend, dtype, engine, free, drafting)
    if not (best := search.best(count)[0]).fits and (engine.device_tokens or best.memory.weights > free):
        short = best.memory.total - free
        raise CapacityError(
            f"no mesh of these {count:,} devices holds {release.family}{' and its draft' * bool(drafting)}: "
            f"on the nearest, {best.mesh}, the fullest is {format_bytes(short)} short. "
            "`hla plan` says what would"
        )
    return best.mesh


def mesh_that_fits(
    release: Release,
    backend: str,
    dtype: str,
    engine: EngineConfig,
    free: int,
    short: Degrees,
    most: int,
    drafting: Drafting | None = None,
) -> str | None:
    """Returns a mesh that holds what `short` does not: of as many devices if they will do, or of `most`."""
    search = _search(release, backend, dtype, engine, free, drafting)
    if search.fits(short):  # the planner and the loader disagree, so its choice is no help
        return None
    plans = (search.best(count)[0] for count in (short.devices, most))
    return next((str(plan.degrees) for plan in plans if plan.fits), None)


def _search(
    release: Release, backend: str, dtype: str, engine: EngineConfig, free: int, drafting: Drafting | None
) -> Search:
    kind = jax.devices()[0].device_kind
    named = (chip for name, chip in CHIPS.items() if name in kind.lower())
    chip = known_chip(kind) or next(named, CHIPS["h100"])  # only its ratios matter, to rank meshes
    linked = chip.linked_chips * chip.devices
    chip = dataclasses.replace(chip, name=kind.upper(), memory=free, devices=1, linked_chips=linked)
    context = min(release.config.max_positions, engine.device_tokens or DEFAULT_CONTEXT)
    work = Workload(context, engine.max_sequences, engine.step_tokens, engine.device_tokens or context)
    return Search(Inventory(release, backend, dtype, engine, drafting), chip, work)
