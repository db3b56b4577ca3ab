"""The engine on a mesh, against the outputs of Moonshot's code and of `transformers`."""

import functools

import jax
import numpy as np
import pytest
from flax import nnx

import hla_jax
from hla_jax.checkpoint.synthetic import write_random
from hla_jax.families.presets import tiny_config
from hla_jax.layers.weights import metadata

from support.checkpoints import changed, golden, load_small, random_ids, within
from support.equations import Equations, log_softmax
from support.family_cases import check_against, committed
from support.meshes import needs_devices
from support.operators import expected_dispatch, needs_compiler
from support.traces import assert_trace_matches

pytestmark = needs_devices
MIXED = "pp=2,tp=2,sp=2"


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def load_on(mesh, folder, backend="auto", **engine):
    """Two sizes of step are compiled: one token, and 23, which no mesh divides and no prompt fills."""
    settings = {"step_tokens": 23, "max_sequences": 1, "page_size": 3} | engine
    llm = load_small(folder, backend, mesh=mesh, **settings)
    runner = llm.engine._core.runner
    runner.buckets = [1, runner.buckets[-1]]
    runner.storage.caches = jax.tree.map(
        lambda array: jax.device_put(np.full(array.shape, np.nan, array.dtype), array.sharding),
        runner.storage.caches,
    )
    return llm


def check_continuation(llm, expected):
    completion = llm.generate(expected["input_ids"], max_new_tokens=12, ignore_eos=True, logprobs=True)
    assert completion.tokens == expected["greedy_ids"].tolist()
    within(completion.logprobs, log_softmax(expected["greedy_logits"]).max(axis=1))


@pytest.mark.slow
@pytest.mark.parametrize(
    "mesh", [MIXED, "sp=8", "ep=3", "tp=8", "pp=4", "dp=2,ep=2,tp=2", "sp=2,tp=4,attn_tp=2"]
)
def test_k31_with_images(mesh):
    (folder, text), pictured = golden(), golden(part="image")[1]
    llm = load_on(mesh, folder)
    assert_trace_matches(llm.trace(text["input_ids"]), text)
    check_continuation(llm, text)
    within(llm.logits(pictured["input_ids"], [pictured["image_0"], pictured["image_1"]]), pictured["logits"])
    for length in (1, 2, 5):
        within(llm.logits(text["input_ids"][:length]), text["logits"][:length])


@functools.cache
def glm_experts_on_one_device():
    folder, expected = committed("glm")
    layers = load_small(folder, step_tokens=16).trace(expected["input_ids"]).layers
    return [layer.expert_ids.tolist() for layer in layers if layer.expert_ids is not None]


@pytest.mark.parametrize("mesh", list(map(slow, ["sp=8", "ep=3", "tp=2", "pp=3", MIXED])))
def test_glm_with_images(mesh):
    folder, expected = committed("glm")
    llm = load_on(mesh, folder)
    check_against(llm, expected)
    layers = llm.trace(expected["input_ids"]).layers
    for layer in layers[1:3]:
        np.testing.assert_array_equal(layer.index_ids, expected["index_ids"][0])
    routed = [layer.expert_ids.tolist() for layer in layers if layer.expert_ids is not None]
    assert routed and routed == glm_experts_on_one_device()


@pytest.mark.slow
def test_dense_latent_attention():
    folder, expected = golden("kimi-k3")
    llm = load_on("sp=3,tp=2", folder)
    within(llm.logits(expected["input_ids"]), expected["logits"])
    check_continuation(llm, expected)


@pytest.mark.parametrize(
    ("name", "mesh"),
    [("llama", "sp=4,tp=2"), slow("qwen3.5", MIXED), slow("qwen3.5-moe", "ep=2,tp=3,attn_tp=1")],
)
def test_grouped_queries_a_tied_head_and_widths_that_do_not_divide(name, mesh):
    folder, expected = committed(name)
    check_against(load_on(mesh, folder), expected)


@pytest.mark.slow
def test_no_block_of_fp8_is_split():
    folder, expected = committed("glm-fp8")
    llm = load_on("tp=2", folder)
    mlp, attention = llm.model.layers[0].feed_forward, llm.model.layers[1].mixer
    assert (mlp.down.block, metadata(mlp.down)["unpadded_shape"]) == ((8, 16), (32, 48))
    assert [part[...].addressable_data(1).shape for part in (mlp.down.packed, mlp.down.scale)] == [
        (32, 32),
        (4, 2),
    ]
    assert attention.output.packed[...].addressable_data(1).shape == (32, 48), "two heads are 1.5 blocks"
    within(llm.logits(expected["input_ids"]), expected["logits"])


@pytest.mark.slow
@pytest.mark.parametrize(
    "backend",
    [
        "reference",
        "xla",
        "gpu:interpret",
        "tpu:interpret",
        "ascend:interpret",
        pytest.param("ascend:simulate", marks=needs_compiler),
    ],
)
def test_every_backends_kernels_inside(backend, tmp_path):
    config = changed(tiny_config(2), {"text_config.dsa_config.index_topk": 6})
    folder, ids = write_random(tmp_path, config), random_ids(0, 16)
    llm = load_small(folder, backend, mesh="sp=2,tp=2", step_tokens=8, max_sequences=1, device_tokens=32)
    assert llm.backends == expected_dispatch(backend)
    within(llm.logits(ids), Equations(folder)(ids)["logits"])


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:A gradient is taken with respect to bfloat16")
def test_the_module_under_jit_and_its_gradients():
    folder, expected = committed("qwen3.5-moe")
    ids = expected["input_ids"][:22].reshape(2, 11)

    @nnx.jit
    def gradients(model):
        def loss(model):
            return jax.nn.log_softmax(logits := model(ids))[..., 0].mean(), logits

        return nnx.grad(loss, has_aux=True)(model)

    (split, logits), (whole, _) = (
        gradients(load_small(folder, mesh=mesh).model) for mesh in ("sp=3,tp=2", None)
    )
    within(logits[0], expected["logits"][:11])
    for actual, wanted in zip(jax.tree.leaves(split), jax.tree.leaves(whole), strict=True):
        wanted = np.float32(wanted)
        assert wanted.any()
        within(np.float32(actual)[tuple(map(slice, wanted.shape))], wanted, 0.01 * np.abs(wanted).max())


@pytest.mark.slow
def test_the_module_on_a_pipeline_with_a_tied_head():
    folder, expected = committed("qwen3.5")
    llm = hla_jax.load(folder, mesh="pp=2,tp=2", engine=hla_jax.EngineConfig(device_tokens=64))
    within(llm.model(expected["input_ids"][None, :9])[0], expected["logits"][:9])
