"""LoRA adapters that stay apart from the weights: added, loaded, run and saved."""

import json
import shutil

import jax
import numpy as np
import pytest
import safetensors.numpy
from flax import nnx

import hla_jax
from hla_jax.checkpoint.conversion import convert
from hla_jax.checkpoint.lora_factors import adapted_modules
from hla_jax.evaluation.journal import model_settings
from hla_jax.layers.lora import lora_weights
from hla_jax.layers.quantised import QuantisedWeight
from hla_jax.training.lora import add_lora
from hla_jax.training.parameters import to_float32

from support.adapters import load_with, scramble
from support.checkpoints import copy_of, editing_json, editing_tensors, random_ids, read_tensors, within
from support.family_cases import committed
from support.meshes import needs_devices
from support.stored_schemes import write_pair
from support.weights import same_weights

IDS, LLAMA = random_ids(0, 14, 90), committed("llama")[0]


def adapted(folder, **options):
    add_lora(llm := load_with(folder, **options), rank=2, alpha=3)
    return scramble(llm)


def merged_by_hand(folder, adapter, parent):
    """For a checkpoint of floats whose tensors have the names of their modules."""
    factors = safetensors.numpy.load_file(adapter / "adapter_model.safetensors")
    with editing_tensors(copy := copy_of(folder, parent)) as tensors:
        for name, a in ((name, a) for name, a in factors.items() if ".lora_A." in name):
            stored = name.removeprefix("base_model.model.").replace(".lora_A.", ".")
            update = 1.5 * np.float64(factors[name.replace("lora_A", "lora_B")]) @ a
            tensors[stored] = np.float32(np.float64(tensors[stored]) + update)
    return copy


@pytest.fixture(scope="module")
def llm():
    return adapted(LLAMA)


@pytest.fixture
def adapter(llm, tmp_path):
    llm.save(tmp_path / "adapter", format="peft")
    return tmp_path / "adapter"


def test_a_new_adapter_is_pefts_and_the_engine_forgets_what_it_had_cached():
    llm, prompt = load_with(LLAMA), random_ids(1, 40, 90)
    plain, settings = llm.generate(prompt, max_new_tokens=1, logprobs=True), model_settings(llm)
    assert llm.generate(prompt, max_new_tokens=1).cached_tokens
    add_lora(llm, 2, 3)
    again = llm.generate(prompt, max_new_tokens=1, logprobs=True)
    assert (again.cached_tokens, again.tokens) == (0, plain.tokens) and model_settings(llm) != settings
    within(again.logprobs, plain.logprobs, 1e-5)
    assert len(jax.tree.leaves(nnx.state(llm.model, nnx.LoRAParam))) == 2 * 7 * 2
    for _, (a, b, scale) in adapted_modules(llm.origin.release, llm.model):
        assert scale == 1.5 and not b.any() and 0.8 < np.abs(a).max() * a.shape[1] ** 0.5 <= 1


def test_the_logits_are_those_of_the_merged_weights_in_every_format(llm, adapter, tmp_path):
    expected = merged_by_hand(LLAMA, adapter, tmp_path)
    within(ours := llm.logits(IDS), load_with(expected).logits(IDS), 2e-5)
    assert np.abs(ours - load_with(LLAMA).logits(IDS)).max() > 0.1
    llm.save(tmp_path / "orbax")
    for again in (load_with(LLAMA, adapter=adapter), load_with(tmp_path / "orbax")):
        same_weights(jax.tree.leaves(again.model), jax.tree.leaves(llm.model))
        np.testing.assert_array_equal(again.logits(IDS), ours)
    llm.save(tmp_path / "merged", format=" SafeTensors")
    convert(tmp_path / "orbax", tmp_path / "converted", "safetensors")
    for folder in (tmp_path / "merged", tmp_path / "converted"):
        for name, values in read_tensors(expected).items():
            within(np.float32(read_tensors(folder)[name]), np.float32(values), 1e-7)
    assert json.loads((tmp_path / "merged/config.json").read_text())["dtype"] == "float32"

    (tmp_path / "orbax/adapter_config.json").unlink()
    with pytest.raises(hla_jax.CheckpointError, match=r"adapter_config\.json"):
        load_with(tmp_path / "orbax")


def test_an_adapter_takes_the_place_of_the_one_that_was_saved_with_the_model(llm, adapter, tmp_path, caplog):
    llm.save(tmp_path / "orbax")
    again = load_with(tmp_path / "orbax", adapter=adapter)
    same_weights(jax.tree.leaves(again.model), jax.tree.leaves(llm.model))
    assert "takes the place of" in caplog.text
    shutil.copytree(adapter, both := copy_of(LLAMA, tmp_path), dirs_exist_ok=True)
    load_with(both, adapter=adapter)
    assert "applied on top" in caplog.text


