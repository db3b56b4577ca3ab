import jax.numpy as jnp
import numpy as np
import pytest

import pallas_kernels as pk

from support.operators import close, every_backend, normal


def rms(x, gain, eps):
    return x / np.sqrt((x.astype(np.float64) ** 2).mean(-1, keepdims=True) + eps) * gain.astype(np.float64)


@every_backend
@pytest.mark.parametrize("width", [1, 83, 7168])
def test_mix_of_the_first_sources(backend, width):
    rng = np.random.default_rng(0)
    sources = normal(rng, 9, 20, width) * np.float32(3) ** rng.integers(-3, 3, (9, 1, 1)).astype(np.float32)
    score_gain, gain = normal(rng, width).astype(jnp.bfloat16), normal(rng, width)
    score_weight = 2 * normal(rng, width) * width**-0.5
    for count in (9, 4, 1):
        sources[count:] = np.nan
        shares = np.exp(rms(sources[:count], score_gain, 1e-3) @ score_weight)[..., None]
        expected = rms((shares * sources[:count]).sum(0) / shares.sum(0), gain, 1e-3)
        expected[17:] = 0
        out = pk.mix_norm(sources, count, score_gain, score_weight, gain, eps=1e-3, rows=17, backend=backend)
        close(out, expected)


@every_backend
@pytest.mark.parametrize("width", [37, 7168])
def test_rms_and_layer_norm(backend, width):
    rng = np.random.default_rng(1)
    x, gain, bias = normal(rng, 11, width) + 5, normal(rng, width), normal(rng, width)
    close(pk.norm(x, gain, eps=0.1, backend=backend), rms(x, gain, 0.1))
    close(pk.norm(x, gain, eps=0.1, gain_offset=1, backend=backend), rms(x, gain + 1, 0.1))
    close(
        pk.norm(x, gain, bias, eps=0.1, backend=backend), rms(x - x.mean(1, keepdims=True), gain, 0.1) + bias
    )
