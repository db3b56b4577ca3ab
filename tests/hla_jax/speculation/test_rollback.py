"""Whatever is accepted, the cache and all later logits are those of plain decoding."""

import itertools

import pytest

from support.caching import poisoned
from support.checkpoints import random_ids
from support.speculation import (
    assert_same_caches,
    assert_same_outputs,
    cache_of,
    is_exact,
    never_backing_off,
    plain_and_drafting,
)

REPLY = {"max_new_tokens": 24, "ignore_eos": True, "logprobs": 20}


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def decoded(llm, prompt):
    llm.engine.clear_prefixes()
    poisoned(llm)
    with llm.session() as session:
        return session.generate(prompt, **REPLY), cache_of(llm, session)


@pytest.mark.parametrize(
    "family, drafts",
    [("k3.1", 3), ("glm", 3), slow("qwen3.5", 3), slow("k3.1", 7), slow("glm", 7), slow("qwen3.5", 7)],
)
def test_every_count_of_accepted_tokens_leaves_the_state_of_plain_decoding(family, drafts, monkeypatch):
    never_backing_off(monkeypatch)
    plain, llm, oracle = plain_and_drafting(family, drafts)
    exactly, seen = is_exact(llm), set()
    for length in range(25, 26 + drafts):  # rounds then start at every offset from an edge
        expected, cache = decoded(plain, prompt := random_ids(length, length, 80))
        oracle.knows([prompt], [expected])
        for right in range(drafts + 1):
            oracle.right, oracle.proposals, before = lambda right=right: right, [], llm.stats
            completion, own_cache = decoded(llm, prompt)
            assert_same_outputs([completion], [expected], exactly)
            assert_same_caches(own_cache, cache, exactly)
            assert llm.stats.drafted_tokens - before.drafted_tokens == sum(n for _, n, _ in oracle.proposals)
            assert llm.stats.accepted_tokens - before.accepted_tokens == sum(n for *_, n in oracle.proposals)
            seen |= {(32 - start, accepted) for start, count, accepted in oracle.proposals if count == drafts}
    # Position 32 starts a page and a pool. It was each of the drafts, with each count accepted.
    assert seen >= set(itertools.product(range(drafts), range(drafts + 1)))


@pytest.mark.parametrize("family", ["k3.1", "glm"])
def test_the_comparison_notices_a_commit_that_is_left_out(family, monkeypatch):
    plain, llm, oracle = plain_and_drafting(family, 3)
    expected, _ = decoded(plain, prompt := random_ids(25, 25, 80))
    oracle.knows([prompt], [expected])
    oracle.right = lambda: 2
    monkeypatch.setattr("hla_jax.engine.speculation.commit.StepDrafts.commit", lambda *_: None)
    with pytest.raises(AssertionError):
        assert_same_outputs([decoded(llm, prompt)[0]], [expected], exactly=False)
