"""DSpark's and DFlash's own logits, against those of `speculators` and `dflash`.

A wrongly wired draft would only lower acceptance, so generated text cannot test it.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_kernels as pk
from hla_jax.cache.pools import pool_dtype
from hla_jax.families import block_draft
from hla_jax.layers.batch import ForwardBatch
from hla_jax.layers.block_draft import BlockDraft
from hla_jax.layers.cache_spec import CacheSpec
from hla_jax.layers.draft_model import Target
from pallas_kernels.pages import as_stored

from support.block_drafts import CASES, DRAFTS, GOLDEN, expected
from support.checkpoints import TOLERANCE, changed, copy_of, editing_json, within
from support.operators import ON_DEVICE, TPU
from support.speculation import load_with, never_backing_off

slow = pytest.mark.slow
_PAGE, _SLOTS, _ROWS = 4, 3, 64
_SEEN = []


def cases(*fast):
    return [pytest.param(name, marks=[] if name in fast else slow) for name in CASES]


class Recording(BlockDraft):
    """Notes the logits from which each token is chosen, with the position and the token of its anchor."""

    def propose(self, last, anchors, caches, batch, target, choose, count):
        def noting(logits, nth):
            jax.debug.callback(functools.partial(_note, nth), batch.positions(len(anchors)), anchors, logits)
            return choose(logits, nth)

        return super().propose(last, anchors, caches, batch, target, noting, count)


def _note(nth, *arrays):
    rows = zip(*map(np.asarray, arrays), strict=True)
    _SEEN.extend((int(position), int(anchor), nth, row) for position, anchor, row in rows if position >= 0)


@pytest.fixture
def load(monkeypatch):
    monkeypatch.setattr(block_draft, "BlockDraft", Recording)
    never_backing_off(monkeypatch)

    def loaded(name, draft=None, mesh=None, draft_tokens=None, **engine):
        return load_with(
            GOLDEN / CASES[name].target, draft or DRAFTS / name, draft_tokens, mesh=mesh, **engine
        )

    return loaded


def engine_errors(llm, name, positions=None, tokens=8):
    """Generates from prefixes of the case's text. Gives the largest error at each stored anchor it met."""
    stored, errors = expected(name), {}
    at = {(n, x): row for row, (n, x) in enumerate(zip(stored["positions"], stored["anchors"], strict=True))}
    is_greedy_text = CASES[name].target.startswith("transformers")
    # Only one prompt goes on along the stored text. The others leave it after their first token.
    for group in positions or ([[1, 5, 16], [24]] if is_greedy_text else [[1, 5, 16, 33]]):
        _SEEN.clear()
        llm.generate([stored["ids"][:n].tolist() for n in group], max_new_tokens=tokens, ignore_eos=True)
        jax.effects_barrier()
        for position, anchor, nth, logits in _SEEN:
            if (position, anchor) in at and (position in group or group == [24]):
                error = np.abs(logits - stored["logits"][at[position, anchor], nth]).max()
                errors.setdefault(position, []).append((nth, error))
    return errors


def assert_matches(errors, name, count=None):
    count = count or expected(name)["logits"].shape[1]
    assert {nth for each in errors.values() for nth, _ in each} == set(range(count))
    assert all(error < TOLERANCE for each in errors.values() for _, error in each), errors


@pytest.mark.parametrize("name", cases("dflash"))
def test_the_engine_gives_the_references_logits(load, name):
    errors = engine_errors(load(name, step_tokens=16), name, tokens=12)
    assert {1, 5, 16} < set(errors)
    assert len(errors) >= (4 if CASES[name].target.startswith("kimi") else 7)
    assert_matches(errors, name)


@slow
@pytest.mark.parametrize(
    "name, mesh",
    [
        ("dflash-causal", "tp=2,sp=2"),
        ("dflash-two-way-window", "dp=2,tp=2"),
        ("dspark-attn-res", "pp=2,sp=2"),
    ],
)
def test_meshes_give_the_references_logits(load, name, mesh):
    errors = engine_errors(load(name, mesh=mesh), name, [[5, 16]])
    assert set(errors) == {5, 16}
    assert_matches(errors, name)


@slow
@pytest.mark.parametrize("name", ["dflash", "dflash-causal"])
def test_fewer_tokens_than_a_block_have_the_same_logits(load, name):
    assert_matches(engine_errors(load(name, draft_tokens=2), name, [[24]]), name, count=2)


@slow
def test_taps_of_hyper_connections_outlive_a_layer_that_is_cut_for_tiers(load):
    """Such a tap is the residual stream itself, which the next layer consumes."""
    errors = engine_errors(
        load("dspark-streams", device_tokens=32, host_tokens=256), "dspark-streams", [[24]]
    )
    assert_matches(errors, "dspark-streams")


@slow
def test_a_cached_prefix_brings_back_the_drafts_ring_and_pages(load):
    llm = load("dflash", page_size=4)
    llm.generate(expected("dflash")["ids"][:24].tolist(), max_new_tokens=10, ignore_eos=True)
    for position in (24, 33):
        llm.generate([[position + n] * 20 for n in range(4)], max_new_tokens=2)  # overwrites every slot
        before = llm.stats.cached_tokens
        errors = engine_errors(llm, "dflash", [[position]])
        assert llm.stats.cached_tokens - before >= position - 5
        assert_matches(errors, "dflash")


