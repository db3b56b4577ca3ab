"""A change to a loaded model takes effect in the engine, or is refused by name."""

import dataclasses

import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import hla_jax

from support.caching import REPLY, assert_as_cold, noise_image
from support.checkpoints import load_small, random_ids, within
from support.family_cases import committed
from support.meshes import needs_devices

PROMPT = random_ids(0, 40)


@pytest.fixture
def llm(demo_folder):
    return load_small(demo_folder)


def test_a_numpy_weight_that_is_changed_in_place_and_set_again(llm, demo_folder):
    weight, cold = llm.model.layers[0].mixer.output, load_small(demo_folder, prefix_cache=False)
    weight.set_value(values := np.array(weight[...], np.float32))
    session, before = llm.session().append(PROMPT), llm.generate(PROMPT, **REPLY)
    values *= 2
    assert llm.generate(PROMPT, **REPLY) == before
    weight.set_value(values)
    cold.model.layers[0].mixer.output.set_value(jnp.array(values))
    replies = [llm.generate(PROMPT, **REPLY), session.generate(**REPLY)]
    assert (before.cached_tokens, replies[0].cached_tokens, llm.stats.sessions_dropped) == (32, 0, 1)
    assert replies[0].logprobs != before.logprobs
    assert_as_cold(replies, [PROMPT] * 2, cold)


@pytest.mark.slow
def test_a_numpy_weight_of_the_vision_tower_ends_its_cached_features(llm):
    weight = nnx.to_flat_state(nnx.state(llm.model.vision.embedding))[0][1]
    weight.set_value(values := np.array(weight[...]))
    before = llm.image_features(noise_image(0))
    values += 1
    weight.set_value(values)
    assert np.abs(llm.image_features(noise_image(0)) - before).max() > 0.01


@pytest.mark.slow
@needs_devices
def test_a_numpy_weight_on_a_pipeline():
    one, many = (load_small(committed("qwen3.5")[0], mesh=mesh) for mesh in (None, "pp=2"))
    values = np.array(one.model.layers[-1].feed_forward.up[...])
    for _ in range(2):
        values *= 2
        for llm in (one, many):
            llm.model.layers[-1].feed_forward.up.set_value(values)
        ours, theirs = (llm.generate([1] * 40, **REPLY) for llm in (many, one))
        assert ours.cached_tokens == 0
        within(ours.logprobs, theirs.logprobs)


def test_a_new_variable_and_exchanged_layers_take_effect(llm):
    before, layers = llm.logits(PROMPT), llm.model.layers
    llm.model.head = nnx.Param(2 * llm.model.head[...])
    llm.model.note = "harmless"
    within(llm.logits(PROMPT), 2 * before)
    layers[1], layers[2] = layers[2], layers[1]
    assert np.abs(llm.logits(PROMPT) - 2 * before).max() > 0.01


def with_top_k(model):
    indexer = model.layers[3].mixer.indexer
    indexer.config = dataclasses.replace(indexer.config, top_k=2)


CHANGES = {
    r"model\.layers had \d+ entries, and has": lambda model: model.layers.__delitem__(1),
    r"model\.layers had \d+ entries": lambda model: model.layers.append(model.layers[1]),
    r"layers\.3\.mixer\.indexer\.config has another value": with_top_k,
    r"layers\.3\.mixer\.indexer was a Indexer, and is None": lambda m: setattr(
        m.layers[3].mixer, "indexer", None
    ),
    r"layers\.0\.mixer was a \w+, and is a": lambda m: setattr(m.layers[0], "mixer", m.layers[3].mixer),
    r"model\.backend has another value": lambda model: setattr(model, "backend", "reference"),
    r"model\.head was an nnx.Variable, and is gone": lambda model: delattr(model, "head"),
    r"indexer\._pooled is another function": lambda m: setattr(m.layers[3].mixer.indexer, "_pooled", max),
    r"weight head has shape \[3, 3\], but the model was": lambda m: m.head.set_value(np.zeros((3, 3))),
    r"weight head is int32, but was loaded as": lambda m: m.head.set_value(jnp.int32(m.head[...])),
    r"weight head must be a JAX or NumPy array": lambda model: model.head.set_value([1.0]),
}


@pytest.mark.parametrize("phrase", CHANGES)
def test_any_other_change_is_refused_by_name(llm, phrase):
    CHANGES[phrase](llm.model)
    for call in (llm.logits, llm.generate, llm.session().append):
        with pytest.raises(hla_jax.ConfigError, match=phrase):
            call([1, 2])


def test_a_change_under_a_running_request_is_named_and_can_be_undone(llm):
    expected, head = llm.generate(PROMPT, **REPLY), llm.model.head
    llm.engine.submit(PROMPT, **REPLY)
    del llm.model.head
    with pytest.raises(hla_jax.ConfigError, match=r"model\.head was"):
        llm.engine.step()
    llm.model.head = head
    assert llm.generate(PROMPT, **REPLY).tokens == expected.tokens
