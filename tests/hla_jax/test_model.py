"""`llm.model` as an ordinary NNX module, and its layers in BF16."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import hla_jax
import pallas_kernels as pk
import sharding
from hla_jax.cache.size import CacheSize
from hla_jax.checkpoint.synthetic import write_random
from hla_jax.families.presets import tiny_config
from hla_jax.layers.batch import ForwardBatch
from hla_jax.layers.hooks import Patch, Recorder
from hla_jax.layers.weights import named_weights

from support.checkpoints import changed, editing_tensors, golden, load_small, random_ids, within
from support.equations import Equations, log_softmax
from support.operators import fast_engine_backends


def test_a_batch_under_jit_gives_the_golden_logits():
    folder, expected = golden()
    ids = expected["input_ids"]
    logits = nnx.jit(lambda model, ids: model(ids))(load_small(folder).model, np.stack([ids[::-1], ids]))
    within(logits[1], expected["logits"])


@pytest.mark.slow
def test_the_gradient_equals_finite_differences_of_the_equations(tmp_path):
    folder = write_random(tmp_path, changed(tiny_config(2), {"text_config.dtype": "float32"}))
    ids = np.array(random_ids(0, 21))
    model = load_small(folder).model

    def loss(model):
        return -jax.nn.log_softmax(model(ids[None, :-1]))[0, np.arange(20), ids[1:]].mean()

    gradients = nnx.jit(nnx.grad(loss))(model)
    chex.assert_tree_all_finite(gradients)
    kda, attention = gradients["layers"][0], gradients["layers"][1]
    checked = {
        "embed_tokens": gradients["embedding"],
        "layers.0.self_attn.f_b_proj": kda["mixer"]["decay_up"],
        "layers.0.self_attn.k_proj": kda["mixer"]["key"],
        "layers.1.self_attn.kv_a_proj_with_mqa": attention["mixer"]["latent_down"],
        "layers.1.block_sparse_moe.gate": attention["feed_forward"]["router"],
        "layers.1.mlp_res_norm": attention["feed_forward_port"]["score_gain"],
    }
    equations, rng = Equations(folder), np.random.default_rng(1)
    for name, gradient in checked.items():
        weight, direction, losses = equations.tensors[name], rng.standard_normal(gradient.shape), []
        for step in (1e-7, -1e-7):
            equations.tensors[name] = weight + step * direction
            losses.append(-log_softmax(equations(ids[:-1])["logits"])[np.arange(20), ids[1:]].mean())
        equations.tensors[name] = weight
        slope = (losses[0] - losses[1]) / 2e-7
        assert np.vdot(gradient[...], direction) == pytest.approx(slope, rel=1e-3, abs=1e-5), name


def test_updated_and_replaced_weights_take_effect_in_the_engine(demo_folder, demo):
    llm = load_small(demo_folder)
    llm.model.head.set_value(-llm.model.head.get_value())
    within(llm.logits("abc"), -demo.logits("abc"))
    equations, mixer = Equations(demo_folder), llm.model.layers[1].mixer
    mixer.query = nnx.Param(mixer.key.get_value())
    equations.tensors["layers.1.self_attn.q_proj"] = equations.tensors["layers.1.self_attn.k_proj"]
    within(llm.logits("abc"), -equations([97, 98, 99])["logits"])


@pytest.mark.parametrize("ids", [[1, 2], [[0.5]], [[266]], [[-1]], [[2**32 + 1]], [[1], [1, 2]], "text"])
def test_bad_ids_are_refused(demo, ids):
    with pytest.raises(hla_jax.PromptError):
        demo.model(ids)


def test_ids_of_a_narrow_type(demo):
    within(demo.model(np.array([[1, 200]], np.uint8))[0], demo.logits([1, 200]))


def test_every_weight_names_logical_axes_that_map_to_a_mesh(demo):
    specs = {}
    for path, variable in named_weights(demo.model):
        axes = variable.get_metadata()["logical_axes"]
        assert len(axes) == variable.get_value().ndim
        specs[path] = tuple(sharding.partition_spec(axes))
    assert specs["layers.1.feed_forward.gate.packed"] == (("sp", "ep", "rest_tp", "attn_tp"), None, None)
    assert specs["layers.0.mixer.output"] == (None, "attn_tp")


def relative_error(actual, expected):
    return np.linalg.norm(np.asarray(actual, np.float32) - expected) / np.linalg.norm(expected)


@fast_engine_backends
def test_bfloat16_layer_by_layer(backend):
    """Each sublayer gets the float32 run's input and choices, so that one flip does not spread."""
    folder, expected = golden()
    exact = load_small(folder).trace(expected["input_ids"])
    model, tokens = load_small(folder, backend, "bfloat16").model, len(exact.tokens)

    @jax.jit
    def sublayers(layer, given):
        batch = ForwardBatch(pk.Sequences.whole(1, tokens), backend, "bfloat16")
        cache = jax.tree.map(jnp.zeros_like, layer.mixer.describe_cache(CacheSize(1, 1, tokens, jnp.uint16)))
        hooks = Recorder(Patch(given, jnp.ones(tokens, bool)))
        attn_out, _ = layer.mixer(given["attn_in"].astype(jnp.bfloat16), cache, batch, hooks)
        ffn_out = layer.feed_forward(given["ffn_in"].astype(jnp.bfloat16), batch, hooks)
        return hooks.computed | {"attn_out": attn_out, "ffn_out": ffn_out}

    for layer, wanted in zip(model.layers, exact.layers, strict=True):
        choices = [name for name in ("index_ids", "expert_ids") if getattr(wanted, name) is not None]
        given = [*choices, "attn_in", "ffn_in", *(["expert_weights"] if "expert_ids" in choices else [])]
        results = sublayers(layer, {name: getattr(wanted, name) for name in given})
        for name in ("attn_out", "ffn_out"):
            assert 1e-4 < relative_error(results[name], getattr(wanted, name)) < 0.02
        for name in choices:
            rows = zip(np.asarray(results[name]), getattr(wanted, name), strict=True)
            assert np.mean([np.isin(ours, theirs) for ours, theirs in rows]) > 0.97


def test_the_bfloat16_engine_stays_near_float32_where_nothing_can_flip(tmp_path):
    config = changed(tiny_config(), {"text_config.num_experts_per_token": 8})
    folder, ids = write_random(tmp_path, config), random_ids(0, 16)
    exact, rounded = (load_small(folder, dtype=dtype, step_tokens=4) for dtype in ("float32", "bfloat16"))
    assert 1e-4 < relative_error(rounded.logits(ids), exact.logits(ids)) < 0.05


def test_a_log_is_one_rate_per_head_however_it_is_stored(folder, demo):
    with editing_tensors(folder) as tensors:
        for name, shape in (("0", (1, 1, 4, 1)), ("1", (4,))):
            name = f"language_model.model.layers.{name}.self_attn.A_log"
            tensors[name] = tensors[name][:4].reshape(shape)
        tensors["language_model.model.layers.2.self_attn.A_log"][4:] = np.nan
    np.testing.assert_array_equal(load_small(folder).logits("abcdef"), demo.logits("abcdef"))
