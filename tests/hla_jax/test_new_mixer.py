"""A mixer that the package has never heard of gets everything that the built-in ones get."""

import runpy

import jax
import numpy as np
import pytest

import hla_jax
from hla_jax.checkpoint.synthetic import write_random
from hla_jax.families import registry

from support.caching import REPLY, TIERS, assert_as_cold
from support.checkpoints import ROOT, load_small, random_ids, read_tensors, within
from support.equations import log_softmax
from support.meshes import needs_devices

WIDTH, HEADS, LAYERS = 32, 2, 2
SIZES = {"hidden_size": WIDTH, "num_attention_heads": HEADS, "num_hidden_layers": LAYERS}
IDS = random_ids(0, 150)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(registry, "FAMILIES", dict(registry.FAMILIES))
        runpy.run_path(str(ROOT / "examples/shifted_attention.py"))
        config = {"model_type": "shifted", "vocab_size": 256, "intermediate_size": 64, **SIZES}
        yield write_random(tmp_path_factory.mktemp("shifted"), config)


@pytest.fixture(scope="module")
def cold(folder):
    return load_small(folder, prefix_cache=False)


def equations(folder, ids):
    """The logits and each mixer's output, in float64 NumPy."""
    tensors = {name: x.astype(np.float64) for name, x in read_tensors(folder).items()}

    def norm(x, gain):
        return gain * x / np.sqrt((x * x).mean(axis=1, keepdims=True) + 1e-6)

    hidden, mixed, future = tensors["embedding.weight"][ids], [], np.triu(np.full([len(ids)] * 2, -np.inf), 1)
    for layer in range(LAYERS):
        own = {name.split(".")[3]: x for name, x in tensors.items() if f"layers.{layer}." in name}
        x = norm(hidden, own["mixer_norm"])
        u = x + own["shift"] * np.pad(x, [(1, 0), (0, 0)])[:-1]
        q, k, v = (
            (source @ own[name].T).reshape(len(ids), HEADS, -1).swapaxes(0, 1)
            for source, name in ((x, "query"), (u, "key"), (u, "value"))
        )
        shares = np.exp(q @ k.mT / np.sqrt(WIDTH // HEADS) + future)
        out = (shares / shares.sum(axis=2, keepdims=True) @ v).swapaxes(0, 1).reshape(len(ids), -1)
        mixed.append(out @ own["output"].T)
        x = norm(hidden := hidden + mixed[-1], own["mlp_norm"])
        gate = x @ own["gate"].T
        hidden = hidden + (gate / (1 + np.exp(-gate)) * (x @ own["up"].T)) @ own["down"].T
    return norm(hidden, tensors["norm.weight"]) @ tensors["head.weight"].T, mixed


def test_it_generates_by_its_equations_with_and_without_a_cache(folder, cold):
    completion = cold.generate(IDS, **REPLY)
    logits, _ = equations(folder, IDS + completion.tokens)
    assert completion.tokens == logits[len(IDS) - 1 : -1].argmax(axis=1).tolist()
    within(completion.logprobs, log_softmax(logits[len(IDS) - 1 : -1]).max(axis=1))
    within(cold.model(np.array([IDS[:20]]))[0], logits[:20])


def test_its_pages_are_shared_and_move_between_tiers(folder, cold):
    llm, prompts = load_small(folder, **TIERS), [IDS, [*IDS[:144], 7]]
    completions = [llm.generate(prompt, **REPLY) for prompt in prompts]
    assert completions[1].cached_tokens == 144 and llm.stats.tiers["device"].misses > 0
    assert_as_cold(completions, prompts, cold)


def test_it_is_preempted_and_goes_on(folder, cold):
    llm, prompts = load_small(folder, device_tokens=64), [IDS[:30], IDS[30:60]]
    assert_as_cold(llm.generate(prompts, **REPLY), prompts, cold)
    assert llm.stats.preemptions > 0


def test_it_is_planned_with_its_own_cache_and_cost(folder, cold):
    plan = hla_jax.plan(folder, "cpu", context=128, batch=4)
    assert (plan.memory.cache, plan.memory.state) == (LAYERS * 512 * 2 * WIDTH * 4, LAYERS * 4 * WIDTH * 4)
    held = sum(array.nbytes for array in jax.tree.leaves(cold.engine._core.runner.storage.caches))
    assert plan.memory.cache + plan.memory.state == held
    longer = hla_jax.plan(folder, "cpu", context=4096, batch=4)
    assert longer.meshes[0].token_seconds > 2 * plan.meshes[0].token_seconds


def test_it_is_traced_inspected_and_verified(folder, cold):
    for layer, expected in zip(cold.trace(IDS).layers, equations(folder, IDS)[1], strict=True):
        within(layer.attn_out, expected)
    assert "shifted" in str(hla_jax.inspect(folder))
    assert hla_jax.verify(cold, cold, tokens=8, stages="layers").passed


def test_its_session_is_saved_and_resumed(folder, cold, tmp_path):
    cold.session().append(IDS[:101]).save(tmp_path)
    llm = load_small(folder)
    assert_as_cold([llm.resume(tmp_path).generate(IDS[101:], **REPLY)], [IDS], cold)
    assert llm.stats.cached_tokens == 100


@needs_devices
def test_it_runs_on_a_mesh(folder):
    within(load_small(folder, mesh="sp=2,tp=2").logits(IDS[:128]), equations(folder, IDS[:128])[0])
