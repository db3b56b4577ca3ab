"""Models through the Ascend plugin, on emulated cards. Each generator runs in a process of its own."""

import functools
import itertools
import os
import tempfile
from pathlib import Path

import numpy as np
import pytest

import pallas_kernels as pk
from hla_jax.engine.speculation import backoff
from pallas_kernels.ascend import emulator

from support import npu
from support.block_drafts import DRAFTS
from support.checkpoints import TOLERANCE, golden, load_small
from support.family_cases import committed
from support.mtp import with_mtp
from support.npu import error_of
from support.speculation import Oracle, load_with

pytestmark = pytest.mark.slow
MODELS = {"kimi-k3.1": golden, "glm": lambda: committed("glm")}
CASES = [(model, mesh) for model in MODELS for mesh in (None, "dp=2,tp=2")]
EVERY_CASE = bool(os.environ.get("HLA_TEST_EVERY_NPU_CASE"))  # each takes minutes of Huawei's compiler


def counted(work):
    before = pk.ascend.counters()
    work()
    return {name: count - before[name] for name, count in pk.ascend.counters().items()}


def distance(actual, expected):
    return float(np.abs(actual - expected).max())


def run_a_model(model, mesh):
    pk.ascend.emulate(cards=4)
    folder, expected = MODELS[model]()
    ids = expected["input_ids"].tolist()
    # The prompt is five equal steps, so few sizes are compiled.
    step_tokens = len(ids) // 5
    load = functools.partial(load_small, folder, step_tokens=step_tokens, device_tokens=256)
    llm = load(mesh=mesh)
    yield "backends", sorted(set(llm.backends.values()))
    yield "logit error", distance(llm.logits(ids), expected["logits"])

    steps, events = [], []
    llm.engine.submit(ids, max_new_tokens=len(expected["greedy_logits"]), ignore_eos=True)
    while not (events and events[-1].finished):
        steps.append(counted(lambda: events.extend(llm.engine.step())))
    yield "tokens", [token for event in events for token in event.tokens]
    yield "steps", steps
    yield "calls", emulator.calls()
    if (model, mesh) == CASES[0]:
        yield from use_the_cache(llm, load(), ids, saved_tokens=4 * step_tokens)
        emulator.fail("HcclCommInitAll")
        yield "broken mesh", error_of(load, mesh="tp=2")


def use_the_cache(llm, other, ids, saved_tokens):
    options = {"max_new_tokens": 3, "ignore_eos": True}
    reply = llm.generate(ids, **options)
    yield "prefix", (reply.tokens, reply.cached_tokens)
    with tempfile.TemporaryDirectory() as saved:
        llm.session().append(ids[: saved_tokens + 1]).save(saved)  # its last token is not computed yet
        reply = other.resume(saved).generate(ids[saved_tokens + 1 :], **options)
    yield "session", (reply.tokens, reply.cached_tokens)


@pytest.mark.parametrize(("model", "mesh"), CASES if EVERY_CASE else CASES[:1])
def test_a_golden_model_is_right_and_stays_on_the_cards(model, mesh):
    npu.need_compiler()
    expected = MODELS[model]()[1]["greedy_logits"].argmax(axis=1).tolist()
    found = npu.call(run_a_model, model, mesh)
    assert found["backends"] == ["ascend"]
    assert found["tokens"] == expected
    assert found["logit error"] <= TOLERANCE
    for operator in ("kda_chunks", "kda_step", "scores", "top_k", "attention", "product", "sample"):
        assert any(operator in call for call in found["calls"]), found["calls"]
    assert ("HcclAllReduce" in found["calls"]) == bool(mesh)

    assert not any(step["host_segments"] for step in found["steps"])
    decode = found["steps"][-2]
    assert decode["launches"] > 0 and decode["allocations"] == 0
    assert decode["bytes_to_host"] + decode["bytes_to_device"] < 16_000

    if (model, mesh) == CASES[0]:  # in the same test, since CI may give another test to another process
        assert found["prefix"] == [expected[:3], 96]
        assert found["session"] == [expected[:3], 80]
        assert "cannot run on npu" in found["broken mesh"] and "HcclCommInitAll" in found["broken mesh"]


def speculate(kind):
    pk.ascend.emulate(cards=1)
    backoff.LEAST_CHANCE = 0
    with tempfile.TemporaryDirectory() as scratch:
        if kind == "mtp":
            folder, draft, expected = with_mtp("glm", Path(scratch)), "mtp", committed("glm")[1]
        else:
            (folder, expected), draft = golden(), Oracle() if kind == "oracle" else DRAFTS / kind
        ids, tokens = expected["input_ids"].tolist(), expected["greedy_logits"].argmax(axis=1).tolist()
        llm = load_with(folder, draft, 3, step_tokens=len(ids) // 5, max_sequences=1, device_tokens=256)
    if kind == "oracle":
        draft.texts, draft.right = [ids + tokens], itertools.cycle([2, 0, 3]).__next__
    made = []
    yield (
        "counters",
        counted(lambda: made.append(llm.generate(ids, max_new_tokens=len(tokens), ignore_eos=True))),
    )
    yield "is right", made[0].tokens == tokens
    yield "drafts", (llm.stats.drafted_tokens, llm.stats.accepted_tokens)


@pytest.mark.skipif(not EVERY_CASE, reason="needs HLA_TEST_EVERY_NPU_CASE")
@pytest.mark.parametrize("kind", ["oracle", "mtp", "dspark-window"])
def test_drafts_are_verified_and_committed_on_the_card(kind):
    npu.need_compiler()
    found = npu.call(speculate, kind)
    assert found["is right"]
    assert found["drafts"][0] > found["drafts"][1] >= (5 if kind == "oracle" else 0)
    assert found["counters"]["host_segments"] == 0


def read_images(backend):
    pk.ascend.emulate(cards=1)
    folder, expected = golden(part="image")
    llm = load_small(folder, backend, step_tokens=20, device_tokens=256)
    logits = llm.logits(expected["input_ids"], [expected["image_0"], expected["image_1"]])
    yield "logit error", distance(logits, expected["logits"])
    yield "counters", pk.ascend.counters()


@pytest.mark.parametrize("backend", ["xla", "ascend"] if EVERY_CASE else ["xla"])
def test_images_give_the_golden_logits(backend, tmp_path):
    golden()
    if backend == "ascend":
        npu.need_compiler()
    # Without Huawei's compiler, all arithmetic runs in host segments.
    hidden = {"XDG_DATA_HOME": tmp_path, "PATH": os.defpath} if backend == "xla" else {}
    found = npu.call(read_images, backend, **hidden)
    assert found["logit error"] <= TOLERANCE
    assert (found["counters"]["launches"] > 0) == (backend == "ascend")
