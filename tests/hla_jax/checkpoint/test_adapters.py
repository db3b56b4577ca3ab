"""A PEFT adapter beside the weights is merged wherever they go, or is refused by name."""

import json
import shutil

import jax
import numpy as np
import pytest
import safetensors.numpy

import hla_jax
from hla_jax.checkpoint import merging
from hla_jax.checkpoint.adapter_config import read_adapter_config
from hla_jax.checkpoint.conversion import convert
from hla_jax.checkpoint.description import describe_model
from hla_jax.checkpoint.formats import read_model_contents
from hla_jax.checkpoint.planning import plan_weights
from hla_jax.checkpoint.reading import read_weights
from hla_jax.families import read_release
from hla_jax.files import read_json

from support.checkpoints import copy_of, editing_json, editing_tensors, load_small, read_tensors, within
from support.conversions import write_tiny
from support.family_cases import committed
from support.meshes import needs_devices
from support.weights import same_weights, split, weights_of

UP, QUERY = "model.layers.0.mlp.up_proj", "model.layers.0.self_attn.q_proj"
EMBEDDING, HEAD = "model.embed_tokens", "lm_head"
# As PEFT 0.22 writes them, in part.
SETTINGS = {
    "peft_type": "LORA",
    "r": 2,
    "lora_alpha": 6,
    "bias": "none",
    "init_lora_weights": True,
    "loftq_config": {},
    "lora_dropout": 0.05,
    "megatron_core": "megatron.core",
    "qalora_group_size": 16,
    "rank_pattern": {},
    "target_parameters": None,
    "use_dora": False,
    "base_model_name_or_path": "owner/base",
}


def drawn(*shape):
    return np.random.default_rng(shape).normal(0, 0.2, shape).astype(np.float32)


def factors(module, outputs=16, inputs=16, rank=2):
    return {f"{module}.lora_A.weight": drawn(rank, inputs), f"{module}.lora_B.weight": drawn(outputs, rank)}


def update(outputs=16, inputs=16, rank=2):
    return np.float64(drawn(outputs, rank)) @ drawn(rank, inputs)


def add_adapter(folder, tensors, **settings):
    named = {f"base_model.model.{name}": values for name, values in tensors.items()}
    safetensors.numpy.save_file(named, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps(SETTINGS | settings))
    return folder


def merged_by_hand(folder, parent, updates, replaced=()):
    """A copy of a checkpoint that has no adapter yet."""
    with editing_tensors(copy := copy_of(folder, parent)) as tensors:
        for module, values in updates.items():
            base = tensors.get(f"{module}.weight", tensors.get(f"{EMBEDDING}.weight"))
            tensors[f"{module}.weight"] = np.float32(np.float64(base) + values)
        tensors.update(replaced)
    return copy


def adapted_weights(folder, place=None):
    release = read_release(read_json(folder / "config.json"))
    found = read_model_contents(folder, release, read_adapter_config(folder)).tensors
    read_weights(
        plan := plan_weights(release, describe_model(release, found=found), found, folder), False, place
    )
    return [weight.variable.get_value() for weight in plan]


def close_weights(actual, expected):
    for ours, theirs in zip(actual, expected, strict=True):
        within(np.float32(ours), np.float32(theirs), 1e-6)


@pytest.fixture
def base(tmp_path):
    """A tied Llama in BF16."""
    return write_tiny(tmp_path / "base")


@pytest.mark.parametrize(
    ("settings", "rank", "scales"),
    [
        ({}, 2, (3, 3)),
        ({"use_rslora": True}, 2, (6 / 2**0.5, 6 / 2**0.5)),
        ({"rank_pattern": {"proj": 9, "up_proj": 4}}, 4, (1.5, 3)),
        ({"alpha_pattern": {r"^model\.layers\.\d\.self_attn\..*": 1, "q_proj": 9}}, 2, (3, 0.5)),
    ],
)
def test_the_update_is_scaled_as_the_config_says(base, tmp_path, settings, rank, scales):
    expected = merged_by_hand(
        base, tmp_path, {UP: scales[0] * update(rank=rank), QUERY: scales[1] * update()}
    )
    add_adapter(base, factors(UP, rank=rank) | factors(QUERY), **settings)
    close_weights(ours := adapted_weights(base), weights_of(expected))
    assert sum(weight.dtype == np.float32 for weight in ours) == 2


