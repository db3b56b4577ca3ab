import functools
import re
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton

from pallas_kernels.ascend.compiler import compile_kernel
from pallas_kernels.ascend.simulator import Counts, SimulationError, launch, recording
from pallas_kernels.tiles.calls import kernel_calls

from support.operators import needs_compiler

pytestmark = needs_compiler

BF16 = jnp.bfloat16


def normal(*shape, dtype=np.float32):
    return np.random.default_rng(shape).standard_normal(shape).astype(dtype)


def integers(*values):
    return np.array(values, np.int32)


def compiled(kernel, inputs, outputs, grid=(1,)):
    shapes = [jax.ShapeDtypeStruct(out.shape, out.dtype) for out in outputs]
    function = pl.pallas_call(kernel, shapes, grid=grid, compiler_params=triton.CompilerParams())
    return compile_kernel(kernel_calls(function, *inputs)[0])


def simulated(kernel, inputs, like, grid=(1,)):
    outputs = [np.full_like(out, 77, order="C") for out in like]
    launch(compiled(kernel, inputs, outputs, grid).hivm, grid, [*inputs, *outputs])
    return outputs


def assert_exact(function, inputs, expected):
    def kernel(*refs):
        for out, value in zip(
            refs[len(inputs) :], function(*(x[...] for x in refs[: len(inputs)])), strict=True
        ):
            out[...] = value

    for found, wanted in zip(simulated(kernel, inputs, expected), expected, strict=True):
        np.testing.assert_array_equal(found.astype(np.float64), wanted.astype(np.float64))


def test_casts_round_as_numpy_does():
    def casts(x, byte, whole):
        floats = x.astype(BF16), x.astype(jnp.float16), byte.astype(jnp.float32), whole.astype(jnp.float32)
        return [*floats, (x * 100).astype(jnp.int32), byte.astype(jnp.int32), whole.astype(jnp.int16)]

    x = normal(256)
    x[:2] = 1 + 2**-8, 1 + 3 * 2**-8  # ties in bfloat16
    inputs = x, np.arange(256, dtype=np.uint8), (normal(256) * 2**28).astype(np.int32)
    assert_exact(casts, inputs, casts(*inputs))


def test_integers_masks_and_layouts():
    def function(numpy, k, x):
        ordered = k ^ (k >> 31 & 0x7FFFFFFF)
        chosen = numpy.where((k > 5) & ~(x < 0), x, -1.0)
        spread = (k[:, :, None] + numpy.arange(8, dtype=np.int32)).reshape(16, 256)
        sums = numpy.cumsum(k, 0, np.int32), numpy.cumsum(k, 1, np.int32), k.sum(1, np.int32)
        return [ordered, (k << 3) * k, k >> (k & 7), chosen, x.T, spread, x.max(0), *sums]

    inputs = (normal(32, 16).T * 2**28).astype(np.int32, order="C"), normal(16, 32)
    assert_exact(functools.partial(function, jnp), inputs, function(np, *inputs))


def test_scalars_wrap_round_and_branch():
    def kernel(k, x, out):
        out[0] = k[0] * 0x7654321
        out[1] = k[0] // 7
        out[2] = lax.rem(k[0], 7)
        out[3] = lax.shift_right_logical(k[0], 4)
        out[4] = lax.bitcast_convert_type(x[0] / x[1], jnp.int32)
        out[5] = (x[0] * x[1]).astype(jnp.int32)
        out[6] = lax.while_loop(lambda n: n < k[1], lambda n: 3 * n, jnp.int32(1))
        pl.when(x[0] > x[1])(lambda: out.__setitem__(7, k[1]))
        pl.when(x[0] < x[1])(lambda: out.__setitem__(8, k[1]))

    k, x = integers(-100, 100), np.array([-2.5, 3], np.float32)
    quotient = (x[0] / x[1]).view(np.int32)
    expected = integers((k * 0x7654321)[0], -15, -2, (2**32 - 100) >> 4, quotient, -7, 243, 77, 100)
    np.testing.assert_array_equal(simulated(kernel, (k, x), [expected])[0], expected)


@pytest.mark.parametrize("dtype", [np.float32, BF16])
def test_a_masked_product_accumulates_over_a_grid(dtype):
    def kernel(x, w, steps, out):
        row, column = 32 * pl.program_id(0), 32 * pl.program_id(1)
        rows, columns = row + jnp.arange(32) < 50, column + jnp.arange(32) < 70

        def add(step, total):
            at, real = pl.ds(16 * step, 16), (16 * step + jnp.arange(16) < 43)[None]
            left = triton.load(x.at[pl.ds(row, 32), at], mask=rows[:, None] & real, other=0.0)
            right = triton.load(w.at[pl.ds(column, 32), at], mask=columns[:, None] & real, other=0.0)
            return total + jnp.dot(left, right.T, preferred_element_type=jnp.float32)

        total = lax.fori_loop(0, steps[0], add, jnp.zeros((32, 32), jnp.float32))
        triton.store(out.at[pl.ds(row, 32), pl.ds(column, 32)], total, mask=rows[:, None] & columns[None])

    x, w = normal(50, 43, dtype=dtype), normal(70, 43, dtype=dtype)
    product = x.astype(np.float32) @ w.astype(np.float32).T
    for steps, expected in ((3, product), (0, 0 * product)):
        (found,) = simulated(kernel, (x, w, integers(steps)), [product], (2, 3))
        np.testing.assert_allclose(found, expected, atol=1e-5)


