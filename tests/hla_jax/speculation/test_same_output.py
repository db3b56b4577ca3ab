"""Speculation changes nothing that a caller can see, whatever else the request uses."""

import numpy as np
import pytest

from support.checkpoints import random_ids
from support.speculation import (
    REPLY,
    Oracle,
    assert_same_outputs,
    compared,
    is_exact,
    load_with,
    never_backing_off,
    plain_and_drafting,
)

SCHEMA = {"type": "array", "items": {"type": "integer"}, "minItems": 6}


@pytest.fixture
def models(demo_folder, monkeypatch):
    never_backing_off(monkeypatch)
    return plain_and_drafting(demo_folder, 3)


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 1.0, "seed": 1},
        {"temperature": 0.7, "top_k": 20, "top_p": 0.9, "min_p": 0.01, "seed": 2},
        {"repetition_penalty": 1.5, "frequency_penalty": 0.5, "logit_bias": {7: 2.0}},
        {"presence_penalty": 1.5, "temperature": 1.0, "seed": 3},
        {"json_schema": SCHEMA, "temperature": 1.0, "seed": 4},
    ],
    ids=lambda options: "-".join(options),
)
def test_options_give_the_tokens_of_plain_decoding(models, options):
    compared(models, [random_ids(seed, 9 + seed) for seed in range(2)], **options)


def test_drafts_share_steps_with_prefill_and_with_plain_decoding(models, monkeypatch):
    llm, steps = models[1], []
    execute = llm.engine._core.runner.execute
    monkeypatch.setattr(
        llm.engine._core.runner,
        "execute",
        lambda chunks, *a, **k: steps.append(chunks) or execute(chunks, *a, **k),
    )
    compared(models, [random_ids(seed, length) for seed, length in enumerate([5, 9, 150, 40, 90, 3], 10)])
    kinds = [
        {"draft" if c.drafts else "plain" if c.length == 1 else "prefill" for c in step} for step in steps
    ]
    assert any({"draft", "prefill"} <= each for each in kinds)
    assert any({"draft", "plain"} <= each for each in kinds)


@pytest.mark.parametrize("at", range(5, 9))
def test_a_stop_string_inside_accepted_drafts_ends_the_reply_there(models, at):
    (plain, llm, oracle), prompt = models, random_ids(20, 11)
    letters = {"logit_bias": dict.fromkeys(range(97, 123), 50.0), "temperature": 5.0, "seed": 0} | REPLY
    whole = plain.generate(prompt, **letters)
    oracle.knows([prompt], [whole])
    oracle.right, stop, before = lambda: 3, whole.text[at - 2 : at + 1], llm.stats.accepted_tokens
    with plain.session() as theirs, llm.session() as ours:
        replies = [
            [each.generate(prompt, stop=stop, **letters), each.generate(**REPLY)] for each in (ours, theirs)
        ]
    assert_same_outputs(*replies, is_exact(llm))
    assert (replies[0][0].finish_reason, len(replies[0][0].tokens)) == ("stop", at + 1)
    assert replies[0][1].cached_tokens == len(prompt) + at
    assert llm.stats.accepted_tokens - before >= 3


def test_drafts_follow_an_image(models):
    image = np.random.default_rng(0).integers(256, size=(56, 56, 3), dtype=np.uint8)
    compared(models, ["What is it?"], [[image]])


def test_a_next_turn_starts_from_a_snapshot_inside_a_block_of_drafts(models):
    plain, llm, oracle = models
    first = plain.generate(prompt := random_ids(30, 13), **REPLY | {"max_new_tokens": 24})
    oracle.knows([prompt], [first])
    oracle.right, oracle.proposals = lambda: 3, []
    llm.generate(prompt, **REPLY | {"max_new_tokens": 24})
    assert (30, 3, 3) in oracle.proposals  # so positions 30 to 32 were accepted at once
    plain.engine.clear_prefixes()
    ours, cold = (each.generate(prompt + first.tokens + [1, 2], **REPLY) for each in (llm, plain))
    assert (ours.cached_tokens, cold.cached_tokens) == (32, 0)
    assert_same_outputs([ours], [cold], is_exact(llm))


def test_a_preempted_request_goes_on_as_before(models):
    llm, before = models[1], models[1].stats.preemptions
    compared(models, [random_ids(seed, 120) for seed in range(40, 44)])
    assert llm.stats.preemptions > before


def test_steps_that_run_ahead_give_way_to_drafts(models, demo_folder, monkeypatch):
    llm = load_with(demo_folder, oracle := Oracle(), 3, async_scheduling=True)
    ahead, schedule_ahead = [], llm.engine._core._scheduler.schedule_ahead
    monkeypatch.setattr(
        llm.engine._core._scheduler, "schedule_ahead", lambda c: ahead.append(schedule_ahead(c)) or ahead[-1]
    )
    after = oracle._after
    monkeypatch.setattr(
        oracle, "_after", lambda tokens, count: after(tokens, count) if len(tokens) // 8 % 2 else []
    )
    compared((models[0], llm, oracle), [random_ids(50, 9)], max_new_tokens=40)
    assert sum(map(bool, ahead)) > 4


def test_a_request_with_hooks_sees_each_position_once(models):
    (_, llm, oracle), seen = models, []
    oracle.knows([prompt := random_ids(60, 9)], [llm.generate(prompt, **REPLY)])
    with llm.hooks(
        {"layers.0.attn_out": lambda value, context: seen.extend(context.positions.tolist()) or value}
    ):
        llm.generate(prompt, **REPLY)
    assert seen == list(range(9 + 19))
