"""Every stored scheme: its values, its slices, its way back to files, and damage."""

import json
import shutil

import jax
import numpy as np
import pytest

import hla_jax
from hla_jax.checkpoint.conversion import convert
from hla_jax.checkpoint.description import describe_model
from hla_jax.checkpoint.live import live_tensors
from hla_jax.checkpoint.orbax import pieces
from hla_jax.checkpoint.quantised import read_box
from hla_jax.checkpoint.saving import save_model
from hla_jax.checkpoint.shards import tensors_in
from hla_jax.checkpoint.synthetic import write_random
from hla_jax.layers.weights import operand
from pallas_kernels.matmul.formats import unpacked

from support.checkpoints import editing_json, editing_tensors, read_tensors
from support.conversions import cut_into, files_of
from support.meshes import needs_devices
from support.stored_schemes import DESCRIPTION, MODELS, MODELSLIM_FILE, SCHEMES, save, write_pair
from support.weights import loaded, plan_of, same_weights, split, weights_of

DOWN = "model.layers.0.mlp.down_proj"
values_of = jax.jit(unpacked)


def only_down(tensors):
    return [DOWN]


def only_down_and_embedding(tensors):
    return [DOWN, "model.embed_tokens"]


@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_matrix_stays_packed_and_an_embedding_is_decoded(scheme, tmp_path):
    packed, exact = write_pair(tmp_path, "square", scheme, only_down_and_embedding)
    (origin, model), expected = loaded(packed), read_tensors(exact)
    down = model.layers[0].feed_forward.down
    assert operand(down).name == SCHEMES[scheme].held_as
    operand(down).validate("down")
    columns = np.asarray(down.order[...])[0] if down.encoding.reordered else slice(None)
    np.testing.assert_allclose(values_of(operand(down)), expected[f"{DOWN}.weight"][:, columns], rtol=3e-7)
    np.testing.assert_allclose(model.embedding[...], expected["model.embed_tokens.weight"], rtol=3e-7)

    saved = live_tensors(origin.release, model, tensors_in(packed, origin.headers), origin.calibration)
    stored = {name: x for name, x in read_tensors(packed).items() if name.startswith(DOWN)}
    assert {name for name in saved if name.startswith(DOWN)} == stored.keys()
    for name, tensor in stored.items():
        tensor = np.float32(tensor) if tensor.dtype == np.float16 else tensor
        assert (saved[name].shape, read_box(saved[name]).tobytes()) == (tensor.shape, tensor.tobytes()), name


@needs_devices
@pytest.mark.slow
@pytest.mark.parametrize("scheme", SCHEMES)
def test_slices_from_either_format_and_a_sharded_save(scheme, tmp_path):
    packed, _ = write_pair(tmp_path, "llama", scheme)
    expected = weights_of(packed)
    with cut_into(piece_bytes=40_000, chunk_bytes=700):
        orbax = convert(packed, tmp_path / "orbax").destination
    for folder, place in ((packed, split(0, 3)), (packed, split(-1, 5, spare=1)), (orbax, split(-1, 3))):
        same_weights(weights_of(folder, place), expected)
    assert files_of(convert(orbax, tmp_path / "back", "safetensors").destination) == files_of(packed)
    origin, model = loaded(packed, split(0, 3))
    shutil.rmtree(packed)
    save_model(origin, model, tmp_path / "saved", False)
    same_weights(weights_of(tmp_path / "saved"), expected)


@pytest.mark.parametrize("scheme", ["awq", "W4A8_DYNAMIC"])
def test_fused_projections_and_experts_stay_packed(scheme, tmp_path):
    packed, exact = write_pair(tmp_path, "qwen3.5-moe", scheme)
    layer, expected = loaded(packed)[1].layers[0], read_tensors(exact)
    fused = [values_of(operand(each)) for each in (layer.mixer.query, layer.mixer.key, layer.mixer.value)]
    assert layer.mixer.key.packed[...].shape == (32, 32)
    np.testing.assert_array_equal(
        np.concatenate(fused), expected["model.layers.0.linear_attn.in_proj_qkv.weight"]
    )
    assert layer.feed_forward.up.packed[...].shape == (3, 32, 32)
    stack = [expected[f"model.layers.0.mlp.experts.{nth}.up_proj.weight"] for nth in range(3)]
    np.testing.assert_array_equal(values_of(operand(layer.feed_forward.up)), stack)


