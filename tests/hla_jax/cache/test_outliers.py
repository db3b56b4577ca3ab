"""Block-first selection by outliers, against its definition in NumPy and against exact selection."""

import zipfile

import jax
import numpy as np
import pytest

import hla_jax
from hla_jax.config import BlockConfig
from hla_jax.layers import blocks, outliers
from hla_jax.layers.batch import ForwardBatch

from support.caching import REPLY, TIERS, assert_as_cold
from support.checkpoints import golden, load_small, random_ids, within
from support.family_cases import committed
from support.operators import best_positions, edges, every_backend, normal, paged, small_integers

FEW = {"top_k_blocks": 2, "block_tokens": 8, "block_outliers": 2}


def farthest(block, count):
    distances = np.square(block * len(block) - block.sum(axis=0)).sum(axis=1)
    return block[np.argsort(-distances, kind="stable")[:count]]


def visible_in_kept(q, weights, keys, size, count, kept):
    finished = len(keys) // size
    summaries = [row for n in range(finished) for row in farthest(keys[n * size :][:size], count)]
    best = best_positions(q, weights, np.reshape(summaries, (-1, keys.shape[1])), kept)
    chosen = {row // count for row in best if row >= 0}
    latest = [block for block in reversed(range(finished)) if block not in chosen][: kept - len(chosen)]
    return [row for row in range(len(keys)) if row // size in {*chosen, *latest, finished}]


def test_outliers_are_the_farthest_keys_in_any_batch():
    keys = 3 + normal(np.random.default_rng(0), 9, 12, 5)
    of = jax.jit(outliers.outliers_of, static_argnums=1)
    np.testing.assert_array_equal(of(keys, 3), [farthest(np.float64(block), 3) for block in keys])
    keys = np.float32([[[0.1, 0.7], [0.7, 0.1], [0.3, 0.5], [0.5, 0.3]]]) * np.arange(1, 65)[:, None, None]
    np.testing.assert_array_equal(of(keys, 1), [of(block[None], 1)[0] for block in keys])  # near ties


@pytest.mark.slow
@every_backend
def test_both_stages_in_three_steps_over_shuffled_pages(backend):
    rng, totals, page, group = np.random.default_rng(0), [59, 7, 36], 12, 2
    config = BlockConfig(tokens=6, kept=3, outliers=2)
    contexts = [small_integers(rng, total // group, 5) for total in totals]
    keys, whole = paged(rng, [np.pad(x, [(0, 1), (0, 0)]) for x in contexts], [0] * 3, page // group)

    def step(summaries, sequences, q, weights):
        step = ForwardBatch(sequences, backend, "float32")
        summaries = outliers.with_new_summaries(config, summaries, jax.numpy.asarray(keys), len(q), step)
        kept = outliers.kept_blocks(config, q, weights, summaries, step)
        return summaries, blocks.select_inside(config, kept, q, weights, (keys, summaries), 5, group, step)

    summaries, step, past = np.full((len(keys), 4, 5), np.nan, np.float32), jax.jit(step), np.int32([0] * 3)
    pruned = 0
    for new in [29, 3, 6], [7, 0, 25], [23, 4, 5]:
        q, weights = small_integers(rng, 40, 2, 5), rng.choice(np.float32([-1, 1, 2]), (40, 2))
        sequences = whole._replace(boundaries=edges(new), past=past)
        summaries, ids = jax.device_get(step(summaries, sequences, q, weights))
        places = [(s, past[s] + t + 1) for s in range(3) for t in range(new[s])]
        for t, (s, seen) in enumerate(places):
            own = contexts[s][: seen // group]
            rows = np.array([*visible_in_kept(q[t], weights[t], own, 6 // group, 2, 3), -1])
            assert ids[t].tolist() == rows[best_positions(q[t], weights[t], own[rows[:-1]], 5)].tolist()
            pruned += ids[t].tolist() != list(best_positions(q[t], weights[t], own, 5))
        assert (ids[len(places) :] == -1).all()
        past = past + np.int32(new)
    assert pruned > 10


@pytest.mark.slow
def test_with_every_block_kept_it_is_exact_selection():
    folder, expected = golden()
    llm = load_small(folder, top_k_blocks=25, block_tokens=4, block_outliers=2)
    trace = llm.trace(expected["input_ids"])
    np.testing.assert_array_equal(trace.layers[8].index_ids, expected["layers.8.index_ids"])
    within(trace.logits, expected["logits"])


@pytest.mark.slow
def test_few_blocks_change_the_result_but_chunks_tiers_and_sessions_do_not(demo_folder, cold, tmp_path):
    ids, plain = random_ids(0, 200), load_small(demo_folder, prefix_cache=False, **FEW)
    ours, exact = plain.logits(ids), cold.logits(ids)
    within(ours[:23], exact[:23])
    assert np.abs(ours[23:] - exact[23:]).max() > 0.01

    plain.session().append(ids[:3]).append(ids[3:103]).save(tmp_path)
    with zipfile.ZipFile(tmp_path / "session.zip") as file:
        summaries = np.frombuffer(file.read(max(n for n in file.namelist() if "layers/3/" in n)), "<f4")
    assert summaries.reshape(102 // 4, -1).any(axis=1).tolist() == [True] * 24 + [False]
    tiered = load_small(demo_folder, **FEW, **TIERS)
    assert_as_cold([tiered.resume(tmp_path).generate(ids[103:], **REPLY)], [ids], plain)
    assert tiered.stats.cached_tokens == 102 and tiered.stats.tiers["device"].misses > 0
    prompts = [ids[:size] + random_ids(size, 9) for size in (150, 171)]
    replies = tiered.generate(prompts, **REPLY)
    assert_as_cold(replies, prompts, plain)
    with pytest.raises(hla_jax.CheckpointError, match="block_outliers"):
        load_small(demo_folder, **FEW | {"block_outliers": None}).resume(tmp_path)


@pytest.mark.slow
def test_pooled_keys_in_8_bits_are_the_same_in_chunks_mixed_batches_and_forks():
    folder, ids = committed("glm")[0], random_ids(0, 110, 90)
    few = {"top_k_blocks": 1, "block_tokens": 16, "block_outliers": 2, "cache_bits": 8}
    llm = load_small(folder, prefix_cache=False, **few)
    whole, picks = llm.logits(ids), next(iter(llm.capture(ids, "layers.*.index_ids").values()))[-1]
    assert len({position // 16 for position in picks if 0 <= position < 96}) == 1, (
        "one finished block is kept"
    )
    for logits in llm.logits([ids[:37], ids, ids[:5], ids[:71]]):
        within(logits, whole[: len(logits)])
    with llm.session().append(ids[:38]) as session, session.fork() as fork:
        replies = [fork.generate(ids[:21], **REPLY), session.generate(ids[38:], **REPLY)]
    assert [reply.cached_tokens for reply in replies] == [37, 37]
    assert_as_cold(replies, [ids[:38] + ids[:21], ids], llm)
    with pytest.raises(hla_jax.ConfigError, match="block_outliers must be at most 4"):
        load_small(folder, **few | {"block_outliers": 8})


@pytest.mark.parametrize(
    ("settings", "phrase"),
    [
        ({"block_outliers": 4}, "block_outliers has no effect without top_k_blocks"),
        (FEW | {"block_outliers": 0}, "block_outliers must be"),
        (FEW | {"block_outliers": True}, "block_outliers must be"),
        (FEW | {"block_outliers": 3}, "block_outliers=3 must divide block_tokens=8"),
        (FEW | {"block_tokens": 2**16, "block_outliers": 2**16}, "block_outliers must be at most"),
    ],
)
def test_bad_settings_are_named(demo_folder, settings, phrase):
    with pytest.raises(hla_jax.ConfigError, match=phrase):
        load_small(demo_folder, **settings)
