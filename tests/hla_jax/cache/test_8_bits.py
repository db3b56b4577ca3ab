"""The KV cache in 8 bits, with scales."""

import json
import zipfile

import jax
import ml_dtypes
import numpy as np
import pytest

import hla_jax
import pallas_kernels as pk
from hla_jax import memory
from hla_jax.cache.size import CacheSize
from hla_jax.engine.sizing import plan_cache
from hla_jax.files import read_json

from support.caching import REPLY, TIERS, assert_as_cold
from support.checkpoints import ROOT, copy_of, editing_tensors, load_small, random_ids, released, within
from support.meshes import needs_devices
from support.operators import needs_compiler, needs_native
from support.programs import described

pytestmark = needs_native  # only there do two runs round the same values, bit for bit
slow = pytest.mark.slow
IDS = random_ids(0, 200)
FP8, INT8 = {"cache_bits": 8}, {"cache_bits": 8, "cache_dtype": "int8"}
UNSCALED = ROOT / "tests/golden/session-format-1-fp8.zip"
RELEASED_LOGPROBS = {32: -0.05316, 110: -2.9752, 119: -7.69187, 101: -8.75964, 115: -9.50484}
"""Of the next token, when release 143ed6b resumed that session."""


def rounded(x, form):
    """The rounding that docs/long-context.md describes, over the last axis."""
    largest = np.maximum(np.abs(x).max(axis=-1, keepdims=True), 1e-30).astype(np.float64)
    if form == "fp8":
        scale = 2 ** np.ceil(np.log2(largest / 448))
        return np.float32((x / scale).astype(ml_dtypes.float8_e4m3fn).astype(np.float64) * scale)
    unit = 2 ** (np.floor(np.log2(largest / 127)) - 7)
    scale = np.ceil(largest / 127 / unit) * unit
    return np.float32(np.rint(x / scale) * scale)


def rounding_hooks(llm, form):
    rank = llm.config.layers[-1].mixer.latent_rank

    def kv_rows(rows, context):
        return np.concatenate([rounded(part, form) for part in np.split(np.array(rows), [rank], -1)], -1)

    return {"layers.3.kv_rows": kv_rows, "layers.3.index_keys": lambda keys, _: rounded(np.array(keys), form)}


def relative_error(ours, exact):
    return np.linalg.norm(ours - exact) / np.linalg.norm(exact)


@pytest.mark.parametrize(
    ("form", "options"),
    [
        ("fp8", FP8),
        ("int8", INT8),
        pytest.param("int8", INT8 | {"mesh": "dp=2,sp=2,tp=2"}, marks=[slow, needs_devices]),
        pytest.param("fp8", FP8 | TIERS | {"mesh": "sp=2,tp=2"}, marks=[slow, needs_devices]),
        pytest.param("int8", FP8 | {"backend": "ascend:interpret"}, marks=slow),
    ],
    ids=str,
)
def test_the_model_is_the_exact_one_with_its_rows_and_keys_rounded(demo_folder, form, options):
    """With attention as the first layer, every run rounds the same values."""
    exact, ours = (load_small(demo_folder, layers="3:4", **own) for own in ({}, options))
    names = ["logits", "layers.3.attention_weights", "layers.3.index_scores"]
    with exact.hooks(rounding_hooks(exact, form)):
        expected = exact.capture(IDS[:64], names)
    within(ours.logits(IDS[:64]), expected["logits"])
    assert np.abs(exact.logits(IDS[:64]) - expected["logits"]).max() > 3e-3
    if len(options) < 3 and "backend" not in options:
        for name, values in ours.capture(IDS[:64], names).items():
            within(values, expected[name])


@pytest.mark.parametrize("options", [FP8, pytest.param(INT8 | TIERS, marks=slow)], ids=str)
@pytest.mark.slow
def test_keys_and_values_may_differ_in_size_by_any_factor(tmp_path, options):
    llama = ROOT / "tests/golden/transformers/llama"
    with editing_tensors(folder := copy_of(llama, tmp_path)) as tensors:
        for name, tensor in tensors.items():
            power = {"q_proj": 20, "k_proj": -20, "v_proj": 20, "o_proj": -20}.get(name.split(".")[-2], 0)
            if name.endswith("weight") or "o_proj" not in name:
                tensors[name] = (tensor.astype(np.float32) * np.float32(2.0**power)).astype(tensor.dtype)
    ids, plain = random_ids(0, 60, 50), load_small(llama, **options)
    np.testing.assert_array_equal(load_small(folder, **options).logits(ids), ours := plain.logits(ids))
    assert 1e-4 < relative_error(ours, load_small(llama).logits(ids)) < 0.1
    weights = plain.capture(ids, ["layers.0.attention_weights"])["layers.0.attention_weights"]
    within(weights.sum(axis=-1), np.ones(weights.shape[:-1]))


def test_a_row_takes_its_values_and_four_bytes_in_whole_lanes_on_a_tpu(demo):
    mixer = demo.model.layers[3].mixer
    widths = [x.shape[-1] for x in jax.tree.leaves(mixer.describe_cache(CacheSize(1, 1, 16, np.float32)))]
    for lanes, expected in (1, [width + 4 for width in widths]), (128, [128, 128]):
        pools = jax.tree.leaves(mixer.describe_cache(CacheSize(1, 1, 16, np.int8, lanes=lanes)))
        assert [pool.shape[-1] * pool.dtype.itemsize for pool in pools] == expected


