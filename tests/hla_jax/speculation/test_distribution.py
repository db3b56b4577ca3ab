"""Sampling with drafts keeps the model's distribution, which is computed here from its logits."""

import numpy as np
import pytest
from scipy import special, stats

from hla_jax.engine.requests import Generation
from hla_jax.engine.speculation.model_draft import ModelDraft
from hla_jax.engine.step_sampling import Wanted

from support.checkpoints import random_ids
from support.speculation import load_with, never_backing_off, plain_and_drafting

PROMPT, TOP_K, SAMPLES = random_ids(70, 5), 2, 300


def exact_distribution(llm, prefix=(), tokens=4):
    if not tokens:
        return {prefix: 1.0}
    logits = llm.logits(PROMPT + list(prefix))[-1].astype(np.float64)
    likeliest = np.argsort(-logits)[:TOP_K].tolist()
    return {
        text: chance * later
        for token, chance in zip(likeliest, special.softmax(logits[likeliest]), strict=True)
        for text, later in exact_distribution(llm, (*prefix, token), tokens - 1).items()
    }


@pytest.fixture
def p_value(demo_folder, monkeypatch):
    """Samples four tokens, with a draft that proposes a likeliest continuation, and tests the counts."""
    never_backing_off(monkeypatch)
    plain, llm, oracle = plain_and_drafting(demo_folder, 3)
    exact = exact_distribution(plain)
    oracle.texts, oracle.right = [PROMPT + list(text) for text in exact], lambda: 3

    def test():
        before = llm.stats
        options = {"temperature": 1.0, "top_k": TOP_K, "seed": 0, "max_new_tokens": 4, "ignore_eos": True}
        texts = [tuple(each.tokens) for each in llm.generate(PROMPT, n=SAMPLES, **options)]
        accepted = llm.stats.accepted_tokens - before.accepted_tokens
        assert SAMPLES / 4 < accepted < llm.stats.drafted_tokens - before.drafted_tokens
        counts = [*map(texts.count, exact)]
        expected = SAMPLES * np.array(list(exact.values()))
        # A text outside the top-k adds to no count, and so shows as a shortfall.
        return stats.chi2.sf(((counts - expected) ** 2 / expected).sum(), len(exact) - 1)

    return test


def test_the_distribution_is_unchanged(p_value):
    assert p_value() > 0.01


@pytest.mark.slow
def test_it_notices_rows_that_are_kept_after_a_rejection(p_value, monkeypatch):
    monkeypatch.setattr(Wanted, "is_accepted", property(lambda wanted: not wanted.request.done))
    assert p_value() < 1e-6


def test_it_notices_a_draft_that_is_accepted_whenever_it_is_likeliest(p_value, monkeypatch):
    """A common fault: greedy verification under sampling. Here it is at one position only."""
    choice = Generation.sampling_metadata

    def lenient(request, position):
        own = choice(request, position)
        return own._replace(temperature=0.0) if position == len(PROMPT) + 1 == len(request.tokens) else own

    monkeypatch.setattr(Generation, "sampling_metadata", lenient)
    assert p_value() < 1e-6


@pytest.mark.slow
def test_a_draft_model_that_shares_the_targets_noise_is_accepted_more_often(monkeypatch):
    never_backing_off(monkeypatch)
    prompt, llm = "The pass key is 48213. What is the pass key? The pass key is", load_with("demo", "demo", 1)

    def accepted():
        before = llm.stats
        texts = [
            each.tokens for each in llm.generate(prompt, n=40, temperature=6.0, seed=0, max_new_tokens=7)
        ]
        after = llm.stats
        return texts, (after.accepted_tokens - before.accepted_tokens) / (
            after.drafted_tokens - before.drafted_tokens
        )

    texts, shared = accepted()
    propose = ModelDraft._propose

    def with_other_noise(draft, runner, last, chunks, choices, count):
        return propose(
            draft, runner, last, chunks, [each._replace(draw=each.draw + 99) for each in choices], count
        )

    monkeypatch.setattr(ModelDraft, "_propose", with_other_noise)
    same_texts, apart = accepted()
    assert same_texts == texts and shared > 2 * apart
