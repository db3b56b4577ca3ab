"""The PJRT side, on the test double. JAX takes its plugins once, so each set-up is a process of its own."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import pytest
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton

import pallas_kernels as pk
from pallas_kernels.ascend import device, plugin
from pallas_kernels.ascend.compiler import CHIPS, compile_kernel
from pallas_kernels.ascend.entry_point import entry_point
from pallas_kernels.tiles.calls import kernel_calls

from support import npu

KERNELS = """
import os
import jax, jax.numpy as jnp, numpy as np
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton
import pallas_kernels as pk
from pallas_kernels.ascend import device, lowering

x = np.arange(24 * 32, dtype=np.float32).reshape(24, 32)

def add_place(x, _, out):
    row = (pl.program_id(0) * 3 + pl.program_id(1)) * 2 + pl.program_id(2)
    out[row, :] = x[row, :] + row.astype(jnp.float32)

def add_places(x, onto, grid=(2, 3, 2), **options):
    shape, params = jax.ShapeDtypeStruct(x.shape, x.dtype), triton.CompilerParams()
    options |= dict(grid=grid, compiler_params=params, input_output_aliases={1: 0})
    return pl.pallas_call(add_place, shape, **options)(x, onto)

def is_right(result):
    return np.array_equal(result, np.concatenate([x[:12] + np.arange(12)[:, None], -x[12:]]))

def error_of(function, *arguments, **options):
    try:
        jax.block_until_ready(function(*arguments, **options))
    except Exception as error:
        return f"{type(error).__name__}: {error}"

def problem_anew():
    device.problem.cache_clear()
    return device.problem()
"""

# JAX decides at its first compilation whether to keep executables, and says yes only on platforms it knows.
THROUGH_THE_CACHE = """
hits = []
jax.monitoring.register_event_listener(lambda event, **_: hits.append(event.endswith("/cache_hits")))
jax.jit(jnp.negative)(jax.device_put(x, jax.devices("cpu")[0]))
lowering.register()
hits.clear()
report(right=is_right(jax.jit(add_places)(x, -x)), from_cache=any(hits))
"""

WORKING = """
from support.npu import acl

jax.jit(lambda x: report(auto=pk.resolve_backend()) or x)(x)
report(platform=jax.default_backend(), facts=device.metadata(), start_up=acl.launches[1:])

onto, before = jnp.asarray(-x), (len(acl.binaries), len(acl.launches))
twice = jax.jit(lambda x, onto: add_places(x, add_places(x, onto)))(x, onto)
report(in_place=is_right(twice), input_kept=np.array_equal(onto, -x))
report(loads=len(acl.binaries) - before[0], launches=acl.launches[before[1] :])
report(interpreted=is_right(add_places(x, onto, interpret=True)), more=acl.launches[before[1] + 2 :])
jax.jit(add_places, donate_argnums=1)(x, onto).block_until_ready()
report(donated=onto.is_deleted(), too_many=error_of(add_places, x, -x, grid=(64, 32, 32)))

def square(x, out):
    out[...] = jnp.dot(x[...], x[...], precision="highest")

ones = np.ones((16, 16), np.float32)
shape = jax.ShapeDtypeStruct(ones.shape, ones.dtype)
square = pl.pallas_call(square, shape, compiler_params=triton.CompilerParams())
for call in ACL_CALLS:
    acl.failing = {call}
    report(**{call: error_of(square, ones)})
report(start_up_failure=problem_anew())
acl.failing = set()
report(recovered=np.array_equal(square(ones), 16 * ones))
"""

ACL_CALLS = (
    "aclrtBinaryLoadFromData",
    "aclrtBinaryGetFunction",
    "aclrtGetHardwareSyncAddr",
    "aclrtLaunchKernelWithHostArgs",
)

HALF_WORKING = """
from jax.interpreters import mlir
from pallas_kernels.ascend import known_answers

os.environ["NPU_DOUBLE_LACKS"] = "scatter"
report(scatter=problem_anew())
for operation in ("while", "dynamic_update_slice"):
    os.environ["NPU_DOUBLE_LACKS"] = operation
    report(**{operation: known_answers.operations_problem()})
os.environ["NPU_DOUBLE_LACKS"] = "custom_call"
report(custom_call=problem_anew())
del os.environ["NPU_DOUBLE_LACKS"]

