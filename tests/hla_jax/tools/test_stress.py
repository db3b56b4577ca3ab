"""`hla stress` notices each thing that it says it checks."""

import asyncio
import itertools
import json
import random
from collections import Counter

import jsonschema
import pytest

from hla_jax.engine.requests import Generation
from hla_jax.engine.sampling import SamplingMetadata
from hla_jax.tools.stress import load, stalls
from hla_jax.tools.stress.cases import Case
from hla_jax.tools.stress.local import require_local
from hla_jax.tools.stress.schemas import random_shape
from hla_jax.tools.stress.verdict import Objectives, judge

from support.checkpoints import load_small
from support.serving import serving

MEMORY = "process_resident_memory_bytes"


def record_with(outcomes=None, timing=(0.5, [0.05]), last=None, late_memory=100, kept=0):
    samples = [(at, Counter({MEMORY: late_memory if at > 2 else 100})) for at in (0.5, 1.5, 2.5, 3.5, 4.5)]
    samples[-1][1].update(last or {})
    timings = [load.Timing("image", 1, *timing)] if timing else []
    outcomes = Counter({"right": 5, "left": 1, "429": 2} | (outcomes or {}))
    return load.Record(
        load.Load(1, 4, 1, 64, 0, 0), outcomes, timings, samples, Counter(dropped=3, kept=kept)
    )


@pytest.mark.parametrize(
    ("changes", "missed"),
    [
        ({}, []),
        ({"outcomes": {"503": 1}}, ["Errors"]),
        ({"outcomes": {"hung": 1}}, ["Errors"]),
        ({"outcomes": {"wrong": 1}}, ["Answers"]),
        ({"outcomes": {"invalid": 1}}, ["Replies"]),
        ({"kept": 1}, ["Stalled"]),
        ({"timing": (2, [0.05])}, ["First"]),
        ({"timing": (0.5, [0.2])}, ["Next"]),
        ({"timing": None}, ["Answers", "First", "Next"]),
        ({"last": {"hla_held_pages": 1}}, ["Pages"]),
        ({"last": {"hla_compilations": 1}}, ["Compilations"]),
        ({"late_memory": 106}, ["Memory's"]),
    ],
    ids=str,
)
def test_each_objective_can_be_missed(changes, missed):
    verdict = judge(record_with(**changes), Objectives(1, 0.1))
    assert [check.objective.split()[0].strip(",") for check in verdict.checks if not check.met] == missed
    assert (verdict.passed, str(verdict).count("MISSED")) == (not missed, len(missed))


def test_answers_that_differ_from_their_solo_runs_are_found(demo_folder, monkeypatch):
    tokens = itertools.count(97)
    monkeypatch.setattr(
        Generation, "sampling_metadata", lambda *_: SamplingMetadata(forced=97 + next(tokens) % 23)
    )
    with serving(load_small(demo_folder, device_tokens=2048)) as served:
        record = asyncio.run(
            load.run_load(served.url, None, load.Load(1, 0.01, 1, 64, 0, 0), lambda text: None)
        )
    assert record.outcomes.keys() == {"wrong"}


def test_a_schemas_check_agrees_with_jsonschema():
    rng, verdicts = random.Random(0), Counter()
    for shape in (random_shape(rng) for _ in range(30)):
        good = {name: rng.choice(values) for name, values in shape.values.items()}
        changed = [good | {name: value} for name in good for value in (0, True, "key", [], ["key"])]
        for value in (good, {}, [], good | {"more": 1}, *changed):
            is_valid = jsonschema.Draft202012Validator(shape.schema).is_valid(value)
            assert shape.matches(json.dumps(value)) == is_valid
            verdicts[is_valid] += 1
        assert not shape.matches(json.dumps(good)[:-1])
    assert min(verdicts[True], verdicts[False]) > 30


@pytest.mark.parametrize(("stall_seconds", "patience", "outcome"), [(0.2, 60, "dropped"), (600, 0.3, "kept")])
def test_stalled_connections_are_counted_as_dropped_or_kept(
    demo, monkeypatch, stall_seconds, patience, outcome
):
    monkeypatch.setattr(load, "STALL_SECONDS", patience)
    monkeypatch.setattr(stalls, "_WORDY", {"prompt": "\1" * 500, "n": 128, "echo": True, "max_tokens": 0})
    monkeypatch.setattr(load, "make_cases", lambda *_: [Case("none", lambda *_: asyncio.sleep(0.01))])
    with serving(demo, stall_seconds=stall_seconds) as served:
        plan = load.Load(1, 0.2, 1, 64, 0, 0, stalled_readers=1, silent_connections=2)
        record = asyncio.run(load.run_load(served.url, None, plan, lambda text: None))
    assert record.stalls == {outcome: 3}


@pytest.mark.parametrize(
    "url", ["http://192.0.2.1:8000", "example.invalid", "http://127.0.0.1@example.invalid", "http://["]
)
def test_only_loopback_is_taken(url):
    with pytest.raises(ValueError, match="loopback"):
        require_local(url)


def test_a_clients_base_url_is_taken():
    assert (
        require_local(" HTTP://LocalHost:8000/v1/ ")
        == require_local("127.0.0.1:8000")
        == "http://127.0.0.1:8000"
    )


@pytest.mark.parametrize(
    "options",
    [["--clients", "1025"], ["--seconds", "3601"], ["--disconnects", "2"], ["--token-seconds", "0"]],
)
def test_the_load_is_bounded(hla, options):
    assert options[0] in hla("stress", *options, status=2).err
