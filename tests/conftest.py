import os
import tempfile

import jax
import pytest

pytest.register_assert_rewrite("support")


def pytest_configure(config):
    """Gives the run, with its workers and subprocesses, a compilation cache of its own."""
    if not hasattr(config, "workerinput"):
        cache = tempfile.TemporaryDirectory(prefix="hla-tests-")
        config.add_cleanup(cache.cleanup)
        os.environ["XDG_CACHE_HOME"] = cache.name
        os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")  # torch's idle threads would starve other tests


@pytest.fixture(autouse=True)
def quick_compilation(request):
    """Halves the time of tests that mostly compile, by turning off LLVM's optimiser. XLA's own passes stay.

    `native` keeps it throughout, and `xla` in the operator suite: that is what users run.
    """
    backend = getattr(request.node, "callspec", None) and request.node.callspec.params.get("backend")
    whole_model = request.node.get_closest_marker("slow")
    quick = bool(backend) and not backend.startswith("native") and (backend != "xla" or bool(whole_model))
    jax.config.update("jax_disable_most_optimizations", quick)
    yield
    jax.config.update("jax_disable_most_optimizations", False)


@pytest.fixture(scope="session")
def demo_folder(tmp_path_factory):
    from hla_jax.checkpoint.synthetic import write_demo

    return write_demo(tmp_path_factory.mktemp("demo"))


@pytest.fixture
def folder(demo_folder, tmp_path):
    """A copy of the demo checkpoint, to damage."""
    from support.checkpoints import copy_of

    return copy_of(demo_folder, tmp_path)


@pytest.fixture(scope="session")
def demo(demo_folder):
    from support.checkpoints import load_small

    return load_small(demo_folder)
