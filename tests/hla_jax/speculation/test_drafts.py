"""The n-gram draft, a user's own draft, and when the engine stops asking for drafts."""

import jax.numpy as jnp
import numpy as np
import pytest

import hla_jax
from hla_jax.engine.speculation.backoff import Acceptance, DraftBudget
from hla_jax.engine.speculation.ngram import continuation
from hla_jax.engine.speculation.settings import Speculation

from support.checkpoints import random_ids, within
from support.speculation import Oracle, assert_same_outputs, load_with, plain_and_drafting

REPLY = {"max_new_tokens": 60, "ignore_eos": True, "logprobs": 20}


@pytest.mark.parametrize(
    "tokens, expected",
    [
        ([1], []),
        ([1, 2, 3, 4], []),
        ([1, 2, 3, 1], []),
        ([1, 2, 3, 4, 5, 6, 7, 1, 2, 3], [4, 5, 6]),
        ([1, 2, 3, 4, 5, 9, 2, 3, 8, 1, 2, 3], [4, 5, 9]),
        ([1, 2, 3, 4, 0, 1, 2, 3, 5, 6, 1, 2, 3], [5, 6, 1]),
        ([7, 1, 2, 1, 2, 1], [2, 1, 2]),
        ([5] * 40, [5, 5, 5, 5]),
    ],
)
def test_ngram_continues_the_longest_and_latest_match(tokens, expected):
    assert continuation(np.array(tokens), 4) == expected


def test_ngram_copies_a_key_from_the_prompt():
    prompt = "The pass key is 48213. What is the pass key? The pass key is"
    plain, llm = load_with("demo", None), load_with("demo", "ngram")
    ours, theirs = (each.generate(prompt, max_new_tokens=7, logprobs=20) for each in (llm, plain))
    assert_same_outputs([ours], [theirs], exactly=False)
    assert (ours.text, llm.stats.drafted_tokens, llm.stats.accepted_tokens) == (" 48213.", 5, 5)
    assert (plain.stats.steps - llm.stats.steps, plain.stats.drafted_tokens) == (5, 0)


def counted(models, prompts, right):
    plain, llm, oracle = models
    oracle.knows(prompts, expected := plain.generate(prompts, **REPLY))
    oracle.right, oracle.proposals, before = right, [], llm.stats
    assert_same_outputs(llm.generate(prompts, **REPLY), expected, exactly=False)
    return (
        llm.stats.drafted_tokens - before.drafted_tokens,
        llm.stats.accepted_tokens - before.accepted_tokens,
    )


def test_rejected_drafts_stop_being_verified_and_seldom_are_asked_for(demo_folder):
    models = plain_and_drafting(demo_folder, 3)
    drafted, accepted = counted(models, [random_ids(0, 9)], lambda: 0)
    assert (drafted, accepted) == (3 + 1 + 1, 0)
    assert 6 < len(models[2].proposals) <= 3 + 60 // 8


def test_drafting_resumes_when_the_draft_is_right_again(demo_folder):
    models = plain_and_drafting(demo_folder, 3)
    _, accepted = counted(models, [random_ids(0, 9)], lambda: 3 * (len(models[2].proposals) >= 4))
    assert accepted > 20


@pytest.mark.parametrize("sequences, each", [(2, 3), (3, 1), (4, 1), (5, 0)])
def test_a_larger_batch_gets_fewer_drafts(sequences, each):
    assert DraftBudget(draft_tokens=3, step_tokens=8).per_sequence(sequences) == each


@pytest.mark.parametrize("sequences, worthwhile", [(1, 3), (2, 2), (4, 1), (8, 0)])
def test_a_larger_batch_verifies_only_likelier_drafts(sequences, worthwhile):
    acceptance = Acceptance()
    acceptance.expect(0, [1, 2])
    acceptance.score([1, 9])  # which leaves a chance of 0.65
    least_chance = DraftBudget(draft_tokens=7, step_tokens=16).least_chance(sequences)
    assert acceptance.worthwhile(7, least_chance) == worthwhile


def test_a_large_batch_decodes_plainly(demo_folder):
    plain, _, oracle = plain_and_drafting(demo_folder, 3)
    models = plain, load_with(demo_folder, oracle, 3, draft_step_tokens=4), oracle
    assert counted(models, [random_ids(seed, 9) for seed in range(3)], lambda: 3) == (0, 0)
    assert not oracle.proposals
    assert counted(models, [random_ids(0, 9)], lambda: 3)[1] > 40


class Reader(hla_jax.Draft):
    hook_points = "layers.1.hidden", "final_hidden"

    def __init__(self, text):
        self.text, self.read = text, {name: {} for name in self.hook_points}

    def propose(self, step):
        (each,) = step.sequences
        for name, values in step.values.items():
            self.read[name] |= dict(zip(each.positions, np.asarray(values)[each.rows], strict=True))
        return [[*self.text[len(each.tokens) :][:1], 0, 0]]


