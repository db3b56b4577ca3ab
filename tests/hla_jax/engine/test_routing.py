"""Where the scheduler places requests among data-parallel ranks. No model runs."""

import random

import pytest

from hla_jax.cache.size import CacheSize
from hla_jax.engine.requests import Prefill
from hla_jax.engine.scheduler import Scheduler
from hla_jax.prompts.inputs import Tokens

from support.checkpoints import random_ids

PAGE = 4


def scheduler_of(ranks, slots=2, pages=32, step_tokens=64):
    return Scheduler(CacheSize(slots, pages, PAGE, "float32"), step_tokens, max_snapshots=None, ranks=ranks)


def submit(scheduler, *prompts):
    scheduler.submit(requests := [Prefill(Tokens(prompt)) for prompt in prompts], 0)
    return requests


def step(scheduler, finish=True):
    """Returns the rank of each request that the step computes."""
    chunks = scheduler.schedule()
    for chunk in chunks:
        chunk.request.done = finish and chunk.stop == len(chunk.request.tokens)
        scheduler.publish(chunk)
    return {chunk.request: chunk.rank for chunk in chunks}


def test_unrelated_prompts_are_spread_and_each_rank_fills_its_own_step():
    scheduler = scheduler_of(4)
    requests = submit(scheduler, *(random_ids(seed, 32) for seed in range(8)))
    placed = step(scheduler)
    assert [placed[each] for each in requests] == [0, 1, 2, 3] * 2
    assert all(each.done for each in requests)


def test_a_prompt_follows_its_cached_prefix_to_a_busier_rank_but_not_for_a_short_one():
    scheduler, document = scheduler_of(2, slots=4), random_ids(1, 41)
    submit(scheduler, random_ids(0, 41), document)
    step(scheduler)
    scheduler.retire()
    requests = submit(scheduler, [*document, 1], [*document, 2], document[:PAGE] + random_ids(2, 20))
    placed = step(scheduler)
    assert [(placed[each], each.cached_tokens) for each in requests] == [(1, 40), (1, 40), (0, 0)]


def test_samples_of_one_prompt_share_a_rank_until_it_is_full():
    scheduler = scheduler_of(3)
    requests, placed = submit(scheduler, *[random_ids(0, 41)] * 4), {}
    for _ in range(2):
        placed |= step(scheduler, finish=False)
    assert [(placed[each], each.cached_tokens) for each in requests] == [(0, 0), (0, 40), (1, 0), (1, 40)]


def test_a_rank_that_falls_idle_takes_over_a_waiting_request_unless_its_session_is_elsewhere():
    scheduler = scheduler_of(2, slots=1)
    first, second = submit(scheduler, [1], [2])
    assert step(scheduler, finish=False) == {first: 0, second: 1}
    bound = Prefill(Tokens([3] * 9))
    bound.start_cache = scheduler.allocate_session(8)
    scheduler.submit([bound], 0)
    others = submit(scheduler, [4], [5], [6])
    assert [each.request for each in scheduler.ranks[0].waiting] == [bound, others[2]]
    second.done = True
    assert [step(scheduler) for _ in range(4)] == [*({each: 1} for each in others), {}]
    first.done = True
    assert step(scheduler) == {bound: 0} and bound.cached_tokens == 8


@pytest.mark.parametrize("seed", range(3))
def test_every_request_finishes_on_one_rank_and_no_page_is_lost(seed):
    rng, scheduler, requests = random.Random(seed), scheduler_of(3, pages=16, step_tokens=8), []
    documents, ranks = [random_ids(n, 56) for n in range(3)], {}
    for turn in range(1000):
        if turn < 150 and rng.random() < 0.7:
            requests += submit(scheduler, [*rng.choice(documents)[: rng.randrange(56)], rng.randrange(9)])
        if turn == 70:
            scheduler.restart()
            ranks.clear()
        if requests and rng.random() < 0.05:
            rng.choice(requests).abort()
        for request, rank in step(scheduler).items():
            assert ranks.setdefault(request, rank) == rank
    assert all(each.done for each in requests) and set(ranks.values()) == {0, 1, 2}
    assert all(rank.block_manager.free_pages == 16 and rank.prefix_hits for rank in scheduler.ranks)