def test_a_decoded_matrix_is_saved_as_floats_and_labelled_so(tmp_path):
    packed, _ = write_pair(tmp_path, "square", "W4A8_DYNAMIC", only_down_and_embedding)
    save_model(*loaded(packed), tmp_path / "saved", False)
    back = convert(tmp_path / "saved", tmp_path / "back", "safetensors").destination
    labels = json.loads((back / DESCRIPTION).read_text())
    assert {name: labels[name] for name in labels if "embed" in name} == {
        "model.embed_tokens.weight": "FLOAT"
    }
    assert labels[f"{DOWN}.weight_scale"] == "W4A8_DYNAMIC"
    same_weights(weights_of(back), weights_of(packed))


def test_integers_that_an_earlier_release_converted_as_a_column_of_bytes_are_read(tmp_path, monkeypatch):
    packed, _ = write_pair(tmp_path, "square", "awq", only_down)
    with monkeypatch.context() as patch:
        patch.setattr(pieces, "DTYPES", {k: v for k, v in pieces.DTYPES.items() if k not in pieces.INTEGERS})
        convert(packed, tmp_path / "orbax")
    assert '"shape": [1, 2048, 1]' in (tmp_path / "orbax/pieces/00000.json").read_text()
    same_weights(weights_of(tmp_path / "orbax"), weights_of(packed))


@pytest.mark.parametrize("scheme", ["int4-actorder", "fp8", "modelopt-nvfp4", "mxfp8", "gptq"])
def test_random_weights_can_be_written_for_a_quantised_config(scheme, tmp_path):
    folder = write_random(tmp_path, MODELS["square"] | {"quantization_config": SCHEMES[scheme].declared})
    down = operand(loaded(folder)[1].layers[0].feed_forward.down)
    assert down.name == SCHEMES[scheme].held_as
    assert 0.5 < np.std(np.asarray(values_of(down))) * 64**0.5 < 2


def put(value):
    def damage(tensor):
        tensor.reshape(-1)[-1:] = value
        return tensor

    return damage