@slow
def test_an_automatic_cache_stays_within_the_kernels_reach_unless_that_shortens_the_context(monkeypatch):
    config = read_json(released("kimi-linear-48b-a3b-instruct") / "config.json")
    monkeypatch.setattr(memory, "device_bytes", lambda *_: 50 * 10**9)

    def tokens(backend, longest=1 << 20):
        model = described(config | {"model_max_length": longest}, backend)
        return plan_cache(model, hla_jax.EngineConfig(**FP8), ()).tokens_by_tier[0]

    assert tokens("xla") == tokens("gpu", longest=1 << 22) == 1 << 22
    assert tokens("gpu") == 2**31 // (64 * 580) * 64


@pytest.mark.parametrize(
    ("options", "elsewhere"),
    [
        (FP8, TIERS),
        pytest.param(INT8 | {"top_k_blocks": 3, "block_tokens": 16}, TIERS | {"page_size": 32}, marks=slow),
    ],
    ids=str,
)
@pytest.mark.slow
def test_tiers_and_sessions_change_no_more(demo_folder, tmp_path, options, elsewhere):
    plain = load_small(demo_folder, prefix_cache=False, **options)
    plain.session().append(IDS[:199]).save(tmp_path)
    tiered = load_small(demo_folder, **options | elsewhere)
    assert_as_cold([tiered.resume(tmp_path).generate(IDS[199:], **REPLY)], [IDS], plain)
    assert tiered.stats.cached_tokens == 198 and tiered.stats.tiers["device"].misses > 0


@slow
def test_low_rank_pages_are_made_of_the_values_and_not_the_codes(demo_folder):
    """With attention as the first layer, a page's rank is the number of its distinct tokens."""
    whole, cut = (
        load_small(demo_folder, layers="3:4", **INT8, **own) for own in ({}, TIERS | {"cold_rank": 2})
    )
    assert 0 < relative_error(cut.logits(two_kinds := random_ids(0, 200, 2)), whole.logits(two_kinds)) < 0.01
    assert cut.stats.tiers["host"].hits > 0
    assert relative_error(cut.logits(IDS), whole.logits(IDS)) > 0.03


def next_logprobs(session):
    reply = session.generate(max_new_tokens=1, logprobs=20)
    assert reply.cached_tokens == 49
    return [reply.top_logprobs[0][token] for token in RELEASED_LOGPROBS]


def test_a_session_without_scales_resumes_with_the_same_values(tmp_path):
    session = load_small("demo", **FP8).resume(UNSCALED)
    session.save(path := tmp_path / "again")
    within(next_logprobs(session), list(RELEASED_LOGPROBS.values()), 2e-3)
    with zipfile.ZipFile(UNSCALED) as old, zipfile.ZipFile(path) as new:
        before, after = (json.loads(each.read("session.json")) for each in (old, new))
        assert after == before | {"format": 2, "cache_dtype": "fp8"} and before["format"] == 1
        for name, dtype in ("0", pk.ScaledDtype(np.uint8, 48, 32)), ("1", pk.ScaledDtype(np.uint8, 16)):
            values = dtype.decode(np.frombuffer(new.read(f"layers/2/{name}"), np.uint8).reshape(49, -1))
            codes = np.frombuffer(old.read(f"layers/2/{name}"), ml_dtypes.float8_e4m3fn)
            np.testing.assert_array_equal(values.ravel(), codes.astype(np.float32))
    with pytest.raises(hla_jax.CheckpointError, match="cache_bits was 8, not None"):
        load_small("demo").resume(UNSCALED)


@slow
def test_a_session_moves_between_the_forms(tmp_path):
    session = load_small("demo", **INT8).resume(UNSCALED)
    session.save(tmp_path)
    for each in session, load_small("demo", **FP8).resume(tmp_path):
        within(next_logprobs(each), list(RELEASED_LOGPROBS.values()), 0.05)


@pytest.mark.parametrize("changes", [{"cache_dtype": "int4"}, {"cache_dtype": None}, {"format": 1}], ids=str)
def test_a_session_that_misstates_its_form_is_refused(tmp_path, changes):
    (llm := load_small("demo", **FP8)).resume(UNSCALED).save(tmp_path / "good")
    with zipfile.ZipFile(tmp_path / "good") as good, zipfile.ZipFile(tmp_path / "bad", "w") as bad:
        bad.writestr("session.json", json.dumps(json.loads(good.read("session.json")) | changes))
        for name in good.namelist()[1:]:
            bad.writestr(name, good.read(name))
    with pytest.raises(hla_jax.CheckpointError, match="is damaged"):
        llm.resume(tmp_path / "bad")


@slow
@needs_compiler
def test_the_simulated_ascend_core_reads_int8(demo_folder):
    backends = "ascend:simulate", "native"
    ours, expected = (
        load_small(demo_folder, each, layers="3:4", **INT8).logits(IDS[:16]) for each in backends
    )
    within(ours, expected)
