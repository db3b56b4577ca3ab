"""The degrees of pipeline, data, sequence, expert and tensor parallelism, as users write them."""

import dataclasses
import itertools
import math
import re
from collections.abc import Callable, Iterator
from typing import Self

from sharding.errors import MeshError
from sharding.rules import LOGICAL_AXES, STAGE_AXES

AXES = ("pp", "dp", "sp", "ep", "tp")
_ENTRY = re.compile(r"([a-z_]\w*)=(\d{1,9})", re.ASCII)
_MAX_LENGTH = 200


@dataclasses.dataclass(frozen=True)
class Degrees:
    pp: int = 1
    dp: int = 1
    sp: int = 1
    ep: int = 1
    tp: int = 1
    attn_tp: int = 1  # the factor of `tp` that splits attention heads

    @classmethod
    def parse(cls, text: str) -> Self:
        """Parses text such as "sp=2,tp=4,attn_tp=2", in any letter case and spacing."""
        if len(text) > _MAX_LENGTH:
            raise MeshError(f"it is longer than {_MAX_LENGTH} characters")
        entries = re.findall(r"[^\s,]+", re.sub(r"\s*=\s*", "=", text.removeprefix("\ufeff").lower()))
        given: dict[str, int] = {}
        for entry in entries or [""]:
            if not (match := _ENTRY.fullmatch(entry)) or not int(match[2]):
                raise MeshError(f'{entry!r} is not an axis with a size from 1 up, as in "sp=2,tp=4"')
            if match[1] not in (*AXES, "attn_tp"):
                raise MeshError(f"there is no axis {match[1]!r}; choose from {', '.join(AXES)} and attn_tp")
            if match[1] in given:
                raise MeshError(f"it names {match[1]} twice")
            given[match[1]] = int(match[2])
        return cls(**{"attn_tp": given.get("tp", 1)} | given)

    def __str__(self) -> str:
        parts = [f"{name}={getattr(self, name)}" for name in AXES if getattr(self, name) > 1] or ["tp=1"]
        return ",".join(parts + [f"attn_tp={self.attn_tp}"] * (self.attn_tp != self.tp))

    @property
    def devices(self) -> int:
        return self.pp * self.dp * self.rank_devices

    @property
    def rank_devices(self) -> int:
        """The devices that one data-parallel rank has in one pipeline stage."""
        return self.sp * self.ep * self.tp

    @property
    def problem(self) -> str:
        """Why these sizes are invalid, or "" if they are valid."""
        return f"attn_tp={self.attn_tp} does not divide tp={self.tp}" if self.tp % self.attn_tp else ""

    @property
    def stage(self) -> dict[str, int]:
        """The sizes of a pipeline stage's axes."""
        sizes = self.dp, self.sp, self.ep, self.tp // self.attn_tp, self.attn_tp
        return dict(zip(STAGE_AXES, sizes, strict=True))

    def parts(self, axis: str) -> int:
        """The number of shards of a logical axis."""
        return math.prod(map(self.stage.__getitem__, LOGICAL_AXES[axis]))

    def runs(self, count: int) -> list[range]:
        """Splits `count` layers over the stages. Middle ones, with no embedding or head, get extras first."""
        longer = sorted(range(self.pp), key=lambda stage: stage in (0, self.pp - 1))[: count % self.pp]
        edges = [0, *itertools.accumulate(count // self.pp + (stage in longer) for stage in range(self.pp))]
        return list(map(range, edges, edges[1:]))

    @classmethod
    def candidates(cls, devices: int) -> Iterator[Self]:
        for pp, dp, sp, ep, tp in _factors(devices, len(AXES)):
            yield from (cls(pp, dp, sp, ep, tp, part) for part in _divisors(tp))

    def nearest(self, fits: Callable[["Degrees"], bool], max_devices: int, count: int = 3) -> list["Degrees"]:
        """Returns the closest meshes that fit: by number of devices, then axis by axis."""
        own = dataclasses.astuple(self)

        def distance(other: Degrees) -> tuple[float, float, bool]:
            ratios = [abs(math.log(a / b)) for a, b in zip(dataclasses.astuple(other), own, strict=True)]
            devices = abs(math.log(other.devices / min(self.devices, max_devices)))
            return round(devices, 6), round(sum(ratios), 6), other.attn_tp != other.tp

        found: list[Degrees] = []
        for devices in sorted(range(1, max_devices + 1), key=lambda n: abs(math.log(n / self.devices))):
            found += filter(fits, Degrees.candidates(devices))
            if len(found) >= count:
                break
        return sorted(found, key=distance)[:count]


def _divisors(number: int) -> list[int]:
    return [n for n in range(1, number + 1) if number % n == 0]


def _factors(number: int, count: int) -> Iterator[tuple[int, ...]]:
    if count == 1:
        yield (number,)
        return
    for first in _divisors(number):
        yield from ((first, *rest) for rest in _factors(number // first, count - 1))
