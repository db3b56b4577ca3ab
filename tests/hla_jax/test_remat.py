"""What a rematerialised function keeps, and what it computes again."""

import collections
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_kernels as pk
from hla_jax.layers import remat

from support.operators import gradients_close, needs_native, normal

pytestmark = needs_native
TOKENS, WIDTH = 16, 256


def layer(x, weight):
    sequences, rows = pk.Sequences.whole(1, len(x)), jnp.tanh(pk.matmul(x, weight))[:, None]
    selected = pk.select(rows, rows[..., 0], rows[None, :, 0], sequences, top_k=4)
    out = pk.attention(rows, rows[None], sequences, scale=0.1, values=(0, WIDTH), selected=selected)
    return x + jnp.sin(out[:, 0]), selected


def loss_through(function, layers=1):
    def loss(x, weight):
        for _ in range(layers):
            x, _ = function(x, weight)
        return jnp.square(x).sum()

    return loss


def arrays():
    rng = np.random.default_rng(0)
    return normal(rng, TOKENS, WIDTH), normal(rng, WIDTH, WIDTH) / 16


@pytest.mark.parametrize(("extra", "products"), [(0, 1), (1, 2)])
def test_only_a_large_product_is_computed_again(extra, products):
    x = jax.ShapeDtypeStruct((remat.LARGEST_KEPT_PRODUCT // (4 * WIDTH) + extra, WIDTH), jnp.float32)
    gradient = jax.jit(jax.grad(loss_through(remat.rematerialised(layer))))
    program = gradient.lower(x, arrays()[1]).compile().as_text()
    kernels = collections.Counter(re.findall(r'target="hla_([a-z]+)_', program))
    assert kernels == {"bulk": products + 1, "select": 1, "attention": 1}  # one product is the backward pass


def test_derivatives_are_unchanged():
    def derivatives(function):
        loss, (x, weight) = loss_through(function), arrays()
        return jax.jit(
            lambda x: (jax.grad(loss, (0, 1))(x, weight), jax.jvp(loss, (x, weight), (x, weight)))
        )(x)

    gradients_close(derivatives(remat.rematerialised(layer)), derivatives(layer))


def test_one_layer_at_a_time_has_its_activations():
    """With `jax.checkpoint` alone, XLA on a CPU may compute those of all layers before the backward pass."""

    def widening(x, weight):
        return pk.matmul(jnp.tanh(pk.matmul(x, weight)), weight.T), None

    x, weight = (jax.ShapeDtypeStruct(shape, jnp.float32) for shape in ((4096, 8), (1024, 8)))
    gradient = jax.jit(jax.grad(loss_through(remat.rematerialised(widening), layers=16)))
    assert gradient.lower(x, weight).compile().memory_analysis().temp_size_in_bytes < 5 * 4096 * 1024 * 4
