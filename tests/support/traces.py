"""Compares a trace with results that are named as in the golden files."""

import numpy as np

from support.checkpoints import within


def assert_trace_matches(trace, expected):
    within(trace.logits, expected["logits"])
    within(trace.final_hidden, expected["final_hidden"])
    for index, layer in enumerate(trace.layers):
        assert f"layers.{index}.hidden" in expected
        for name, actual in vars(layer).items():
            wanted = expected.get(f"layers.{index}.{name}")
            if name.endswith("_ids"):
                np.testing.assert_array_equal(actual, wanted, err_msg=f"{name} of layer {index}")
            elif wanted is not None:
                within(actual, wanted)
