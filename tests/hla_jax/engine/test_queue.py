"""The scheduler's work for a request does not grow with the number of those that wait."""

import sys
from types import SimpleNamespace

import pytest

from hla_jax.cache.size import CacheSize
from hla_jax.engine import step_loop
from hla_jax.engine.options import SchedulingParams
from hla_jax.engine.requests import Prefill
from hla_jax.engine.scheduler import Scheduler
from hla_jax.prompts.inputs import Tokens

from support.checkpoints import load_small, random_ids


def python_lines(work):
    """Counts the lines of the library that `work` runs."""
    count, earlier = 0, sys.gettrace()

    def on_line(*_):
        nonlocal count
        count += 1
        return on_line

    sys.settrace(lambda frame, *_: on_line if "hla_jax" in frame.f_globals.get("__name__", "") else None)
    try:
        work()
    finally:
        sys.settrace(earlier)
    return count


@pytest.fixture
def hollow(demo_folder, monkeypatch):
    """An engine whose steps do all their bookkeeping, and run no layers."""
    llm = load_small(demo_folder, step_tokens=512, page_size=256, device_tokens=2048)
    core = llm.engine._core

    def finish(chunks, sampling):
        for chunk in chunks:
            chunk.request.done = chunk.stop == len(chunk.request.tokens)
            core._scheduler.publish(chunk)
            core.updated.add([chunk.request])

    monkeypatch.setattr(core.runner, "execute", lambda *_, **__: iter([True]))
    monkeypatch.setattr(step_loop, "start_sampling", lambda *_: SimpleNamespace(next_ids=None))
    monkeypatch.setattr(core._loop, "_finish", finish)
    monkeypatch.setattr(core, "notice_new_weights", lambda: None)
    return llm


@pytest.mark.parametrize(("tokens", "timeout"), [pytest.param(900, None, marks=pytest.mark.slow), (2, 1000)])
@pytest.mark.parametrize("one_by_one", [False, True])
def test_the_work_for_a_prompt_is_the_same_in_a_longer_queue(hollow, tokens, timeout, one_by_one):
    engine = hollow.engine

    def lines_for_each(count):
        requests = [Prefill(Tokens([count + seed] * tokens)) for seed in range(count)]
        for request in requests:
            request.scheduling = SchedulingParams(timeout=timeout)

        def by_events():
            for request in requests:
                engine.submit_requests([request])
            while engine.busy:
                engine.step()

        lines = python_lines(by_events if one_by_one else lambda: engine.run(requests))
        assert all(each.done and not each.error for each in requests)
        return lines / count

    assert lines_for_each(400) < 1.2 * lines_for_each(100)


def test_a_short_request_passes_any_number_of_long_ones_that_wait():
    scheduler = Scheduler(CacheSize(4, 32, 16, "float32"), 16, max_snapshots=None)
    longs = [Prefill(Tokens(random_ids(seed, 250))) for seed in range(200)]
    scheduler.submit([*longs[:100], within := Prefill(Tokens([1])), *longs[100:]], 0)
    scheduler.schedule()
    scheduler.submit([later := Prefill(Tokens([2]))], 0)
    scheduler.schedule()
    assert [each.request for each in scheduler.running] == [longs[0], within, later]


def test_a_question_deep_in_the_queue_starts_once_its_document_is_cached():
    scheduler = Scheduler(CacheSize(4, 32, 16, "float32"), 512, max_snapshots=None)
    longs = [Prefill(Tokens(random_ids(seed, 250))) for seed in range(200)]
    question = Prefill(Tokens([*longs[0].tokens, 1]))
    scheduler.submit([*longs[:100], question, *longs[100:]], 0)
    for _ in range(15):
        for chunk in scheduler.schedule():
            scheduler.publish(chunk)
    assert [each.request for each in scheduler.running] == [longs[0], question]