@pytest.mark.parametrize(
    ("scheme", "name", "damage", "phrase"),
    [
        ("int8", "weight_scale", None, "is missing"),
        ("int4", "weight_packed", None, "is missing"),
        ("int4", "weight_scale", lambda x: x[:, :1], r"has shape \[64, 1\], not \[64, 2\]"),
        ("int4", "weight_scale", put(np.inf), "a scale is not finite"),
        ("int4", "weight_scale", lambda x: x.view(np.uint8)[:, ::2], "is U8, not BF16"),
        ("int4-by-row", "weight_zero_point", None, "is missing"),
        ("int4-actorder", "weight_g_idx", put(9), "each of its groups must have 16 columns"),
        ("fp8", "weight_scale", put(np.nan), "a scale is not finite"),
        ("mxfp8", "weight_scale", put(255), "scale byte 255 stands for NaN"),
        ("mxfp8", "weight", put(np.nan), "FP8 code for NaN"),
        ("nvfp4", "weight_scale", put(np.nan), "FP8 code for NaN"),
        ("nvfp4", "weight_global_scale", put(0), "must be finite and not zero"),
        ("modelopt-nvfp4", "weight_scale_2", None, "is missing"),
        ("modelopt-nvfp4", "weight_scale_2", put(np.inf), "a scale is not finite"),
        ("awq", "scales", lambda x: x.T, r"has shape \[64, 2\], not \[2, 64\]"),
        ("awq", "scales", put(np.nan), "a scale is not finite"),
        ("gptq", "g_idx", put(0), "reorders the columns, which the config does not declare"),
        ("gptq", "qzeros", put(0), "declared symmetric"),
        ("W8A8_DYNAMIC", "weight_scale", lambda x: np.tile(x, 2), r"has shape \[64, 2\], not \[64, 1\]"),
        ("W8A8_DYNAMIC", "weight_offset", put(1), "declared symmetric"),
        ("W8A8_DYNAMIC", "weight", np.float32, "is F32, not I8"),
        ("W8A16-groups", "weight_offset", put(0.5), "must be whole numbers"),
        ("W8A8", "input_scale", None, "is missing"),
        ("W8A8", "input_scale", put(np.nan), "must be finite and not zero"),
        ("W4A8-groups", "weight_scale", put(np.nan), "a scale is not finite"),
        ("W4A8-groups", "weight_scale", np.transpose, r"has shape \[1, 64\], not \[64, 1\]"),
        ("W4A8_MXFP", "weight_scale", None, "is missing"),
    ],
)
def test_damage_is_an_error_that_names_the_tensor(scheme, name, damage, phrase, tmp_path):
    packed, _ = write_pair(tmp_path, "square", scheme, only_down)
    tensors, (file,) = read_tensors(packed), packed.glob("*.safetensors")
    tensor = tensors.pop(f"{DOWN}.{name}")
    save(tensors | ({f"{DOWN}.{name}": damage(tensor)} if damage else {}), packed, file.name)
    with pytest.raises(hla_jax.CheckpointError, match=rf"{DOWN}\.{name} .*{phrase}"):
        weights_of(packed)


@pytest.mark.parametrize(
    ("scheme", "simpler", "name"),
    [
        ("int4-by-row", {"symmetric": True}, "weight_zero_point"),
        ("int4-actorder", {"actorder": None}, "weight_g_idx"),
    ],
)
def test_a_matrix_that_lacks_a_tensor_does_not_pass_for_another_groups_scheme(
    scheme, simpler, name, tmp_path
):
    packed, _ = write_pair(tmp_path, "square", scheme, only_down)
    with editing_json(packed / "config.json") as config:
        groups = config["quantization_config"]["config_groups"]
        own = groups["group_0"] | {"targets": [DOWN]}
        groups |= {"group_0": {"targets": ["re:.*"], "weights": own["weights"] | simpler}, "group_1": own}
    plan_of(packed)
    with editing_tensors(packed) as tensors:
        del tensors[f"{DOWN}.{name}"]
    with pytest.raises(hla_jax.CheckpointError, match=rf"{DOWN}\.{name} is missing"):
        plan_of(packed)


def test_gptq_may_omit_sym_and_have_biases_of_zeros_that_the_model_lacks(tmp_path):
    packed, _ = write_pair(tmp_path, "square", "gptq-by-row", only_down)
    expected = weights_of(packed)
    with editing_json(packed / "config.json") as config, editing_tensors(packed) as tensors:
        del config["quantization_config"]["sym"]
        tensors[f"{DOWN}.bias"] = np.zeros(64, np.float16)
    same_weights(weights_of(packed), expected)
    assert hla_jax.inspect(packed).unsupported == []
    with editing_tensors(packed) as tensors:
        tensors[f"{DOWN}.bias"] = np.ones(64, np.float16)
    with pytest.raises(hla_jax.CheckpointError, match=rf"{DOWN}\.bias is unexpected"):
        plan_of(packed)


def test_a_linear_layer_of_one_row_is_decoded_into_its_vector(tmp_path):
    module = "language_model.model.output_attn_res_proj"
    packed, exact = write_pair(tmp_path, "kimi-k3.1", "int8", lambda tensors: [module])
    (part,) = (x for each in plan_of(packed) for x in each.parts if x.stored.name == f"{module}.weight")
    np.testing.assert_allclose(read_box(part.stored), read_tensors(exact)[f"{module}.weight"], rtol=3e-7)