@pytest.mark.parametrize("mesh", [None, pytest.param("pp=2,sp=2,tp=2", marks=pytest.mark.slow)])
def test_a_users_draft_reads_the_hook_points_of_the_kept_tokens(demo_folder, mesh):
    plain = plain_and_drafting(demo_folder, 3)[0]
    text = (prompt := random_ids(1, 70)) + plain.generate(prompt, **REPLY | {"max_new_tokens": 9}).tokens
    llm = load_with(demo_folder, draft := Reader(text), mesh=mesh)
    assert llm.generate(prompt, max_new_tokens=9, ignore_eos=True).tokens == text[70:]
    assert 0 < llm.stats.accepted_tokens < llm.stats.drafted_tokens
    for name, expected in plain.capture(text[:-1], draft.hook_points).items():
        within([draft.read[name][position] for position in range(len(draft.read[name]))], expected)


@pytest.mark.parametrize(
    "proposals, cause",
    [
        (None, "a list of token ids for each of 1"),
        ([], "for each of 1"),
        ([3], "for each of 1"),
        ([[-1]], "-1, which is no id"),
        ([[10**6]], "no id"),
        ([[1.5]], "1.5"),
        (["ab"], "no id"),
    ],
)
def test_a_bad_proposal_is_named_and_the_engine_goes_on(demo_folder, proposals, cause, monkeypatch):
    plain, llm, oracle = plain_and_drafting(demo_folder, 3)
    with (
        monkeypatch.context() as patch,
        pytest.raises(hla_jax.ConfigError, match=f"Oracle.propose .*{cause}"),
    ):
        patch.setattr(oracle, "propose", lambda step: proposals)
        llm.generate([1, 2, 3], max_new_tokens=5, ignore_eos=True)
    assert (
        llm.generate([1, 2, 3], max_new_tokens=5).tokens == plain.generate([1, 2, 3], max_new_tokens=5).tokens
    )


@pytest.mark.parametrize(
    "points", ["final_hidden", ["logits"], ["layers.99.hidden"], ["layers.0.kda_state"], [1]]
)
def test_hook_points_that_a_draft_cannot_read_are_refused(demo_folder, points):
    draft = Oracle()
    draft.hook_points = points
    with pytest.raises(hla_jax.ConfigError, match=r"a draft('s hook_points| cannot read)"):
        load_with(demo_folder, draft)


@pytest.mark.parametrize(
    "name, value", [("max_tokens", "3"), ("max_tokens", 0), ("default_tokens", 0), ("probe_interval", 0)]
)
def test_a_drafts_bad_attribute_is_named(demo_folder, name, value):
    setattr(draft := Oracle(), name, value)
    with pytest.raises(hla_jax.ConfigError, match=f"a draft's {name}"):
        load_with(demo_folder, draft)


def test_a_draft_without_propose_is_refused(demo_folder):
    with pytest.raises(hla_jax.ConfigError, match="must define propose"):
        load_with(demo_folder, hla_jax.Draft())


def test_the_default_count_keeps_to_a_drafts_limit(demo_folder):
    (draft := Oracle()).max_tokens = 2
    assert Speculation.of(draft, None, plain_and_drafting(demo_folder, 3)[0].config).tokens == 2


@pytest.mark.parametrize("form", [jnp.array, lambda rows: [list(jnp.array(each)) for each in rows]])
def test_a_draft_may_return_jax_arrays(demo_folder, form, monkeypatch):
    *_, oracle = models = plain_and_drafting(demo_folder, 3)
    monkeypatch.setattr(oracle, "propose", lambda step: form(Oracle.propose(oracle, step)))
    assert counted(models, [random_ids(0, 9)], lambda: 3)[1] > 40


def test_a_draft_may_call_another_model_but_not_its_own(demo_folder, monkeypatch):
    (plain, llm, oracle), short = plain_and_drafting(demo_folder, 3), REPLY | {"max_new_tokens": 5}
    monkeypatch.setattr(oracle, "propose", lambda step: llm.stats)
    with pytest.raises(hla_jax.ConfigError, match="a draft cannot call the model"):
        llm.generate([1, 2, 3], **short)

    before = llm.stats.accepted_tokens
    monkeypatch.setattr(
        oracle, "propose", lambda step: [plain.generate(list(step.sequences[0].tokens), **short).tokens]
    )
    assert llm.generate([1, 2, 3], **short).tokens == plain.generate([1, 2, 3], **short).tokens
    assert llm.stats.accepted_tokens - before == 3
