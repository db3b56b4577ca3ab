"""What a decode step on a mesh asks of the host, counted in a running engine, and that replies stay right."""

import shutil

import jax
import pytest

from hla_jax.checkpoint.synthetic import write_random
from hla_jax.engine.compile_count import CompilationCounter
from hla_jax.families.presets import tiny_config

from support.checkpoints import changed, load_small, random_ids, within
from support.dispatches import counting_host_work, traced_runs
from support.equations import Equations, log_softmax
from support.meshes import needs_devices
from support.operators import needs_native
from support.process import report_of, two_processes
from support.programs import described, step_of
from support.traffic import K31

pytestmark = needs_devices
SETTINGS = {"step_tokens": 4, "page_size": 4, "max_sequences": 8, "async_scheduling": True}
PROMPTS = [random_ids(seed, 2) for seed in range(4)]
GREEDY = {"ignore_eos": True, "logprobs": True}


def tiny(folder, layers):
    return write_random(folder, changed(tiny_config(layers), {"text_config.dsa_config.index_topk": 6}))


@pytest.fixture(scope="module")
def two_layers(tmp_path_factory, demo_folder):
    folder = tiny(tmp_path_factory.mktemp("two"), 2)
    for path in demo_folder.glob("t*oken*"):
        shutil.copy(path, folder)
    return folder


def finished(engine, ids):
    done = {}
    while engine.busy:
        done |= {event.request_id: event.completion for event in engine.step()}
    return [done[each] for each in ids]


@pytest.mark.parametrize(
    ("layers", "mesh"),
    [
        (9, "dp=2"),
        pytest.param(93, "dp=2", marks=pytest.mark.slow),
        pytest.param(16, "pp=2,dp=2", marks=pytest.mark.slow),
    ],
)
def test_a_decode_step_is_8_dispatches_a_stage_and_one_fetch(tmp_path, layers, mesh):
    llm = load_small(folder := tiny(tmp_path, layers), mesh=mesh, prefix_cache=False, **SETTINGS)
    engine, stages = llm.engine, llm.model.mesh.stages
    options = [{"presence_penalty": 1.0} if len(stages) > 1 else {}, {}, {}, {}]
    ids = [
        engine.submit(prompt, max_new_tokens=12, **GREEDY, **own)
        for prompt, own in zip(PROMPTS, options, strict=True)
    ]
    for _ in range(4 * len(stages)):
        engine.step()
    with counting_host_work() as work:
        for _ in range(5):  # so one starts a page
            work.events.clear()
            assert engine.step()
            assert all(3 <= len(work.executions_on(stage.devices)) <= 8 for stage in stages)
            assert work.count("fetch") == 1 and work.events[-1][0] == "fetch", "the next step came first"
            assert work.count("upload") == 2 + 4 * (len(stages) - 1), "so the ids stayed on the devices"
    completion = finished(engine, ids)[-1]
    expected = log_softmax(Equations(folder)(PROMPTS[-1] + completion.tokens[:-1])["logits"][1:])
    assert completion.tokens == expected.argmax(axis=1).tolist()
    within(completion.logprobs, expected.max(axis=1))


@pytest.mark.slow
@needs_native
def test_at_the_flagships_size_six_runs_leave_the_cache_in_place():
    """With the two ends, whose executions the test above counts, that makes 8."""
    step = step_of(described(K31, "native", mesh="dp=2,tp=4"), tokens=4, sequences=4)
    runs = traced_runs(step, 0)
    assert len(runs) <= 6 and [layer for layers, _ in runs for layer in layers] == list(range(93))
    distinct = {id(traced.jaxpr): (layers, traced) for layers, traced in runs}
    assert sum(len(layers) for layers, _ in distinct.values()) == 33
    layers, traced = min(distinct.values(), key=lambda each: abs(len(each[0]) - 9))
    memory = traced.lower().compile().memory_analysis()
    cache = sum(x.size * x.dtype.itemsize for at in layers for x in jax.tree.leaves(step.caches[at])) // 8
    assert memory.alias_size_in_bytes >= cache > 10 * memory.temp_size_in_bytes


