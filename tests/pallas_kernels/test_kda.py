import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_kernels as pk
from pallas_kernels.kda.gates import log_decay as decay_gate

from support.operators import (
    ON_DEVICE,
    close,
    edges,
    every_backend,
    every_native,
    every_tiled,
    gradients_close,
    main_backends,
    normal,
)


def unit(x):
    return x / np.sqrt((x * x).sum(-1, keepdims=True) + 1e-6)


def draw(tokens, heads=3, key=8, value=12, seed=0):
    rng = np.random.default_rng(seed)
    q, k = (unit(normal(rng, tokens, heads, key)) for _ in range(2))
    decay = -np.exp(normal(rng, tokens, heads, key) - 2)
    return [q, k, normal(rng, tokens, heads, value), decay, rng.random((tokens, heads), np.float32)]


def in_float64(q, k, v, log_decay, beta, state=None):
    state = np.zeros((*q.shape[1:], v.shape[2])) if state is None else state.astype(np.float64)
    out = np.zeros(v.shape)
    for t in range(len(q)):
        state = state * np.exp(log_decay[t].astype(np.float64))[..., None]
        error = v[t] - np.einsum("hkv,hk->hv", state, k[t])
        state = state + np.einsum("h,hk,hv->hkv", beta[t], k[t], error)
        out[t] = np.einsum("hkv,hk->hv", state, q[t])
    return out, state


def check(inputs, backend):
    out, state = pk.kda(*inputs, backend=backend)
    expected_out, expected_state = in_float64(*inputs)
    close(out, expected_out)
    close(state[0], expected_state)


@every_backend
@pytest.mark.parametrize("shape", [(1, 2, 128, 128), (37, 1, 5, 3), (50, 2, 24, 83), (5, 1, 160, 260)])
def test_any_size(backend, shape):
    check(draw(*shape), backend)


@every_backend
@pytest.mark.parametrize("rate", [0, -0.01, -2.5, -3, -5])
def test_constant_decay(backend, rate):
    inputs = draw(130)
    inputs[3][:] = rate
    check(inputs, backend)


@every_backend
def test_unbounded_decay_by_channel(backend):
    inputs = draw(33)
    inputs[3][:] = [0, -6, -20, -100, -1e4, -1e30, -np.inf, -1e-3]
    check(inputs, backend)


@every_backend
def test_slow_decay_after_a_burst_of_fast(backend):
    inputs = draw(33)
    inputs[3][:8] = -3e4
    inputs[3][20] = -np.inf
    check(inputs, backend)


@every_backend
def test_one_key_repeated_without_decay(backend):
    q, k, v, decay, beta = draw(130)
    check([q, np.broadcast_to(k[0], k.shape), v, 0 * decay, np.full_like(beta, 0.9)], backend)


@pytest.mark.parametrize("backend", ["gpu:interpret", *ON_DEVICE])
def test_bfloat16_holds_when_keys_repeat_for_any_decay_and_past_the_range_of_float16(backend):
    """Each head is a case."""
    q, k, v, decay, beta = draw(140, 4, 32, 16)
    q[:, :2], k[:, :2], beta[:, :2] = k[0, :2], k[0, :2], 1
    decay[:, 0], decay[:, 1] = 0, -1e-3
    decay[:, 2] = np.resize([0, -6, -20, -100, -1e4, -1e30, -np.inf, -1e-3], 32)
    for x, factor in (q, 1e-9), (k, 1e6), (v, 1e12), (beta, 1e-12):
        x[:, 3] *= factor
    q, k, v = (x.astype(jnp.bfloat16) for x in (q, k, v))
    out, (state,) = pk.kda(q, k, v, decay, beta, backend)
    expected_out, expected_state = in_float64(*map(np.float32, (q, k, v)), decay, beta)
    for actual, expected, axes in (out, expected_out, (0, 2)), (state, expected_state, (1, 2)):
        assert (np.abs(np.float32(actual) - expected).max(axes) < 0.01 * np.abs(expected).max(axes)).all()


@every_backend
def test_decay_is_a_natural_logarithm_in_prefill_and_decode(backend):
    q, k, v, decay, beta = draw(71)
    q = k = np.broadcast_to(k[0], k.shape)
    decay[:], beta[1:] = -0.1, 0
    whole, _ = pk.kda(q, k, v, decay, beta, backend)
    expected = np.exp(-0.1 * np.arange(71))[:, None, None] * np.asarray(whole[0])
    np.testing.assert_allclose(whole, expected, rtol=1e-4)
    state = None
    for t in range(71):
        out, state = pk.kda(*(x[t : t + 1] for x in (q, k, v, decay, beta)), backend, initial_state=state)
        np.testing.assert_allclose(out[0], expected[t], rtol=1e-4)


