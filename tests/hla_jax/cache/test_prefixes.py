import numpy as np
import pytest

import hla_jax

from support.caching import REPLY, assert_as_cold, noise_image
from support.checkpoints import editing_tensors, load_small, random_ids, within

DOCUMENT = random_ids(0, 300)


@pytest.mark.parametrize("length", [1, 16, 17, 31, 32, 33, 64, 65, 129, 300])
def test_a_repeated_prompt_reuses_all_but_its_last_page(llm, cold, length):
    first = llm.generate(prompt := DOCUMENT[:length], **REPLY)
    before, again = llm.stats.tokens, llm.generate(prompt, **REPLY)
    assert (first.cached_tokens, again.cached_tokens) == (0, (length - 1) // 16 * 16)
    assert llm.stats.tokens - before == length - again.cached_tokens + 4
    assert_as_cold([first, again], [prompt] * 2, cold)


def test_a_fork_gets_a_snapshot_that_later_prompts_use(llm, cold):
    prompts = [DOCUMENT[:35] + random_ids(seed, 40) for seed in (1, 2, 1, 3)]
    replies = [llm.generate(prompt, **REPLY) for prompt in prompts]
    assert [reply.cached_tokens for reply in replies] == [0, 0, 64, 32]
    assert_as_cold(replies, prompts, cold)


def test_a_second_question_starts_near_the_documents_end(llm, cold):
    prompts = [DOCUMENT + random_ids(seed, 40) for seed in (1, 2)]
    replies = [llm.generate(prompt, **REPLY) for prompt in prompts]
    assert replies[1].cached_tokens == 272
    assert_as_cold(replies, prompts, cold)


def test_a_batch_computes_each_document_once_in_any_order(llm, cold):
    documents = [random_ids(seed, 32) for seed in range(6)]  # more than there are slots
    prompts = [document + random_ids(seed, 18) for seed in (10, 11) for document in documents]
    assert_as_cold(llm.generate(prompts, **REPLY), prompts, cold)
    assert llm.stats.tokens == 6 * 32 + 12 * (18 + 4)


def test_a_late_request_waits_for_the_one_that_is_computing_its_document(llm, cold):
    prompts = [DOCUMENT[:200] + random_ids(seed, 50) for seed in (1, 2)]
    (first,) = llm.engine.continuations(llm._read(prompts[0], ()), REPLY)
    next(steps := llm.engine.steps([first]))
    second = llm.generate(prompts[1], **REPLY)
    steps.close()
    assert second.cached_tokens == 192
    assert_as_cold([second], prompts[1:], cold)


def test_scores_share_their_context(llm, cold):
    endings = [random_ids(seed, 20) for seed in range(5)]
    within(llm.score(DOCUMENT[:100], endings), cold.score(DOCUMENT[:100], endings))
    assert llm.stats.tokens == 96 + 5 * (4 + 19)


def test_logits_and_traces_compute_every_position(llm, cold):
    llm.generate(DOCUMENT[:50], **REPLY)
    within(llm.logits(DOCUMENT[:50]), cold.logits(DOCUMENT[:50]))
    assert llm.stats.cached_tokens == 0


def test_an_image_is_known_by_its_content(llm, cold):
    prompt, images = "word " * 8, [[noise_image(seed)] for seed in (1, 2, 1)]
    prompt = f"{prompt}{llm.image_placeholder}{prompt}"
    replies = [llm.generate(prompt, shown, **REPLY) for shown in images]
    (span,) = llm._read(prompt, images[0])[0].images
    assert replies[1].cached_tokens <= span.start < replies[0].prompt_tokens - 17 < replies[2].cached_tokens
    assert replies[0].logprobs != replies[1].logprobs
    assert_as_cold(replies, [prompt] * 3, cold, images)


def test_new_weights_end_prefixes_and_sessions(llm, demo_folder):
    session, other = (
        llm.session().append(prompt := DOCUMENT[:50]),
        load_small(demo_folder, prefix_cache=False),
    )
    before = llm.generate(prompt, **REPLY)
    for model in (llm.model, other.model):
        model.layers[0].mixer.output[...] *= 2
    replies = [session.generate(**REPLY), llm.generate(prompt, **REPLY)]
    assert before.cached_tokens == 48
    assert replies[0].cached_tokens == 0
    assert replies[0].logprobs != before.logprobs
    assert_as_cold(replies, [prompt] * 2, other)


def test_idle_prefixes_are_evicted_from_their_ends_and_oldest_first(llm, cold):
    prompts = [random_ids(seed, 200) for seed in range(3)]
    llm.generate(prompts[0], **REPLY), llm.generate(prompts[1], **REPLY)
    assert (llm.stats.evicted_pages, llm.stats.idle_pages, llm.stats.free_pages) == (0, 24, 32)
    llm.generate(prompts[2], **REPLY)
    assert llm.stats.evicted_pages == 5
    replies = [llm.generate(prompts[nth], **REPLY) for nth in (1, 0)]
    assert [reply.cached_tokens for reply in replies] == [192, 0]
    assert_as_cold(replies, [prompts[1], prompts[0]], cold)


@pytest.mark.parametrize(("snapshots", "cached"), [(0.9, [0, 0, 0]), (4.5, [32, 32, 0])])
def test_snapshots_stay_within_their_budget(demo_folder, cold, snapshots, cached):
    llm = load_small(
        demo_folder, snapshot_bytes=int(snapshots * cold.engine._core.runner.storage.snapshot_bytes)
    )
    prompts = [random_ids(seed, 40) for seed in range(3)]
    for prompt in prompts:
        llm.generate(prompt, **REPLY)
    assert llm.stats.snapshots == int(snapshots)
    held = llm.engine._core._scheduler.ranks[0].block_manager.tree.snapshots.values()
    assert (
        sum(x.nbytes for each in held for layer in each.values() for x in layer)
        <= llm.engine._core.options.snapshot_bytes
    )
    replies = [llm.generate(prompt, **REPLY) for prompt in prompts[::-1]]
    assert [reply.cached_tokens for reply in replies] == cached
    assert_as_cold(replies, prompts[::-1], cold)


def test_a_prefix_that_was_not_finite_is_not_kept(folder):
    with editing_tensors(folder) as tensors:
        tensors["language_model.model.embed_tokens.weight"][ord("!")] = np.inf
    llm = load_small(folder)
    for _ in range(2):
        with pytest.raises(hla_jax.NonFiniteError, match="the embedding"):
            llm.generate("bad!" * 10)
    assert llm.stats.idle_pages == llm.stats.snapshots == 0


def test_clearing_prefixes(llm):
    llm.generate(DOCUMENT, **REPLY)
    llm.clear_prefixes()
    assert llm.stats.idle_pages == llm.generate(DOCUMENT, **REPLY).cached_tokens == 0


def test_a_batch_computes_its_document_once_with_room_for_few_snapshots(demo_folder, cold):
    llm = load_small(demo_folder, snapshot_bytes=2 * cold.engine._core.runner.storage.snapshot_bytes)
    prompts = [DOCUMENT[:96] + random_ids(seed, 18) for seed in range(1, 13)]
    assert_as_cold(llm.generate(prompts, **REPLY), prompts, cold)
    assert llm.stats.tokens == 96 + 12 * (18 + 4)


def test_pages_that_were_computed_again_replace_their_idle_twins(llm, cold):
    llm.generate(DOCUMENT[:250], **REPLY)
    prompt = [*DOCUMENT[:160], *random_ids(1, 10)]
    llm.generate(prompt, **REPLY)
    assert llm.stats.idle_pages == 15
    llm.generate(random_ids(2, 340), **REPLY)
    assert llm.stats.evicted_pages == 5
    reply = llm.generate(prompt, **REPLY)
    assert reply.cached_tokens == 160
    assert_as_cold([reply], [prompt], cold)