first_eight = mlir.lower_fun(lambda x, **_: (x[:8], jnp.arange(8)))
mlir.register_lowering(jax.lax.top_k_p, first_eight, platform="npu")
report(top_k=known_answers.operations_problem())
mlir.register_lowering(jax.lax.sort_p, lambda ctx, *operands, **_: operands, platform="npu")
jax.clear_caches()
report(sort=known_answers.operations_problem())
"""


@pytest.fixture(scope="module")
def keeping_executables(tmp_path_factory):
    npu.need_compiler()
    return {
        "JAX_COMPILATION_CACHE_DIR": tmp_path_factory.mktemp("executables"),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": 0,
    }


@pytest.fixture(scope="module")
def working(keeping_executables):
    return npu.run(f"{KERNELS}{THROUGH_THE_CACHE}ACL_CALLS = {ACL_CALLS}{WORKING}", **keeping_executables)


def test_the_plugin_is_found_and_auto_takes_the_kernels_even_inside_jit(working):
    assert (working["platform"], working["auto"]) == ("npu", "ascend")
    assert working["start_up"] == [["known_answer_mixed", [2, 3, 1]], ["known_answer_vector", [2, 3, 1]]]
    assert working["facts"] == {
        "plugin": str(npu.folder("plugin") / plugin.LIBRARY),
        "active": True,
        "chip": "Ascend910B3",
        "hivmc": str(npu.HERE / "bin/hivmc"),
        "acl": "ok",
        "known_answer": "passed",
        "problem": None,
    }
    assert "hla-jax" not in working["log"]


def test_a_kernel_updates_in_place_and_its_binary_is_not_loaded_again(working):
    assert working["right"] and working["in_place"] and working["input_kept"]
    assert working["launches"] == [["add_place", [2, 3, 2]]] * 2
    assert working["loads"] == 0


def test_buffers_can_be_donated(working):
    assert working["donated"]


def test_an_interpreted_kernel_is_not_launched(working):
    assert working["interpreted"]
    assert working["more"] == []


def test_a_grid_beyond_one_launch_is_refused(working):
    assert "BackendError: kernel add_place has a grid of 65,536 programs" in working["too_many"]


@pytest.mark.parametrize("call", ACL_CALLS)
def test_an_acl_error_names_the_call_the_status_and_the_kernel(working, call):
    assert f"{call} failed with status 507015 for kernel square" in working[call]
    assert "the mock was told to fail" in working[call]


def test_an_acl_error_fails_the_start_up_test_and_leaves_nothing_broken(working):
    assert "aclrtLaunchKernelWithHostArgs failed with status 507015" in working["start_up_failure"]
    assert working["recovered"]


@pytest.mark.slow
def test_a_second_process_runs_a_kernel_from_a_cached_executable(working, keeping_executables):
    second = npu.run(KERNELS + THROUGH_THE_CACHE, **keeping_executables)
    assert not working["from_cache"]
    assert second["from_cache"] and second["right"]


@pytest.mark.slow
def test_a_plugin_that_skips_custom_calls_is_caught():
    npu.need_compiler()
    program = """