@every_backend
def test_packed_sequences_with_state_and_padding(backend):
    lengths = [19, 0, 1, 33, 1, 2]
    inputs, bounds = draw(64), edges(lengths)
    for x in inputs:
        x[bounds[-1] :] = np.nan
    start = normal(np.random.default_rng(1), len(lengths), 3, 8, 12)
    out, states = pk.kda(*inputs, backend, boundaries=bounds, initial_state=start)
    for s in range(len(lengths)):
        rows = slice(bounds[s], bounds[s + 1])
        expected_out, expected_state = in_float64(*(x[rows] for x in inputs), start[s])
        close(out[rows], expected_out)
        close(states[s], expected_state)
    np.testing.assert_array_equal(out[bounds[-1] :], 0)


@main_backends
@pytest.mark.parametrize("rate", [-0.05, -5])
def test_gradient(backend, rate):
    inputs = draw(64)
    inputs[3][:] = rate

    def loss(inputs, backend):
        out, state = pk.kda(*inputs, backend, boundaries=[0, 23, 64])
        return jnp.sum(out**2) + jnp.sum(jnp.sin(state))

    gradient = jax.jit(jax.grad(loss), static_argnums=1)
    gradients_close(gradient(inputs, backend), gradient(inputs, "reference"), 1e-4)


def test_wrong_shapes_are_named():
    q, k, v, decay, beta = draw(4)
    with pytest.raises(ValueError, match=r"beta has shape \[3, 3\], but \[4, 3\]"):
        pk.kda(q, k, v, decay, beta[1:])


@every_native
@pytest.mark.parametrize("boundaries", [[0, 9], [0, 3, 2], [-1, 4]])
def test_kernels_refuse_boundaries_outside_the_rows(backend, boundaries):
    with pytest.raises(Exception, match="boundaries must rise"):
        jax.block_until_ready(pk.kda(*draw(4), backend, boundaries=jnp.array(boundaries)))


@pytest.mark.parametrize("boundaries", [[0, 9], [0, 3, 2], [1, 4]])
def test_boundaries_on_the_host_are_checked_before_any_kernel(boundaries):
    x, weights, *_ = inputs = draw(4)
    sequences, backend = pk.Sequences(np.array(boundaries), [0], [0], [[0]]), "gpu:interpret"
    for call in (
        lambda: pk.kda(*inputs, backend, boundaries=boundaries),
        lambda: pk.grouped_matmul(x[:, 0], weights, boundaries, backend=backend),
        lambda: pk.select(x, x[..., 0], x, sequences, top_k=1, backend=backend),
        lambda: pk.attention(x, x[None], sequences, scale=1, values=(0, 8), backend=backend),
    ):
        with pytest.raises(ValueError, match="must rise from 0 to at most the 4 rows"):
            call()


TAPS, ROWS = 4, 40
# Heads, key heads, and the widths of a key, a value and a decay; then the options.
LAYERS = {
    "bounded": ((3, 3, 20, 20, 20), {"lower_bound": -5.0}),
    "softplus": ((3, 3, 20, 20, 20), {"lower_bound": None}),
    "gated-delta-net": ((6, 2, 20, 11, 1), {"lower_bound": None, "silu_gate": True}),
}


def draw_layer(heads, key_heads, key, value, decays):
    rng, channels = np.random.default_rng(2), 2 * key + heads // key_heads * value
    shapes = (key_heads, key), (key_heads, key), (heads, value), (heads, decays), (heads,), (heads, value)
    inputs = pk.KdaInputs(*(normal(rng, ROWS, *shape) for shape in shapes))
    shapes = (TAPS, key_heads, channels), (heads,), (heads, decays), (value,)
    weights = pk.KdaWeights(*(normal(rng, *shape) for shape in shapes))
    shapes = (3, heads, key, value), (3, TAPS - 1, key_heads, channels)
    state = pk.KdaState(*(np.full(shape, np.nan, np.float32) for shape in shapes))
    return inputs._replace(decay=8 * inputs.decay), weights, state


