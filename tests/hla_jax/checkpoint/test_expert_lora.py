"""LoRA on routed experts, with one pair of factors for each expert."""

import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
from flax import nnx

import hla_jax
import pallas_kernels as pk
from hla_jax.checkpoint.lora_factors import adapted_modules
from hla_jax.layers.experts import sum_of_experts
from hla_jax.layers.lora import LoraWeight, lora_weights
from hla_jax.layers.quantised import QuantisedWeight
from hla_jax.training.lora import add_lora, targeted_modules

from support.adapters import load_with
from support.checkpoints import random_ids, within
from support.equations import Equations
from support.family_cases import committed
from support.meshes import needs_devices
from support.weights import same_weights

IDS, DEMO = random_ids(0, 14, 90), Path(hla_jax.__file__).parent / "demo"
EXPERT = "layers.{}.block_sparse_moe.experts.{}.{}"
RANKS = {  # one stack is whole, and the others lack experts or mix ranks
    **{EXPERT.format(1, expert, "w1"): 2 for expert in range(4)},
    **{EXPERT.format(1, 3, "w2"): 2, EXPERT.format(2, 0, "w3"): 2, EXPERT.format(2, 2, "w3"): 3},
    **{EXPERT.format(2, expert, "w2"): 2 for expert in (1, 2, 3)},
}


@pytest.fixture(scope="module")
def factors():
    rng = np.random.default_rng(0)
    return {name: rng.normal(0, 0.15, (2, rank, 32)).astype(np.float32) for name, rank in RANKS.items()}


