"""What the operator suite cannot show of the TPU kernels. No test here uses a TPU's compiler."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.pallas import tpu as pltpu

import pallas_kernels as pk
from pallas_kernels import backends
from pallas_kernels.backends import CompileOnlyBackend
from pallas_kernels.matmul import tpu as products
from pallas_kernels.select import scored_select
from pallas_kernels.tiles.calls import kernel_calls
from pallas_kernels.tpu import availability
from pallas_kernels.tpu.launch import VMEM_BYTES

from support.operators import best_positions, close, normal, paged, small_integers, visible_rows
from support.released_kernels import BATCHES, MODELS, released_calls
from support.tpus import GENERATIONS, declared_bytes, lowered_for

KERNELS = {"kda_step", "kda_chunks", "select", "product", "gated_product"}
KERNELS |= {"token_attention", "block_attention", "dense_attention"}
slow = pytest.mark.slow


@pytest.fixture
def strictly():
    """Unwritten memory is NaN, a copy happens only when it is awaited, and a stray one raises."""
    jax.clear_caches()
    with pltpu.force_tpu_interpret_mode(pltpu.InterpretParams(num_cores_or_threads=2, random_seed=0)):
        yield CompileOnlyBackend("tpu")
    jax.clear_caches()


@slow
def test_every_kernel_in_the_strict_interpreter(strictly):
    assert availability.first_problem() == ""


@slow
@pytest.mark.parametrize(("block", "picks"), [(1, 0), (1, 260), (128, 9)])
def test_three_steps_through_both_buffers_in_the_strict_interpreter(strictly, block, picks):
    rng = np.random.default_rng(0)
    pool, sequences = paged(rng, [normal(rng, 1100, 1, 128)], [1], 256)
    q, selected = normal(rng, 1, 2, 72), rng.permutation(-(-1100 // block))[None, :picks] if picks else None
    attend = functools.partial(pk.attention, q, pool, sequences, scale=0.3, values=(0, 64), selected=selected)
    close(attend(block=block, backend=strictly), attend(block=block, backend="reference"))


@slow
def test_top_k_across_squares_with_ties_in_each():
    rng, new = np.random.default_rng(1), [2, 1]
    contexts = [small_integers(rng, total, 128) * (np.arange(128) < 2) for total in (2 * 16384 + 1, 20000)]
    pool, sequences = paged(rng, contexts, new, 256)
    q, weights = small_integers(rng, 3, 2, 128), small_integers(rng, 3, 2)
    ids, scores = scored_select(q, weights, pool, sequences, top_k=1500, backend="tpu:interpret")
    for t, keys in enumerate(visible_rows(contexts, new)):
        assert ids[t].tolist() == best_positions(q[t], weights[t], keys, 1500)
        np.testing.assert_array_equal(scores[t], (weights[t] @ np.maximum(q[t] @ keys.T, 0))[ids[t]])
    assert ids.max() > 16384


@slow
def test_experts_in_several_waves(monkeypatch):
    monkeypatch.setattr(products, "_WAVE_ROWS", 32)
    rng = np.random.default_rng(2)
    arrays = normal(rng, 41, 8), *normal(rng, 3, 5, 8, 8), rng.integers(-1, 5, (41, 3)), normal(rng, 41, 3)
    routed = functools.partial(pk.routed_mlp, *arrays, activation=pk.Activation())
    calls = kernel_calls(lambda: routed(backend="tpu:interpret"))
    assert {call.outputs[0].shape[:2] for call in calls} == {(2, 16)}, "of about 100 pairs"
    close(routed(backend="tpu:interpret"), routed(backend="reference"), 1e-4)


@pytest.mark.parametrize(
    ("row", "kernels"), [((1, 640), ["dense_attention"]), ((1, 576), []), ((8, 256), [])]
)
def test_a_large_pool_is_read_in_place_or_by_the_xla_form(row, kernels):
    sequences = pk.Sequences.whole(1, 1)._replace(page_table=jnp.zeros((1, 16384), jnp.int32))
    attend = functools.partial(
        pk.attention, sequences=sequences, scale=1, values=(0, 128), backend=CompileOnlyBackend("tpu")
    )
    q, pool = (jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in ((1, 8, 128), (16384, 64, *row)))
    assert [call.name for call in kernel_calls(attend, q, pool)] == kernels


def test_auto_falls_back_when_a_kernel_fails_on_the_chip(monkeypatch, caplog):
    """Here each does, since this is no TPU."""
    assert "JAX computes on a" in pk.backend_problem("tpu")
    monkeypatch.setattr(jax, "default_backend", lambda: "tpu")
    backends._warn_once.cache_clear()
    assert pk.resolve_backend("auto") == "xla"
    assert "without its TPU kernels: a small call of kda failed" in caplog.text


def test_a_wrong_answer_is_noticed(monkeypatch):
    toy = availability._Call(lambda interpret, x: 1.05 * x, lambda x: x, (np.ones(3),), {})
    monkeypatch.setattr(availability, "_calls", lambda: {"toy": toy})
    assert availability.first_problem() == "a small call of toy gave a wrong answer"


@slow
@pytest.mark.parametrize("model", MODELS)
def test_at_released_sizes_every_kernel_lowers_to_mosaic_states_its_cost_and_has_room(model):
    names = set()
    for phase in BATCHES:
        for name, function, arguments in released_calls(model, phase, "tpu"):
            calls = kernel_calls(function, *arguments)
            for generation in GENERATIONS if calls else ():
                assert "tpu_custom_call" in lowered_for(generation, jax.jit(function).trace(*arguments)), name
            for call in calls:
                names.add(call.name)
                cost = call.params["cost_estimate"]
                assert cost.flops > 0 < cost.bytes_accessed
                assert 0 < declared_bytes(call, "vmem") < VMEM_BYTES / 2, "half is for values in flight"
                assert 0 < declared_bytes(call, "smem") < 1 << 19, "the chip has 1 MiB"
    assert names == KERNELS
