"""Sizes the host and disk tiers, of which each process keeps the share that belongs to its devices."""

import contextlib
import dataclasses
import itertools
import math
import secrets
import shutil
import socket
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jaxtyping import Bool, Int

from hla_jax import memory
from hla_jax.cache.size import CacheSize
from hla_jax.cache.tiers.cold_pages import Tiers
from hla_jax.cache.tiers.disk_pages import file_name, prepared_folder
from hla_jax.cache.tiers.low_rank import factor_bytes
from hla_jax.cache.tiers.shares import Share, shares_of
from hla_jax.engine.options import EngineConfig
from hla_jax.engine.tiered_pool import hot_rows_of
from hla_jax.errors import CapacityError, ConfigError, HlaError
from hla_jax.layers.model import Model
from pallas_kernels.pages import array_of
from sharding import host_channel
from sharding.transfers import min_over_processes


def rounded_down(count: int) -> int:
    """Rounds down to a power of two, so that the next run has the same shapes and finds them compiled."""
    return 1 << max(1, count).bit_length() - 1


def with_tiers(
    model: Model, options: EngineConfig, size: CacheSize, max_pages: int
) -> tuple[CacheSize, Tiers]:
    """Adds the tiers' pages to those of each rank. `max_pages` bounds a disk tier whose size is not given."""
    processes = _Processes(model.mesh is not None and jax.process_count() > 1)
    by_process = _cold_page_bytes(model, size, options.cold_rank, processes.count)
    tokens = size.page_size * (model.mesh.degrees.dp if model.mesh else 1)  # in a page of every rank
    shared = sorted(model.mesh.shared_processes) if model.mesh else []

    def page_among(present: Bool[np.ndarray, " processes"]) -> tuple[int, str]:
        """Returns a page's bytes in these processes, and what they cover. Two meshes have equal tiers."""
        meshes = 1 + bool(present[shared].any())
        covered = "the part here of " * (processes.count > 1) + "two meshes, each with " * (meshes > 1)
        return meshes * int(by_process[present].sum()), covered

    in_memory = pages = size.pages + -(-options.host_tokens // tokens)
    page, part = page_among(processes.on_this_host())
    on_device = size.pages * tokens
    what = f"{part}a host tier of {options.host_tokens:,} tokens, and a copy of the device's {on_device:,}"
    with processes.failing_together(CapacityError, "has not enough memory for its part of the host tier"):
        memory.require_room(what, in_memory * page, memory.host_bytes(), "lower host_tokens")
    folder = None
    if options.disk_dir is not None:
        with processes.failing_together(ConfigError, "cannot write to its disk_dir"):
            folder = prepared_folder(options.disk_dir)
        (page, part), free = page_among(processes.in_folder(folder)), shutil.disk_usage(folder).free
        if options.disk_tokens is None:
            fitting = processes.least(free // 2 // page if page else max_pages * 2)
            pages = max(pages, min(max_pages, rounded_down(fitting)))
        else:
            pages += -(-options.disk_tokens // tokens)
            with processes.failing_together(
                CapacityError, "has not enough room for its part of the disk tier"
            ):
                if pages * page > free:
                    raise CapacityError(
                        f"not enough disk space in {folder} for {part}a cache of {pages * tokens:,} tokens: "
                        f"{memory.format_bytes(pages * page)} needed, {memory.format_bytes(free)} free; "
                        "lower disk_tokens"
                    )
    if (total := pages * size.page_size) >= 2**31:
        raise ConfigError(
            f"the tiers add up to {total:,} tokens for a sequence, past the limit of {2**31 - 1:,}"
        )
    by_importance = options.eviction == "importance"
    tiers = Tiers(in_memory, folder, by_importance, bool(options.prefetch), options.cold_rank)
    return dataclasses.replace(size, pages=pages), tiers


def _cold_page_bytes(
    model: Model, size: CacheSize, cold_rank: int | None, processes: int
) -> Int[np.ndarray, " processes"]:
    """Returns the bytes that each process keeps of one offloaded page of every rank, over all layers."""
    total = np.zeros(processes, np.int64)
    pools = Counter(hot.pool for hot in map(hot_rows_of, model.describe_cache(size)) if hot)
    for (pool, count), process in itertools.product(pools.items(), range(processes)):
        array, devices = array_of(pool), None
        if model.mesh:
            devices = [each for each in array.sharding.mesh.devices.flat if each.process_index == process]
        for share in shares_of(array, devices):
            total[process] += count * _page_bytes(share, pool, cold_rank)
    return total


def _page_bytes(share: Share, pool: Any, rank: int | None) -> int:
    rows, array = (share.page_rows, len(share.heads)), array_of(pool)
    whole = math.prod(rows) * array.shape[-1] * array.dtype.itemsize
    if not rank:
        return whole
    if rank > (most := (whole - 1) // (each := factor_bytes((*rows, pool.shape[-1]), pool.dtype))):
        raise ConfigError(
            f"cold_rank={rank} saves no memory; for pages of {rows[0]} tokens the most is {most}"
        )
    return rank * each


class _Processes:
    """The processes that plan a cache together. They must reach the same size, or all refuse."""

    def __init__(self, several: bool) -> None:
        self.count = jax.process_count() if several else 1

    def least(self, number: int) -> int:
        return min_over_processes(number) if self.count > 1 else number

    @contextlib.contextmanager
    def failing_together(self, kind: type[HlaError], problem: str) -> Iterator[None]:
        try:
            yield
        except HlaError:
            self.least(0)
            raise
        if not self.least(1):
            raise kind(f"another process {problem}; its own error has the details")

    def on_this_host(self) -> Bool[np.ndarray, " processes"]:
        if self.count == 1:
            return np.ones(1, bool)
        own = socket.gethostname().encode()
        return np.array([name == own for name in host_channel.all_gather(own)])

    def in_folder(self, folder: Path) -> Bool[np.ndarray, " processes"]:
        """Finds those that write to the same folder, by a file from each. A path may be shared, or local."""
        if self.count == 1:
            return np.ones(1, bool)
        token, number = self.least(secrets.randbits(62)), jax.process_index()
        marks = [folder / file_name(f"{token}-{process}") for process in range(self.count)]
        with contextlib.suppress(OSError):  # a full disk is reported by the caller
            marks[number].touch()
        self.least(0)  # all have written
        found = np.array([mark.exists() or mark is marks[number] for mark in marks])
        self.least(0)  # all have looked
        marks[number].unlink(missing_ok=True)
        return found
