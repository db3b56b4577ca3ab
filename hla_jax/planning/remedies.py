"""Finds the changes that would make a plan fit."""

import dataclasses
from collections.abc import Iterator

from hla_jax.planning.pools import Pool


def remedies(pools: list[Pool]) -> Iterator[str]:
    """Yields phrases that complete "It would fit". Each is enough by itself."""
    if not (short := [pool for pool in pools if not pool.first.fits]):
        return
    if other := _other_meshes(pools):
        yield other
    for field in ("context", "batch"):
        if most := min(_most_that_fits(pool, field) for pool in short):
            yield f"with a {field} of {most:,}"
    fullest, chip = max(pool.first.memory.total for pool in short), pools[0].search.chip
    if shares := [share / 1000 for share in range(1000) if fullest <= chip.usable(share / 1000)]:
        yield f"with a headroom of {shares[-1]:g}"


def _other_meshes(pools: list[Pool]) -> str | None:
    """Names other meshes for the pools that are short: of the same chips if they will do, or else of more."""
    chosen = [pool.first for pool in pools]
    for nth, (search, _) in enumerate(pools):
        if not chosen[nth].fits and not (best := search.best(chosen[nth].chips)[0]).fits:
            if not (more := search.fewest_chips(best.chips + 1)):
                return None
            if len(pools) == 1:
                return f"on {more:,} chips" + f" ({more * search.chip.devices:,} devices)" * (
                    search.chip.devices > 1
                )
            chosen[nth] = search.best(more)[0]
        elif not chosen[nth].fits:
            chosen[nth] = best
    if len(pools) == 1:
        return f"with the mesh {chosen[0].degrees}"
    # A new mesh may round the cache up further, for its partner too.
    for pool, own, partner in zip(pools, chosen, chosen[::-1], strict=True):
        if not dataclasses.replace(pool.search, partner=partner.degrees).fits(own.degrees):
            return None
    decode, prefill = chosen
    return (
        f"on {decode.chips + prefill.chips:,} chips, "
        f"with the mesh {decode.degrees} and the prefill mesh {prefill.degrees}"
    )


def _most_that_fits(pool: Pool, field: str) -> int:
    """Returns the largest `context` or `batch` below the workload's that fits, or 0."""
    low, high = 0, getattr(pool.search.work, field)
    while high - low > 1:
        middle = (low + high) // 2
        fits = pool.search.with_work(**{field: middle}).fits(pool.first.degrees)
        low, high = (middle, high) if fits else (low, middle)
    return low
