"""Which rows of a sharded KV pool lie on the devices of one process."""

import itertools
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Int

from hla_jax.cache.tiers.layer import Picks


class Share(NamedTuple):
    """Positions `stripe::stripes` of the sequences of one data-parallel rank, in some of the key heads.

    Devices of a process that differ only in their heads want the same rows, so they have one share.
    """

    rank: int
    stripe: int
    stripes: int
    page_rows: int
    heads: tuple[int, ...]
    holders: tuple[tuple[int, ...], ...]
    """For each of the equal runs of `heads`, the devices that have it, by their number in the process."""

    @property
    def devices(self) -> list[int]:
        return [device for devices in self.holders for device in devices]

    def place(self, positions: Int[np.ndarray, "*shape"]) -> tuple[np.ndarray, np.ndarray]:
        """Returns the index into the page table, and the row in that page, of the share's positions."""
        return np.divmod(positions if self.stripes == 1 else positions // self.stripes, self.page_rows)

    def own_picks(self, positions: Picks) -> Picks:
        """Keeps the share's positions, packed first because a kernel reads up to the last valid one."""
        if self.stripes == 1:
            return positions
        own = (positions >= 0) & (positions % self.stripes == self.stripe)
        counts = own.sum(axis=1, keepdims=True)
        packed = np.full((len(positions), counts.max(initial=0)), -1, positions.dtype)
        packed[np.arange(packed.shape[1]) < counts] = positions[own]
        return packed

    def part_of(self, positions: range) -> tuple[slice, list[int]]:
        """Indexes the share's part of an array with a row for each of these positions."""
        return slice((self.stripe - positions.start) % self.stripes, None, self.stripes), list(self.heads)

    def cache_rows(self, pages: Sequence[int], positions: range) -> Int[np.ndarray, " rows"]:
        """Returns the numbers of the share's rows among these positions of a sequence with these pages."""
        page, offset = self.place(np.arange(positions.start, positions.stop)[self.part_of(positions)[0]])
        return np.array(pages)[page] * self.page_rows + offset


def shares_of(pool: Any, devices: Sequence[Any] | None) -> list[Share]:
    """Returns what these devices hold of a pool of `[pages, page_size, key_heads, width]`, or all of it."""
    if devices is None:
        return [Share(0, 0, 1, pool.shape[1], tuple(range(pool.shape[2])), ((0,),))]
    pages, rows, heads, _ = pool.sharding.shard_shape(pool.shape)
    slices, stripes = pool.sharding.devices_indices_map(pool.shape), pool.shape[1] // rows
    holders: dict[tuple[int, int], dict[range, tuple[int, ...]]] = defaultdict(lambda: defaultdict(tuple))
    for number, device in enumerate(devices):
        page, row, head, _ = (part.start or 0 for part in slices[device])
        holders[page // pages, row // rows][range(head, head + heads)] += (number,)
    return [
        Share(rank, stripe, stripes, rows, tuple(itertools.chain(*by_heads)), tuple(by_heads.values()))
        for (rank, stripe), by_heads in holders.items()
    ]
