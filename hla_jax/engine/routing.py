"""Places requests on data-parallel ranks, by load and by cached prefix."""

import itertools
from collections.abc import Sequence

from hla_jax.engine.ranks import Rank
from hla_jax.engine.sequence import ScheduledSequence

_LOOKAHEAD = 8  # the waiting requests of a rank that are looked at, so that no queue makes a step slower


def choose_rank(ranks: Sequence[Rank], sequence: ScheduledSequence, page_size: int) -> Rank:
    """Returns the rank that has the request's session. Otherwise it prefers, in this order:

    one with room, one that has at least half of the prompt, the fewest requests, the longest prefix, and
    the most free pages.
    """
    if (session_rank := _session_rank(sequence)) is not None or len(ranks) == 1:
        return ranks[session_rank or 0]

    def cost(rank: Rank) -> tuple[int, ...]:
        pages = _shared_pages(rank, sequence)
        has_most = 2 * pages * page_size >= len(sequence.request.tokens)
        is_full = not _has_room(rank, sequence, pages, ahead=len(rank.waiting))
        requests = len(rank.running) + len(rank.waiting)
        return is_full, -pages * has_most, requests, -pages, -_empty_pages(rank)

    return min(ranks, key=cost)


def move_to_idle_rank(ranks: Sequence[Rank]) -> Rank | None:
    """Moves a request that waits for room to a rank that has room and no queue, and returns that rank."""
    idle = [rank for rank in ranks if rank.block_manager.free_slots and not rank.waiting]
    heads = (
        (each, rank)
        for rank in ranks
        if idle
        for each in itertools.islice(rank.waiting, _LOOKAHEAD)
        if not each.done
    )
    for sequence, source in sorted(heads, key=lambda head: head[0].order):
        if _session_rank(sequence) is not None or _has_room(
            source, sequence, _shared_pages(source, sequence)
        ):
            continue
        if targets := [rank for rank in idle if _has_room(rank, sequence, _shared_pages(rank, sequence))]:
            target = min(targets, key=lambda rank: (-_shared_pages(rank, sequence), len(rank.running)))
            target.waiting.add(sequence)  # first, so that an interrupt cannot lose it
            source.waiting.remove(sequence)
            return target
    return None


def _session_rank(sequence: ScheduledSequence) -> int | None:
    cache = sequence.request.start_cache
    return cache.rank if cache and not cache.dropped else None


def _shared_pages(rank: Rank, sequence: ScheduledSequence) -> int:
    """Counts the pages of the prompt that the rank has cached, or that its other requests will compute."""
    if not (prefix := sequence.prefix):
        return 0
    last = [rank.waiting[-1]] if rank.waiting else []
    others = itertools.chain(rank.running, itertools.islice(rank.waiting, _LOOKAHEAD), last)
    coming = (prefix.common_depth(each.prefix) for each in others if each.prefix and each is not sequence)
    return max([rank.block_manager.tree.match(prefix.keys)[1], *coming])


def _has_room(rank: Rank, sequence: ScheduledSequence, shared_pages: int, ahead: int = 0) -> bool:
    manager = rank.block_manager
    pages = manager.pages_for(len(sequence.request.tokens)) - shared_pages
    return manager.free_slots > ahead and manager.free_pages >= pages


def _empty_pages(rank: Rank) -> int:
    """Counts the pages that can be taken without evicting a cached prefix."""
    return rank.block_manager.free_pages - rank.block_manager.idle_pages
