"""How a decode step's layers are cut into a few programs."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hla_jax.layers.layer_runs import cut_into_runs

K31 = "dkka" + "kkka" * 22 + "a"


def compiled_layers(kinds, most):
    return sum(map(len, {kinds[run.start : run.stop] for run in cut_into_runs(kinds, most)}))


@given(st.text("dka", min_size=1, max_size=30), st.integers(1, 8))
def test_the_runs_have_each_layer_once_and_in_order(kinds, most):
    runs = cut_into_runs(kinds, most)
    assert [layer for run in runs for layer in run] == list(range(len(kinds)))
    assert len(runs) <= most and all(runs)


@pytest.mark.parametrize(("kinds", "layers"), [("dkkaa", 3), ("a" * 30, 5), ("kkka" * 10, 8), (K31, 33)])
def test_equal_runs_share_a_program(kinds, layers):
    assert compiled_layers(kinds, 6) == layers
