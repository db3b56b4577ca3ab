"""What has never run on each chip. README.md has the same facts, under "What has run"."""

from collections.abc import Iterator

from hla_jax.planning.pools import Pool

_EMULATED = "Its PJRT plugin has run on emulated cards only, and refuses a mesh of several hosts."
_KERNELS = {
    "910b": "its kernels were simulated from the compiler's output, and their launch is untested",
    "ascend": "its kernels were compiled and interpreted, and their launch is untested",
    "gpu": "its kernels have run on an H100 only",
    "tpu": "its kernels were interpreted and lowered, and never compiled",
    "xla": "it has no kernels of its own, and would take the `xla` backend",
}


def never_run(pools: list[Pool]) -> Iterator[str]:
    """Says, in whole sentences, what a plan counts on and nobody has run."""
    chip = pools[0].search.chip
    kernels = _KERNELS.get(chip.name if chip.backend == "ascend" else "") or _KERNELS.get(chip.backend)
    if kernels and chip.name != "h100":
        yield f"hla-jax has never run on the {chip.name}: {kernels}."
    if chip.backend == "ascend":
        yield _EMULATED
    if sum(pool.first.devices for pool in pools) > 1:
        yield "Meshes have never run on real devices, only on virtual ones of a CPU."
    if kernels and (features := "; ".join(_features(pools))):
        yield f"This plan counts on what has never run on the {chip.name}: {features}."


def _features(pools: list[Pool]) -> Iterator[str]:
    inventory = pools[0].search.inventory
    has_experts = any(layer.feed_forward.active for layer in inventory.config.layers)
    if has_experts and any(pool.first.degrees.parts("experts") > 1 for pool in pools):
        if inventory.has_ragged_all_to_all:
            yield "the experts' ragged all-to-all, which was only emulated"
        if inventory.engine.redundant_experts:
            yield "the copying of hot experts"
    if inventory.drafting:
        yield "speculative decoding"
    if len(pools) > 1:
        yield "hand-overs between meshes"
    if inventory.engine.cache_bits and pools[0].search.chip.name != "h100":
        yield "the 8-bit cache's kernels"
