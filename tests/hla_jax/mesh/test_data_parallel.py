"""Batches over data-parallel ranks, against the equations and against one device."""

import jax
import numpy as np
import pytest

from hla_jax import ConfigError, PromptError
from hla_jax.engine import runner

from support.checkpoints import load_small, random_ids, within
from support.equations import Equations, log_softmax
from support.meshes import needs_devices

pytestmark = needs_devices
REPLY = {"max_new_tokens": 4, "ignore_eos": True, "logprobs": True}


@pytest.fixture(scope="module")
def llm(two_layers):
    sizes = {"step_tokens": 16, "page_size": 2, "max_sequences": 4, "device_tokens": 256}
    return load_small(two_layers, mesh="dp=2,sp=2,tp=2", **sizes)


def check(folder, prompts, completions, edits=None):
    for prompt, completion in zip(prompts, completions, strict=True):
        logits = Equations(folder).points(prompt + completion.tokens, edits or {})["logits"]
        expected = log_softmax(logits)[len(prompt) - 1 : -1]
        assert completion.tokens == expected.argmax(axis=1).tolist()
        within(completion.logprobs, expected.max(axis=1))


@pytest.mark.slow
def test_a_sequence_writes_to_one_rank_and_no_device_has_a_copy_of_another(llm, two_layers):
    storage, prompt = llm.engine._core.runner.storage, random_ids(0, 21)
    storage.caches = jax.tree.map(
        lambda array: jax.device_put(np.full(array.shape, np.nan, array.dtype), array.sharding),
        storage.caches,
    )
    check(two_layers, [prompt], [llm.generate(prompt, **REPLY)])  # the other rank is idle
    for array in jax.tree.leaves(storage.caches):
        assert sum(shard.data.size for shard in array.addressable_shards) == array.size
        assert sorted(np.isnan(own).all() for own in np.split(np.asarray(array), 2)) == [False, True]


def test_mixed_batches_and_prefixes_on_both_ranks(llm, two_layers):
    prompts, before = [random_ids(length, length) for length in (37, 33, 3, 1, 9)], llm.stats
    check(two_layers, prompts, llm.generate(prompts, **REPLY))
    again = [[*prompt, 5] for prompt in reversed(prompts[:2])]
    check(two_layers, again, completions := llm.generate(again, **REPLY))
    assert [each.cached_tokens for each in completions] == [32, 32]
    assert all(rank.prefix_hits for rank in llm.engine._core._scheduler.ranks)
    assert llm.stats.mixed_steps > before.mixed_steps and llm.stats.free_pages == llm.stats.total_pages


@pytest.mark.slow
def test_a_full_step_of_one_sequence_on_each_rank_takes_the_scan(two_layers, monkeypatch):
    monkeypatch.setattr(runner, "_LEAST_SCANNED", 16)
    sizes = {"step_tokens": 16, "page_size": 2, "max_sequences": 4, "device_tokens": 256}
    llm = load_small(two_layers, mesh="dp=2,sp=2,tp=2", prefix_cache=False, **sizes)
    execute, scanned = runner.ModelRunner.execute, []

    def recording(self, chunks, *arguments, **options):
        for output in execute(self, chunks, *arguments, **options):
            if output.stage.split and output.shape.sequences == 1:
                scanned.append([(chunk.start, chunk.stop) for chunk in chunks])
            yield output

    monkeypatch.setattr(runner.ModelRunner, "execute", recording)
    prompts = [random_ids(length, length) for length in (90, 19, 2)]
    check(two_layers, prompts, llm.generate(prompts, **REPLY))
    # Rank 0 first shares its steps, so the scan takes over a state. Rank 1 decodes, and then is idle.
    assert scanned == [[(59, 75), (21, 22)], [(75, 90)]]


@pytest.mark.slow
def test_hooks_get_each_prompts_own_rows_and_states(llm, two_layers):
    prompts = [random_ids(length, length) for length in (9, 5, 3)]
    names, states = ["embedded", "layers.1.head_out"], [f"layers.0.kda_state.{t}" for t in range(13)]
    edits = dict.fromkeys(names + states, lambda value: value / 2)
    with llm.hooks(dict.fromkeys([*names, "layers.0.kda_state"], lambda value, context: value / 2)):
        completions = llm.generate(prompts, **REPLY)
        called = llm.model(np.array([prompt[:3] for prompt in prompts]))
    check(two_layers, prompts, completions, edits)
    within(called, [Equations(two_layers).points(prompt[:3], edits)["logits"] for prompt in prompts])


@pytest.mark.slow
def test_the_module_splits_packed_rows_that_the_ranks_do_not_divide(llm, two_layers):
    ids, cuts = np.reshape(random_ids(0, 33), (3, 11)), [4, 11, 1]
    segments = np.arange(11) >= np.array(cuts)[:, None]
    logits = llm.model(ids, segment_ids=segments.astype(int))
    for row, cut, actual in zip(ids.tolist(), cuts, logits, strict=True):
        parts = [Equations(two_layers)(part)["logits"] for part in (row[:cut], row[cut:]) if part]
        within(actual, np.concatenate(parts))


@pytest.mark.slow
def test_snapshots_count_with_the_padding_of_their_heads(two_layers):
    whole, padded = (load_small(two_layers, mesh=mesh).engine._core.runner.storage for mesh in (None, "sp=8"))
    held = jax.tree.leaves(padded.snapshot(0, 0, range(2)))
    assert padded.snapshot_bytes == sum(each.nbytes for each in held) == 2 * whole.snapshot_bytes


@pytest.mark.slow
def test_a_prompt_that_fits_only_all_ranks_together_is_told_why(llm):
    with pytest.raises(PromptError, match=r"limit of 128: .* since dp=2 splits the cache"):
        llm.generate(random_ids(0, 129))


def test_blocks_that_the_devices_cannot_share_evenly_are_refused_or_copied(two_layers):
    with pytest.raises(ConfigError, match=r'3 devices .* 4 index keys of a block.*fit: "'):
        load_small(two_layers, mesh="sp=3", top_k_blocks=2, block_tokens=4)
    caches = load_small(
        two_layers, mesh="tp=8,attn_tp=4", top_k_blocks=2, block_tokens=4
    ).engine._core.runner.storage.caches
    assert caches[1].latents.addressable_data(0).size == caches[1].latents.size // 2
