"""Counts what the host asks of the devices: executions, uploads and fetches."""

import contextlib
import dataclasses
from unittest import mock

import jax
import numpy as np
from jax._src import array, pjit
from jax._src.interpreters import pxla

from hla_jax.engine.abstract_step import _ints
from hla_jax.engine.runner import decode_grouping
from hla_jax.layers.executor import Flattener
from hla_jax.layers.layer_runs import cut_into_runs, jitted_run
from hla_jax.layers.programs import LayersProgram


@dataclasses.dataclass
class HostWork:
    events: list = dataclasses.field(default_factory=list)
    """Pairs of a kind and, for an execution, the program's name and the ids of its devices."""

    def count(self, kind):
        return sum(each == kind for each, _ in self.events)

    def executions_on(self, devices):
        ids = {device.id for device in np.ravel(devices)}
        return [what[0] for kind, what in self.events if kind == "execution" and ids & what[1]]


@contextlib.contextmanager
def counting_host_work():
    """JAX's quick way to call a program is closed meanwhile, so every execution passes through Python."""
    work, fetched = HostWork(), {}

    def noting(owner, name, note):
        function = getattr(owner, name)

        def noted(*arguments, **options):
            note(*arguments)
            return function(*arguments, **options)

        return mock.patch.object(owner, name, noted)

    def execution(program, *_):
        work.events.append(("execution", (program.name, {device.id for device in program._local_devices})))

    def upload(value, *_):
        on_host = [leaf for leaf in jax.tree.leaves(value) if not isinstance(leaf, jax.Array)]
        work.events.extend([("upload", None)] * len(on_host))

    def fetch(value=None, *_):
        if isinstance(value, array.ArrayImpl) and id(value) not in fetched:
            fetched[id(value)] = value
            work.events.append(("fetch", None))

    value = array.ArrayImpl._value
    patches = [
        mock.patch.object(pjit, "_get_fastpath_data", lambda *_, **__: None),
        noting(pxla.ExecuteReplicated, "__call__", execution),
        noting(jax, "device_put", upload),
        noting(jax, "make_array_from_callback", lambda *_: upload(0)),
        noting(jax, "block_until_ready", lambda *_: work.events.append(("fetch", None))),
        noting(np, "asarray", fetch),  # on a CPU these two read the buffer without asking the array
        noting(np, "array", fetch),
        mock.patch.object(array.ArrayImpl, "_value", property(lambda x: (fetch(x), value.fget(x))[1])),
    ]
    with contextlib.ExitStack() as stack:
        for patch in patches:
            stack.enter_context(patch)
        for cache in (pjit._cpp_pjit_cache_fun_only, pjit._cpp_pjit_cache_explicit_attributes):
            cache.clear()
        yield work


def traced_runs(step, stage):
    """Returns the layers and the program of each dispatch between the ends of a decode step's stage."""
    model, context = step.model, step.stages[stage]
    own, flat = model.layers_of_stage(stage), list(map(Flattener.of, model.layers))
    arguments, runs = (step.carry(context), step.sequences(context), _ints(context)), []
    for run in cut_into_runs([flat[at].structure for at in own], decode_grouping(model).most_runs):
        layers = own[run.start : run.stop]
        program = jitted_run(LayersProgram(context, tuple(flat[at].structure for at in layers)))
        weights = [flat[at].leaves(model.layers[at]) for at in layers]
        runs.append((layers, program.trace(weights, [step.caches[at] for at in layers], *arguments)))
    return runs
