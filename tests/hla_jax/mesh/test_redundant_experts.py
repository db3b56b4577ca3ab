"""Uneven routing on a mesh, and the copies of hot experts that balance it."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import hla_jax
from hla_jax import memory
from hla_jax.checkpoint.synthetic import write_random
from hla_jax.engine import redundant_experts
from hla_jax.engine.compile_count import CompilationCounter
from hla_jax.families.presets import tiny_config
from hla_jax.training.lora import add_lora
from sharding import ragged
from sharding.experts import capacity

from support.checkpoints import changed, editing_tensors, load_small, random_ids, within
from support.equations import Equations, log_softmax
from support.meshes import needs_devices
from support.process import two_processes
from support.ragged import emulate
from support.weights import same_weights, weights_of

pytestmark = needs_devices
GREEDY = {"ignore_eos": True, "logprobs": True}
COPIES = {"redundant_experts": 1, "rebalance_steps": 2, "prefix_cache": False}


@pytest.fixture(scope="module")
def skewed(tmp_path_factory):
    """Of 7 experts, every token takes number 5 in layer 1, and number 0 in layer 2."""
    changes = {"text_config.num_experts": 7, "text_config.num_experts_per_token": 1}
    folder = write_random(tmp_path_factory.mktemp("skewed"), changed(tiny_config(3), changes))
    with editing_tensors(folder) as tensors:
        for layer, expert in ((1, 5), (2, 0)):
            bias = f"language_model.model.layers.{layer}.block_sparse_moe.gate.e_score_correction_bias"
            tensors[bias][expert] = 100
    return folder


def generates_as_the_equations(llm, folder, seed, lengths=(37, 3)):
    """Returns each device's load in this call."""
    prompts, before = [random_ids(seed + length, length) for length in lengths], llm.stats.expert_load
    for prompt, completion in zip(prompts, llm.generate(prompts, max_new_tokens=6, **GREEDY), strict=True):
        logits = Equations(folder)(prompt + completion.tokens[:-1])["logits"][len(prompt) - 1 :]
        within(completion.logprobs, log_softmax(logits).max(axis=1))
    return np.subtract(llm.stats.expert_load, before)


