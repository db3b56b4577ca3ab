"""Models with fresh weights: from a source, a config.json's dict or a `ModelConfig`."""

import dataclasses
import json
import runpy

import jax
import numpy as np
import pytest
from flax import nnx

import hla_jax
from hla_jax import config as configs
from hla_jax.families import registry
from hla_jax.layers.initialisers import initialise
from hla_jax.layers.kda import Kda
from hla_jax.layers.weights import named_weights
from hla_jax.sessions.identity import architecture
from hla_jax.training.lora import add_lora

from support.adapters import ENGINE, load_with
from support.checkpoints import ROOT, editing_json, random_ids, within
from support.equations import log_softmax
from support.family_cases import CASES, committed
from support.meshes import needs_devices
from support.weights import same_weights

IDS = random_ids(0, 14, 90)
KDA = configs.KdaConfig(heads=4, key_heads=2, key_width=16, value_width=8, taps=3)
ATTENTION = configs.AttentionConfig(
    heads=4, key_heads=2, head_width=8, rotary=configs.RotaryConfig((1.0, 0.1))
)
HYBRID = configs.ModelConfig(
    vocab_size=266,
    width=32,
    eps=1e-5,
    layers=tuple(configs.LayerConfig(mixer, configs.MlpConfig(45)) for mixer in (KDA, ATTENTION)),
    max_positions=512,
    tied_head=True,
)


def create(config, *arguments, **options):
    return hla_jax.create(config, *arguments, dtype="float32", engine=ENGINE, **options)


def with_mixer(mixer):
    return dataclasses.replace(HYBRID, layers=(configs.LayerConfig(mixer, configs.MlpConfig(45)),))


def leaves(llm):
    return jax.tree.leaves(llm.model)


def test_a_config_of_no_family_chats_and_is_saved_with_its_tokenizer(tmp_path):
    llm = create(HYBRID, 1, hla_jax.load_tokenizer("demo"))
    assert llm.config == HYBRID
    same_weights(leaves(create(HYBRID, 1)), leaves(llm))
    assert not np.array_equal(create(HYBRID, 2).model.embedding[...], llm.model.embedding[...])
    question = [{"role": "user", "content": "Hi"}]
    reply = llm.chat(question, thinking=False, max_new_tokens=1, logprobs=True)
    for name in ("orbax", "safetensors"):
        llm.save(tmp_path / name, format=name)
        again = load_with(tmp_path / name)
        assert again.config == HYBRID
        same_weights(leaves(again), leaves(llm))
        assert (
            again.chat(question, thinking=False, max_new_tokens=1, logprobs=True).logprobs == reply.logprobs
        )
    assert hla_jax.inspect(tmp_path / "orbax").unsupported == []
    add_lora(llm, 2, targets=["q_proj", "f_a_proj"])
    assert len(jax.tree.leaves(nnx.state(llm.model, nnx.LoRAParam))) == 6

    with editing_json(tmp_path / "orbax/config.json") as config:
        config["layers"][0]["mixer"] |= {"type": " KDACONFIG", "heads": 4.0}
        config["layers"][0]["mixer"]["Taps"] = config["layers"][0]["mixer"].pop("taps")
    assert repr(load_with(tmp_path / "orbax").config) == repr(HYBRID)
    with editing_json(tmp_path / "orbax/config.json") as config:
        config["format"] = 2
    with pytest.raises(hla_jax.ConfigError, match="in format 2"):
        load_with(tmp_path / "orbax")


@pytest.mark.parametrize("name", ["demo", "glm-fp8", "qwen3.5-moe"])
def test_every_architecture_is_all_float32_parameters_and_is_saved_from_its_model_config(name, tmp_path):
    llm = create(name if name == "demo" else committed(name)[0])
    assert all(type(x) is nnx.Param and x.dtype == np.float32 for _, x in named_weights(llm.model))
    (bare := create(llm.config)).save(tmp_path / "saved", format="safetensors")
    again = load_with(tmp_path / "saved")
    assert again.config == dataclasses.replace(llm.config, vision=None)
    same_weights(leaves(again), leaves(bare))


def test_overrides_reach_the_layers_of_a_model_config():
    config = create(HYBRID, overrides={"width": 16, "key_heads": 1, "layers.1.heads": 2}).config
    assert (config.width, config.layers[0].feed_forward.width) == (16, 45)
    assert [(layer.mixer.heads, layer.mixer.key_heads) for layer in config.layers] == [(4, 1), (2, 1)]
    with pytest.raises(hla_jax.ConfigError, match="the nearest are taps"):
        create(HYBRID, overrides={"layers.0.mixer.tap": 2})


@pytest.mark.parametrize("config", [HYBRID, "demo"], ids=["own", "demo"])
def test_each_format_has_the_config_that_sessions_know_and_it_declares_float32(config, tmp_path):
    llm = create(config)
    for name in ("orbax", "safetensors"):
        llm.save(tmp_path / name, format=name)
        assert architecture(load_with(tmp_path / name).origin) == architecture(llm.origin)
        assert json.loads((tmp_path / name / "config.json").read_text())["dtype"] == "float32"


