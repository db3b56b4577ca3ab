"""Priorities, deadlines, the queue's bound, slices and long requests' share. None changes a result."""

import itertools
from types import SimpleNamespace

import pytest

import hla_jax
from hla_jax.engine import fairness, step_loop
from hla_jax.engine.pacing import MIN_SLICE, Pacer
from hla_jax.engine.requests import Request
from hla_jax.engine.sequence import ScheduledSequence
from hla_jax.prompts.inputs import Tokens

from support.caching import REPLY, assert_as_cold, noise_image
from support.checkpoints import load_small, random_ids


@pytest.fixture(scope="module")
def cold(demo_folder):
    return load_small(demo_folder, prefix_cache=False)


@pytest.fixture
def paced(demo_folder, monkeypatch):
    """Loads a model whose steps take a second a token. On a real clock, compiling would widen the slices."""

    def load(max_slowdown):
        llm = load_small(demo_folder, max_slowdown=max_slowdown)
        clock = SimpleNamespace(perf_counter=lambda: llm.engine._core._loop.tokens)
        monkeypatch.setattr(step_loop, "time", clock)
        return llm

    return load


def submitted(llm, prompt, images=(), **options):
    """As a call of its own."""
    (request,) = llm.engine.continuations(llm._read(prompt, images), REPLY | options)
    llm.engine._core.submit([request])
    return request


def running(llm):
    """The scheduler's record of each request that has a slot."""
    return {each.request: each for each in llm.engine._core._scheduler.running}


def order_of_ends(llm, requests):
    order = []
    while len(order) < len(requests):
        llm.engine._core.step()
        order += [nth for nth, each in enumerate(requests) if each.done and nth not in order]
    return order


def test_the_higher_priority_goes_first(demo_folder, cold):
    llm, prompts = load_small(demo_folder), [random_ids(seed, 9) for seed in range(6)]
    requests = [
        submitted(llm, p, priority=priority) for p, priority in zip(prompts, [-1, 0, 0, 0, 0, 1], strict=True)
    ]
    assert order_of_ends(llm, requests) == [1, 2, 3, 5, 0, 4]
    assert_as_cold([each.completion() for each in requests], prompts, cold)


def test_a_low_priority_ages_past_a_flood_of_higher_ones(demo_folder):
    llm = load_small(demo_folder)
    low = submitted(llm, [1], priority=-1, max_new_tokens=1)
    while not low.done:
        while llm.stats.waiting < 5:
            submitted(llm, [2])
        llm.engine._core.step()
        assert llm.stats.steps < 2 * fairness.AGEING_STEPS
    assert llm.stats.steps > fairness.AGEING_STEPS


def test_a_deadline_ends_running_and_waiting_requests_and_no_other(demo_folder, cold, monkeypatch):
    llm = load_small(demo_folder)
    monkeypatch.setattr(llm.engine._core.clock, "now", lambda: llm.engine._core._loop.steps)
    patient = submitted(llm, [1], timeout=100)
    with pytest.raises(hla_jax.DeadlineError, match="within its 3 s"):
        llm.generate([[2]] * 5, timeout=3, ignore_eos=True)
    assert (llm.stats.steps, llm.stats.running, llm.stats.waiting) == (4, 1, 0)
    order_of_ends(llm, [patient])
    assert_as_cold([patient.completion()], [[1]], cold)


def test_a_full_queue_refuses_a_new_call_until_there_is_room(demo_folder):
    llm = load_small(demo_folder, max_waiting=1)
    assert len(llm.generate([[1]] * 9, **REPLY)) == 9
    requests = [submitted(llm, [1]) for _ in range(5)]
    with pytest.raises(hla_jax.BusyError, match="5 requests"):
        llm.generate([1])
    requests[-1].done = True
    assert llm.generate([1], **REPLY).tokens == requests[0].completion().tokens


@pytest.mark.parametrize(("max_slowdown", "is_sliced"), [(1.0001, True), (None, False)])
def test_a_long_prompt_is_sliced_while_another_call_decodes(paced, cold, max_slowdown, is_sliced):
    llm, prompt = paced(max_slowdown), random_ids(0, 250)
    short, long, steps = submitted(llm, [1], max_new_tokens=200), submitted(llm, prompt), 0
    while not long.done:
        llm.engine._core.step()
        assert len(short.tokens) == 1 + (steps := steps + 1)
    assert (llm.stats.sliced_steps > 0, steps > 12) == (is_sliced, is_sliced)
    assert_as_cold([long.completion()], [prompt], cold)


def test_one_calls_batch_is_not_sliced(demo_folder):
    llm = load_small(demo_folder)
    llm.generate([[1], random_ids(0, 250)], **REPLY)
    assert llm.stats.mixed_steps > 0 == llm.stats.sliced_steps


def test_a_short_prompt_passes_a_long_one_that_has_begun(demo_folder):
    llm = load_small(demo_folder)
    long = submitted(llm, random_ids(0, 400))
    llm.engine._core.step()
    short = submitted(llm, random_ids(1, 12))
    llm.engine._core.step()
    assert (len(short.tokens), running(llm)[long].computed) == (13, 116)


def test_a_long_prompt_and_a_stream_of_shorter_ones_both_advance_in_slices(paced, cold):
    llm, prompt = paced(1.0001), random_ids(0, 200)
    submitted(llm, [1], max_new_tokens=120)
    long, shorts = submitted(llm, prompt, max_new_tokens=1), []
    while not long.done:
        if sum(not each.done for each in shorts) < 2:
            shorts.append(submitted(llm, random_ids(1 + len(shorts), 12), max_new_tokens=1))
        llm.engine._core.step()
    assert llm.stats.sliced_steps > 20 and llm.stats.steps < 2 * len(prompt) / MIN_SLICE
    assert sum(each.done for each in shorts) >= 3
    assert long.completion().tokens == cold.generate(prompt, max_new_tokens=1, ignore_eos=True).tokens


