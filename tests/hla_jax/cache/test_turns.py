"""A next turn computes at most two pages of what it shares with the last prompt and its reply."""

import dataclasses
import itertools

import pytest

from hla_jax.engine import sharing
from hla_jax.prompts.inputs import Tokens

from support.caching import (
    FORGETFUL_TEMPLATE,
    REPLY,
    TIERS,
    assert_same_completions,
    noise_image,
    shared_tokens,
    with_template,
)
from support.checkpoints import load_small, random_ids, released
from support.family_cases import committed
from support.meshes import needs_devices

PAGE, _ENDINGS = 16, itertools.cycle(range(64))
FIRST_TOKEN = REPLY | {"max_new_tokens": 1}


def requests_for(llm, prompts, images=(), scope=b"", **options):
    """Takes ids as they are, since random weights may generate an image's placeholder."""
    requests = llm.engine.continuations([Tokens(ids, images) for ids in prompts], FIRST_TOKEN | options)
    for request in requests:
        request.scheduling = dataclasses.replace(request.scheduling, scope=scope)
    return requests


def run(llm, ids, new=1, **options):
    return llm.engine.run(requests_for(llm, [ids], max_new_tokens=new, **options))[0]


def assert_reuses(llm, cold, known, **options):
    prompt = [*known, next(_ENDINGS), 1, 2]
    ours, theirs = (run(each, prompt, **options).completion() for each in (llm, cold))
    assert theirs.cached_tokens == 0 and ours.cached_tokens >= len(known) - 2 * PAGE
    assert_same_completions([ours], [theirs])


def with_room_for(snapshots, folder, cold):
    return load_small(folder, snapshot_bytes=snapshots * cold.engine._core.runner.storage.snapshot_bytes)


@pytest.mark.parametrize(("prompt", "reply"), [(1, 48), (64, 33), (65, 1), (290, 79)])
def test_the_turn_is_kept_or_either_ending_is_rewritten(llm, cold, prompt, reply):
    known = run(llm, random_ids(0, prompt), reply).tokens
    for kept in (len(known), len(known) - 3, len(known) - PAGE - 1, max(0, prompt - 2), max(0, prompt - 19)):
        assert_reuses(llm, cold, known[:kept])


def test_a_fork_anywhere_in_a_reply(llm, cold):
    known = run(llm, random_ids(0, 40), 150).tokens
    assert llm.stats.snapshots == len({1, 2, 4, 6, 8, 10, 11})
    for kept in (159, 127, 96, 63):
        assert_reuses(llm, cold, known[:kept])


def test_a_reply_is_hashed_once(llm, monkeypatch):
    hashed, page_keys = [], sharing.page_keys
    monkeypatch.setattr(sharing, "page_keys", lambda *given: (hashed.extend(given[3]), page_keys(*given))[1])
    run(llm, random_ids(0, 40), 41)
    assert hashed == [0, 1, 2, 3, 4]


def test_a_long_reply_pushes_out_its_own_snapshots_and_no_others(demo_folder, cold):
    llm = with_room_for(8, demo_folder, cold)
    other, long = run(llm, random_ids(0, 50), 35).tokens, run(llm, random_ids(1, 20), 200).tokens
    assert llm.stats.snapshots == 8
    with_other = [run(llm, other[:kept]).cached_tokens for kept in (85, 79, 49, 47)]
    assert with_other == [80, 64, 48, 32]
    assert_reuses(llm, cold, long)


def test_running_replies_leave_half_of_the_snapshots_to_others(demo_folder, cold):
    llm = with_room_for(4, demo_folder, cold)
    run(llm, document := random_ids(0, 50))
    llm.engine.run(requests_for(llm, [[1], [2], [3], [4]], max_new_tokens=40))
    assert run(llm, document).cached_tokens == 48


