import gc
import io
import os
import sys
import tempfile
from pathlib import Path

import jax
import pytest

pytest.register_assert_rewrite("support")

from support import sampling  # noqa: E402
from support.compilation import compile_quickly  # noqa: E402

jax.config.update("jax_num_cpu_devices", 8)  # for meshes
jax.config.update("jax_traceback_in_locations_limit", 0)
gc.set_threshold(50_000, 20, 100)  # tracing makes many objects, and little garbage
_seconds_since_count = 0


def _is_optimized(item):
    """Tests so marked are compiled as for users, except on the backends whose cases are slow."""
    slow_case = hasattr(item, "callspec") and any(mark.name == "slow" for mark in item.callspec.marks)
    return bool(item.get_closest_marker("optimized")) and not slow_case


def pytest_addoption(parser):
    parser.addoption("--sample", action="store_true", help="run a share of each test's cases, by commit")
    parser.addoption("--keep-touched", action="store_true", help="with --sample, run more of touched suites")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    if config.getoption("sample"):
        changed = sampling.changed_files(config.rootpath) if config.getoption("keep_touched") else ()
        suites, turn = sampling.touched_suites(changed), sampling.turn_of_head(config.rootpath)
        kept = sampling.sample([item.nodeid for item in items], suites, turn)
        config.hook.pytest_deselected(items=[item for item in items if item.nodeid not in kept])
        items[:] = [item for item in items if item.nodeid in kept]
    # First, because going back to optimised code means compiling everything again.
    items.sort(key=lambda item: not _is_optimized(item))


def pytest_configure(config):
    """Gives the run, with its workers and subprocesses, a compilation cache of its own."""
    if not hasattr(config, "workerinput"):
        cache = tempfile.TemporaryDirectory(prefix="hla-tests-")
        config.add_cleanup(cache.cleanup)
        os.environ["XDG_CACHE_HOME"] = cache.name
        os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")  # torch's idle threads would starve other tests
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # workers share a GPU


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    compile_quickly(not _is_optimized(item))


def pytest_runtest_makereport(call):
    """Each kernel that XLA compiles takes memory maps, and past Linux's limit of 65,530 it crashes."""
    global _seconds_since_count
    _seconds_since_count += call.duration
    if _seconds_since_count < 2 or not (maps := Path("/proc/self/maps")).exists():  # counting is slow
        return
    _seconds_since_count = 0
    if maps.read_bytes().count(b"\n") > 40_000:
        jax.clear_caches()
        gc.collect()


@pytest.fixture(scope="session", autouse=True)
def _lasting_programs():
    """Tests load the same models hundreds of times, so here all share programs that outlive them."""
    from hla_jax.layers import program_cache

    with pytest.MonkeyPatch.context() as patch:
        lasting = program_cache.ProgramCache()
        patch.setattr(program_cache, "shared_by", lambda *shapes: lasting)
        yield


@pytest.fixture(scope="session")
def demo_folder(tmp_path_factory):
    from hla_jax.checkpoint.synthetic import write_tiny

    return write_tiny(tmp_path_factory.mktemp("demo"))


@pytest.fixture
def folder(demo_folder, tmp_path):
    """A copy of the demo checkpoint, to damage."""
    from support.checkpoints import copy_of

    return copy_of(demo_folder, tmp_path)


@pytest.fixture(scope="session")
def demo(demo_folder):
    from support.checkpoints import load_small

    return load_small(demo_folder)


@pytest.fixture
def hla(capsys, monkeypatch):
    """Runs the command in this process, and gives its output."""
    from hla_jax import cli

    def run(*arguments, stdin=b"", status=0):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin)))
        with pytest.raises(SystemExit) as end:
            cli.main([str(argument) for argument in arguments])
        shown = capsys.readouterr()
        assert end.value.code == status, shown.err
        return shown

    return run


@pytest.fixture(scope="session")
def demo_orbax(demo_folder, tmp_path_factory):
    from hla_jax.checkpoint.conversion import convert

    return convert(demo_folder, tmp_path_factory.mktemp("orbax")).destination
