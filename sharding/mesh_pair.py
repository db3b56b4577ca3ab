"""Builds a decode mesh and a prefill mesh that share no device."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
from jax.sharding import Mesh

from sharding.degrees import Degrees
from sharding.errors import MeshError
from sharding.mesh import DeviceMesh, count_problem, from_jax_mesh
from sharding.transfers import processes_of

_NAMES, _SUGGESTIONS = ("mesh", "prefill_mesh"), 3
ProblemOf = Callable[[Degrees], str]


class _Wanted(NamedTuple):
    degrees: Degrees
    devices: list[Any]  # empty for a mesh that was given as text


def make_mesh_pair(decode: str | Mesh, prefill: str | Mesh, problem_of: ProblemOf) -> list[DeviceMesh]:
    """Builds both as `make_mesh` does. Text takes the first devices that the other leaves, `decode` first."""
    pair = list(map(_wanted, _NAMES, (decode, prefill)))
    if reason := _problem(pair, problem_of):
        fitting = _fitting(pair[0].degrees, pair[1].degrees, problem_of)
        nearest = "; ".join(itertools.islice(fitting, _SUGGESTIONS))
        raise MeshError(f"{reason}. The nearest meshes that fit: {nearest or 'none'}")
    taken = {device for each in pair for device in each.devices}
    by_process = sorted(jax.devices(), key=lambda device: device.process_index)
    free = (device for device in by_process if device not in taken)
    meshes = [
        DeviceMesh.of(degrees, devices or list(itertools.islice(free, degrees.devices)))
        for degrees, devices in pair
    ]
    return [
        dataclasses.replace(own, shared_processes=frozenset(processes_of(other.whole)))
        for own, other in itertools.permutations(meshes)
    ]


def _wanted(name: str, given: str | Mesh) -> _Wanted:
    try:
        if not isinstance(given, Mesh):
            return _Wanted(Degrees.parse(given), [])
        degrees, devices = from_jax_mesh(given)
    except MeshError as error:
        raise MeshError(f"in {name}, {error}") from None
    return _Wanted(degrees, list(devices.flat))


def _problem(pair: list[_Wanted], problem_of: ProblemOf) -> str:
    for name, (degrees, _) in zip(_NAMES, pair, strict=True):
        if problem := degrees.problem or problem_of(degrees):
            return f"in {name}, {problem}"
    if shared := sorted(device.id for device in set(pair[0].devices) & set(pair[1].devices)):
        return f"they overlap, in the device{'s' * (len(shared) > 1)} {', '.join(map(str, shared))}"
    if all(each.devices for each in pair):
        processes = {device.process_index for each in pair for device in each.devices}
        return "" if len(processes) == jax.process_count() else "a process has no device in either"
    problem = count_problem(sum(each.degrees.devices for each in pair))
    return problem and f"the pair cannot share devices, so {problem}".replace("a mesh must", "it must")


def _fitting(decode: Degrees, prefill: Degrees, problem_of: ProblemOf) -> Iterator[str]:
    """Yields a pair of meshes for each way to share out the devices, the nearest to these first."""

    def distance(counts: tuple[int, int]) -> float:
        return round(
            math.log(counts[0] / decode.devices) ** 2 + math.log(counts[1] / prefill.devices) ** 2, 6
        )

    def nearest(wanted: Degrees, count: int) -> list[Degrees]:
        def fits(each: Degrees) -> bool:
            return each.devices == count and not problem_of(each)

        return wanted.nearest(fits, count, 1)

    totals = [total for total in range(2, jax.device_count() + 1) if not count_problem(total)]
    for counts in sorted(((n, total - n) for total in totals for n in range(1, total)), key=distance):
        for first, second in itertools.product(*map(nearest, (decode, prefill), counts)):
            yield f'mesh="{first}" with prefill_mesh="{second}"'
