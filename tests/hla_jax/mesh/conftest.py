import pytest

from hla_jax.checkpoint.synthetic import write_random
from hla_jax.families.presets import tiny_config

from support.checkpoints import changed


@pytest.fixture(scope="module")
def two_layers(tmp_path_factory):
    """KDA with an MLP, then sparse attention with experts."""
    config = changed(tiny_config(2), {"text_config.dsa_config.index_topk": 6})
    return write_random(tmp_path_factory.mktemp("two"), config)
