"""A draft model's cache follows the target's, so that it proposes what it would after a cold start."""

import zipfile

import pytest

from hla_jax.engine.speculation.model_draft import ModelDraft

from support.block_drafts import CASES, DRAFTS, GOLDEN
from support.caching import poisoned
from support.checkpoints import random_ids
from support.mtp import with_mtp
from support.speculation import load_with, never_backing_off

PROMPT, REPLY = random_ids(0, 53, 80), {"max_new_tokens": 12, "ignore_eos": True}


@pytest.fixture
def proposed(monkeypatch):
    """Runs a call, and returns its completion and the draft's proposals by position."""
    never_backing_off(monkeypatch)
    propose, seen = ModelDraft.propose, {}

    def noted(draft, step):
        proposals = propose(draft, step)
        pairs = zip(step.sequences, proposals, strict=True)
        seen.update({len(each.tokens): own for each, own in pairs if each.count})
        return proposals

    def run(generate, prompt):
        seen.clear()
        completion = generate(prompt, **REPLY)
        assert len(seen) > 3
        return completion.cached_tokens, (completion.tokens, dict(seen))

    monkeypatch.setattr(ModelDraft, "propose", noted)
    return run


@pytest.fixture(params=["dflash", pytest.param("glm", marks=pytest.mark.slow)])
def checkpoints(request, tmp_path):
    """A block draft with a ring and with pages, or an MTP layer with index keys."""
    if request.param in CASES:
        return GOLDEN / CASES[request.param].target, DRAFTS / request.param
    return with_mtp(request.param, tmp_path), "mtp"


def test_it_follows_prefixes_sessions_and_saved_files(checkpoints, proposed, tmp_path):
    poisoned(llm := load_with(*checkpoints))
    _, cold = proposed(llm.generate, PROMPT)
    assert proposed(llm.generate, PROMPT) == (48, cold)

    llm.engine.clear_prefixes()
    session = llm.session().append(PROMPT[:41])
    other_way = session.fork().append([1] * 9)  # which writes to the last page, so that the next must copy it
    assert proposed(session.fork().generate, PROMPT[41:]) == (40, cold)
    other_way.close()
    assert llm.stats.copied_pages > 0

    session.save(tmp_path / "with")
    poisoned(other := load_with(*checkpoints, page_size=32))
    assert proposed(other.resume(tmp_path / "with").generate, PROMPT[41:]) == (40, cold)

    # A model without the draft reads the file too. Its own file gives the same reply, but other proposals.
    load_with(checkpoints[0], None).resume(tmp_path / "with").save(tmp_path / "without")
    cached, (tokens, proposals) = proposed(other.resume(tmp_path / "without").generate, PROMPT[41:])
    assert (cached, tokens) == (40, cold[0]) and proposals != cold[1]


def test_a_saved_ring_has_nothing_of_the_slots_last_owner(tmp_path):
    llm, saved = load_with(GOLDEN / CASES["dflash"].target, DRAFTS / "dflash"), []
    for seed in range(2):
        llm.generate(random_ids(seed, 30, 80), **REPLY)
        llm.session().append(PROMPT[:4]).save(tmp_path / "saved")
        with zipfile.ZipFile(tmp_path / "saved") as file:
            saved.append({name: file.read(name) for name in file.namelist() if name.startswith("draft")})
    assert saved[0] and saved[0] == saved[1]


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        {"mesh": "pp=2,dp=2,sp=2"},
        {"mesh": "tp=2", "prefill_mesh": "sp=2"},
        {"device_tokens": 32, "host_tokens": 464},
    ],
    ids=lambda settings: "-".join(settings),
)
def test_it_follows_meshes_hand_overs_and_tiers(checkpoints, proposed, settings, tmp_path):
    _, cold = proposed((one := load_with(*checkpoints)).generate, PROMPT)
    llm = load_with(*checkpoints, **settings)
    assert proposed(llm.generate, PROMPT)[1] == cold
    assert bool(llm.stats.handovers) == ("prefill_mesh" in settings)
    one.session().append(PROMPT[:41]).save(tmp_path / "saved")
    assert proposed(llm.resume(tmp_path / "saved").generate, PROMPT[41:]) == (40, cold)