report(auto=[pk.resolve_backend(), pk.resolve_backend()], named=error_of(pk.resolve_backend, "ascend"))
jax.jit(jnp.negative, donate_argnums=0)(jnp.asarray(x))
report(cpu=len(jax.devices("cpu")), facts=device.metadata())
"""
    by_its_manual = {  # which leaves the CPU out
        "PJRT_NAMES_AND_LIBRARY_PATHS": f"npu:{npu.folder('plugin') / plugin.LIBRARY}",
        "JAX_PLATFORMS": "npu",
        "LD_LIBRARY_PATH": npu.folder("acl"),
    }
    found = npu.run(KERNELS + program, **npu.PUBLISHED_PLUGIN, **by_its_manual)
    assert found["auto"] == ["xla"] * 2
    assert found["log"].count("slower `xla` path") == 1
    assert "may skip custom calls" in found["log"] and "donated" not in found["log"]
    assert found["named"].startswith("BackendError: backend 'ascend' cannot run")
    assert "may skip custom calls" in found["named"]
    assert found["facts"]["known_answer"] == "failed"
    assert found["cpu"] == 1


@pytest.mark.slow
def test_a_plugin_that_refuses_an_operation_or_gets_it_wrong_is_caught():
    npu.need_compiler()
    found = npu.run(KERNELS + HALF_WORKING)
    for operation in ("custom_call", "scatter", "while", "dynamic_update_slice"):
        assert f"the double lacks {operation}" in found[operation]
    assert found["top_k"] == "XLA's top_k gave a wrong answer"
    assert found["sort"] == "XLA's sort gave a wrong answer"


@pytest.mark.slow
def test_each_missing_part_of_cann_has_its_remedy(tmp_path):
    npu.need_compiler()
    program = """
        import os
        from pallas_kernels.ascend import device
        for variable in ("", "PATH", "SOC_VERSION", "ASCEND_HOME_PATH"):
            if variable:
                os.environ[variable] = ""
            device.problem.cache_clear()
            report(**{variable or "acl": device.problem()})
        report(facts=device.metadata())
    """
    (built := tmp_path / "build/code/xla/bazel-bin/xla/xla_npu/pjrt").mkdir(parents=True)
    (built / "c").symlink_to(npu.folder("plugin"))
    found = npu.run(program, XLA_NPU_ROOT_DIR=tmp_path, LD_LIBRARY_PATH=None)
    for part, cause in {"acl": "libascendcl.so", "PATH": "hivmc", "ASCEND_HOME_PATH": "environment"}.items():
        assert cause in found[part] and "set_env.sh" in found[part]
    assert "Set it to the chip" in found["SOC_VERSION"]
    assert found["facts"]["known_answer"] == "not run"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("first", "changes", "remedy"),
    [
        ("jax.devices()", {}, "Import hla_jax or pallas_kernels before the first use of JAX"),
        ("", {"NPU_DOUBLE_CARDS": 0}, "Check that `npu-smi info` shows a card"),
        ("", {"ASCEND_HOME_PATH": None}, "set_env.sh"),
    ],
)
def test_a_plugin_that_cannot_be_used_leaves_the_cpu_and_a_warning(first, changes, remedy):
    program = f"""
        import jax
        {first}
        from pallas_kernels.ascend import plugin
        report(platform=jax.default_backend(), reason=plugin.inactive_reason())
    """
    found = npu.run(program, **changes)
    assert found["platform"] != "npu"
    assert remedy in found["reason"]
    assert found["log"].count(remedy) == 1


@pytest.fixture
def without_a_plugin(monkeypatch):
    if jax.default_backend() == "npu":
        pytest.skip("this machine has the plugin")
    for variable in ("PJRT_NAMES_AND_LIBRARY_PATHS", "XLA_NPU_ROOT_DIR", "LD_LIBRARY_PATH"):
        monkeypatch.delenv(variable, raising=False)
    device.problem.cache_clear()
    yield
    device.problem.cache_clear()


def test_a_missing_plugin_has_its_remedy(without_a_plugin, monkeypatch, caplog):
    with pytest.raises(pk.BackendError, match=r"was not found.*PJRT_NAMES_AND_LIBRARY_PATHS=npu:"):
        pk.resolve_backend("ascend")
    assert not device.metadata()["active"]
    monkeypatch.setattr(plugin, "_platforms", lambda: ["npu"])
    plugin.register()
    assert "JAX_PLATFORMS asks for an Ascend card" in caplog.text and "Build XLA-NPU" in caplog.text


def test_the_users_plugin_comes_first_and_no_relative_folder_counts(without_a_plugin, monkeypatch, tmp_path):
    (tmp_path / plugin.LIBRARY).touch()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("LD_LIBRARY_PATH", ":.")
    assert plugin.path() is None
    monkeypatch.setenv("LD_LIBRARY_PATH", f":{tmp_path}")
    assert plugin.path() == tmp_path / plugin.LIBRARY
    monkeypatch.setenv("PJRT_NAMES_AND_LIBRARY_PATHS", "other:/other.so,npu:/mine.so")
    assert str(plugin.path()) == "/mine.so"


def test_importing_the_package_starts_neither_jax_nor_pallas():
    program = (
        "import sys, pallas_kernels, jax._src.xla_bridge as bridge\n"
        "print(bridge.backends_are_initialized(), 'jax.experimental.pallas' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True).split() == ["False", "False"]


def hivm_of(kernel, chip, dtype=jnp.float32):
    npu.need_compiler()
    shape = jax.ShapeDtypeStruct((16, 16), dtype)
    (call,) = kernel_calls(pl.pallas_call(kernel, shape, compiler_params=triton.CompilerParams()), shape)
    return compile_kernel(call, CHIPS[chip]).hivm


def test_a_kernel_for_the_950_does_not_ask_for_the_sync_address():
    def square_plus_one(x, out):
        out[...] = jnp.dot(x[...], x[...], precision="highest") + 1

    entry = entry_point(hivm_of(square_plus_one, "950"))
    assert (entry.symbol, entry.arrays, entry.vector_only) == ("square_plus_one", 2, False)
    assert entry.leading == ("ffts_base_address", "sync_block_lock", "workspace")
    assert not entry.uses_sync_address


def test_a_kernel_that_needs_locks_is_refused():
    def set_bits(x, out):
        triton.atomic_or(out, (slice(None), slice(None)), x[...])

    with pytest.raises(pk.BackendError, match="set_bits needs locks"):
        entry_point(hivm_of(set_bits, "910B", jnp.int32))