def test_norms_start_at_one_and_outputs_shrink_with_depth():
    config = json.loads((committed("qwen3.5")[0] / "config.json").read_text())
    model = create(config, overrides={"hidden_size": 64}).model
    linear, full = model.layers[0].mixer, model.layers[1].mixer
    assert not model.output_port.gain[...].any() and not full.query_gain[...].any()  # these add 1
    assert (linear.gain[...] == 1).all()
    assert float(full.query[...].std() / full.output[...].std()) == pytest.approx(6**0.5, rel=0.05)


@pytest.mark.parametrize("bound", [None, -5.0])
def test_kda_starts_with_mambas_range_of_decays(bound):
    initialise(kda := Kda(dataclasses.replace(KDA, heads=64, lower_bound=bound), 32, 1e-5))
    rate, bias = np.exp(kda.log_rate[...])[:, None], np.asarray(kda.decay_bias[...])
    decay = rate * np.logaddexp(0, bias) if bound is None else 5 / (1 + np.exp(-rate * bias))
    assert 1e-3 < decay.min() < 3e-3 and 1 < decay.max() < 1.6


def test_only_described_weights_are_filled_and_a_module_may_give_its_own():
    class Mine(nnx.Module):
        def __init__(self):
            self.linear, self.mixer = nnx.Linear(2, 2, rngs=nnx.Rngs(0)), Kda(KDA, 32, 1e-5)
            self.mixer.initial_weights = lambda rng: {"gain": 3}

    kernel = (module := Mine()).linear.kernel[...]
    initialise(module)
    assert module.linear.kernel.get_value() is kernel and module.mixer.gain[...].tolist() == [3] * 8


@pytest.mark.parametrize(
    ("arguments", "phrase"),
    [
        ((5,), "config must be a ModelConfig"),
        (({"model_type": "llama"},), "vocab_size is missing"),
        ((HYBRID, -1), "seed must be"),
        ((dataclasses.replace(HYBRID, vocab_size=200), 0, "demo"), "has 266 tokens, but .* is 200"),
        ((dataclasses.replace(HYBRID, layers=()),), "layers is .*from 1 to"),
        (
            (dataclasses.replace(HYBRID, layers=(KDA,)),),
            r"layers\[0\] is 'KdaConfig', but it must be LayerConfig",
        ),
        ((with_mixer(dataclasses.replace(KDA, key_heads=3)),), r"layers\[0\].mixer.key_heads is 3"),
        ((with_mixer(dataclasses.replace(KDA, taps=2.5)),), "taps is 2.5, but it must be a whole number"),
        (
            (with_mixer(dataclasses.replace(KDA, lower_bound=5.0)),),
            "lower_bound is 5.0, but it must be negative",
        ),
        ((with_mixer(dataclasses.replace(ATTENTION, heads=0)),), "heads is 0"),
    ],
)
def test_a_bad_config_is_named(arguments, phrase):
    with pytest.raises(hla_jax.ConfigError, match=phrase):
        create(*arguments)


def test_a_model_that_does_not_fit_is_refused_before_it_is_made():
    with pytest.raises(hla_jax.CapacityError, match="weights"):
        create(dataclasses.replace(HYBRID, vocab_size=2**30, width=2**12))


@pytest.mark.slow
def test_a_registered_mixer_is_created_and_saved(tmp_path, monkeypatch):
    monkeypatch.setattr(registry, "FAMILIES", dict(registry.FAMILIES))
    example = runpy.run_path(str(ROOT / "examples/shifted_attention.py"))
    llm = create(with_mixer(example["ShiftedAttentionConfig"](heads=2, head_width=16)))
    add_lora(llm, 2, targets="value")
    llm.save(tmp_path / "saved")
    np.testing.assert_array_equal(load_with(tmp_path / "saved").logits(IDS), llm.logits(IDS))


@needs_devices
@pytest.mark.slow
def test_a_mesh_gets_the_same_weights(tmp_path):
    llm, plain = create(HYBRID, mesh="pp=2,tp=2"), create(HYBRID)
    same_weights(leaves(llm), leaves(plain))
    llm.save(tmp_path / "saved", format="safetensors")
    same_weights(leaves(load_with(tmp_path / "saved")), leaves(plain))
    within(llm.logits(IDS), plain.logits(IDS))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["llama", "qwen3.5", "qwen3.5-moe", "glm-fp8"])
def test_a_fresh_model_is_near_uniform_and_opens_in_transformers(name, tmp_path):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    (llm := create(committed(name)[0])).save(tmp_path / "saved", format="safetensors")
    logits = llm.logits(IDS)
    assert 0 < -log_softmax(logits).mean() - np.log(96) < 0.4
    model_class = getattr(transformers, CASES[name].model_class)
    model, report = model_class.from_pretrained(tmp_path / "saved", output_loading_info=True)
    assert not any(report.values())
    within(model(torch.tensor([IDS])).logits[0].detach().numpy(), logits)