def layer_in_float64(inputs, weights, lower_bound, silu_gate=False):
    def sigmoid(x):
        return 0.5 + 0.5 * np.tanh(x.astype(np.float64) / 2)

    def convolve(x, taps):
        padded = np.pad(x.astype(np.float64), [(TAPS - 1, 0), (0, 0), (0, 0)])
        total = sum(taps[j].reshape(x.shape[1:]) * padded[j : j + len(x)] for j in range(TAPS))
        return total * sigmoid(total)

    _, key_heads, key = inputs.q.shape
    q, k, v = map(convolve, inputs[:3], np.split(weights.taps, [key, 2 * key], axis=-1))
    q, k = (np.repeat(unit(x), v.shape[1] // key_heads, axis=1) for x in (q, k))
    z, rate = inputs.decay + weights.decay_bias, np.exp(weights.log_rate)[:, None]
    decay = -rate * np.logaddexp(0, z) if lower_bound is None else lower_bound * sigmoid(rate * z)
    out, state = in_float64(q / key**0.5, k, v, np.broadcast_to(decay, k.shape), sigmoid(inputs.beta))
    gate = sigmoid(inputs.gate) * (inputs.gate if silu_gate else 1)
    return out / np.sqrt((out**2).mean(-1, keepdims=True) + 1e-5) * weights.gain * gate, state


def feed(inputs, weights, state, start, stop, backend, options):
    """Rows start to stop, in slot 2, beside an empty sequence and padded with NaN."""
    padded = [np.concatenate([x[start:stop], np.full_like(x[stop - start :], np.nan)]) for x in inputs]
    sequences = pk.Sequences(
        edges([0, stop - start]), np.array([0, start]), np.array([2, 2]), np.zeros((2, 1))
    )
    out, state = pk.gated_kda(
        pk.KdaInputs(*padded), weights, state, sequences, eps=1e-5, backend=backend, **options
    )
    np.testing.assert_array_equal(np.asarray(out)[stop - start :], 0)
    return np.asarray(out)[: stop - start], state


@every_backend
@pytest.mark.parametrize("kind", LAYERS)
def test_layer_split_at_every_position_in_a_slot_full_of_nan(backend, kind):
    sizes, options = LAYERS[kind]
    inputs, weights, dirty = draw_layer(*sizes)
    expected_out, expected_state = layer_in_float64(
        pk.KdaInputs(*(x[:37] for x in inputs)), weights, **options
    )
    for cut in range(1, 38):
        first, state = feed(inputs, weights, dirty, 0, cut, backend, options)
        second, state = feed(inputs, weights, state, cut, 37, backend, options)
        close(np.concatenate([first, second]), expected_out, 5e-5)
        close(np.asarray(state.recurrent)[2], expected_state)
        assert all(np.isnan(np.asarray(part)[:2]).all() for part in state)


@every_backend
def test_a_call_of_only_padding_changes_no_bit(backend):
    sizes, options = LAYERS["bounded"]
    inputs, weights, dirty = draw_layer(*sizes)
    _, before = feed(inputs, weights, dirty, 0, 9, backend, options)
    _, after = feed(inputs, weights, before, 9, 9, backend, options)
    for old, new in zip(before, after, strict=True):
        assert np.asarray(old).tobytes() == np.asarray(new).tobytes()


@every_tiled
def test_a_layer_whose_state_is_too_large_for_chunks(backend):
    inputs, weights, state = draw_layer(1, 1, 130, 20, 130)
    options = {"lower_bound": -5.0}
    expected, _ = layer_in_float64(pk.KdaInputs(*(x[:11] for x in inputs)), weights, **options)
    for start, stop in (0, 5), (5, 11):
        out, state = feed(inputs, weights, state, start, stop, backend, options)
        close(out, expected[start:stop], 5e-5)


def test_a_layer_without_tokens_keeps_its_state():
    sizes, options = LAYERS["bounded"]
    inputs, weights, state = draw_layer(*sizes)
    nothing = pk.KdaInputs(*(x[:0] for x in inputs))
    out, after = pk.gated_kda(nothing, weights, state, pk.Sequences.whole(1, 0), eps=1e-5, **options)
    assert out.shape == (0, 3, 20) and after is state


def test_the_bound_is_reached_by_saturation_not_a_clamp():
    weights = pk.KdaWeights(None, np.array([0.3], np.float32), np.zeros((1, 4), np.float32), None)
    np.testing.assert_array_equal(decay_gate(np.zeros((1, 1, 4)), weights, -5.0), -2.5)