@pytest.mark.slow
@pytest.mark.parametrize("mesh", ["dp=2,tp=2", "pp=2,dp=2"])
def test_every_way_to_sample_gives_one_devices_tokens_and_compiles_nothing(two_layers, mesh):
    drawn = {"temperature": 1.0, "max_new_tokens": 14, "logprobs": 3, "ignore_eos": True}
    options = [
        drawn | {"seed": 1, "top_k": 9},
        drawn | {"seed": 2, "top_p": 0.8, "max_new_tokens": 21},
        drawn | {"seed": 3, "repetition_penalty": 1.5, "presence_penalty": 1.0, "max_new_tokens": 17},
        drawn | {"seed": 4, "regex": "[a-f]{4}"},
        drawn | {"temperature": 0.0},
        drawn | {"seed": 5, "min_p": 0.1, "frequency_penalty": 0.7, "logit_bias": {7: 5.0}},
    ]
    prompts, settings = [random_ids(n, n) for n in (3, 9, 1, 6, 2, 5)], SETTINGS | {"max_sequences": 4}

    def replies(llm):
        ids = [llm.engine.submit(prompt, **own) for prompt, own in zip(prompts, options, strict=True)]
        first = finished(llm.engine, ids)
        return [*first, llm.generate(prompts[1] + first[1].tokens, **options[0])]

    expected = replies(load_small(two_layers, **settings | {"async_scheduling": False}))
    llm, counter = load_small(two_layers, mesh=mesh, **settings), CompilationCounter()
    llm.engine._core.warm_up(max_patches=1)
    warmed, found = counter.count, replies(llm)
    assert counter.count == warmed and llm.stats.held_pages == 0
    assert found[-1].cached_tokens >= 24, "from a snapshot that a step took while it ran ahead"
    for ours, theirs in zip(found, expected, strict=True):
        assert ours.tokens == theirs.tokens
        assert list(map(list, ours.top_logprobs)) == list(map(list, theirs.top_logprobs))
        within(ours.logprobs, theirs.logprobs)


TWO_CALLERS = """
import time, types
import hla_jax
from hla_jax.engine import clock
from sharding import host_channel
from support.checkpoints import load_small
from support.dispatches import counting_host_work

llm = load_small({folder!r}, mesh={mesh!r}, prefix_cache=False, **{settings})
engine, events, counts, asked = llm.engine, [], set(), []
options = dict(max_new_tokens=30, ignore_eos=True)
ids = [engine.submit(each, timeout=1000 * n, **options) for n, each in enumerate({prompts}, 1)]
ids.insert(2, engine.submit([5], logit_bias={{9: 100}}, **options))
for _ in range(12):
    events += engine.step()
all_gather = host_channel.all_gather
host_channel.all_gather = lambda data: (asked.append(data), all_gather(data))[1]
with counting_host_work() as work:
    for _ in range(6):
        work.events.clear()
        events += engine.step()
        counts.add((len(work.executions_on(jax.local_devices())), work.count("fetch"), work.events[-1][0]))
asked_while_decoding = len(asked)
clock.time = types.SimpleNamespace(monotonic=lambda: time.monotonic() + 1500 + 1000 * number)
while engine.busy:
    events += engine.step()
report(
    counts=list(counts),
    asked=asked_while_decoding,
    late=[ids.index(each.request_id) for each in events if isinstance(each.error, hla_jax.DeadlineError)],
    tokens=[[token for each in events if each.request_id == own for token in each.tokens] for own in ids],
)
"""


@pytest.mark.slow
@pytest.mark.parametrize(("mesh", "dispatches"), [("dp=2", 2 + 2), ("pp=2", 1 + 4)])
def test_two_processes_wait_once_a_step_and_agree_on_deadlines(two_layers, mesh, dispatches):
    """The dispatches are a stage's layers, and those that `decode_grouping` leaves room for."""
    program = TWO_CALLERS.format(folder=str(two_layers), mesh=mesh, settings=SETTINGS, prompts=PROMPTS)
    with two_processes(program, devices=1) as processes:
        first, second = map(report_of, processes)
        assert [process.wait(60) for process in processes] == [0, 0]
    assert first == second and first["counts"] == [[dispatches, 1, "fetch"]] and first["asked"] == 0
    assert first["late"] == ([0] if mesh == "dp=2" else [0, 1]), "by the slowest clock of the last stage"
    assert first["tokens"][2] == [9] * 30
    logits = Equations(two_layers)(PROMPTS[-1] + first["tokens"][-1][:-1])["logits"]
    assert first["tokens"][-1] == logits[1:].argmax(axis=1).tolist() and len(first["tokens"][-1]) == 30
