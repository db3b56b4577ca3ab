"""What `load` accepts and refuses as a draft, and what becomes of an MTP layer in other formats."""

import json
import shutil

import huggingface_hub
import numpy as np
import pytest

import hla_jax
import pallas_kernels as pk
from hla_jax import CapacityError, CheckpointError, ConfigError, loading, memory
from hla_jax.checkpoint.conversion import convert
from hla_jax.checkpoint.description import describe_draft, describe_model, expected_tensors, min_weight_bytes
from hla_jax.checkpoint.quantising import quantize
from hla_jax.checkpoint.shards import write_shards
from hla_jax.families import read_release
from hla_jax.files import read_json
from hla_jax.layers.quantised import QuantisedWeight
from hla_jax.layers.weights import named_weights

from support.block_drafts import read_draft_release
from support.checkpoints import INDEX, editing_json, editing_tensors, read_tensors, released
from support.family_cases import PEER_FOLDER
from support.meshes import needs_devices
from support.mtp import GLM_MTP, with_mtp

SMALL = hla_jax.EngineConfig(page_size=16, step_tokens=16, max_sequences=4, device_tokens=512)
BLOCK_DRAFT = {  # for transformers/qwen3.5
    "model_type": "qwen3",
    "dflash_config": {"target_layer_ids": [0, 2], "mask_token_id": 95},
    "block_size": 4,
    "vocab_size": 96,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 1,
    "num_attention_heads": 3,
    "head_dim": 8,
}


def load(folder, draft="mtp", **options):
    return hla_jax.load(folder, engine=SMALL, draft=draft, **options)


def release_of(folder):
    return read_release(read_json(folder / "config.json"))


def draft_of(llm):
    return llm.origin.mtp.module


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    return with_mtp("qwen3.5", tmp_path_factory.mktemp("qwen"))


@pytest.fixture
def block_draft(qwen, tmp_path):
    (folder := tmp_path / "draft").mkdir()
    (folder / "config.json").write_text(json.dumps(BLOCK_DRAFT))
    tensors = list(expected_tensors(read_draft_release(folder, release_of(qwen))).values())
    write_shards(folder, [tensors], lambda tensor: [np.ones(tensor.shape, "bfloat16")])
    return folder


@pytest.fixture
def no_reading(monkeypatch):
    monkeypatch.setattr(loading, "read_weights", lambda *_: pytest.fail("the long work began"))


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"draft": None, "draft_tokens": 3}, "draft_tokens=3 needs a draft"),
        ({"draft": "eagle"}, "draft must be \"ngram\", .* not 'eagle'"),
        ({"draft": ""}, "draft must be"),
        ({"draft": True}, "draft must be"),
        ({"draft": hla_jax.Draft}, "an instance of hla_jax.Draft"),
        ({"draft_tokens": 0}, "draft_tokens must be"),
        ({"draft": "ngram", "draft_tokens": "3"}, "draft_tokens must be"),
        ({"layers": "0:2"}, "the whole model; leave out layers"),
        ({"overrides": {"mtp_num_hidden_layers": 0}}, "mtp_num_hidden_layers is 0, but .* an MTP layer"),
    ],
)
def test_bad_arguments(qwen, no_reading, options, reason):
    with pytest.raises(ConfigError, match=reason):
        load(qwen, **options)


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("llama", "a llama model has no MTP layer"),
        ("qwen3.5", "mtp_num_hidden_layers is missing"),
        ("glm", "text_config.num_nextn_predict_layers is missing"),
    ],
)
def test_a_config_without_an_mtp_layer(no_reading, name, reason):
    with pytest.raises(ConfigError, match=reason):
        load(PEER_FOLDER / name, " MTP ")


@pytest.mark.parametrize(
    ("dropped", "added", "reason"),
    [
        ("mtp.", None, "declares an MTP layer, but none of its tensors is there, such as mtp.fc.weight"),
        ("mtp.norm.", None, "mtp.norm.weight is missing"),
        ("none", "mtp.gate.weight", "mtp.gate.weight is unexpected"),
    ],
)
def test_tensors_that_do_not_match(no_reading, tmp_path, dropped, added, reason):
    with editing_tensors(folder := with_mtp("qwen3.5", tmp_path)) as tensors:
        for name in [name for name in tensors if name.startswith(dropped)]:
            del tensors[name]
        tensors |= {added: np.ones(3, np.float32)} if added else {}
    with pytest.raises(CheckpointError, match=reason):
        load(folder)