@pytest.mark.parametrize(("template", "length"), [("ours", 81), ("qwen3.5-0.8b", 81), ("ours", 80)])
def test_a_template_that_drops_the_prompts_ending_after_a_tool_loop(folder, cold, template, length):
    source = FORGETFUL_TEMPLATE
    if template != "ours":
        source = (released(template) / "chat_template.jinja").read_text()
    llm, earlier, forks = with_room_for(6, with_template(folder, source), cold), [], []

    def ask(*new):
        messages.extend(new)
        ids, ours = llm.tokenizer.encode_chat(messages, None, True), llm.chat(messages, None, True, **REPLY)
        shared = max((shared_tokens(ids, each) for each in earlier), default=0)
        assert ours.cached_tokens >= shared - 2 * PAGE
        assert_same_completions([ours], [cold.generate(ids, **REPLY)])
        earlier.append(ids + ours.tokens)
        forks.append(shared)

    messages, answer = [], {"role": "assistant", "content": "So.", "reasoning_content": "Let me see"}
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}
    ask({"role": "user", "content": "?" * (length - 21)})
    for _ in range(3):
        ask(answer | {"tool_calls": [call]}, {"role": "tool", "tool_call_id": "1", "content": "9"})
    ask(answer, {"role": "user", "content": "Why?"})
    assert len(earlier[0]) == length + REPLY["max_new_tokens"], "the fork lies just before a page's end"
    assert forks[-1] == length - 2 < forks[-2] - 4 * PAGE


def test_a_preempted_reply_goes_on_from_its_own_pages_and_is_reused(llm, cold):
    (first,) = requests = requests_for(llm, [random_ids(0, 20)], max_new_tokens=70)
    steps = llm.engine.steps(requests)
    while len(first.tokens) < 60:
        next(steps)
    before = llm.stats.tokens
    llm.engine.run(requests_for(llm, [[1], [2], [3], [4]], priority=1))
    llm.engine._core._scheduler.ranks[0]._preempt(llm.engine._core._scheduler.running[0])
    list(steps)
    assert llm.stats.tokens - before < 4 + 30 + PAGE
    assert first.tokens == run(cold, random_ids(0, 20), 70).tokens
    assert_reuses(llm, cold, first.tokens)


def test_a_reply_that_was_computed_again_is_reused(llm, cold):
    requests = requests_for(llm, [random_ids(0, 20)], max_new_tokens=60)
    steps = llm.engine.steps(requests)
    while len(requests[0].tokens) < 79:
        next(steps)
    llm.engine._core._scheduler.ranks[0]._preempt(llm.engine._core._scheduler.running[0])
    llm.clear_prefixes()
    list(steps)
    for kept in (80, 62):
        assert_reuses(llm, cold, requests[0].tokens[:kept])


def test_a_cancelled_reply_is_reused(llm, cold):
    requests = requests_for(llm, [[1]], max_new_tokens=99)
    steps = llm.engine.steps(requests)
    while len(requests[0].tokens) < 50:
        next(steps)
    steps.close()
    assert_reuses(llm, cold, requests[0].tokens)


def test_a_reply_is_known_by_its_image_and_its_scope(llm, cold):
    (ids, images), (_, others) = (llm._read("a", [noise_image(seed)])[0] for seed in (0, 1))
    known = run(llm, ids, 50, images=images, scope=b"a").tokens
    assert run(llm, known, images=images, scope=b"b").cached_tokens == 0
    assert run(llm, known, images=others, scope=b"a").cached_tokens <= images[0].start
    assert_reuses(llm, cold, known, images=images, scope=b"a")


def test_a_session_publishes_its_pages_and_keeps_its_own(llm, cold):
    session = llm.session().append(random_ids(0, 21))
    fork = session.fork()
    session.append(random_ids(1, 50)).generate(max_new_tokens=40, ignore_eos=True)
    for kept in (111, 69):
        assert_reuses(llm, cold, session.tokens[:kept])
    expected = run(cold, [*fork.tokens, 1, 2]).completion()
    assert_same_completions([fork.generate([1, 2], **FIRST_TOKEN)], [expected])
    assert_reuses(llm, cold, session.tokens)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "settings"),
    [("llama", {}), (None, TIERS), pytest.param("qwen3.5", {"mesh": "pp=2"}, marks=needs_devices)],
)
def test_without_state_with_tiers_and_on_a_pipeline(demo_folder, case, settings):
    folder = committed(case)[0] if case else demo_folder
    llm, cold = (load_small(folder, prefix_cache=on, **settings) for on in (True, False))
    prompts = [random_ids(seed, length, 64) for seed, length in enumerate((49, 7))]
    first, second = llm.engine.run(requests_for(llm, prompts, max_new_tokens=70))
    for known in (first.tokens, first.tokens[:47], first.tokens[:90], second.tokens, second.tokens[:-15]):
        assert_reuses(llm, cold, known)