def test_saving_only_the_adapter_of_a_trained_base_gives_a_warning(tmp_path, caplog):
    to_float32((llm := adapted(LLAMA)).model)
    llm.save(tmp_path / "widened", format="peft")
    assert not caplog.text
    llm.model.output_port.gain[...] += 1e-3
    llm.save(tmp_path / "trained", format="peft")
    assert "outside the adapter have changed" in caplog.text


def test_a_session_belongs_to_its_adapter_and_its_scale(llm, adapter, tmp_path):
    llm.session().append(IDS).save(tmp_path / "session")
    assert load_with(LLAMA, adapter=adapter).resume(tmp_path / "session").tokens == IDS
    with editing_json(adapter / "adapter_config.json") as config:
        config["lora_alpha"] = 4
    for other in (load_with(LLAMA), load_with(LLAMA, adapter=adapter)):
        with pytest.raises(hla_jax.CheckpointError, match="adapter was"):
            other.resume(tmp_path / "session")


def test_targets_and_ranks_may_differ_between_calls(tmp_path):
    add_lora(llm := load_with(LLAMA), 2, targets=["layers.0.self_attn.q_proj", " V_proj"])
    add_lora(llm, 3, 1, "up_proj")
    scramble(llm).save(tmp_path / "adapter", format="peft")
    again = lora_weights(load_with(LLAMA, adapter=tmp_path / "adapter").model)
    assert {path: (len(x.lora_a[...]), round(x.scale, 9)) for path, x in again.items()} == {
        **dict.fromkeys(["layers.0.mixer.query", "layers.0.mixer.value", "layers.1.mixer.value"], (2, 1)),
        **dict.fromkeys(["layers.0.feed_forward.up", "layers.1.feed_forward.up"], (3, 0.333333333)),
    }


@pytest.mark.parametrize(
    ("arguments", "phrase"),
    [
        ((0,), "rank must be"),
        ((2, -1), "alpha must be"),
        ((2, None, []), "targets must be"),
        ((2, None, ["lm_head"]), "no target 'lm_head' in this model; it has down_proj"),
        ((2, None, ["q_proj"]), "q_proj already has an adapter"),
    ],
)
def test_bad_settings_of_a_new_adapter(llm, arguments, phrase):
    with pytest.raises(hla_jax.ConfigError, match=phrase):
        add_lora(llm, *arguments)


@pytest.mark.parametrize(
    ("change", "phrase"),
    [
        (lambda x: x | {n.replace("layers.1", "layers.2"): v for n, v in x.items()}, "matches no tensor"),
        (lambda x: {n: v for n, v in x.items() if "layers.1" not in n}, "layers.1.* has no tensors"),
        (lambda x: {n: v[:, :-1].copy() if "_A" in n else v for n, v in x.items()}, "does not fit"),
        (lambda x: x | {"base_model.model.score.weight": np.zeros(3, np.float32)}, "score.* another model"),
        (lambda x: {n: v for n, v in x.items() if "v_proj.lora_B" not in n}, "only one of"),
    ],
    ids=["deeper", "shallower", "narrower", "left over", "half"],
)
def test_the_adapter_of_another_model_is_refused(adapter, change, phrase):
    file = adapter / "adapter_model.safetensors"
    safetensors.numpy.save_file(change(safetensors.numpy.load_file(file)), file)
    with pytest.raises(hla_jax.CheckpointError, match=phrase):
        load_with(LLAMA, adapter=adapter)


@pytest.mark.parametrize(("targets", "stream"), [(r".*\.[qv]_proj", False), (["q_proj"], True)])
def test_a_shallower_models_adapter_is_refused_by_a_pattern_and_when_streamed(adapter, targets, stream):
    tensors = safetensors.numpy.load_file(file := adapter / "adapter_model.safetensors")
    safetensors.numpy.save_file({name: x for name, x in tensors.items() if "layers.0" in name}, file)
    with editing_json(adapter / "adapter_config.json") as config:
        config["target_modules"] = targets
    with pytest.raises(hla_jax.CheckpointError, match=r"layers\.1.* has no tensors"):
        load_with(LLAMA, adapter=adapter, stream=stream)
    with editing_json(adapter / "adapter_config.json") as config:
        config["target_modules"] = r".*\.0\..*_proj"
    load_with(LLAMA, adapter=adapter, stream=stream)


