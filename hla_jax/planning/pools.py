"""Shares some chips between a plan's pools: one that does everything, or one each for decode and prefill."""

import dataclasses
from typing import Any, NamedTuple

from hla_jax.errors import ConfigError, brief
from hla_jax.planning.chips import MAX_CHIPS
from hla_jax.planning.search import MeshPlan, Search
from sharding import MeshError
from sharding.degrees import Degrees

_SHOWN = 3


class Pool(NamedTuple):
    search: Search
    meshes: list[MeshPlan]
    """The mesh that was asked for, or else the best few."""

    @property
    def first(self) -> MeshPlan:
        return self.meshes[0]


def choose_pools(search: Search, count: int | None, mesh: Any, prefill_mesh: Any) -> list[Pool]:
    """Returns the pool that decodes, and then that of `prefill_mesh`. `count` is the chips of both."""
    if prefill_mesh is None:
        return [_pool(search, _degrees("mesh", mesh, search, count), count)]
    decode, prefill = (dataclasses.replace(search, phase=phase) for phase in ("decode", "prefill"))
    given = _degrees("mesh", mesh, decode), _degrees("prefill_mesh", prefill_mesh, prefill)
    decode_chips, prefill_chips = _shared_out(prefill, count, *given)
    first = _pool(prefill, given[1], prefill_chips).first.degrees
    decoding = _pool(dataclasses.replace(decode, partner=first), given[0], decode_chips)
    return [decoding, _pool(dataclasses.replace(prefill, partner=decoding.first.degrees), first, None)]


def _pool(search: Search, degrees: Degrees | None, chips: int | None) -> Pool:
    if degrees:
        return Pool(search, [search.estimate(degrees)])
    return Pool(search, search.best(chips or search.fewest_chips() or search.chip.counts[-1])[:_SHOWN])


def _shared_out(
    search: Search, count: int | None, decode: Degrees | None, prefill: Degrees | None
) -> tuple[int | None, int | None]:
    """Returns the chips of decode and of prefill. Where neither mesh is given, prefill takes the fewest."""
    if count is None:
        return None, None
    each = search.chip.devices
    decode_chips, prefill_chips = (degrees.devices // each if degrees else 0 for degrees in (decode, prefill))
    if not decode and not prefill:
        prefill_chips = min(search.fewest_chips() or count, count // 2)
    asked = decode_chips + prefill_chips
    shares = decode_chips or count - asked, prefill_chips or count - asked
    if min(shares) < 1 or sum(shares) != count or not asked:
        least = max(1, decode_chips) + max(1, prefill_chips)
        needed = f"{least:,}" if decode and prefill else f"at least {least:,}"
        raise ConfigError(
            "mesh and prefill_mesh are on separate chips, "
            f"and need {needed} together ({least * each:,} devices), not {count:,}; give that count, or none"
        )
    return shares


def _degrees(name: str, mesh: Any, search: Search, count: int | None = None) -> Degrees | None:
    """Reads the argument `name`, which is None or "auto" where the planner is to choose."""
    if mesh is None or (isinstance(mesh, str) and mesh.strip().lower() == "auto"):
        return None
    try:
        degrees = Degrees.parse(mesh if isinstance(mesh, str) else "")
    except MeshError as error:
        raise ConfigError(f"{name}={brief(mesh)} cannot be used: {error}") from None
    each, problem = search.chip.devices, search.inventory.mesh_problem(degrees)
    chips, extra = divmod(degrees.devices, each)
    if extra or chips != (count or min(chips, MAX_CHIPS)):
        wanted = f"up to {MAX_CHIPS:,} chips have {each} each"
        if count:
            wanted = f"{count:,} chips have {count * each:,}"
        problem = f"it has {degrees.devices:,} devices, and {wanted}"
    if problem := degrees.problem or problem:
        others = _meshes_that_fit(search, count or min(chips + bool(extra), MAX_CHIPS))
        raise ConfigError(f"{name}={brief(mesh)} cannot be used: {problem}. {others}")
    return degrees


def _meshes_that_fit(search: Search, chips: int) -> str:
    if not (best := search.best(chips))[0].fits:
        if not (more := search.fewest_chips(chips + 1)):
            return "No count of these chips holds the model and its cache"
        chips, best = more, search.best(more)
    names = ", ".join(f'"{each.degrees}"' for each in best[:_SHOWN])
    return f"Meshes that fit {chips:,} chip{'s' * (chips > 1)}: {names}"