@pytest.mark.parametrize("is_ragged", [False, True])
@pytest.mark.slow
def test_all_tokens_routed_to_one_expert(skewed, is_ragged, monkeypatch):
    rounds, tokens = [], 128 + 4 * is_ragged  # so that the two share no program
    if is_ragged:
        emulate()
        monkeypatch.setattr(ragged, "_PLATFORMS", ["cpu"])
        monkeypatch.setattr(ragged.RaggedRound, "of", _noting(rounds, ragged.RaggedRound.of))
    with jax.set_mesh(mesh := jax.make_mesh((4,), ("ep",))):  # as a user may have it
        llm, ids = load_small(skewed, mesh=mesh, step_tokens=tokens), random_ids(0, tokens)
        within(llm.logits(ids), Equations(skewed)(ids)["logits"])
    assert llm.stats.expert_load == (tokens, 0, tokens, 0) and bool(rounds) == is_ragged
    assert capacity(tokens // 4, picks=1, devices=4) < tokens // 4, "so it took a second round"


def _noting(calls, function):
    return lambda *arguments: (calls.append(1), function(*arguments))[1]


@pytest.mark.slow
def test_under_zipf_routing_the_fullest_device_is_within_a_fifth_of_the_mean(tmp_path):
    changes = {"text_config.num_experts": 32, "text_config.num_experts_per_token": 4}
    folder, rng = write_random(tmp_path, changed(tiny_config(2), changes)), np.random.default_rng(0)
    copies = {"redundant_experts": 2, "rebalance_steps": 8, "prefix_cache": False, "device_tokens": 4096}
    balanced, plain = load_small(folder, mesh="dp=2,sp=2,tp=2", **copies), load_small(folder)

    def run(llms, seed):
        """A hook draws each token's experts, each next one in proportion to 1 / (its number + 1)."""
        picks = np.sort(np.argsort(rng.standard_exponential((512, 32)) * np.arange(1, 33))[:, :4])
        prompts, before = [random_ids(seed + at, 500) for at in range(2)], balanced.stats.expert_load
        hooks = {"layers.1.expert_ids": lambda value, context: picks[np.asarray(context.positions)]}
        results = []
        for each in llms:
            with each.hooks(hooks):
                results.append(each.generate(prompts, max_new_tokens=4, **GREEDY))
        return results, np.subtract(balanced.stats.expert_load, before), picks

    for seed in (0, 2, 4):
        run([balanced], seed)
    (found, expected), load, picks = run([balanced, plain], 6)
    for one, other in zip(found, expected, strict=True):
        assert one.tokens == other.tokens
        within(one.logprobs, other.logprobs)
    without = np.bincount(picks.ravel() // 4)
    assert (
        load.sum() == 2 * 503 * 4 and load.max() <= 1.2 * load.mean() and without.max() > 3 * without.mean()
    )


@pytest.mark.slow
def test_copies_compile_nothing_leave_the_model_alone_and_follow_it(skewed, tmp_path, monkeypatch):
    llm = load_small(skewed, mesh="pp=2,ep=2,tp=2", step_tokens=16, **COPIES)
    llm.engine._core.warm_up(max_patches=1)
    counter = CompilationCounter()
    warmed = counter.count
    generates_as_the_equations(llm, skewed, 0)
    load = generates_as_the_equations(llm, skewed, 1)
    assert load.all() and load.sum() == 2 * 50, "unsplit steps and split ones, with steps in flight"
    assert llm.stats.experts_copied == 6 and counter.count == warmed
    llm.save(tmp_path / "saved", format="safetensors")
    same_weights(weights_of(tmp_path / "saved"), weights_of(skewed))

    scale = llm.model.layers[2].feed_forward.gate.scale
    scale.set_value(np.asarray(scale.get_value()) + 1)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(redundant_experts.RedundantExperts, "_filled", _interrupt)
        llm.generate([1, 2], max_new_tokens=2)
    llm.save(doubled := tmp_path / "doubled", format="safetensors")
    assert generates_as_the_equations(llm, doubled, 2).all()
    assert np.abs(Equations(doubled)([1])["logits"] - Equations(skewed)([1])["logits"]).max() > 0.01


def _interrupt(*arguments):
    raise KeyboardInterrupt


@pytest.mark.slow
def test_copies_have_their_experts_adapters(skewed):
    balanced, plain = load_small(skewed, mesh="dp=2", **COPIES), load_small(skewed)
    ids = random_ids(0, 200)
    before = balanced.trace(ids).layers[1].hidden
    for llm in (balanced, plain):
        add_lora(llm, 2, targets=["experts"])
        factor = llm.model.layers[1].feed_forward.up.lora_b
        factor.set_value(jnp.ones_like(factor.get_value()))
    load = balanced.stats.expert_load
    found, expected = (llm.trace(ids).layers[1] for llm in (balanced, plain))
    within(found.hidden, expected.hidden)
    assert (found.expert_ids == 5).all() and np.abs(found.hidden - before).max() > 0.01
    assert np.subtract(balanced.stats.expert_load, load).min() > 180


def test_copies_that_cannot_help_or_do_not_fit_are_refused(skewed, monkeypatch):
    with pytest.raises(hla_jax.ConfigError, match="redundant_experts has no effect without a mesh"):
        load_small(skewed, redundant_experts=1)
    with pytest.raises(hla_jax.ConfigError, match="redundant_experts needs routed experts"):
        load_small(skewed, mesh="ep=2", layers="0:1", redundant_experts=1)
    monkeypatch.setattr(memory, "device_bytes", lambda *devices: 6_000_000)  # the copies take 6.7 MB
    with pytest.raises(hla_jax.CapacityError, match="weights and redundant_experts"):
        load_small(skewed, mesh="ep=2", redundant_experts=1024)


IN_TWO_PROCESSES = """
from support.checkpoints import load_small, random_ids
from support.compilation import compile_quickly
compile_quickly(True)
llm = load_small({folder!r}, mesh="dp=2", step_tokens=16, **{copies})
prompts = [random_ids(0, 13), random_ids(1, 11)]
for _ in range(2):
    before = llm.stats.expert_load if number else None  # which must not wait for the other process
    done = llm.generate(prompts, max_new_tokens=9, ignore_eos=True, logprobs=True)
stats = dict(before=before, copied=llm.stats.experts_copied, load=llm.stats.expert_load)
report(tokens=done[1].tokens, logprobs=list(done[1].logprobs), **stats)
"""


@pytest.mark.slow
def test_two_processes_place_the_same_copies(skewed):
    with two_processes(IN_TWO_PROCESSES.format(folder=str(skewed), copies=COPIES), devices=1) as processes:
        outputs = [process.communicate(timeout=200)[0] for process in processes]
    assert all("REPORT" in output for output in outputs), outputs
    first, second = (json.loads(output.partition("REPORT")[2].splitlines()[0]) for output in outputs)
    assert first | {"before": second["before"]} == second and sum(second["load"]) == 2 * 2 * 40
    assert first["copied"] == 2
    logits = Equations(skewed)(random_ids(1, 11) + first["tokens"][:-1])["logits"][10:]
    within(first["logprobs"], log_softmax(logits).max(axis=1))
