"""What has never run on each chip. README.md has the same facts, under "What has run"."""

from hla_jax.planning.chips import Chip

_NO_PLUGIN = "Huawei's public PJRT plugin cannot run these programs, so nothing runs on an Ascend card yet."
_KERNELS = {
    "910b": "its kernels were simulated from the compiler's output, and their launch is untested",
    "ascend": "its kernels were compiled and interpreted, and their launch is untested",
    "gpu": "its kernels were interpreted, and compiled for the H100",
    "tpu": "its kernels were interpreted and lowered, and never compiled",
    "xla": "it has no kernels of its own, and would take the `xla` backend",
}


def never_run(chip: Chip, devices: int) -> tuple[str, ...]:
    """Says, in whole sentences, what a plan for these devices counts on and nobody has run."""
    kernels = _KERNELS.get(chip.name if chip.backend == "ascend" else "") or _KERNELS.get(chip.backend)
    facts = [f"hla-jax has never run on the {chip.name}: {kernels}."] if kernels else []
    facts += [_NO_PLUGIN] * (chip.backend == "ascend")
    facts += ["Meshes have never run on real devices, only on virtual ones of a CPU."] * (devices > 1)
    return tuple(facts)