def test_an_image_is_encoded_a_part_at_a_time_between_steps_of_decoding(demo_folder, cold):
    llm, image = load_small(demo_folder), noise_image(0)
    short = submitted(llm, [1], max_new_tokens=200)
    llm.engine._core.step()
    looking, waits = submitted(llm, "a", [image]), 0
    while not looking.done:
        before = len(short.tokens)
        llm.engine._core.step()
        assert len(short.tokens) == before + 1
        waits += bool(llm.engine._core.runner.images._in_progress)
    assert waits == llm.model.config.vision.layers + 1
    assert (llm.stats.images_encoded, llm.stats.image_cache_hits) == (1, 0)
    assert_as_cold([looking.completion()], ["a"], cold, [[image]])


@pytest.mark.parametrize(("token_seconds", "expected"), [(0.001, 200), (0.02, 10), (1, MIN_SLICE)])
def test_the_slice_settles_where_a_step_takes_the_allowed_time(token_seconds, expected):
    pacer, request, sizes = Pacer(3, 2048, lambda *_: True), Request(Tokens([0] * 9999)), []
    sequence = ScheduledSequence(request, request.scheduling)
    for _ in range(40):
        slices = list(pacer.slices([sequence]))
        sizes.append(sum(count for _, count, _ in slices))
        pacer.learn({each: share for each, _, share in slices}, 0.1 + token_seconds * sizes[-1])
    assert sizes[:3] == [0] * 3 and max(len([*run]) for _, run in itertools.groupby(sizes, bool)) == 8
    assert max(sizes[-9:]) == pytest.approx(expected, abs=1)


def test_long_requests_leave_room_for_short_ones(demo_folder, cold):
    llm, prompts = load_small(demo_folder), [*(random_ids(seed, 250) for seed in range(3)), [1]]
    requests = [submitted(llm, prompt) for prompt in prompts]
    llm.engine._core.step()
    assert [each in running(llm) for each in requests] == [True, False, False, True]
    assert order_of_ends(llm, requests) == [3, 0, 1, 2]
    assert_as_cold([each.completion() for each in requests], prompts, cold)


def test_requests_that_have_grown_long_make_room(demo_folder, cold):
    llm, prompts = load_small(demo_folder), [random_ids(seed, 140) for seed in range(2)]
    longs = [submitted(llm, prompt, max_new_tokens=115) for prompt in prompts]
    while llm.stats.free_pages > 2:
        llm.engine._core.step()
    short = submitted(llm, random_ids(9, 60))
    assert order_of_ends(llm, [*longs, short])[0] == 2
    assert llm.stats.preemptions > 0
    expected = cold.generate(prompts, max_new_tokens=115, ignore_eos=True)
    assert [each.completion().tokens for each in longs] == [each.tokens for each in expected]


def test_questions_on_one_long_document_run_together(demo_folder):
    llm, document, most = load_small(demo_folder), random_ids(0, 320), 0
    requests = [submitted(llm, [*document, nth], max_new_tokens=20) for nth in range(4)]
    while not requests[-1].done:
        llm.engine._core.step()
        most = max(most, llm.stats.running)
    assert most == 4


@pytest.mark.parametrize("options", [{"priority": 101}, {"priority": 0.5}, {"timeout": 0}, {"timeout": "1"}])
def test_a_bad_option_is_named(demo, options):
    with pytest.raises(hla_jax.ConfigError, match=next(iter(options))):
        demo.generate("a", **options)


def test_a_higher_priority_takes_a_slot_and_one_call_does_not_take_all(demo_folder, cold):
    llm, prompts = load_small(demo_folder), [[nth] for nth in range(8)]
    llm.engine._core.submit(batch := llm.engine.continuations(llm._read(prompts, ()), REPLY))
    later = submitted(llm, [9])
    llm.engine._core.step()
    assert [each in running(llm) for each in (*batch[:4], later)] == [True, True, True, False, True]
    urgent = submitted(llm, [10], priority=1)
    llm.engine._core.step()
    assert (len(urgent.tokens), later in running(llm), llm.stats.preemptions) == (2, False, 1)
    order_of_ends(llm, requests := [*batch, later, urgent])
    assert_as_cold([each.completion() for each in requests], [*prompts, [9], [10]], cold)


def test_idle_sessions_give_way_to_short_requests(demo_folder, cold):
    llm = load_small(demo_folder)
    sessions = [llm.session().append(random_ids(seed, 240)) for seed in range(2)]
    requests = [submitted(llm, random_ids(seed, 20)) for seed in (5, 6)]
    llm.engine._core.step()
    assert (llm.stats.running, llm.stats.sessions_dropped) == (2, 1)
    order_of_ends(llm, requests)
    replies = [sessions[0].fork().generate(**REPLY) for _ in range(2)]
    assert replies[1].cached_tokens == 224
    assert_as_cold(replies, [random_ids(0, 240)] * 2, cold)


def test_cancelled_requests_do_not_pile_up_behind_one_that_waits(demo_folder):
    llm = load_small(demo_folder)
    submitted(llm, [1])
    for _ in range(5):
        submitted(llm, [1]).done = True
    submitted(llm, [1], max_new_tokens=0)
    assert len(llm.engine._core._scheduler.ranks[0].waiting) == 1