@slow
@pytest.mark.parametrize(
    "changes",
    [
        {"dflash_config.target_layer_ids": [0, 1]},
        {"dflash_config.target_layer_ids": [2, 1]},
        {"sliding_window": 6},
        {"is_causal": True},
    ],
    ids=["order", "off-by-one", "window", "causal"],
)
def test_a_miswired_draft_is_caught(load, tmp_path, changes):
    with editing_json((folder := copy_of(DRAFTS / "dflash", tmp_path)) / "config.json") as config:
        config |= changed(config, changes)
    errors = engine_errors(load("dflash", folder), "dflash", [[16]])
    assert max(error for _, error in errors[16]) > 30 * TOLERANCE


class Bench:
    """Runs a draft without the engine, on the stored taps and a cache that is full of NaN."""

    def __init__(self, name, backend="auto", dtype="float32"):
        llm, self.stored = load_with(GOLDEN / CASES[name].target, DRAFTS / name), expected(name)
        self.draft = llm.engine._core.speculation.module
        self.target, self.options = Target(llm.model.embedding, llm.model.output_matrix), (backend, dtype)
        spec = CacheSpec(_SLOTS, _SLOTS * 10, _PAGE, pool_dtype(dtype, backend))
        self.caches = jax.tree.map(
            lambda each: as_stored(jnp.full(each.shape, jnp.nan), each.dtype), self.draft.describe_cache(spec)
        )

    def _sequences(self, starts, stops):
        """The last sequence is always empty. Slots and pages are not in order."""
        lengths = np.subtract([*stops, 0], [*starts, 0])
        pages = np.random.default_rng(0).permutation(_SLOTS * 10).reshape(_SLOTS, -1)
        return pk.Sequences(np.cumsum([0, *lengths]), np.array([*starts, 0]), np.array([2, 0, 1]), pages)

    def observe(self, starts, stops):
        taps = np.full_like(
            self.stored["taps"],
            np.nan,
            shape=(len(self.stored["taps"]), _ROWS, *self.stored["taps"].shape[2:]),
        )
        rows = np.concatenate(list(map(np.arange, starts, stops)))
        taps[:, : len(rows)] = self.stored["taps"][:, rows]
        sequences = self._sequences(starts, stops)
        self.caches = _observe(self.draft, self.target, self.caches, list(taps), sequences, self.options)

    def propose(self, positions):
        """Returns the draft's logits, and the reference's."""
        rows = [self.stored["positions"].tolist().index(n) for n in positions]
        anchors, wanted = np.append(self.stored["anchors"][rows], 0), self.stored["logits"][rows]
        sequences = self._sequences(positions, np.add(positions, 1))
        choices = np.pad(wanted.argmax(-1), [(0, 1), (0, 0)])
        arguments = self.draft, self.target, self.caches, anchors, choices, sequences
        self.caches, logits = _propose(*arguments, self.options)
        return logits[:-1], wanted


@functools.partial(jax.jit, static_argnums=5)
def _observe(draft, target, caches, taps, sequences, options):
    return draft.observe(taps, None, caches, ForwardBatch(sequences, *options), target)[0]


@functools.partial(jax.jit, static_argnums=6)
def _propose(draft, target, caches, anchors, choices, sequences, options):
    logits, batch = [], ForwardBatch(sequences, *options)

    def choose(own, nth):
        logits.append(own)
        return choices[:, nth]

    caches, _ = draft.propose(None, anchors, caches, batch, target, choose, draft.max_tokens)
    return caches, jnp.stack(logits, axis=1)


def _runs_two_sequences_in_chunks(bench, tolerance=TOLERANCE):
    bench.observe([0, 0], [33, 1])  # more than twice around the ring
    within(*bench.propose([33, 1]), tolerance)
    bench.observe([0, 1], [3, 16])  # a new sequence in a used slot, and true rows over a block's
    bench.observe([3, 16], [5, 33])
    within(*bench.propose([5, 33]), tolerance)


@pytest.mark.parametrize("name", cases("dspark-streams"))
def test_chunks_of_two_sequences_give_the_references_logits(name):
    _runs_two_sequences_in_chunks(Bench(name))


@slow
@pytest.mark.parametrize("backend", ["xla", "gpu:interpret", "ascend:interpret", *ON_DEVICE, *TPU])
def test_every_backend_gives_the_references_logits(backend):
    _runs_two_sequences_in_chunks(Bench("dflash", backend))


@slow
def test_bfloat16_stays_near_the_references_logits():
    _runs_two_sequences_in_chunks(Bench("dspark-streams", dtype="bfloat16"), tolerance=0.1)


@slow
def test_a_ring_still_has_the_window_of_a_position_one_round_later():
    """The engine may take the snapshot for position 16 after the next round has accepted every token."""
    bench = Bench("dspark-window")
    bench.observe([0, 0], [16 + bench.draft.max_tokens + 1, 1])
    sequences = bench._sequences([21, 1], [22, 2])
    arguments = bench.draft, bench.target, bench.caches, np.zeros(3, int), np.zeros((3, 4), int), sequences
    bench.caches, _ = _propose(*arguments, bench.options)
    within(*bench.propose([16, 1]))