@pytest.mark.parametrize(
    ("tensors", "embedding", "head"),
    [
        (factors(HEAD, 96), 0, 3 * update(96)),
        (
            {f"{EMBEDDING}.lora_embedding_A": drawn(2, 96), f"{EMBEDDING}.lora_embedding_B": drawn(16, 2)},
            3 * update(16, 96).T,
            0,
        ),
    ],
)
def test_adapting_one_of_two_tied_tensors_leaves_the_other(base, tmp_path, tensors, embedding, head):
    expected = merged_by_hand(base, tmp_path, {HEAD: head, EMBEDDING: embedding})
    close_weights(adapted_weights(add_adapter(base, tensors)), weights_of(expected))


def test_whole_tensors_replace_the_base(base, tmp_path):
    table, norm = drawn(96, 16), drawn(16)
    replaced = {f"{EMBEDDING}.weight": table, f"{HEAD}.weight": table + 3 * np.float32(update(96))}
    expected = merged_by_hand(base, tmp_path, {}, replaced | {"model.norm.weight": norm})
    saved = {"model.norm.modules_to_save.weight": norm, "model.norm.original_module.weight": -norm}
    add_adapter(base, {f"{HEAD}.base_layer.weight": table, **factors(HEAD, 96), **saved})
    close_weights(adapted_weights(base), weights_of(expected))


@pytest.mark.parametrize(
    ("name", "module", "stored"),
    [
        (
            "qwen3.5",
            "model.language_model.layers.0.linear_attn.in_proj_qkv",
            "layers.0.linear_attn.in_proj_qkv",
        ),
        (
            "glm",
            "model.language_model.layers.0.self_attn.forget_gate.f_a_proj",
            "layers.0.self_attn.f_a_proj",
        ),
        ("glm", "model.layers.1.self_attn.kv_b_proj", "layers.1.self_attn.kv_b_proj"),
    ],
)
def test_fused_tensors_under_the_names_of_their_modules(tmp_path, name, module, stored):
    folder = copy_of(committed(name)[0], tmp_path / "base")
    ((stored, values),) = (
        each for each in read_tensors(folder).items() if each[0].endswith(f"{stored}.weight")
    )
    expected = merged_by_hand(folder, tmp_path, {stored.removesuffix(".weight"): 3 * update(*values.shape)})
    unused = factors("model.visual.merger.linear_fc1") if name == "qwen3.5" else {}
    close_weights(
        adapted_weights(add_adapter(folder, factors(module, *values.shape) | unused)), weights_of(expected)
    )


@pytest.mark.parametrize("axis", [0, 1])
def test_slices_have_the_bits_of_the_whole(base, monkeypatch, axis):
    monkeypatch.setattr(merging, "_BLOCK_VALUES", 5 * 16)
    add_adapter(base, factors(UP) | factors(HEAD, 96))
    same_weights(adapted_weights(base, split(axis, 3)), adapted_weights(base))


def test_load_save_and_convert_keep_the_adapter_once(base, tmp_path):
    expected = weights_of(merged_by_hand(base, tmp_path, {UP: 3 * update(), HEAD: 3 * update(96)}))
    llm = load_small(add_adapter(base, factors(UP) | factors(HEAD, 96)))
    llm.save(tmp_path / "saved")
    convert(base, tmp_path / "converted", "safetensors")
    for folder in (tmp_path / "saved", tmp_path / "converted"):
        assert not list(folder.glob("adapter*"))
        close_weights(weights_of(folder), expected)
    same_weights(jax.tree.leaves(llm.model), jax.tree.leaves(load_small(tmp_path / "saved").model))


@pytest.mark.parametrize("stream", [False, True])
def test_a_session_is_not_taken_for_that_of_another_scale(base, stream):
    def fingerprint():
        return load_small(base, stream=stream)._fingerprint()

    add_adapter(base, factors(UP))
    before, again = fingerprint(), fingerprint()
    with editing_json(base / "adapter_config.json") as config:
        config["lora_alpha"] = 7
    assert before == again != fingerprint()


