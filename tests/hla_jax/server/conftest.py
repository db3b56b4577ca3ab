import pytest

from support.checkpoints import load_small
from support.serving import serving


@pytest.fixture(scope="module")
def llm(demo_folder):
    """The server's own. `demo` has the same weights, and gives the library's results."""
    return load_small(demo_folder)


@pytest.fixture(scope="module")
def served(llm):
    with serving(llm) as server:
        yield server


@pytest.fixture(scope="module")
def roomy(demo_folder):
    """A server whose context holds a conversation with tools."""
    with serving(load_small(demo_folder, device_tokens=2048)) as server:
        yield server
