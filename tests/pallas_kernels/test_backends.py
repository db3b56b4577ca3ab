from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_kernels as pk
from pallas_kernels import backends
from pallas_kernels.cpu import library

from support.operators import close, every_backend, every_native, normal


def test_an_unknown_backend_is_refused_with_the_choices():
    with pytest.raises(pk.BackendError, match=r"'cuda'.*reference, xla, .*native"):
        pk.resolve_backend("cuda")


def test_the_loop_free_backend_is_xla_with_a_warning():
    x = normal(np.random.default_rng(0), 4, 8)
    with pytest.deprecated_call(match="same as 'xla'"):
        assert pk.resolve_backend("xla:loop-free") == "xla"
        close(pk.matmul(x, x, backend="xla:loop-free"), x @ x.T)


def test_without_the_library_auto_says_so_once_and_native_raises(monkeypatch, caplog):
    monkeypatch.setattr(library, "_open_all", lambda: ({}, "no compiler"))
    backends._warn_once.cache_clear()
    assert [pk.resolve_backend("auto") for _ in range(3)] == ["xla"] * 3
    assert caplog.text.count("slower `xla` path") == 1
    with pytest.raises(pk.BackendError, match="no compiler"):
        pk.resolve_backend("native")


@every_native
def test_more_callers_than_threads_do_not_deadlock(backend):
    rng = np.random.default_rng(0)
    x, matrices = normal(rng, 64, 256), [normal(rng, 256, 256) / 16 for _ in range(8)]
    products = jax.jit(lambda x: sum(pk.matmul(x, m, backend=backend) for m in matrices))
    with ThreadPoolExecutor(8) as threads:
        for out in threads.map(lambda _: np.asarray(products(x)), range(64)):
            close(out, x @ sum(matrices).T)


@every_backend
def test_operators_work_under_vmap(backend):
    rng = np.random.default_rng(1)
    x, matrix = normal(rng, 3, 4, 8), normal(rng, 5, 8)
    close(jax.vmap(lambda x: pk.matmul(x, jnp.asarray(matrix), backend=backend))(x), x @ matrix.T)
