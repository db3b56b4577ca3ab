"""Products with INT8, INT4, NVFP4, MXFP8 and FP8 by rows, against NumPy in float64."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_kernels as pk

from support.operators import (
    close,
    edges,
    every_backend,
    every_backend_native_first,
    gradients_close,
    main_backends,
    normal,
)
from support.quantised import (
    E2M1,
    FP8_CODES,
    PACKED_BY_ROWS,
    e4m3,
    e8m0,
    fitting,
    hidden_in_float64,
    weight,
)

BYTES = np.arange(256, dtype=np.uint8)


@every_backend_native_first
@pytest.mark.parametrize("stored", [*PACKED_BY_ROWS, "int8-odd", "int4-odd"])
def test_bfloat16_inputs_meet_unrounded_weights(backend, stored):
    """Weights rounded to BF16 would be off by 100 times the tolerance. The last tiles are partial."""
    rng, inputs = np.random.default_rng(0), fitting(stored, 601)
    matrix, values = weight(rng, stored, 75, inputs)
    x = normal(rng, 21, inputs).astype(jnp.bfloat16)
    x[19:] = np.nan
    out = pk.matmul(x, matrix, rows=19, dtype=jnp.float32, backend=backend)
    close(out, np.nan_to_num(x.astype(np.float64)) @ values.T)


@every_backend_native_first
@pytest.mark.parametrize(
    "formats",
    [
        ("nvfp4", "nvfp4", "mxfp8"),
        ("int4-32", "int4-32", "int8-row-zero"),
        ("int8-32-zero", "int4-128-zero", "fp8-row"),
        ("int4-row", "int8-row", "int4-odd"),
    ],
    ids="+".join,
)
def test_groups_and_experts_whose_three_weights_may_differ(backend, formats):
    rng, inputs, hidden = np.random.default_rng(1), 256, fitting(formats[2], 40)
    shapes = (3, hidden, inputs), (3, hidden, inputs), (3, 19, hidden)
    stacks, (gate, up, down) = zip(
        *map(lambda f, shape: weight(rng, f, *shape), formats, shapes), strict=True
    )
    x, shares, experts = normal(rng, 9, inputs), rng.random((9, 2), np.float32), rng.integers(0, 3, (9, 2))
    options = {"activation": pk.Activation(), "backend": backend}

    @jax.jit
    def products(x, *stacks):
        grouped = pk.grouped_matmul(x, stacks[1], edges([2, 0, 7]), backend=backend)
        gated = pk.gated_mlp(x, *(stack[2] for stack in stacks), **options)
        return grouped, gated, pk.routed_mlp(x, *stacks, experts, shares, **options)

    grouped, gated, routed = products(x, *stacks)
    of_each = np.stack([hidden_in_float64(x, gate[n], up[n]) @ down[n].T for n in range(3)])
    close(grouped, np.concatenate([x[:2] @ up[0].T, x[2:] @ up[2].T]))
    close(gated, of_each[2])
    close(routed, np.sum(shares[..., None] * of_each[experts, np.arange(9)[:, None]], axis=1))


@every_backend
def test_a_packed_matrix_per_head(backend):
    rng = np.random.default_rng(2)
    (matrices, values), x = weight(rng, "int4-16-zero", 3, 13, 48), normal(rng, 5, 3, 48)
    close(pk.matmul(x, matrices, backend=backend), np.einsum("thi,hoi->tho", x, values))


def every_int8():
    """Each code meets each zero point."""
    codes, zero = np.tile(BYTES.view(np.int8), (256, 1)), BYTES.view(np.int8)[:, None]
    return pk.Int8(codes, np.full((256, 1), 0.25, np.float32), zero), (codes.astype(int) - zero) / 4


def nibbles_of_every_byte(rows):
    return np.tile(BYTES, (rows, 1)), np.tile(np.stack([BYTES % 16, BYTES // 16], axis=1).ravel(), (rows, 1))


def every_int4():
    """Each pair of codes meets each zero point. The scale takes all 8 bits of a BF16."""
    (packed, nibbles), zero = nibbles_of_every_byte(16), np.arange(-8, 8, dtype=np.int8)[:, None]
    matrix = pk.Int4(packed, np.full((16, 16), -255, jnp.bfloat16), np.tile(zero, 16))
    return matrix, (nibbles.astype(int) - 8 - zero) * -255


def every_nvfp4():
    """Each pair of codes meets each scale."""
    packed, nibbles = nibbles_of_every_byte(len(FP8_CODES))
    matrix = pk.Nvfp4(packed, np.tile(FP8_CODES[:, None], 32), np.full((len(packed), 1), 3, np.float32))
    return matrix, E2M1[nibbles] * e4m3(FP8_CODES)[:, None] * 3


def every_mxfp8():
    """Each code meets each scale with which it stays a normal float32."""
    scale = np.arange(10, 247, dtype=np.uint8)[:, None]
    codes = np.tile(np.resize(FP8_CODES, 256), (len(scale), 1))
    return pk.Mxfp8(codes, np.tile(scale, 8)), e4m3(codes) * e8m0(scale)


@every_backend
@pytest.mark.parametrize("every_code", [every_int8, every_int4, every_nvfp4, every_mxfp8])
def test_every_code_is_exact(backend, every_code):
    matrix, values = every_code()
    identity = np.eye(values.shape[1], dtype=jnp.bfloat16)
    np.testing.assert_array_equal(pk.matmul(identity, matrix, dtype=jnp.float32, backend=backend), values.T)


@every_backend
@pytest.mark.parametrize(("stored", "codes"), [("nvfp4", [127, 255]), ("mxfp8", [255, 255])])
def test_a_scale_of_nan_spoils_only_its_row(backend, stored, codes):
    matrix, _ = weight(np.random.default_rng(3), stored, 4, 64)
    matrix.scale[[1, 3], [0, -1]] = codes
    out = pk.matmul(np.ones((1, 64), np.float32), matrix, backend=backend)
    assert np.isnan(out[0]).tolist() == [False, True, False, True]


@main_backends
def test_the_gradient_with_respect_to_the_inputs(backend):
    rng = np.random.default_rng(4)
    formats = "int8-32-zero", "int4-row", "nvfp4", "mxfp8"
    matrices, values = zip(*(weight(rng, stored, 7, 64) for stored in formats), strict=True)
    x, cotangents = normal(rng, 3, 64), normal(rng, len(formats), 3, 7)

    def loss(x):
        return jnp.sum(jnp.stack([pk.matmul(x, matrix, backend=backend) for matrix in matrices]) * cotangents)

    gradients_close(jax.jit(jax.grad(loss))(x), np.einsum("fto,foi->ti", cotangents, np.stack(values)))


ints = functools.partial(np.zeros, dtype=np.int8)
octets = functools.partial(np.zeros, dtype=np.uint8)
floats = functools.partial(np.ones, dtype=np.float32)


@pytest.mark.parametrize(
    ("stored", "changes", "message"),
    [
        ("int8-row", {"packed": octets((4, 64))}, "weight must have its codes in int8"),
        ("int4-row", {"packed": ints((4, 32))}, "weight must have its codes in uint8"),
        ("int8-row", {"scale": np.ones((4, 1), np.float16)}, "scales in float32 or bfloat16"),
        ("int8-row", {"scale": floats(4)}, r"scale of weight has shape \[4\]"),
        ("int8-row", {"scale": floats((1, 1))}, r"scale of weight has shape \[1, 1\]"),
        ("int4-row", {"scale": floats((4, 3))}, "64 inputs of weight do not divide into 3 groups"),
        ("int4-row", {"scale": floats((4, 0))}, "do not divide into 0 groups"),
        ("int4-32", {"zero": ints((4, 1))}, r"zero point of weight has shape \[4, 1\], but \[4, 2\]"),
        ("int4-32", {"zero": octets((4, 2))}, "zero point of weight must be int8"),
        ("nvfp4", {"scale": floats((4, 4))}, "both parts of weight must be uint8"),
        ("nvfp4", {"scale": octets((4, 2))}, r"scale of weight has shape \[4, 2\], but \[4, 4\]"),
        ("nvfp4", {"packed": octets((4, 12))}, "weight has 24 inputs, not a multiple of 16"),
        ("nvfp4", {"row_scale": floats(())}, r"row scale of weight has shape \[\], but \[4, 1\]"),
        ("nvfp4", {"row_scale": np.ones((4, 1), jnp.bfloat16)}, "row scale of weight must be float32"),
        ("mxfp8", {"packed": ints((4, 64))}, "both parts of weight must be uint8"),
        ("mxfp8", {"packed": octets((4, 48))}, "weight has 48 inputs, not a multiple of 32"),
        ("mxfp8", {"scale": octets((4, 4))}, r"scale of weight has shape \[4, 4\], but \[4, 2\]"),
    ],
)
def test_a_malformed_weight_is_refused_by_name(stored, changes, message):
    matrix = dataclasses.replace(weight(np.random.default_rng(5), stored, 4, 64)[0], **changes)
    with pytest.raises(ValueError, match=message):
        pk.matmul(floats((1, matrix.shape[-1])), matrix)