@pytest.mark.parametrize("runs", [1, 16, 64])
def test_scale_bias_is_saved_in_the_shape_that_it_had(runs, tmp_path):
    packed, exact = write_pair(tmp_path, "square", "W4A8_DYNAMIC", only_down)
    sums = 8 * read_tensors(exact)[f"{DOWN}.weight"].reshape(64, runs, -1).sum(axis=-1)
    save(read_tensors(packed) | {f"{DOWN}.scale_bias": sums}, packed, MODELSLIM_FILE)
    origin, model = loaded(packed)
    saved = live_tensors(origin.release, model, tensors_in(packed, origin.headers), origin.calibration)
    np.testing.assert_allclose(read_box(saved[f"{DOWN}.scale_bias"]), sums, atol=1e-5)


def test_the_rotation_for_a_draft_layer_is_left_unused(tmp_path):
    packed, _ = write_pair(tmp_path, "square", "W8A8_DYNAMIC", only_down)
    expected, places = weights_of(packed), dict.fromkeys(read_tensors(packed), MODELSLIM_FILE)
    save({"rot.weight": np.eye(64, dtype=np.float32)}, packed, "rot.safetensors")
    index = {"weight_map": places | {"rot.weight": "rot.safetensors"}}
    (packed / f"{MODELSLIM_FILE}.index.json").write_text(json.dumps(index))
    same_weights(weights_of(packed), expected)


def test_scales_for_a_quantised_cache_are_left_unused_and_other_strangers_refused(tmp_path):
    packed, _ = write_pair(tmp_path, "square", "W8A8_DYNAMIC", only_down)
    tensors, (file,), expected = read_tensors(packed), packed.glob("*.safetensors"), weights_of(packed)
    with editing_json(packed / DESCRIPTION) as labels:
        labels |= {(name := "model.layers.0.self_attn.k_proj.kv_cache_scale"): "C8", "kv_cache_type": "C8"}
    save(tensors | {name: np.ones(4, np.float32)}, packed, file.name)
    same_weights(weights_of(packed), expected)
    save(tensors | {f"{DOWN}.heads_rotation": np.ones((4, 4), np.float32)}, packed, file.name)
    with pytest.raises(hla_jax.CheckpointError, match="heads_rotation is unexpected"):
        weights_of(packed)
    (packed / DESCRIPTION).unlink()
    with pytest.raises(hla_jax.CheckpointError, match=f"but not {DESCRIPTION}"):
        weights_of(packed)


def test_modelopts_settings_may_be_in_their_own_file(tmp_path):
    packed, _ = write_pair(tmp_path, "square", "modelopt-nvfp4", only_down)
    expected = weights_of(packed)
    with editing_json(packed / "config.json") as config:
        del config["quantization_config"]
    settings = {"quant_algo": "NVFP4", "group_size": 16, "exclude_modules": ["lm_head", "*self_attn*"]}
    (packed / "hf_quant_config.json").write_text(json.dumps({"quantization": settings}))
    same_weights(weights_of(packed), expected)
    (packed / "hf_quant_config.json").write_text(json.dumps({"quantization": {"quant_algo": "W4A8_AWQ"}}))
    with pytest.raises(hla_jax.ConfigError, match=r"hf_quant_config\.json: quantization\.quant_algo is"):
        hla_jax.load(packed)


@pytest.mark.parametrize("experts", [0, 3])
def test_reordered_experts_are_decoded_with_a_warning(experts, tmp_path, caplog):
    names = [f"model.layers.0.mlp.experts.{nth}.up_proj" for nth in range(3)]
    packed, exact = write_pair(tmp_path, "qwen3.5-moe", "gptq-v2-desc-act", lambda tensors: names[:experts])
    (origin, model), expected = loaded(packed), read_tensors(exact)
    stack = [expected[f"{name}.weight"] for name in names]
    np.testing.assert_array_equal(model.layers[0].feed_forward.up[...], stack)
    assert (f"{names[0]}.weight and the other experts" in caplog.text) == bool(experts)
    describe_model(origin.release)  # `load` does this first, before it knows the tensors
