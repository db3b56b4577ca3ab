"""Prefixes, sessions, tiers and blocks on a mesh, against reference outputs and one device."""

import numpy as np
import pytest

from hla_jax.engine.compile_count import CompilationCounter

from support.caching import REPLY, assert_as_cold
from support.checkpoints import load_small, random_ids, within
from support.family_cases import committed
from support.long_context import check_long_context, load_tiered
from support.meshes import needs_devices

pytestmark = needs_devices
IDS = random_ids(0, 110, 90)
BLOCKS, TIERS = {"top_k_blocks": 2, "block_tokens": 8}, {"device_tokens": 16, "host_tokens": 240}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "mesh", "ranks"),
    [("k3.1", "dp=2,sp=2,tp=2", 2), ("glm", "dp=4,tp=2", 4), ("llama", "dp=2,sp=2,tp=2", 2)],
)
def test_images_prefixes_sessions_and_tiers_on_ranks(tmp_path, family, mesh, ranks):
    """test_processes.py has each of the first two models on the other's mesh."""
    llm = load_tiered(family, mesh, ranks, tmp_path)
    check_long_context(llm, family, ranks, tmp_path)
    assert (llm.stats.prefetched_rows > 0) == (family != "llama")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "mesh", "shared", "own"),
    [
        (None, "pp=2,sp=2,tp=2", BLOCKS | {"block_outliers": 2}, TIERS),
        (None, "sp=2,ep=2", {}, {}),
        (None, "sp=4", BLOCKS | {"block_attention": True}, {}),
        ("glm", "sp=2,tp=2", BLOCKS, TIERS),
    ],
)
def test_sessions_move_to_a_mesh_and_back(two_layers, tmp_path, case, mesh, shared, own):
    folder = committed(case)[0] if case else two_layers
    alone = load_small(folder, prefix_cache=False, **shared)
    spread = load_small(folder, mesh=mesh, step_tokens=16, page_size=8, **shared, **own)
    within(spread.logits(IDS), alone.logits(IDS))

    alone.session().append(IDS[:38]).save(tmp_path)
    session = spread.resume(tmp_path)
    with session.fork().append(IDS[:3]):
        session.append(IDS[38:]).save(tmp_path)
    assert spread.stats.cached_tokens == 2 * 37 and spread.stats.copied_pages > 0
    replies = [each.generate(**REPLY) for each in (session, alone.resume(tmp_path))]
    session.close()
    replies += [spread.generate(IDS, **REPLY) for _ in range(2)]
    page = spread.engine._core.runner.storage.size.page_size
    assert [reply.cached_tokens for reply in replies] == [109, 109, *[109 // page * page] * 2]
    assert_as_cold(replies, [IDS] * 4, alone)
    assert (spread.stats.tiers["device"].misses > 0) == bool(own)


@pytest.mark.slow
def test_low_rank_pages_counters_and_warm_up_on_ranks(demo_folder):
    """With attention as the first layer, a page's rank is the number of its distinct tokens."""
    sizes = {"layers": "3:4", "page_size": 4, "step_tokens": 16, "max_sequences": 2}
    alone = load_small(demo_folder, **sizes, **TIERS)
    tiers = {"device_tokens": 16, "host_tokens": 368, "cold_rank": 2}
    spread = load_small(demo_folder, mesh="dp=2,tp=2", **sizes, **tiers)
    spread.engine._core.warm_up(max_patches=1)
    counter = CompilationCounter()
    prompts = [[kind + 2 * seed for kind in random_ids(seed, 150, 2)] for seed in range(2)]
    ours = spread.logits(prompts)
    asked = spread.stats.tiers["device"]
    with spread.session().append(IDS[:38]) as session:
        for each in session.fork(), session:
            each.generate(**REPLY)
    lossy = spread.logits(IDS)
    assert counter.count == 0 < spread.stats.copied_pages

    within(ours, list(map(alone.logits, prompts)))
    expected = alone.stats.tiers["device"]
    assert asked.hits + asked.misses == expected.hits + expected.misses and asked.misses > 0
    assert np.abs(lossy - alone.logits(IDS)).max() > 0.01