@pytest.mark.slow
@pytest.mark.parametrize(
    "how",
    [{}, {"stream": True}, {"layers": "1:2"}, pytest.param({"mesh": "tp=2"}, marks=needs_devices)],
    ids=str,
)
def test_the_logits_are_the_merged_models(tmp_path, how):
    folder, ups = copy_of(committed("llama")[0], tmp_path / "base"), [UP, UP.replace("0", "1")]
    expected = merged_by_hand(folder, tmp_path, dict.fromkeys(ups, 3 * update(48, 32)))
    plain = load_small(folder, **how).logits([1, 2, 3])
    add_adapter(folder, factors(ups[0], 48, 32) | factors(ups[1], 48, 32))
    within(
        ours := load_small(folder, **how).logits([1, 2, 3]),
        load_small(expected, **how).logits([1, 2, 3]),
        1e-5,
    )
    assert np.abs(ours - plain).max() > 0.1


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("peft_type", "IA3"),
        ("use_dora", True),
        ("lora_bias", True),
        ("init_lora_weights", "pissa_niter_4"),
        ("target_parameters", ["mlp.experts.down_proj"]),
        ("trainable_token_indices", [3]),
        ("layer_replication", [[0, 1], [0, 1]]),
        ("alora_invocation_tokens", [5]),
        ("a_variant_to_come", {"on": 1}),
        ("rank_pattern", {"(": 2}),
        ("alpha_pattern", {"q_proj": "8"}),
    ],
)
def test_a_setting_that_cannot_be_merged(base, key, value):
    with pytest.raises(hla_jax.ConfigError, match=f"adapter_config.json: {key} is"):
        load_small(add_adapter(base, factors(UP), **{key: value}))


@pytest.mark.parametrize(
    ("tensors", "phrase"),
    [
        ({}, "has no tensors"),
        (factors("model.layers.1.mlp.up_proj"), "layers.1.mlp.up_proj.lora_A.weight matches no tensor"),
        (factors(UP) | {f"{UP}.lora_magnitude_vector": drawn(16)}, "lora_magnitude_vector matches no tensor"),
        ({f"{UP}.lora_A.weight": drawn(2, 16)}, "only one of lora_A and lora_B"),
        (factors(UP, rank=3), r"lora_A.weight has shape \[3, 16\], not \[2, 16\]"),
        ({f"{EMBEDDING}.weight": drawn(98, 16)}, r"has shape \[98, 16\], not \[96, 16\]"),
        (factors("model.norm"), "not a linear layer"),
        (factors(HEAD, 96), "ensure_weight_tying"),
    ],
)
def test_tensors_that_cannot_be_merged(base, tensors, phrase):
    with pytest.raises(hla_jax.CheckpointError, match=f"adapter_model.safetensors .*{phrase}"):
        adapted_weights(add_adapter(base, tensors, ensure_weight_tying=True))


def test_quantised_matrices_are_not_merged(folder, tmp_path):
    fp8 = copy_of(committed("glm-fp8")[0], tmp_path / "fp8")
    add_adapter(fp8, factors("model.language_model.layers.0.self_attn.q_proj", 32, 32))
    add_adapter(folder, factors("language_model.model.layers.1.block_sparse_moe.experts.0.w1"))
    for each in (fp8, folder):
        with pytest.raises(hla_jax.CheckpointError, match=r"(q_proj.weight|w1.weight_packed) is quantised"):
            adapted_weights(each)


def test_an_adapter_that_lacks_a_file_or_its_base(base, tmp_path, caplog):
    (add_adapter(base, factors(UP)) / "adapter_model.safetensors").rename(base / "adapter_model.bin")
    with pytest.raises(hla_jax.CheckpointError, match=r"adapter_model\.bin is not read"):
        load_small(base)
    (alone := tmp_path / "alone").mkdir()
    (base / "adapter_config.json").rename(alone / "adapter_config.json")
    assert read_adapter_config(base) is None
    assert "adapter_model.bin is not applied" in caplog.text
    for _ in ("without the base's config", "with it"):
        for call in (load_small, lambda source: convert(source, tmp_path / "converted")):
            with pytest.raises(hla_jax.CheckpointError, match=r"not its base model 'owner/base'\. Load"):
                call(alone)
        shutil.copy(base / "config.json", alone)
