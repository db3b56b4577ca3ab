"""The subprocess that compiles a model's steps for absent chips. `compiled` starts it."""

import functools
import json
import math
import re
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from jax.stages import Traced

from hla_jax.cache.pools import shard_bytes
from hla_jax.checkpoint.declaration import Declaration
from hla_jax.engine.abstract_step import AbstractStep
from hla_jax.engine.buckets import HEAD_ROWS
from hla_jax.engine.options import EngineConfig
from hla_jax.layers.cost import StepShape
from hla_jax.planning.chips import Chip
from hla_jax.planning.compiled import CompiledStep
from hla_jax.planning.inventory import Inventory, shard_abstract_model
from hla_jax.planning.topologies import topology_devices
from hla_jax.planning.workload import Workload
from sharding.degrees import Degrees
from sharding.mesh import DeviceMesh

_COLLECTIVE = re.compile(
    r" = (.*?) (all-reduce|all-gather|reduce-scatter|(?:ragged-)?all-to-all|collective-permute)(?:-start)?\("
)


class _Program(NamedTuple):
    trace: Callable[[], Traced]
    transient: int  # bytes of the arguments that are neither weights nor cache
    runs: list[int]  # how often it runs on each pipeline stage
    shared: int = 0  # bytes of the weights that another program has too


def compile_step(inventory: Inventory, chip: Chip, work: Workload, shape: StepShape) -> CompiledStep:
    """Compiles a step. Equal layers share a program, compiled for the first stage that has one."""
    start, degrees = time.perf_counter(), shape.degrees
    page = inventory.model.page_tokens(inventory.engine.page_size)
    size = inventory.cache_size(work.slots(degrees), work.pages(degrees, page), page)
    longest = inventory.config.max_positions
    step = AbstractStep(inventory.model, size, shape.tokens, shape.sequences, longest, shape.split)
    programs = list(_programs(inventory, step, shape))
    resident = np.full(degrees.pp, inventory.share("vision", degrees).bytes)
    working = np.zeros(degrees.pp, int)
    counts, largest = Counter[str](), Counter[str]()
    for program in programs:
        compiled, runs = program.trace().lower().compile(), np.array(program.runs)
        memory: Any = compiled.memory_analysis()
        resident += runs * max(0, memory.argument_size_in_bytes - program.transient - program.shared)
        results = memory.output_size_in_bytes - memory.alias_size_in_bytes
        working = np.maximum(working, (runs > 0) * (program.transient + results + memory.temp_size_in_bytes))
        for types, kind in _COLLECTIVE.findall(compiled.as_text() or ""):
            counts[kind] += int(runs.sum())
            largest[kind] = max(largest[kind], *_sizes(types))
    fullest = np.argmax(resident + working)
    collectives = {kind: {"count": counts[kind], "largest_bytes": largest[kind]} for kind in sorted(counts)}
    resident_bytes, working_bytes = (int(each[fullest]) * chip.devices for each in (resident, working))
    seconds = time.perf_counter() - start
    return CompiledStep(shape.tokens, resident_bytes, working_bytes, collectives, len(programs), seconds)


def _programs(inventory: Inventory, step: AbstractStep, shape: StepShape) -> Iterator[_Program]:
    first_stage, stages, model = step.stages[0], range(shape.degrees.pp), inventory.model
    metadata, carry = shard_bytes(step.sequences(first_stage)), shard_bytes(step.carry(first_stage))
    first, last = ([int(stage == end) for stage in stages] for end in (stages[0], stages[-1]))
    yield _Program(step.embedding, metadata, first)
    runs = Counter(zip(inventory.kind_of, model.stages, strict=True))
    for index in dict.fromkeys(inventory.kind_of):
        trace = functools.partial(step.layer, index)
        yield _Program(trace, metadata + carry, [runs[index, stage] for stage in stages])
    yield _Program(step.final_norm, metadata + carry, last)
    hidden = shape.tokens * model.config.width * np.dtype(inventory.pool).itemsize
    shares_embedding = model.config.tied_head and len(stages) == 1
    rows = next(rows for rows in HEAD_ROWS if rows >= min(shape.degrees.dp * shape.sequences, HEAD_ROWS[-1]))
    shared = shares_embedding * inventory.share("embedding", shape.degrees).bytes
    yield _Program(functools.partial(step.head, rows), hidden, last, shared)


def _sizes(types: str) -> list[int]:
    arrays = re.findall(r"(?:pred|[a-z]+(\d+)\w*)\[([\d,]*)\]", types)
    return [int(bits or 8) * math.prod(map(int, filter(None, dims.split(",")))) // 8 for bits, dims in arrays]


def main() -> None:
    declared, chip, prefill, decode, dtype, engine, work = json.load(sys.stdin)
    chip, work, release = Chip(**chip), Workload(**work), Declaration(*declared).release()

    @functools.cache
    def on_mesh(degrees: Degrees) -> Inventory:
        inventory = Inventory(release, chip.backend, dtype, EngineConfig(**engine))
        shard_abstract_model(inventory.model, DeviceMesh.of(degrees, topology_devices(chip, degrees.devices)))
        return inventory

    def compiled(mesh: str, shape_of: Callable[[Degrees, str], StepShape]) -> CompiledStep:
        inventory = on_mesh(degrees := Degrees.parse(mesh))
        return compile_step(inventory, chip, work, shape_of(degrees, inventory.page_axis(degrees)))

    steps = compiled(prefill, work.prefill), compiled(decode, work.decode)
    kind = topology_devices(chip, Degrees.parse(decode).devices)[0].device_kind
    print(json.dumps([kind, *map(vars, steps)]))


if __name__ == "__main__":
    try:
        main()
    except Exception as error:  # report any compiler error, without our traceback
        sys.exit(f"{type(error).__name__}: {str(error)[:1900]}")
