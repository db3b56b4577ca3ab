"""Batches, pipelines and failures on a mesh."""

import re

import jax
import numpy as np
import pytest
from flax import nnx

import hla_jax
from hla_jax.checkpoint.synthetic import write_random
from hla_jax.engine.compile_count import CompilationCounter
from hla_jax.families.presets import tiny_config

from support.checkpoints import changed, copy_of, editing_tensors, load_small, random_ids, within
from support.equations import Equations, log_softmax
from support.family_cases import committed
from support.images import noise
from support.meshes import mesh_of, needs_devices

pytestmark = needs_devices
SETTINGS = {"mesh": "pp=2,sp=2,tp=2", "step_tokens": 16, "page_size": 4}
GREEDY = {"ignore_eos": True, "logprobs": True}


@pytest.fixture(scope="module")
def two_layers(tmp_path_factory):
    """KDA with an MLP, then sparse attention with experts, of which each token takes one."""
    changes = {"text_config.dsa_config.index_topk": 6, "text_config.num_experts_per_token": 1}
    return write_random(tmp_path_factory.mktemp("two"), changed(tiny_config(2), changes))


def check(folder, prompt, completion):
    expected = log_softmax(Equations(folder)(prompt + completion.tokens[:-1])["logits"][len(prompt) - 1 :])
    assert completion.tokens == expected.argmax(axis=1).tolist()
    within(completion.logprobs, expected.max(axis=1))


@pytest.mark.slow
def test_mixed_batches_and_preemption_without_compiling(two_layers):
    llm, counter = load_small(two_layers, device_tokens=72, **SETTINGS), CompilationCounter()
    llm.engine._core.warm_up(max_patches=1)
    warmed, prompts = counter.count, [random_ids(length, length) for length in (3, 1, 37, 9, 2, 21, 5)]
    for prompt, completion in zip(prompts, llm.generate(prompts, max_new_tokens=14, **GREEDY), strict=True):
        check(two_layers, prompt, completion)
    stats = llm.stats
    assert stats.preemptions > 0 < stats.mixed_steps and stats.most_steps_in_flight == 2
    assert stats.free_pages == stats.total_pages
    assert sum(stats.expert_load[4:]) == stats.tokens and not any(stats.expert_load[:4])
    llm.logits([1, llm.engine.prompts.image_format.placeholder_id, 2], [noise(0, 28, 28)])
    assert counter.count == warmed


def test_a_prompts_chunks_are_on_both_stages_before_any_result_is_awaited(two_layers, monkeypatch):
    events = []

    def noting(event, function):
        return lambda *arguments: (events.append(event), function(*arguments))[1]

    llm, ids = load_small(two_layers, device_tokens=72, **SETTINGS), random_ids(0, 48)
    run_stage = (executor := llm.engine._core.runner.executor).run_stage
    monkeypatch.setattr(
        executor, "run_stage", lambda stage, *rest: noting(stage.index, run_stage)(stage, *rest)
    )
    monkeypatch.setattr(llm.engine._core._loop, "_finish", noting("wait", llm.engine._core._loop._finish))
    within(llm.logits(ids), Equations(two_layers)(ids)["logits"])
    assert events == [0, 1, 0, "wait", 1, 0, "wait", 1, "wait"]


def test_a_failed_and_an_interrupted_request_leave_the_others_sound(two_layers, tmp_path, monkeypatch):
    with editing_tensors(folder := copy_of(two_layers, tmp_path)) as tensors:
        tensors["language_model.model.embed_tokens.weight"][255] = np.inf
    llm, prompt = load_small(folder, device_tokens=72, **SETTINGS), random_ids(1, 21, 255)
    (sound,) = llm.engine.continuations(
        [llm.engine.prompts.read(prompt, ())], {"max_new_tokens": 12, **GREEDY}
    )
    steps = llm.engine.steps([sound])
    next(steps)
    with pytest.raises(hla_jax.NonFiniteError, match="the embedding"):
        llm.generate([1, 255] * 15)
    next(steps)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(llm.engine._core._loop, "_finish", lambda *_: (_ for _ in ()).throw(KeyboardInterrupt))
        llm.generate(prompt * 2)
    list(steps)
    check(two_layers, prompt, sound.completion())
    assert llm.stats.free_pages == llm.stats.total_pages


@pytest.mark.slow
def test_bfloat16_stays_near_float32_where_nothing_can_flip(tmp_path):
    folder = write_random(tmp_path, changed(tiny_config(2), {"text_config.num_experts_per_token": 8}))
    ids = random_ids(0, 16)
    actual = load_small(folder, dtype="bfloat16", mesh="sp=2,tp=2", step_tokens=8).logits(ids)
    expected = Equations(folder)(ids)["logits"]
    assert 1e-4 < np.linalg.norm(actual - expected) / np.linalg.norm(expected) < 0.05


@pytest.mark.slow
def test_new_weights_may_have_anything_in_their_padding_but_must_have_it():
    folder, ids = committed("llama")[0], [1, 2, 3]
    one, many = load_small(folder), load_small(folder, mesh="tp=7,attn_tp=1")
    assert many.model.layers[0].feed_forward.down.shape != one.model.layers[0].feed_forward.down.shape
    for llm in (one, many):
        nnx.update(llm.model, jax.tree.map(lambda weight: weight + 0.0625, nnx.state(llm.model, nnx.Param)))
    within(many.logits(ids), one.logits(ids))
    many.model.layers[1].feed_forward.up.set_value(np.asarray(one.model.layers[1].feed_forward.up[...]))
    with pytest.raises(hla_jax.ConfigError, match=r"feed_forward\.up has shape .* on this mesh it must have"):
        many.logits(ids)


def test_the_tower_is_whole_on_every_device_of_a_jax_mesh(demo_folder):
    llm = load_small(demo_folder, mesh=mesh_of(tp=2, pp=3))
    assert llm.mesh == "pp=3,tp=2"
    for weight in jax.tree.leaves(llm.model.vision):
        assert [shard.data.shape for shard in weight.addressable_shards] == [weight.shape] * 6


@pytest.mark.parametrize(
    ("mesh", "message"),
    [
        ("tp=3", "tp=3 does not divide the 2 key heads of the model's attention layers"),
        ("tp=8,attn_tp=4", "attn_tp=4 does not divide the 2 key heads"),
        ("pp=3", "pp=3 is more than the model's 2 layers"),
        ("sp=16", "needs 16 devices, and JAX has 8"),
    ],
)
def test_a_refusal_names_meshes_that_load(mesh, message):
    folder = committed("llama")[0]
    with pytest.raises(hla_jax.ConfigError, match=message) as refusal:
        hla_jax.load(folder, mesh=mesh)
    nearest = re.findall(r'"(\S+?)"', str(refusal.value))
    assert len(nearest) == 3 and load_small(folder, mesh=nearest[0]).mesh == nearest[0]


@pytest.mark.parametrize("mesh", [2, {"tp": 2}, "", "cp=2"])
def test_what_is_no_mesh(mesh, demo_folder):
    with pytest.raises(hla_jax.ConfigError, match="mesh"):
        hla_jax.load(demo_folder, mesh=mesh)
