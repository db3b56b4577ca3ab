"""What plans are held against. As a program, it prints docs/planning.md's tables."""

import collections
import functools
from typing import NamedTuple

import jax

import hla_jax
from hla_jax.checkpoint.description import expected_tensors
from hla_jax.planning.chips import CHIPS

from support.checkpoints import editing_tensors, released

NAMES = {"K3": "kimi-k3", "K3.1 Pro": "kimi-k3.1-pro", "Kimi Linear": "kimi-linear-48b-a3b-instruct"}
# How vllm-ascend's guide serves K3.1 Pro on A3s.
A3_LAYOUT = {"mesh": "dp=4,tp=16", "prefill_mesh": "pp=4,sp=4,tp=4", "context": 131072, "batch": 48}
A3_LAYOUT |= {"cache_bits": 8, "headroom": 0.1}


class Published(NamedTuple):
    model: str
    chips: str
    context: int
    batch: int
    what: str
    seconds: float
    source: str

    @functools.cache  # noqa: B019 (these live as long as the module)
    def best(self):
        best = hla_jax.plan(released(NAMES[self.model]), self.chips, self.context, self.batch).meshes[0]
        assert best.fits
        return best

    def estimate(self):
        best = self.best()
        return best.first_token_seconds if self.what == "First token" else best.token_seconds


PUBLISHED = [
    Published("K3", "v7:16", 1024, 1, "Per token", 1 / 249, "a"),
    Published("K3", "v7:16", 1024, 8, "Per token", 8 / 865, "a"),
    Published("K3.1 Pro", "v7:16", 1024, 1, "Per token", 0.0074, "b"),
    Published("K3.1 Pro", "v7:16", 131072, 1, "Per token", 0.0088, "b"),
    Published("K3.1 Pro", "v7:16", 1024, 64, "Per token", 64 / 867, "b"),
    Published("K3.1 Pro", "v7:16", 65536, 1, "First token", 13.9, "b"),
    Published("K3.1 Pro", "v7:16", 131072, 1, "First token", 26.5, "b"),
    Published("Kimi Linear", "v6e:16", 2048, 16, "Per token", 0.0208, "c"),
    Published("K3", "a3:32", 3072, 4, "Per token", 0.0223, "d"),
    Published("K3", "a3:32", 3072, 8, "Per token", 0.0187, "d"),
]


def held_by_devices(arrays):
    held = collections.Counter()
    for array in jax.tree.leaves(arrays):
        for shard in array.addressable_shards:
            held[shard.device] += shard.data.nbytes
    return held


def widen_as_declared(folder, release):
    """Some tiny checkpoints have in BF16 what a release has in float32, and a plan sees only the config."""
    wide = {name for name, tensor in expected_tensors(release).items() if tensor.dtype == "F32"}
    with editing_tensors(folder) as tensors:
        tensors |= {name: x.astype("float32") for name, x in tensors.items() if name in wide}


def published_table():
    for case in PUBLISHED:
        unit, factor = ("s", 1) if case.what == "First token" else ("ms", 1000)
        ours, theirs = (f"{factor * seconds:.1f} {unit}" for seconds in (case.estimate(), case.seconds))
        where = f"{case.model} | `{case.chips}` | {case.context:,} | {case.batch} | `{case.best().mesh}`"
        yield f"| {where} | {case.what} | {ours} | {theirs} | {case.source} |"


def chip_table():
    for chip in CHIPS.values():
        figures = chip.memory / 1e9, chip.bandwidth / 1e9, chip.flops / 1e12, chip.link / 1e9
        figures += chip.linked_chips, chip.network / 1e9, chip.devices
        yield f"| `{chip.name}` | " + " | ".join(f"{figure:,.4g}" for figure in figures) + " |"


if __name__ == "__main__":
    print(*chip_table(), "", *published_table(), sep="\n")
