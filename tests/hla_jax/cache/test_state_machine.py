"""Seeded mixes of all that can happen to the cache."""

import gc
import random
from collections import Counter

import pytest

from support.caching import REPLY, assert_as_cold
from support.checkpoints import load_small, random_ids

DOCUMENTS = [random_ids(seed, 150) for seed in range(4)]


def can_go_on(tokens):
    """A cold run would refuse an image's placeholder, which random weights may generate."""
    return len(tokens) < 250 and max(tokens) < 256


class Machine:
    def __init__(self, llm, cold, seed, folder):
        self.llm, self.cold, self.rng, self.file = llm, cold, random.Random(seed), folder / "saved"
        self.sessions, self.open, self.done = [], [], Counter()

    def act(self):
        actions = [self.append] * 3 + [self.go_on, self.batch, self.start, self.step] * 2
        actions += [self.fork, self.fork, self.cancel, self.finish, self.resume, self.drop, self.evict]
        (action := self.rng.choice(actions))()
        self.done[action.__name__] += 1
        self.check_pages()

    def prompt(self):
        return self.rng.choice(DOCUMENTS)[: self.rng.randrange(150)] + self.piece()

    def piece(self):
        return [self.rng.randrange(256) for _ in range(self.rng.choice([1, 2, 7, 16, 30]))]

    def session(self):
        self.sessions = [each for each in self.sessions[-4:] if can_go_on(each.tokens)]
        if not self.sessions or self.rng.random() < 0.15:
            self.sessions.append(self.llm.session().append(self.prompt()))
        return self.rng.choice(self.sessions)

    def append(self):
        self.session().append(self.piece())

    def go_on(self):
        context = (session := self.session()).tokens
        assert_as_cold([session.generate(**REPLY)], [context], self.cold)

    def fork(self):
        fork = self.session().fork()
        self.sessions.append(fork)

    def drop(self):
        self.session().close()

    def resume(self):
        (session := self.session()).save(self.file)
        self.sessions.append(self.llm.resume(self.file))
        assert self.sessions[-1].tokens == session.tokens

    def batch(self):
        prompts = [self.prompt() for _ in range(self.rng.randint(1, 6))]
        assert_as_cold(self.llm.generate(prompts, **REPLY), prompts, self.cold)

    def evict(self):
        self.llm.generate(random_ids(self.rng.randrange(100, 10**6), self.rng.choice([200, 480])), **REPLY)

    def start(self):
        """A long reply, which other calls' steps also advance. Some start from a session's pages."""
        session = self.session() if self.rng.random() < 0.5 else None
        prompt = session.tokens if session else self.prompt()
        (request,) = self.llm.engine.continuations(self.llm._read(prompt, ()), REPLY | {"max_new_tokens": 70})
        request.start_cache = session and session.state.cache
        next(steps := self.llm.engine.steps([request]))
        self.open.append((prompt, request, steps))

    def step(self):
        for _, _, steps in self.open:
            next(steps, None)

    def cancel(self):
        if self.open:
            self.open.pop(self.rng.randrange(len(self.open)))[2].close()

    def finish(self):
        if self.open:
            prompt, request, steps = self.open.pop(0)
            list(steps)
            assert (
                request.tokens[len(prompt) :]
                == self.cold.generate(prompt, max_new_tokens=70, ignore_eos=True).tokens
            )

    def check_pages(self):
        stats, scheduler = self.llm.stats, self.llm.engine._core._scheduler.ranks[0]
        holdings = [request.allocation for request in scheduler.running]
        held = {page for each in holdings for page in [*each.pages, each.copy_from]} - {None}
        held |= {page for pages in scheduler.session_caches._pages.values() for page in pages}
        assert stats.held_pages == len(held)
        assert stats.free_pages + stats.held_pages == stats.total_pages


@pytest.mark.parametrize(("seed", "tiers"), [(0, False), pytest.param(1, True, marks=pytest.mark.slow)])
def test_outputs_equal_cold_runs_and_no_page_is_lost(demo_folder, cold, tmp_path, seed, tiers):
    settings = {"device_tokens": 48, "host_tokens": 80, "disk_dir": tmp_path, "disk_tokens": 384}
    machine = Machine(llm := load_small(demo_folder, **settings if tiers else {}), cold, seed, tmp_path)
    for _ in range(160):
        machine.act()
    stats = llm.stats
    assert len(machine.done) == 11
    assert (
        min(
            stats.prefix_hits,
            stats.evicted_pages,
            stats.copied_pages,
            stats.sessions_dropped,
            stats.preemptions,
        )
        > 0
    )
    assert (stats.tiers["disk"].hits > 0) == tiers
    while machine.open:
        machine.cancel()
    machine.sessions = []
    gc.collect()
    assert llm.stats.free_pages == stats.total_pages