@pytest.mark.slow
def test_copies_of_the_targets_tables_are_left_unused(tmp_path):
    with editing_tensors(folder := with_mtp("glm", tmp_path)) as tensors:
        for module in ("embed_tokens", "shared_head.head"):
            tensors[f"{GLM_MTP}{module}.weight"] = tensors["lm_head.weight"]
    assert all(weight.shape != (96, 32) for _, weight in named_weights(draft_of(load(folder))))


@pytest.mark.slow
def test_a_block_draft_is_converted_to_orbax_without_a_warning(qwen, block_draft, tmp_path, caplog):
    convert(block_draft, tmp_path / "orbax", "orbax")
    assert "will not load" not in caplog.text
    module = load(qwen, tmp_path / "orbax").engine._core.speculation.module
    assert all((weight.get_value() == 1).all() for _, weight in named_weights(module))


def test_a_block_draft_is_checked_against_its_target_and_its_tensors(qwen, block_draft, no_reading):
    with pytest.raises(ConfigError, match=r"draft_tokens must be .* 3"):
        load(qwen, block_draft, draft_tokens=4)
    with pytest.raises(CheckpointError, match="is not a folder"):
        load(qwen, block_draft / "config.json")
    with pytest.raises(ConfigError, match="implements only DFlash and DSpark"):
        load(qwen, qwen)
    with pytest.raises(ConfigError, match="a draft model, which works only with its target"):
        load(block_draft, None)
    with pytest.raises(ConfigError, match="a draft model, which works only with its target"):
        quantize(block_draft, block_draft.with_name("quantised"), "int4")
    with editing_json(block_draft / "config.json") as config:
        config["intermediate_size"] = 40
    with pytest.raises(CheckpointError, match=r"gate_proj.weight has shape \[48, 32\], not \[40, 32\]"):
        load(qwen, block_draft)


@needs_devices
def test_a_mesh_must_divide_the_drafts_heads(qwen, block_draft, no_reading):
    with pytest.raises(ConfigError, match="tp=2 does not divide the 3 heads of the draft's attention layers"):
        load(qwen, block_draft, mesh="tp=2")


@pytest.mark.slow
@needs_devices
def test_the_draft_lies_on_the_last_stage(qwen):
    llm = load(qwen, mesh="pp=2,tp=2")
    last = set(llm.model.mesh.stages[-1].devices.flat)
    assert all(weight.get_value().devices() == last for _, weight in named_weights(draft_of(llm)))


@pytest.mark.slow
@needs_devices
def test_an_automatic_mesh_suits_the_draft(qwen, block_draft):
    assert load(qwen, block_draft, mesh="auto").model.mesh.degrees.attn_tp == 1


def test_the_drafts_weights_count_in_the_memory_check(qwen, no_reading, monkeypatch):
    alone = min_weight_bytes(describe_model(release_of(qwen)))
    needed = []
    monkeypatch.setattr(memory, "device_bytes", lambda *_: alone + 100)
    for draft in (None, "mtp"):
        with pytest.raises(CapacityError) as refusal:
            load(qwen, draft)
        needed.append(str(refusal.value))
    assert [f"the weights of {qwen}" in each for each in needed] == [False, True]


def test_a_rotated_checkpoint_takes_no_draft_model(qwen, block_draft, tmp_path):
    folder = quantize(qwen, tmp_path / "w4a8", "w4a8").destination
    with editing_json(folder / "quant_model_description.json") as description:
        description["optional"] = {"quarot": {"rotation_map": {"global_rotation": "optional/q.safetensors"}}}
    for draft in ("mtp", block_draft):
        with pytest.raises(ConfigError, match="QuaRot has rotated"):
            load(folder, draft)


