import errno
import gc
import os
import subprocess
import sys

import numpy as np
import pytest

import hla_jax
from hla_jax.cache.tiers.residency import Residency
from hla_jax.engine.compile_count import CompilationCounter

from support.caching import REPLY, TIERS, assert_as_cold, poisoned
from support.checkpoints import load_small, random_ids, within

IDS = random_ids(0, 480)


@pytest.fixture
def on_disk(demo_folder, tmp_path):
    return load_small(demo_folder, device_tokens=48, disk_dir=tmp_path / "cold", disk_tokens=464)


@pytest.mark.parametrize("settings", [{}, {"eviction": "lru", "prefetch": False}])
def test_a_tenth_on_the_device_gives_the_resident_logits(demo_folder, cold, settings):
    llm = load_small(demo_folder, **TIERS, **settings)
    assert poisoned(llm).tiered[3].buffer.shape[:2] == (3, 16)
    within(llm.logits(IDS), cold.logits(IDS), 1e-4)
    assert_as_cold([llm.generate(IDS, **REPLY)], [IDS], cold)
    device, host, disk = llm.stats.tiers.values()
    assert device.hits > 0 and device.seconds_stalled > 0
    assert device.misses > 4 * 48 * 480 // 64  # so steps selected more than the device holds
    assert host.hits == device.misses + llm.stats.prefetched_rows
    assert min(device.bytes_moved, host.bytes_moved) > device.misses * 4 * 24
    assert (llm.stats.prefetched_rows > 0) == (not settings)
    assert disk == hla_jax.TierStats()


@pytest.mark.slow
@pytest.mark.optimized
def test_rows_that_fit_the_device_at_once_give_the_same_bits(demo_folder, cold):
    llm = load_small(demo_folder, step_tokens=1, **TIERS)
    np.testing.assert_array_equal(llm.logits(IDS[:200]), cold.logits(IDS[:200]))
    assert llm.stats.tiers["device"].misses > 100


def test_a_device_smaller_than_one_selection(demo_folder, cold):
    llm = load_small(demo_folder, page_size=1, device_tokens=1, host_tokens=63, step_tokens=4)
    assert llm.model.config.indexers[0].top_k > 1
    within(llm.logits(IDS[:40]), cold.logits(IDS[:40]), 1e-4)


def test_traces_and_streamed_weights_go_through_the_tiers(demo_folder, cold):
    ours, theirs = (each.trace(IDS[:128]) for each in (load_small(demo_folder, stream=True, **TIERS), cold))
    np.testing.assert_array_equal(ours.layers[4].index_ids, theirs.layers[4].index_ids)
    within(ours.logits, theirs.logits)


def test_idle_prefixes_and_live_sequences_come_back_from_the_disk(on_disk, cold, tmp_path):
    prompts = [IDS[:200], IDS[200:400], IDS[:200]]
    replies = [on_disk.generate(prompt, **REPLY) for prompt in prompts]
    assert [reply.cached_tokens for reply in replies] == [0, 0, 192]
    assert_as_cold(replies, prompts, cold)
    _, host, disk = on_disk.stats.tiers.values()
    assert disk.hits == host.misses > 0 == disk.misses
    assert disk.bytes_moved > 0 and disk.seconds_stalled > 0


def flip_bits(file):
    with file.open("r+b") as opened:
        data = np.fromfile(opened, np.uint8)
        data[::512] ^= 1
        opened.seek(0)
        opened.write(data.tobytes())


@pytest.mark.parametrize(
    ("harm", "phrase"), [(flip_bits, "checksum fails"), (lambda file: os.truncate(file, 0), "is missing")]
)
@pytest.mark.parametrize("saving", [False, True])
def test_a_damaged_or_missing_page_is_computed_again(on_disk, cold, tmp_path, caplog, harm, phrase, saving):
    session = on_disk.session().append(IDS[:200])
    for file in (tmp_path / "cold").iterdir():
        harm(file)
    if saving:
        session.save(tmp_path / "saved")
        session = cold.resume(tmp_path / "saved")
    assert_as_cold([session.generate(**REPLY)], [IDS[:200]], cold)
    assert on_disk.stats.cache_losses == 1
    assert on_disk.stats.tiers["disk"].misses > 0
    assert phrase in caplog.text


