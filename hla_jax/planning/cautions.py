"""What someone who loads a plan as it stands would otherwise find out on the chips."""

from collections.abc import Iterator

from hla_jax.planning.pools import Pool

_GPU_SHARE = 0.75  # of a GPU's memory, which JAX takes by default


def cautions(pools: list[Pool]) -> Iterator[str]:
    """Yields whole sentences, about the first mesh of each pool."""
    chip, fullest = pools[0].search.chip, max(pool.first.memory.total for pool in pools)
    if chip.backend == "gpu" and _GPU_SHARE * chip.memory < fullest <= chip.memory:
        yield (
            f"JAX takes {_GPU_SHARE:.0%} of a GPU by default, and this plan needs more: "
            "raise XLA_PYTHON_CLIENT_MEM_FRACTION."
        )
    budget, slots = pools[0].search.draft_budget, pools[0].search.work.slots(pools[0].first.degrees)
    if budget and (each := budget.per_sequence(slots)) < budget.draft_tokens:
        yield (
            f"While all {slots:,} sequences of a rank decode, each gets {each or 'none'} of its "
            f"{budget.draft_tokens} drafted tokens, since drafts fill a step only up to "
            f"draft_step_tokens={budget.step_tokens}."
        )
    for search, (mesh, *_) in pools:
        degrees, inventory = mesh.degrees, search.inventory
        page_tokens = inventory.page_tokens(degrees)
        pages = search.reserved(degrees).pages(degrees, page_tokens)
        if (in_reach := inventory.pages_in_reach(degrees, pages)) < pages:
            yield (
                f"On {mesh.mesh or 'one device'}, a layer's 8-bit pool takes 2 to 4 GiB of a device, so the "
                f"slower `xla` backend reads it. A cache of {degrees.dp * in_reach * page_tokens:,} tokens "
                "in all avoids that."
            )
