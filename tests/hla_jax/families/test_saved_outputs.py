"""GLM-5.3-Flash, Qwen3.5 and Llama against committed outputs of `transformers`."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from pallas_kernels.arithmetic import rounded

from support.checkpoints import copy_of, editing_json, load_small, within
from support.family_cases import COMMITTED, check_against, committed
from support.operators import engine_backends, needs_native

each_architecture = pytest.mark.parametrize("name", ["glm", "qwen3.5-moe", "llama"])


@engine_backends
@pytest.mark.parametrize("name", COMMITTED)
def test_logits_cached_decoding_and_images(name, backend):
    folder, expected = committed(name)
    check_against(load_small(folder, backend, step_tokens=16), expected)


@pytest.mark.slow
@pytest.mark.parametrize(("page_size", "step_tokens"), [(8, 5), (3, 16)])
def test_glm_selects_whole_groups_and_the_tail_on_shuffled_pages_full_of_nan(page_size, step_tokens):
    folder, expected = committed("glm")
    llm = load_small(folder, page_size=page_size, step_tokens=step_tokens)
    block_manager, runner = llm.engine._core._scheduler.ranks[0].block_manager, llm.engine._core.runner
    holdings = [block_manager.open(tokens) for tokens in (9, 30, 17)]
    for allocation in holdings:
        block_manager.close(allocation)
    runner.storage.caches = jax.tree.map(lambda array: jnp.full_like(array, jnp.nan), runner.storage.caches)
    trace = llm.trace(expected["input_ids"])
    own, reused = trace.layers[1].index_ids, trace.layers[2].index_ids
    np.testing.assert_array_equal(own, expected["index_ids"][0])
    np.testing.assert_array_equal(reused, own)
    assert own[-1, -3:].tolist() == [68, 69, -1]
    assert trace.layers[0].hidden.shape == (70, 4, 32)
    within(trace.logits, expected["logits"])


def test_glms_attention_is_dense_up_to_top_k_and_sparse_after(tmp_path):
    folder, expected = committed("glm")
    with editing_json((folder := copy_of(folder, tmp_path)) / "config.json") as config:
        config["text_config"]["index_topk"] = 72
    dense = load_small(folder, step_tokens=16).logits(expected["input_ids"])
    within(dense[:15], expected["logits"][:15])
    assert np.abs(dense[15:] - expected["logits"][15:]).max() > 0.1


def test_a_rounded_product_is_not_fused_into_its_sum():
    a, b = np.random.default_rng(0).standard_normal((2, 64, 4), np.float32)
    np.testing.assert_array_equal(jax.jit(lambda a, b: rounded(a * b) + b)(a, b), a * b + b)


@pytest.mark.slow
@needs_native
@each_architecture
@pytest.mark.optimized
def test_the_same_bits_in_any_batch_and_after_a_preemption(name):
    folder, expected = committed(name)
    llm, ids = load_small(folder, step_tokens=16), expected["input_ids"].tolist()
    prompts, options = (
        [ids[:30], ids[5:6], ids[3:25]],
        {"max_new_tokens": 30, "ignore_eos": True, "logprobs": True},
    )
    alone = [llm.generate(prompt, **options) for prompt in prompts]
    crowded = load_small(folder, step_tokens=16, device_tokens=96)
    assert crowded.generate(prompts, **options) == alone
    assert crowded.stats.preemptions > 0 < crowded.stats.mixed_steps


@pytest.mark.slow
@pytest.mark.parametrize("name", ["glm-fp8", "qwen3.5-moe", "llama"])
@pytest.mark.filterwarnings("ignore:A gradient is taken with respect to bfloat16")
def test_the_module_gives_the_same_logits_and_has_gradients(name):
    folder, expected = committed(name)
    model, ids = load_small(folder).model, expected["input_ids"][None]

    def loss(model):
        logits = model(ids)
        return jax.nn.log_softmax(logits)[..., 0].mean(), logits[0]

    gradients, logits = nnx.jit(nnx.grad(loss, has_aux=True))(model)
    within(logits, expected["logits"])
    chex.assert_tree_all_finite(gradients)
    assert np.float32(gradients["layers"][0]["mixer_port"]["gain"][...]).any()


@pytest.mark.slow
@each_architecture
def test_bfloat16_stays_near_float32_before_any_choice_can_flip(name):
    folder, expected = committed(name)
    exact, coarse = (
        load_small(folder, dtype=dtype, step_tokens=16).trace(expected["input_ids"][:12]).layers[1].attn_out
        for dtype in ("float32", "bfloat16")
    )
    assert 0 < np.median(np.linalg.norm(coarse - exact, axis=1) / np.linalg.norm(exact, axis=1)) < 0.03
