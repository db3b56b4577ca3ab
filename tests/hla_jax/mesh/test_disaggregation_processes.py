"""Prefill and decode on separate meshes, across two processes of two devices each."""

import pytest

from support.process import report_of, two_processes

GOLDEN = """
import contextlib, os, sys
import hla_jax
from jax.sharding import Mesh
from hla_jax.engine import handover
from sharding import host_channel, jax_internals
from support.caching import REPLY
from support.disaggregation import check_golden, check_reply

sys.excepthook = lambda *error: (sys.__excepthook__(*error), os._exit(1))  # and not at JAX's last barrier
host_channel._PART_BYTES = 1024  # a row of logits, so that messages end in an empty part or a short one
llm, ids, logits = check_golden({family!r}, {meshes}, {folder!r})
cores = llm.engine._core.decode, llm.engine._core.prefill
own_devices = [len(core.runner.model.mesh.whole.local_devices) for core in cores]

@contextlib.contextmanager
def failing_once(point, process):
    work, failures = getattr(handover.Endpoint, point), [OSError("broken")] * (number == process)

    def failing(*arguments):
        if failures:
            raise failures.pop()
        return work(*arguments)

    setattr(handover.Endpoint, point, failing)
    yield
    setattr(handover.Endpoint, point, work)

for point, process in {failures}:
    with failing_once(point, process):
        check_reply(llm.generate(ids, **REPLY), logits)

# Beside a request that decodes, the processes must agree on when a prefill step has ended, and on the time.
llm.clear_prefixes()
endless = llm.engine.submit(ids[:5], max_new_tokens=400, ignore_eos=True, temperature=5.0)
late = llm.engine.submit(ids[::-1], timeout=1e-3)
check_reply(llm.generate(ids, timeout=1000, **REPLY), logits)
events = {{event.request_id: event for event in llm.engine.step()}}
llm.engine.abort(endless)
assert isinstance(events[late].error, hla_jax.DeadlineError) and len(events[endless].tokens) > 5

llm.model.embedding.set_value(llm.model.embedding.get_value() * 0)
assert (llm.logits(ids[:3]) == llm.logits(ids[3:6])).all()
stats = llm.stats
facts = dict(sampled=events[endless].tokens, failed=stats.failed_handovers, held=stats.held_pages)
assert not jax_internals.coordinator_client().key_value_dir_get_bytes(f"sharding/{{1 - number}}/{{number}}")
report(own_devices=own_devices, **facts)
"""
SPANNING = "Mesh(jax.devices()[::2], ('dp',)), Mesh(jax.devices()[1::2], ('sp',))"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "meshes", "failures", "own_devices"),
    [
        ("kimi-k3.1", "'dp=2', 'tp=2'", [("read", 1), ("laid_out", 0), ("write", 0)], [[2, 0], [0, 2]]),
        ("glm", SPANNING, [("laid_out", 1), ("write", 1)], [[1, 1], [1, 1]]),
    ],
    ids=["a mesh in each", "both meshes in both"],
)
def test_golden_outputs_and_failures_in_one_process(tmp_path, family, meshes, failures, own_devices):
    program = GOLDEN.format(family=family, meshes=meshes, folder=str(tmp_path), failures=failures)
    with two_processes(program) as processes:
        first, second = map(report_of, processes)
    assert [first.pop("own_devices"), second.pop("own_devices")] == own_devices
    assert first == second and (first["failed"], first["held"]) == (len(failures), 0)