def test_no_shard_is_fetched_if_the_index_has_no_mtp_layer(qwen, tmp_path, monkeypatch):
    (snapshot := tmp_path / "c0ffee").mkdir()
    shutil.copy(qwen / "config.json", snapshot)
    (snapshot / INDEX).write_text(json.dumps({"weight_map": {"model.norm.weight": "model-1.safetensors"}}))
    asked = []

    def download(name, revision, allow_patterns):
        asked.extend(allow_patterns)
        return str(snapshot)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    with pytest.raises(CheckpointError, match="owner/name declares an MTP layer"):
        load("owner/name")
    assert INDEX in asked
    assert not any(name.endswith(".safetensors") for name in asked)


def test_a_draft_leaves_the_sessions_fingerprint_alone(qwen, block_draft):
    plain, *others = (load(qwen, draft)._fingerprint() for draft in (None, "NGram", "mtp", block_draft))
    assert others == [plain] * 3


@pytest.mark.parametrize(
    ("case", "format"),
    [
        ("qwen3.5", "safetensors"),
        pytest.param("glm-fp8", "orbax", marks=pytest.mark.slow),
    ],
)
def test_a_saved_model_keeps_the_mtp_layer_that_it_was_loaded_with(case, format, tmp_path):
    llm = load(with_mtp(case, tmp_path))
    llm.save(tmp_path / "saved", format=format)
    pairs = zip(named_weights(draft_of(llm)), named_weights(draft_of(load(tmp_path / "saved"))), strict=True)
    for (_, before), (_, after) in pairs:
        np.testing.assert_array_equal(before.get_value(), after.get_value())


def test_a_model_that_was_loaded_without_it_is_saved_without_it(qwen, tmp_path):
    load(qwen, None).save(tmp_path / "saved", format="safetensors")
    with pytest.raises(CheckpointError, match="loaded without its MTP layer is saved without it"):
        load(tmp_path / "saved")


@pytest.mark.slow
def test_conversion_keeps_the_mtp_layer(qwen, tmp_path):
    projection = draft_of(load(convert(qwen, tmp_path / "orbax").destination)).projection
    np.testing.assert_array_equal(projection.get_value(), read_tensors(qwen)["mtp.fc.weight"])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "format"), [("qwen3.5-moe", "w8a8"), ("glm-fp8", "w8a8"), ("glm-fp8", "w4a8")]
)
def test_quantising_keeps_floats_and_converts_a_quantised_layer(case, format, tmp_path):
    source = with_mtp(case, tmp_path)
    before, after = (
        draft_of(load(each)) for each in (source, quantize(source, tmp_path / "new", format).destination)
    )
    old, new = (each.layers[0].mixer.output for each in (before, after))
    if not isinstance(old, QuantisedWeight):
        np.testing.assert_array_equal(old.get_value(), new.get_value())
        return
    old, new = (np.asarray(decoded(each)) for each in (old, new))
    assert 0 < np.linalg.norm(new - old) < 0.02 * np.linalg.norm(old)


def decoded(weight):
    return pk.matmul(np.eye(weight.shape[1], dtype=np.float32), weight.operand(), backend="reference")


def test_the_released_mtp_layers():
    dense = expected_tensors(read_draft_release("mtp", release_of(released("qwen3.5-27b"))))
    assert (len(dense), dense["mtp.fc.weight"].shape) == (15, (5120, 10240))
    release = read_draft_release("mtp", release_of(released("glm-5.3-flash")))
    glm, prefix = expected_tensors(release), "model.language_model.layers.45."
    assert glm[f"{prefix}eh_proj.weight"][1:3] == ((4096, 8192), "BF16")
    assert glm[f"{prefix}mlp.experts.287.down_proj.weight"].dtype == "F8_E4M3"
    assert describe_draft(release).config.indexers[0].shared
    # The config lists the layer's modules that are not FP8.
    listed = read_json(released("glm-5.3-flash") / "config.json")["quantization_config"][
        "modules_to_not_convert"
    ]
    floats = {
        name.removesuffix(".weight") for name, x in glm.items() if x.dtype != "F8_E4M3" and "_inv" not in name
    }
    own = {name.replace("model.", "model.language_model.", 1) for name in listed if "layers.45." in name}
    assert floats == own