def test_a_full_disk_is_reported_and_the_model_goes_on(on_disk, cold, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patched:
        patched.setattr(os, "pwrite", full)
        with pytest.raises(hla_jax.CapacityError, match=r"cannot write the cache to .*cold: No space left"):
            on_disk.generate(IDS, **REPLY)
    assert_as_cold([on_disk.generate(IDS, **REPLY)], [IDS], cold)


NEIGHBOUR = """
import os, sys
import hla_jax

engine = hla_jax.EngineConfig(16, 64, 4, 48, disk_dir=sys.argv[2], disk_tokens=464)
llm = hla_jax.load(sys.argv[1], engine=engine)
print(llm.generate(list(range(200)), max_new_tokens=5, ignore_eos=True).tokens, flush=True)
os._exit(0)
"""


@pytest.mark.slow
def test_two_processes_share_a_folder_and_leave_nothing_for_good(demo_folder, cold, tmp_path):
    settings = {"device_tokens": 48, "disk_dir": tmp_path, "disk_tokens": 464}
    session = (llm := load_small(demo_folder, **settings)).session().append(IDS[:200])
    own = set(tmp_path.iterdir())
    shown = subprocess.check_output([sys.executable, "-c", NEIGHBOUR, demo_folder, tmp_path], text=True)
    assert shown.strip() == str(cold.generate(list(range(200)), **REPLY).tokens)
    assert set(tmp_path.iterdir()) > own > set()
    load_small(demo_folder, **settings)
    assert set(tmp_path.iterdir()) == own
    assert_as_cold([session.generate(**REPLY)], [IDS[:200]], cold)
    assert llm.stats.cache_losses == 0
    del llm, session
    gc.collect()
    assert not list(tmp_path.iterdir())


def test_what_fits_no_tier_is_refused_with_the_sizes(demo_folder, tmp_path):
    llm = load_small(demo_folder, device_tokens=48, host_tokens=32, disk_dir=tmp_path, disk_tokens=16)
    with pytest.raises(
        hla_jax.PromptError, match=r"97 tokens.*48 on the device, 32 on the host and 16 on the disk"
    ):
        llm.generate(IDS[:97])
    assert llm.stats.steps == 0
    (tmp_path / "file").touch()
    for settings, error, phrase in (
        (
            {"host_tokens": 2**31 - 1},
            hla_jax.CapacityError,
            "a host tier of 2,147,483,647 tokens.* GB needed",
        ),
        ({"disk_dir": tmp_path / "file"}, hla_jax.ConfigError, "disk_dir .* cannot be written"),
        ({"host_tokens": 16, "cold_rank": 16}, hla_jax.ConfigError, "saves no memory"),
    ):
        with pytest.raises(error, match=phrase):
            load_small(demo_folder, **settings)


def test_nothing_compiles_after_warm_up(demo_folder):
    llm = load_small(demo_folder, **TIERS)
    llm.engine._core.warm_up(max_patches=1)
    counter = CompilationCounter()
    for seed in range(12):
        session = llm.session().append(IDS[: 1 + 35 * seed])
        for each in session.fork(), session:
            each.generate(max_new_tokens=seed, temperature=seed % 2)
    assert min(llm.stats.copied_pages, llm.stats.prefix_hits, llm.stats.tiers["device"].misses) > 0
    assert counter.count == 0


@pytest.mark.parametrize(("by_importance", "leaves"), [(True, 4), (False, 0)])
def test_a_row_of_a_page_that_is_often_selected_outlasts_a_newer_one(by_importance, leaves):
    residency = Residency(2, pages=3, per_page=4, by_importance=by_importance)
    for row in (0, 0, 0, 0, 4):
        residency.note_selected(np.array([row]))
        residency.admit(np.array([row]))
    assert residency.admit(np.array([8]))[2].tolist() == [leaves]


@pytest.mark.parametrize(("right", "leaves"), [(True, 0), (False, 4)])
def test_a_wrong_guess_leaves_first(right, leaves):
    residency = Residency(3, pages=4, per_page=4, by_importance=False)
    residency.admit(np.array([0]))
    residency.admit(np.array([4]), prefetched=True)
    residency.admit(np.array([8, 4][: 1 + right]))
    assert residency.admit(np.array([12]))[2].tolist() == [leaves]
