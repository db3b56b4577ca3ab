"""The chips that plans are made for. docs/planning.md has the source of each figure."""

import os
from dataclasses import dataclass
from pathlib import Path

import psutil

from hla_jax import memory
from hla_jax.errors import CheckpointError, ConfigError, brief, require_integer
from hla_jax.families import Fields
from hla_jax.files import read_json

MAX_CHIPS = 4096
GB, GIB = 1e9, 2**30

# TPU slice topologies, by chip count.
_SLICES_2D = {1: "1x1", 4: "2x2", 8: "2x4", 16: "4x4", 32: "4x8", 64: "8x8", 128: "8x16", 256: "16x16"}
_SLICES_3D = {4: "2x2x1", 8: "2x2x2", 16: "2x2x4", 32: "2x4x4", 64: "4x4x4", 128: "4x4x8"}
_SLICES_3D |= {256: "4x8x8", 512: "8x8x8", 1024: "8x8x16"}
SLICES = {"v5e": _SLICES_2D, "v5p": _SLICES_3D, "v6e": _SLICES_2D, "v7": _SLICES_3D}


@dataclass(frozen=True)
class Chip:
    """A whole chip's specifications, in bytes and seconds. Link rates are for one direction."""

    name: str
    memory: float
    bandwidth: float
    flops: float  # dense, in BF16
    link: float
    linked_chips: int  # how many chips share the fabric of `link`
    network: float  # the rate to chips outside that fabric
    devices: int = 1  # JAX devices per chip
    backend: str = "xla"

    def usable(self, headroom: float) -> int:
        """Returns the bytes that a plan may fill, if the share `headroom` is to stay free."""
        return int(self.memory) - round(self.memory * headroom)

    def rate_among(self, chips: int) -> float:
        """Returns the rate at which a chip sends to others, in a group of this many."""
        return self.link if chips <= self.linked_chips else self.network

    @property
    def counts(self) -> list[int]:
        """The usual numbers of these chips in a system."""
        if self.backend == "tpu":
            return list(SLICES[self.name])
        return [1, 2, 4, *range(8, 64, 8), *range(64, 256, 32), 256, 384, 512, 768, 1024]


CHIPS = {
    chip.name: chip
    for chip in (
        Chip("910b", 64 * GB, 1600 * GB, 354e12, 196 * GB, 8, 25 * GB, 1, "ascend"),
        Chip("a3", 128 * GB, 3200 * GB, 752e12, 392 * GB, 384, 50 * GB, 2, "ascend"),
        Chip("950", 96 * GB, 4000 * GB, 486e12, 1008 * GB, 8192, 100 * GB, 1, "ascend"),
        Chip("v5e", 15.75 * GIB, 819 * GB, 197e12, 200 * GB, 256, 3.125 * GB, 1, "tpu"),
        Chip("v5p", 95.74 * GIB, 2765 * GB, 459e12, 600 * GB, 6144, 6.25 * GB, 1, "tpu"),
        Chip("v6e", 31.25 * GIB, 1638 * GB, 918e12, 400 * GB, 256, 12.5 * GB, 1, "tpu"),
        Chip("v7", 189.5 * GIB, 7380 * GB, 2307e12, 600 * GB, 9216, 12.5 * GB, 2, "tpu"),
        Chip("h100", 80 * GB, 3350 * GB, 990e12, 450 * GB, 8, 50 * GB, 1, "gpu"),
        Chip("h200", 141 * GB, 4800 * GB, 990e12, 450 * GB, 8, 50 * GB, 1, "gpu"),
    )
}
_ALIASES = {"a2": "910b", "910c": "a3", "950dt": "950", "7x": "v7", "v7x": "v7"}
_ALIASES |= {"v5": "v5p", "v5lite": "v5e", "v6lite": "v6e"}


def this_cpu() -> Chip:
    """Describes this machine's CPU: its free memory, and rough rates for its cores."""
    cores = psutil.cpu_count() or 1
    return Chip("cpu", memory.host_bytes(), min(cores, 8) * 25 * GB, cores * 100e9, GB, 1, GB, 1, "native")


def known_chip(name: str) -> Chip | None:
    """Looks a chip up by our name for it, or by JAX's."""
    plain = "".join(filter(str.isalnum, name.lower()))
    for vendor in ("ascend", "tpu", "nvidia"):
        plain = plain.removeprefix(vendor)
    return this_cpu() if plain == "cpu" else CHIPS.get(_ALIASES.get(plain, plain))


def read_chips(chips: str | os.PathLike[str]) -> tuple[Chip, int | None]:
    """Parses `NAME` or `NAME:COUNT`, where the name may be a file's path."""
    if not isinstance(chips, str | os.PathLike) or "\0" in str(chips):
        raise ConfigError(f'chips must be text such as "v5p:32", not {brief(chips)}')
    name, count = str(chips).removeprefix("\ufeff").strip(), None
    if ":" in name and not os.path.isfile(name):  # noqa: PTH113 (Path's form raises on a long name)
        name, _, digits = (part.strip() for part in name.rpartition(":"))
        count = int(digits) if digits.isascii() and digits.isdigit() and len(digits) < 10 else None
        require_integer("the count of chips", digits if count is None else count, 1, MAX_CHIPS)
    if os.path.isfile(path := os.path.expanduser(name)):  # noqa: PTH111, PTH113
        return _from_file(Path(path)), count
    if chip := known_chip(name):
        return chip, count
    raise ConfigError(
        f"there is no chip {brief(name)}, and no file of that name; choose from {', '.join(CHIPS)} and cpu, "
        "or describe your own in a JSON file"
    )


def _from_file(path: Path) -> Chip:
    try:
        fields = Fields(read_json(path), str(path))
    except CheckpointError as error:
        raise ConfigError(str(error)) from None
    rates = "memory_gb", "bandwidth_gb_per_s", "tflops", "link_gb_per_s"
    size, bandwidth, flops, link = map(fields.number, rates)
    fields.expect_only(*rates, "linked_chips", "network_gb_per_s", "devices")
    linked, network = fields.integer("linked_chips", MAX_CHIPS), fields.number("network_gb_per_s", link)
    devices = fields.integer("devices", 1, most=8)
    return Chip(path.stem, size * GB, bandwidth * GB, flops * 1e12, link * GB, linked, network * GB, devices)
