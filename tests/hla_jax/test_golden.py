"""The engine against the outputs of Moonshot's code."""

import numpy as np
import pytest

from support.checkpoints import copy_of, editing_json, golden, load_small, within
from support.equations import Equations, log_softmax
from support.operators import every_engine_backend, expected_dispatch
from support.traces import assert_trace_matches

pytestmark = pytest.mark.optimized
CASES = [(family, kind) for family in ("kimi-k3.1", "kimi-k3") for kind in ("f32", "mxfp4")]
every_case = pytest.mark.parametrize(("family", "kind"), CASES)


@every_engine_backend
@every_case
def test_logits_and_the_greedy_continuation(family, kind, backend):
    folder, expected = golden(family, kind)
    llm = load_small(folder, backend, step_tokens=16)
    assert llm.backends == expected_dispatch(backend)
    within(llm.logits(expected["input_ids"]), expected["logits"])
    completion = llm.generate(expected["input_ids"], max_new_tokens=12, ignore_eos=True, logprobs=True)
    assert completion.tokens == expected["greedy_ids"].tolist()
    within(completion.logprobs, log_softmax(expected["greedy_logits"]).max(axis=1))


@pytest.mark.parametrize(
    "backend",
    [pytest.param(f"{chip}:interpret", marks=pytest.mark.slow) for chip in ("ascend", "gpu", "tpu")],
)
def test_the_pallas_kernels_in_the_interpreters(backend):
    folder, expected = golden()
    llm = load_small(folder, backend, step_tokens=20, device_tokens=128)
    assert llm.backends == expected_dispatch(backend)
    within(llm.logits(expected["input_ids"]), expected["logits"])
    completion = llm.generate(expected["input_ids"], max_new_tokens=12, ignore_eos=True, logprobs=True)
    assert completion.tokens == expected["greedy_ids"].tolist()
    within(completion.logprobs, log_softmax(expected["greedy_logits"]).max(axis=1))


@every_engine_backend
@every_case
def test_every_layer_its_selected_tokens_and_its_experts(family, kind, backend):
    folder, expected = golden(family, kind)
    assert_trace_matches(load_small(folder, backend, step_tokens=16).trace(expected["input_ids"]), expected)


@every_case
def test_the_equations_that_check_other_shapes(family, kind):
    folder, expected = golden(family, kind)
    results = Equations(folder)(expected["input_ids"])
    for name, values in results.items():
        within(values, expected[name])


def test_attention_is_dense_up_to_top_k_and_sparse_after(tmp_path):
    folder, expected = golden()
    folder = copy_of(folder, tmp_path)
    with editing_json(folder / "config.json") as config:
        top_k = config["text_config"]["dsa_config"]["index_topk"]
        config["text_config"]["dsa_config"]["index_topk"] = 512
    dense = load_small(folder).logits(expected["input_ids"])
    assert len(dense) >= 4 * top_k
    within(dense[:top_k], expected["logits"][:top_k])
    assert np.abs(dense[top_k:] - expected["logits"][top_k:]).max() > 0.1
