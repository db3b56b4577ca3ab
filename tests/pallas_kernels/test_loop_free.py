"""The rewriter's rules at their edges, and what the shared suite does not ask of the loop-free forms."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import pallas_kernels as pk
from pallas_kernels.loop_free import ordering, pieces, rewritten

from support.operation_list import unlisted
from support.operators import close, normal, paged

BACKEND = "xla:loop-free"
EDGES = np.array([-np.inf, -3e38, -2.5, -1.0, -0.0, 0.0, 2e-38, 1.0, 1.0, 3e38, np.inf, np.nan], np.float32)
INTEGERS = np.array([-7, -6, -1, 0, 1, 5, 2**31 - 1], np.int32)
GRID = np.arange(24, dtype=np.float32).reshape(4, 3, 2)


def listed(function, *arguments):
    """The result of a program that holds only listed operations."""
    lowered = jax.jit(function).lower(*arguments)
    assert unlisted(lowered.as_text()) == set()
    return lowered.compile()(*arguments)


CASES = {
    "floats": (lambda x: (jnp.minimum(x, x[5]), abs(x), jnp.sign(x), jnp.isfinite(x), x**2), EDGES),
    "integers": (lambda x: (x // 3, x % 3, x % -4, jnp.minimum(x, 1), jnp.arange(1000)), INTEGERS),
    "logic": (lambda x: (~x | x[0], x.any(axis=1), x.all(axis=1)), GRID % 5 > 1),
    "pad": (lambda x: jnp.pad(x, [(0, 2), (1, 0), (0, 0)], constant_values=7), GRID),
    "gather": (lambda i: [jnp.take(GRID, i, 1, mode=mode) for mode in ("fill", "clip")], INTEGERS),
    "scatter": (lambda i: jnp.array(GRID).at[i, i[1]].set(-GRID[0], mode="drop"), np.int32([4, 2, -1])),
    "slice": (lambda i: lax.dynamic_slice(GRID, (i, i, 0), (2, 2, 2)), np.int32(2)),
    "update": (lambda i: lax.dynamic_update_slice(GRID, -GRID[:1, :2], (i, i, 0)), np.int32(2)),
    "order": (lambda x: (jnp.sort(x), lax.top_k(x, 5)), np.float32([2, -np.inf, 7, 2, np.inf, -1, 2])),
    "scan": (lambda x: lax.scan(lambda c, row: (2 * c + row, c), x[0], x, reverse=True), GRID),
}


@pytest.mark.parametrize("case", CASES)
def test_rules_are_exact(case):
    function, x = CASES[case]
    jax.tree.map(np.testing.assert_array_equal, listed(rewritten(function), x), jax.jit(function)(x))


def test_functions_that_the_plugin_lacks_keep_their_relative_precision():
    x = np.float32([*np.logspace(-30, 38, 300), *np.linspace(-1, 3, 200), -2, np.inf, np.nan])
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(listed(rewritten(jnp.log1p), x), np.log1p(np.float64(x)), rtol=5e-7)
    x = np.float32([*np.linspace(-6, 4, 200), -np.inf, np.inf, np.nan])
    np.testing.assert_allclose(listed(rewritten(lax.erfc), x), list(map(math.erfc, x)), rtol=3e-6)


@pytest.mark.parametrize(
    ("name", "function"),
    [
        ("while", lambda x: lax.fori_loop(0, x[0], lambda _, y: y + 1, x)),
        ("scatter-add", lambda x: x.at[x].add(1)),
        ("or", lambda x: x | 1),
    ],
)
def test_a_primitive_without_a_rule_is_named(name, function):
    with pytest.raises(pk.BackendError, match=f"cannot express the primitive `{name}`"):
        jax.jit(rewritten(function)).trace(INTEGERS)


def test_the_check_reads_the_bodies_of_reductions():
    assert unlisted(jax.jit(lambda x: x.min() + x.prod()).lower(GRID).as_text()) == {"reduce(multiply)"}


def test_the_threshold_search_tells_neighbouring_floats_apart_at_any_size():
    rng, count, k = np.random.default_rng(0), ordering.MOST_RANKED + 77, 500
    centres = np.float32([1, -1, 2, 0.3, 3e38, -3e38, 2.0**127, 2.0**-125, -(2.0**-125)])
    near = (centres.view(np.int32)[:, None] + rng.integers(-200, 200, (9, count), np.int32)).view(np.float32)
    wide = normal(rng, count) * np.float32(10) ** rng.integers(-30, 30, count).astype(np.float32)
    x = np.vstack(
        [near, wide, rng.choice(EDGES[:-1], count), np.where(wide > 1, np.inf, -np.inf)], dtype=np.float32
    )
    picks = listed(rewritten(lambda x: ordering.marked_positions(ordering.largest(x, k), k)), x)
    np.testing.assert_array_equal(picks, np.sort(np.argsort(-x, kind="stable")[:, :k]))


def test_nan_spoils_its_own_sequence_from_its_own_token_on():
    rng = np.random.default_rng(1)
    q, k, v = (normal(rng, 6, 2, 4) / 2 for _ in range(3))
    v[1, 0, 0], cuts = np.nan, [0, 3, 6]
    pool, sequences = paged(rng, [v[:3], v[3:]], [3, 3], 2)

    def both(backend):
        out, states = pk.kda(q, k, v, -abs(q), abs(k[..., 0]), backend, boundaries=cuts)
        return out, pk.attention(q, pool, sequences, scale=1, values=(0, 4), backend=backend), states

    (*outs, states), (*wanted, wanted_states) = listed(functools.partial(both, BACKEND)), both("reference")
    for out, expected in zip(np.array(outs), np.array(wanted), strict=True):
        close(out[[0, 3, 4, 5]], expected[[0, 3, 4, 5]])
        assert np.isnan(out[1:3, 0, 0]).all()
    close(states[1], wanted_states[1])
    assert np.isnan(states[0, 0]).any()


def test_pieces_give_what_the_whole_does(monkeypatch):
    monkeypatch.setattr(pieces, "PIECE", 100)
    rng = np.random.default_rng(2)
    q, x, stack = normal(rng, 3, 2, 4), normal(rng, 3, 8), normal(rng, 7, 5, 8) / 3
    pool, sequences = paged(rng, [normal(rng, 11, 1, 4)], [3], 4)
    codes = pk.Fp8(rng.integers(0, 100, (30, 8), np.uint8), normal(rng, 6, 2) / 9, (5, 4))

    def everything(backend):
        picks = pk.select(q, q[..., 0], pool[:, :, 0], sequences, top_k=6, backend=backend)
        attend = functools.partial(pk.attention, q, pool, sequences, scale=1, values=(0, 4), backend=backend)
        matrices, options = (
            (stack, -stack, stack.swapaxes(1, 2)),
            {"activation": pk.Activation(), "backend": backend},
        )
        experts = [
            pk.routed_mlp(
                x, *matrices, np.int32([[6, 0, 3], [1, 6, 2], [5, 4, 0]])[:, :n], x[:, :n], **options
            )
            for n in (2, 3)
        ]
        products = (
            pk.matmul(x, codes, backend=backend),
            pk.grouped_matmul(x, stack, [0, 0, 1, 1, 1, 1, 2, 3], backend=backend),
        )
        return picks, attend(), attend(selected=picks), experts, products

    jax.tree.map(close, listed(lambda: everything(BACKEND)), jax.jit(lambda: everything("reference"))())


def test_decoding_unpacks_only_the_chosen_experts():
    def flops(count):
        stack = pk.Mxfp4(*(jax.ShapeDtypeStruct((count, 64, size), jnp.uint8) for size in (32, 2)))
        routed = functools.partial(pk.routed_mlp, activation=pk.Activation(), backend=BACKEND)
        lowered = jax.jit(routed).lower(
            jnp.ones((1, 64)), stack, stack, stack, np.int32([[0, 1]]), jnp.ones((1, 2))
        )
        return lowered.cost_analysis()["flops"]

    assert flops(896) == flops(8) > 0


def test_pieces_take_turns_so_attention_never_holds_all_its_scores():
    patches, heads = 8192, 8
    attend = functools.partial(pk.attention, scale=1, values=(8, 16), causal=False, backend=BACKEND)
    arrays = (
        jax.ShapeDtypeStruct(shape, jnp.float32) for shape in ((patches, heads, 8), (1, patches, heads, 16))
    )
    compiled = jax.jit(attend).lower(*arrays, pk.Sequences.whole(1, patches)).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 4 * heads * patches**2 / 2
