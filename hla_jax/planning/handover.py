"""What goes from the prefill mesh to the decode mesh for one sequence."""

import dataclasses

from hla_jax.planning.search import MeshPlan, Search


@dataclasses.dataclass(frozen=True)
class HandOver:
    """The hand-over of one sequence of the whole context."""

    cache_bytes: int
    state_bytes: int
    seconds: float  # a roofline estimate

    @property
    def total_bytes(self) -> int:
        return self.cache_bytes + self.state_bytes


def hand_over(search: Search, decode: MeshPlan, prefill: MeshPlan) -> HandOver:
    chip, (cache, state) = search.chip, search.inventory.sequence_bytes(search.work.context)
    rate = chip.rate_among(decode.chips + prefill.chips)
    chips = min(mesh.chips / mesh.degrees.dp for mesh in (decode, prefill))
    # Each chip sends a share. The receiving rank then gathers every piece whole on each of its devices.
    return HandOver(cache, state, (cache + state) * max(1 / (chips * rate), chip.devices / chip.link))