@functools.cache
def exponential_product():
    def kernel(a, b, out):
        out[...] = jnp.exp(jnp.dot((a[...] / 64).T, b[...]))

    a, b = normal(256, 128, dtype=np.float32), normal(256, 16)
    expected = np.exp(a.T / 64 @ b)
    return compiled(kernel, (a, b), [expected]).hivm, (a, b), expected


def is_right_without(pattern):
    hivm, inputs, expected = exponential_product()
    hivm, deleted = re.subn(rf"(?m)^.*{pattern}.*\n", "", hivm) if pattern else (hivm, 1)
    assert deleted
    launch(hivm, (1,), [*inputs, out := np.zeros_like(expected)])
    return np.allclose(out, expected, rtol=1e-5)


@pytest.mark.parametrize(
    "step", ["sync_block_wait", "call @vexp", "call @mma", "call @nd2nz", "call @fixpipe"]
)
def test_a_missing_step_gives_a_wrong_answer_even_after_a_right_one(step):
    assert is_right_without("")
    assert not is_right_without(step)


@pytest.mark.parametrize("unit", ["CUBE", "VECTOR"])
def test_a_missing_signal_is_a_deadlock(unit):
    with pytest.raises(SimulationError, match="deadlock"):
        is_right_without(rf"sync_block_set\[<{unit}>")


@pytest.mark.parametrize(
    ("pattern", "replacement", "message"),
    [
        ("@vexp_", "@vzeta_", "unknown routine vzeta_"),
        (r"(%\w+) = hivm.hir.get_block_idx", r"\1 = hivm.hir.get_sys_cnt", "unknown operation .*get_sys_cnt"),
        (r'"UB_SIZE", \d+', '"UB_SIZE", 8192', "outside UB, which has 1,024 bytes"),
        (r'"L1_SIZE", \d+', '"L1_SIZE", 8192', "outside L1"),
        ("func.func", "nonsense", "cannot read the HIVM"),
    ],
)
def test_what_a_core_cannot_run_is_named(pattern, replacement, message):
    hivm, inputs, expected = exponential_product()
    with pytest.raises(SimulationError, match=message):
        launch(re.sub(pattern, replacement, hivm), (1,), [*inputs, np.zeros_like(expected)])


@functools.cache
def window_hivm():
    def window(x, bounds, out):
        place = jnp.arange(32)
        real = (place >= bounds[1]) & (place < bounds[2])
        out[...] = triton.load(x.at[pl.ds(bounds[0], 32)], mask=real, other=7.0)

    return compiled(window, (normal(40), integers(0, 0, 0)), [normal(32)]).hivm


def window(x, start, first, end, out=None):
    out = np.zeros(32, np.float32) if out is None else out
    return out, launch(window_hivm(), (1,), [x, integers(start, first, end), out])


@pytest.mark.parametrize(("start", "first", "end"), [(8, 0, 32), (-3, 3, 20), (30, 0, 10), (-999, 0, 0)])
def test_only_what_a_mask_selects_is_loaded_and_counted(start, first, end):
    x = normal(40)
    x.flags.writeable = False
    out, counts = window(x, start, first, end)
    expected = np.pad(x[start + first : start + end], (first, 32 - end), constant_values=7)
    np.testing.assert_array_equal(out, expected)
    assert counts == Counts(loaded=[4 * (end - first), 12, 0], stored=[0, 0, 128])


@pytest.mark.parametrize(("size", "start"), [(40, 9), (40, -1), (0, 0)])
def test_an_access_outside_an_array_is_refused(size, start):
    with pytest.raises(SimulationError, match="kernel window: access outside array 0"):
        window(normal(200)[100 : 100 + size], start, 0, 32)


def test_arrays_that_do_not_suit_the_kernel_are_refused():
    read_only = np.frombuffer(bytes(128), np.float32)
    with pytest.raises(SimulationError, match="array 2, which is read-only"):
        window(normal(40), 0, 0, 32, read_only)
    with pytest.raises(SimulationError, match="array 0 is not contiguous"):
        window(normal(80)[::2], 0, 0, 32)
    with pytest.raises(SimulationError, match="takes 3 arrays"):
        launch(window_hivm(), (1,), [normal(40)])


def test_a_gather_loads_only_its_rows():
    def kernel(table, index, out):
        out[...] = table[index[...], :]

    table, index = normal(1000, 32, dtype=BF16), integers(999, 0, 5, 5, 17, 400, 3, 2)
    with recording() as records:
        (found,) = simulated(kernel, (table, index), [table[index]])
    np.testing.assert_array_equal(found, table[index])
    assert records[0].counts.loaded[0] == found.nbytes


def test_launches_from_several_threads_are_right_and_recorded():
    x = normal(40)
    window_hivm()
    with recording() as outer, ThreadPoolExecutor(4) as pool:
        with recording() as inner:
            outputs = list(pool.map(lambda n: window(x, n % 8, 0, 32)[0], range(200)))
        _, counts = window(x, 0, 0, 1)
    window(x, 0, 0, 2)
    np.testing.assert_array_equal(outputs, [x[n % 8 :][:32] for n in range(200)])
    assert (len(inner), len(outer), outer[-1]) == (200, 201, ("window", counts))
