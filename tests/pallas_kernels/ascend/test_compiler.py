import functools

import jax
import jax.numpy as jnp
import pytest
from jax.experimental.pallas import triton

import pallas_kernels as pk
from pallas_kernels.ascend import cache, tools
from pallas_kernels.ascend.compiler import CompileError, compile_kernel
from pallas_kernels.tiles.calls import kernel_calls
from pallas_kernels.tiles.launch import launch
from pallas_kernels.tiles.targets import target_of

from support.operators import needs_compiler


def call_of(function, side):
    def kernel(place, x, out):
        out[...] = function(x[...])

    shape, options = jax.ShapeDtypeStruct((side, side), jnp.float32), {"grid": (1,), "tile": {"rows": side}}
    return kernel_calls(
        lambda x: launch(target_of("ascend"), kernel, [x], [shape], name="toy", **options), shape
    )[0]


@needs_compiler
@pytest.mark.parametrize(("function", "buffer"), [(jnp.exp, "UB"), (lambda x: x @ x, "L0C")])
def test_an_overflow_names_the_kernel_the_tile_and_the_buffer(function, buffer):
    message = (
        rf"kernel toy \(tile: 256 rows\) on Ascend910B3: the {buffer} buffer overflows: it needs 262,144"
    )
    with pytest.raises(CompileError, match=message):
        compile_kernel(call_of(function, 256))


@needs_compiler
def test_a_mask_that_is_no_rectangle_is_refused():
    def kernel(place, x, out):
        triton.store(out, x[...], mask=x[...] > 0)

    shape = jax.ShapeDtypeStruct((16, 16), jnp.float32)
    masked = functools.partial(launch, target_of("ascend"), kernel, name="toy", grid=(1,), tile={})
    with pytest.raises(CompileError, match="mask"):
        compile_kernel(*kernel_calls(lambda x: masked([x], [shape]), shape))


@needs_compiler
def test_what_only_cuda_has_is_named():
    with pytest.raises(CompileError, match=r"kernel toy .* __nv_atanf"):
        compile_kernel(call_of(jnp.arctan, 16))


@needs_compiler
def test_a_kernel_compiles_once_and_again_if_its_entry_is_damaged(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    runs, run = [], tools.run
    monkeypatch.setattr(
        tools, "run", lambda tool, *rest, **text: runs.append(tool) or run(tool, *rest, **text)
    )
    first = compile_kernel(call_of(jnp.exp, 32))
    assert first.buffers["UB"] >= 32 * 32 * 4
    assert compile_kernel(call_of(jnp.exp, 32)) == first
    assert runs.count(tools.COMPILER) == 1
    (entry,) = cache.folder().iterdir()
    whole = entry.read_bytes()
    for damaged in (b"", whole[:-40], whole[:100] + bytes([whole[100] ^ 1]) + whole[101:]):
        entry.write_bytes(damaged)
        assert compile_kernel(call_of(jnp.exp, 32)) == first
    assert runs.count(tools.COMPILER) == 4
    assert compile_kernel(call_of(jnp.exp, 32), "Ascend910_9382").hivm != first.hivm


@needs_compiler
def test_an_adapter_that_crashes_or_errs_by_chance_is_run_again(tmp_path, monkeypatch):
    expected, run = compile_kernel(call_of(jnp.exp, 32)), tools.run

    def unsteady(tool, *rest, **text):
        done = run(tool, *rest, **text)
        if tool == tools.ADAPTER and faults:
            done.returncode, done.stdout = faults.pop(), done.stdout.replace("math.exp", "math.log")
        return done

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(tools, "run", unsteady)
    faults = [-11, -11, 0]
    assert compile_kernel(call_of(jnp.exp, 32)) == expected
    faults = [-11] * 8
    with pytest.raises(CompileError, match="triton-adapter-opt failed with status -11"):
        compile_kernel(call_of(jnp.exp, 16))


@needs_compiler
def test_a_cache_that_cannot_be_written_is_no_error(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "file"))
    assert "vexp" in compile_kernel(call_of(jnp.exp, 16)).hivm


def test_missing_tools_give_the_command_that_installs_them(tmp_path, monkeypatch):
    for variable in ("XDG_DATA_HOME", "PATH"):
        monkeypatch.setenv(variable, str(tmp_path))
    with pytest.raises(pk.BackendError, match=rf"pip install .* --target {tmp_path}.* triton-ascend=="):
        pk.resolve_backend("ascend:simulate")