def test_an_adapter_for_parts_that_are_not_loaded_gives_a_warning(adapter, caplog):
    tensors = safetensors.numpy.load_file(file := adapter / "adapter_model.safetensors")
    safetensors.numpy.save_file(
        {n.replace(".layers.", ".visual.blocks."): x for n, x in tensors.items()}, file
    )
    load_with(committed("qwen3.5")[0], adapter=adapter)
    assert "changes nothing" in caplog.text


def test_what_cannot_be_loaded_or_saved_as_an_adapter(llm, adapter, tmp_path):
    with pytest.raises(hla_jax.CheckpointError, match="is not a PEFT adapter"):
        load_with(LLAMA, adapter=LLAMA)
    tensors = safetensors.numpy.load_file(file := adapter / "adapter_model.safetensors")
    safetensors.numpy.save_file(
        tensors | {"base_model.model.model.norm.weight": np.ones(32, np.float32)}, file
    )
    for model, arguments, name, phrase in (
        (load_with(LLAMA), (), "peft", "has no LoRA adapter"),
        (load_with(LLAMA, adapter=adapter), (), "peft", "model.norm.weight was merged"),
        (llm, (), "gguf", "format must be"),
        (llm, ("peft",), "orbax", "force must be"),
    ):
        with pytest.raises(hla_jax.ConfigError, match=phrase):
            model.save(tmp_path / "saved", *arguments, format=name)
    assert not list(tmp_path.glob("saved*"))


def test_the_parts_of_one_module_must_keep_sharing_a_factor(tmp_path):
    add_lora(llm := load_with(committed("qwen3.5")[0]), 2, targets="in_proj_qkv")
    assert len(jax.tree.leaves(nnx.state(llm.model, nnx.LoRAParam))) == 2 * (1 + 3)
    key = llm.model.layers[0].mixer.key
    key.lora_a = key.lora_a.replace(key.lora_a[...] + 1)
    with pytest.raises(hla_jax.CheckpointError, match="no longer share the lora_a"):
        llm.save(tmp_path / "saved", format="peft")


@pytest.mark.slow
@pytest.mark.parametrize("how", [{"stream": True}, {"layers": "1:2"}], ids=str)
def test_an_adapter_on_streamed_weights_and_on_a_range_of_layers(adapter, tmp_path, how):
    expected = load_with(merged_by_hand(LLAMA, adapter, tmp_path), **how).logits(IDS)
    within(load_with(LLAMA, adapter=adapter, **how).logits(IDS), expected, 2e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "scheme", "mesh"),
    [
        pytest.param("llama", "gptq-v2-desc-act", "sp=2,tp=4", marks=needs_devices),
        pytest.param("llama", "int4-by-row", "tp=5,attn_tp=1", marks=needs_devices),
        pytest.param("qwen3.5-moe", "nvfp4", "ep=2,tp=2", marks=needs_devices),
        pytest.param("kimi-k3.1", "W4A8_DYNAMIC", "pp=2,tp=2", marks=needs_devices),
    ],
)
def test_packed_weights_on_a_mesh_give_the_logits_of_decoded_ones_on_one_device(
    model, scheme, mesh, tmp_path
):
    packed, exact = write_pair(tmp_path, model, scheme)
    llm, expected = adapted(packed, mesh=mesh), adapted(exact).logits(IDS)
    assert any(isinstance(each.base, QuantisedWeight) for each in lora_weights(llm.model).values())
    within(llm.logits(IDS), expected)
    for name in ("orbax", "safetensors", "peft"):
        llm.save(tmp_path / name, format=name)
    within(load_with(tmp_path / "orbax", mesh=mesh).logits(IDS), expected)
    within(load_with(tmp_path / "safetensors").logits(IDS), expected)
    within(load_with(exact, adapter=tmp_path / "peft").logits(IDS), expected)


@pytest.mark.slow
def test_the_commands_take_an_adapter_and_overrides(adapter, hla):
    changes = {"adapter": adapter, "overrides": {"rope_theta": 7, "tie_word_embeddings": False}}
    expected = load_with(LLAMA, **changes).generate([1, 2, 3], max_new_tokens=2, logprobs=0)
    options = "--adapter", adapter, "--override", "Rope-Theta = 7", "--override", "tie_word_embeddings=False"
    shown = hla("generate", LLAMA, "--ids", "1,2,3", "-n", 2, "--logprobs", 0, "--json", *options)
    within(json.loads(shown.out)["logprobs"], expected.logprobs, 1e-5)
    assert "takes KEY=VALUE" in hla("generate", LLAMA, "--ids", "1", "--override", "rope_theta", status=2).err
