"""What an engine reports about itself."""

from dataclasses import dataclass

from hla_jax.cache.tiers.counts import TierStats


@dataclass(frozen=True)
class Stats:
    """Counters since loading, and the current state of the cache."""

    steps: int
    mixed_steps: int
    """Steps in which some sequences had one token and others several."""
    sliced_steps: int
    """Steps in which prompts were held to a slice, so that other calls could go on decoding."""
    running: int
    waiting: int
    """Requests in the queue. `running` counts those that have started."""
    tokens: int
    """Tokens computed, including those recomputed after a preemption."""
    preemptions: int
    free_pages: int
    """Free pages, including the idle ones."""
    held_pages: int
    """Pages held by requests and sessions."""
    idle_pages: int
    """Pages that only the prefix cache holds, until they are needed."""
    total_pages: int
    prefix_hits: int
    cached_tokens: int
    """Tokens that came from the prefix cache or a session."""
    evicted_pages: int
    copied_pages: int
    """Shared pages that were copied on write."""
    snapshots: int
    """Snapshots of recurrent state in the prefix cache."""
    sessions_dropped: int
    """How often a session's cache was taken from it, to be computed again."""
    tiers: dict[str, TierStats]
    """Counters for "device", "host" and "disk". All are zero unless the cache has tiers."""
    prefetched_rows: int
    cache_losses: int
    """How often the disk failed, so that the cache was thrown away."""
    images_encoded: int
    """Images and clips that went through the vision tower."""
    image_cache_hits: int
    """Images and clips whose features came from the cache."""
    expert_load: tuple[int, ...]
    """For each device of the mesh, the pairs of a token and a routed expert that it computed.

    Across processes, it is brought up to date when the last request finishes, and every `rebalance_steps`.
    """
    most_steps_in_flight: int
    """The most steps that ran at once, on different pipeline stages."""
    experts_streamed: int
    """How often a routed expert was read from the disk."""
    handovers: int = 0
    """Caches that were copied between the prefill mesh and the decode mesh."""
    handover_bytes: int = 0
    """Bytes of KV cache and recurrent state in those hand-overs."""
    failed_handovers: int = 0
    """Hand-overs that were given up, so that their prompts were computed again."""
    experts_copied: int = 0
    """How often a routed expert was copied to a spare place. See `redundant_experts`."""
    drafted_tokens: int = 0
    """Tokens that a draft proposed and the model verified. They count in `tokens` too."""
    accepted_tokens: int = 0
    """Those of them that were the model's own next tokens."""