@pytest.fixture(scope="module")
def adapter(factors, tmp_path_factory):
    folder, tensors = tmp_path_factory.mktemp("adapter"), {}
    for name, (a, b) in factors.items():
        module = f"base_model.model.language_model.model.{name}"
        tensors |= {f"{module}.lora_A.weight": a, f"{module}.lora_B.weight": b.T.copy()}
    safetensors.numpy.save_file(tensors, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": 2, "lora_alpha": 3, "rank_pattern": {EXPERT.format(2, 2, "w3"): 3}}
    (folder / "adapter_config.json").write_text(json.dumps(config | {"target_modules": ["w2"]}))
    return folder


def merged(factors):
    equations = Equations(DEMO)
    for name, (a, b) in factors.items():
        equations.tensors[name] += 3 / len(a) * np.float64(b).T @ a
    return equations


def test_packed_experts_stay_packed_under_an_adapter_and_are_saved_in_every_format(
    factors, adapter, tmp_path, caplog
):
    llm = load_with(DEMO, adapter=adapter)
    assert "leaves out some experts that it targets, such as" in caplog.text
    assert [type(each.base) for each in lora_weights(llm.model).values()] == [QuantisedWeight] * 4
    for name in ("orbax", "peft", "safetensors"):
        llm.save(tmp_path / name, format=name)
    for again in (load_with(tmp_path / "orbax"), load_with(DEMO, adapter=tmp_path / "peft")):
        same_weights(jax.tree.leaves(again.model), jax.tree.leaves(llm.model))
    saved = safetensors.numpy.load_file(tmp_path / "peft/adapter_model.safetensors")
    given = safetensors.numpy.load_file(adapter / "adapter_model.safetensors")
    assert {name: x.shape for name, x in saved.items()} == {name: x.shape for name, x in given.items()}
    written = Equations(tmp_path / "safetensors").tensors
    for name, values in merged(factors).tensors.items():
        within(written[name], values, 1e-6)

    down = llm.model.layers[1].feed_forward.down
    down.lora_a[...], down.lora_b[...] = down.lora_a[...] + 1, down.lora_b[...] + 1
    with pytest.raises(hla_jax.CheckpointError, match="an expert that has no adapter"):
        llm.save(tmp_path / "stray", format="peft")
    with pytest.raises(hla_jax.ConfigError, match=r"stack of experts with .*experts\.0\.w2 already has"):
        add_lora(llm, 2, targets="experts.0.w2")
    with pytest.raises(hla_jax.CheckpointError, match=r"experts\.0\.w1\S* is quantised.* Without stream"):
        load_with(DEMO, adapter=adapter, stream=True)


def test_only_a_name_that_means_nothing_else_selects_experts():
    def counts(folder, *targets):
        release = load_with(folder).origin.release
        return [sum(".experts." in each.name for each in targeted_modules(release, x)) for x in targets]

    assert counts(DEMO, None, "all-linear", "gate_proj") == [0, 0, 0]
    assert counts(DEMO, "Experts", "w1", ["w1", "experts.3"], EXPERT.format(1, 0, "w2")) == [24, 8, 12, 1]
    gates, shared, every = counts(committed("qwen3.5-moe")[0], "experts.gate_proj", "gate_proj", "experts")
    assert shared == 0 < 3 * gates == every
    with pytest.raises(hla_jax.ConfigError, match=r"no target 'experts\.4' .*w1.*, experts\."):
        counts(DEMO, "experts.4")


@pytest.mark.slow
def test_values_and_gradients_with_padding_picks_of_none_and_an_expert_picked_twice():
    rng, ids = np.random.default_rng(0), np.array([[2, 2], [-1, 0], [-1, -1], [3, 0], [0, 2], [1, 1]])
    bases = [nnx.Param(jnp.float32(rng.normal(0, 0.3, (4, 16, 16)))) for _ in range(3)]
    shapes = (6, 16), (6, 2), (3, 4, 2, 16), (3, 4, 16, 2)
    arrays = [jnp.float32(rng.normal(0, 0.5, shape)) for shape in shapes]

    def ours(x, shares, a, b):
        stacks = [LoraWeight(w, nnx.LoRAParam(a[n]), nnx.LoRAParam(b[n]), 0.5) for n, w in enumerate(bases)]
        x, shares = x.at[5].add(jnp.nan), shares.at[5].add(jnp.nan)
        return sum_of_experts(x, stacks, ids, shares, activation=pk.Activation(), rows=5, backend="auto")

    def plain(x, shares, a, b):
        gate, up, down = ((w[...] + 0.5 * b[n] @ a[n])[ids] for n, w in enumerate(bases))
        hidden = jax.nn.silu(jnp.einsum("tphi,ti->tph", gate, x)) * jnp.einsum("tphi,ti->tph", up, x)
        return jnp.einsum("tpoh,tph,tp->to", down, hidden, shares * (ids >= 0)).at[5].set(0)

    def results(function):
        out, pull_back = jax.vjp(function, *arrays)
        return out, *pull_back(jnp.cos(jnp.arange(96.0)).reshape(6, 16))

    for found, expected in zip(*(jax.jit(results, static_argnums=0)(f) for f in (ours, plain)), strict=True):
        within(found, expected, 2e-5)


@pytest.mark.slow
@pytest.mark.parametrize("mesh", [None, pytest.param("sp=2,ep=3", marks=needs_devices)])
def test_logits_and_gradients_are_those_of_the_equations_with_merged_weights(
    factors, adapter, mesh, tmp_path
):
    llm, expected = load_with(DEMO, adapter=adapter, mesh=mesh), merged(factors)(IDS)["logits"]
    assert np.abs(expected - Equations(DEMO)(IDS)["logits"]).max() > 0.1
    within(llm.logits(IDS), expected)
    llm.session().append(IDS).save(tmp_path / "session")
    assert load_with(DEMO, adapter=adapter).resume(tmp_path / "session").tokens == IDS
    with pytest.raises(hla_jax.CheckpointError, match="adapter was"):
        load_with(DEMO).resume(tmp_path / "session")

    rng = np.random.default_rng(1)
    probe = rng.normal(size=expected.shape)
    slope = nnx.grad(
        lambda model: (model(np.array([IDS]))[0] * probe).sum(), argnums=nnx.DiffState(0, nnx.LoRAParam)
    )
    nnx.update(llm.model, nnx.jit(slope)(llm.model))  # so that they are read back under PEFT's names
    for module, (of_a, of_b, _) in adapted_modules(llm.origin.release, llm.model):
        name = module.name.removeprefix("language_model.model.")
        if RANKS[name] == 2:  # the other's b is held with a ratio of scales in it
            step = rng.normal(size=factors[name].shape)
            ends = [merged(factors | {name: factors[name] + h * step})(IDS)["logits"] for h in (1e-6, -1e-6)]
            difference = ((ends[0] - ends[1]) * probe).sum() / 2e-6
            assert (np.stack([of_a, of_b.T]) * step).sum() == pytest.approx(difference, 1e-3, 1e-3)


@pytest.mark.slow
def test_finetuning_only_some_experts_lowers_the_loss_and_can_go_on():
    llm, options = load_with(DEMO), {"lora_rank": 2, "lora_targets": ["w1", "experts.2"], "progress": False}
    run = hla_jax.finetune(llm, [IDS], steps=20, learning_rate=2e-2, **options)
    assert run.losses[-1] < 0.7 * run.losses[0]
    assert len(adapted_modules(llm.origin.release, llm.model)) == 2 * (4 + 2)
    assert hla_jax.finetune(llm, [IDS], steps=1, **options).losses[0] < 0.7 * run.losses[0]
    with pytest.raises(hla_jax.ConfigError, match=r"differs from lora_targets in .*experts\.2"):
        hla_jax.finetune(llm, [IDS], steps=1, **options | {"lora_targets": "w1"})
