"""The collectives of a compiled program. Run as a program, it prints the table of docs/parallelism.md."""

import collections
import math
import re
from typing import NamedTuple

import jax
import numpy as np

from hla_jax.families.presets import k31_cut

from support.checkpoints import changed
from support.programs import described, step_of

K31 = changed(k31_cut(163840, layers=93), {"text_config.num_experts": 896})
_KINDS = "all-reduce|all-gather|reduce-scatter|all-to-all|collective-permute"


class Collective(NamedTuple):
    kind: str
    result_bytes: int
    group: tuple[int, ...]
    """The first group of devices, or the first pair."""

    @property
    def sent(self):
        """By one device, on a ring."""
        others, share = len(self.group) - 1, self.result_bytes / len(self.group)
        sent = {"all-reduce": 2 * others * share, "reduce-scatter": others * self.result_bytes}
        return (sent | {"collective-permute": self.result_bytes}).get(self.kind, others * share)


def collectives(lowered):
    """Each as often as it can run: in every turn of its loop, and in the costlier branch."""
    text = lowered.compile().as_text()
    bodies = dict(re.findall(r"^(?:ENTRY )?(%\S+) .*\{\n((?:  .*\n)*)\}", text, re.MULTILINE))

    def within(name):
        found = []
        for line in bodies[name].splitlines():
            if match := re.search(rf" = (.*?) ({_KINDS})(?:-start)?\(", line):
                found.append(Collective(match[2], _bytes(match[1]), _first_group(line)))
            elif (match := re.search(r" body=(%[\w.-]+)", line)) and (inner := within(match[1])):
                found += inner * int(re.search(r'"known_trip_count":\{"n":"(\d+)"', line)[1])
            elif " conditional(" in line or " call(" in line:
                called = [
                    name for name in re.findall(r"%[\w.-]+", line.partition(" = ")[2]) if name in bodies
                ]
                found += max(map(within, called), key=sent)
        return found

    found = within(re.search(r"^ENTRY (%\S+)", text, re.MULTILINE)[1])
    assert len(found) >= len(re.findall(rf" (?:{_KINDS})(?:-start)?\(", text)), "some were not reached"
    return found


def sent(found):
    return sum(each.sent for each in found)


def _bytes(types):
    arrays = re.findall(r"(?:pred|[a-z]+(\d+))\[([\d,]*)\]", types)
    return sum(
        int(bits or 8) // 8 * math.prod(map(int, filter(None, shape.split(",")))) for bits, shape in arrays
    )


def _first_group(line):
    if listed := re.search(r"(?:replica_groups|source_target_pairs)=\{\{([\d,]+)\}", line):
        return tuple(map(int, listed[1].split(",")))
    mesh, along = re.search(r"replica_groups=mesh\[(.*?)\].*?\{(.*?)\}", line).groups()  # from JAX 0.12 on
    sizes = {name: int(size) for name, size in re.findall(r"('\w+')=(\d+)", mesh)}
    places = np.arange(math.prod(sizes.values())).reshape(*sizes.values())
    return tuple(places[tuple(slice(None) if name in along else 0 for name in sizes)].ravel().tolist())


def bytes_per_token(mesh, tokens):
    """What a device sends in a step of the whole K3.1 Pro, for each token. Equal layers compile once."""
    model = described(K31, mesh=mesh)
    step, layers = step_of(model, tokens), model.config.layers
    if model.mesh.degrees.pp > 1:
        flow = jax.tree.leaves(step.carry(model.stage_contexts(split=tokens > 1)[0]))
        return sum(math.prod(a.sharding.shard_shape(a.shape)) * a.dtype.itemsize for a in flow) / tokens
    counts = collections.Counter(layers)
    total = sum(
        count * sent(collectives(step.layer(layers.index(layer)).lower())) for layer, count in counts.items()
    )
    return (
        total
        + sum(sent(collectives(part().lower())) for part in (step.embedding, step.final_norm, step.head))
    ) / tokens


def table():
    for mesh in ("sp=8", "tp=8", "tp=8,attn_tp=2", "dp=2,sp=2,tp=2", "dp=8", "pp=8"):
        yield f"| `{mesh}` | " + " | ".join(f"{bytes_per_token(mesh, n) / 1e6:.2f}" for n in (2048, 1)) + " |"


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 8)
    print(*table(), sep="\n")
