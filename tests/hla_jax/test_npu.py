"""Models on the `npu` test double."""

import pytest

from support import npu
from support.checkpoints import golden

MESHES = """
import os
import jax, numpy as np
import hla_jax

def refusal(mesh):
    try:
        return hla_jax.load("demo", "auto", "xla", mesh, hla_jax.EngineConfig(device_tokens=64)).mesh
    except hla_jax.ConfigError as error:
        return str(error)

report(working=refusal("tp=2"), one_card=refusal(jax.sharding.Mesh(np.array(jax.devices()[:1]), ("tp",))))
os.environ["NPU_DOUBLE_LACKS"] = "all_reduce"
report(refusing=refusal("tp=2"))
jax.lax.psum = lambda x, axis: x
report(skipping=refusal("tp=2"))
"""

# The prompt is five steps of 20 tokens, so only that size and 1 are compiled.
CONTINUATION = """
from support.checkpoints import golden, load_small
from support.npu import acl

folder, expected = golden()
llm = load_small(folder, step_tokens=20)
completion = llm.generate(expected["input_ids"], max_new_tokens=12, ignore_eos=True)
report(backends=sorted(set(llm.backends.values())), tokens=completion.tokens)
report(kernels=sorted({name for name, _ in acl.launches}))
"""


@pytest.mark.slow
def test_a_mesh_is_refused_with_the_reason_unless_an_all_reduce_is_right():
    found = npu.run(MESHES, NPU_DOUBLE_CARDS=2)
    assert found["working"] == "tp=2"
    assert "cannot run on npu: there is only one device" in found["one_card"]
    assert "the double lacks all_reduce" in found["refusing"]
    assert "an all-reduce over 2 devices gave a wrong sum" in found["skipping"]


@pytest.mark.slow
def test_the_golden_continuation_through_the_kernels():
    npu.need_compiler()
    expected = golden()[1]["greedy_ids"].tolist()
    found = npu.run(CONTINUATION)
    assert found["backends"] == ["ascend"]
    assert found["tokens"] == expected
    for operator in ("kda_chunks", "kda_step", "scores", "top_k", "attention", "product", "mix_norm"):
        assert any(operator in kernel for kernel in found["kernels"]), found["kernels"]


@pytest.mark.slow
def test_the_golden_continuation_on_a_plugin_that_skips_kernels():
    npu.need_compiler()
    expected = golden()[1]["greedy_ids"].tolist()
    found = npu.run(CONTINUATION, NPU_DOUBLE_SKIPS=1)
    assert found["backends"] == ["xla"]
    assert "may skip custom calls" in found["log"]
    assert found["tokens"] == expected
    assert found["kernels"] == []
