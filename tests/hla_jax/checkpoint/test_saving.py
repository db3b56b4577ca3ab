"""`llm.save`: from the live weights, wherever they lie, back to the released tensors."""

import shutil
import types

import jax
import ml_dtypes
import numpy as np
import pytest

import hla_jax
from hla_jax.checkpoint import gathering
from hla_jax.checkpoint.conversion import convert
from hla_jax.checkpoint.orbax import arrays
from hla_jax.checkpoint.saving import save_model
from hla_jax.layers.weights import named_weights

from support.checkpoints import copy_of, editing_json, editing_tensors, golden, load_small, read_tensors
from support.conversions import cut_into, files_of, names_in, no_file_larger_than, write_tiny
from support.family_cases import committed
from support.meshes import needs_devices
from support.weights import loaded, same_weights, split, weights_of


def values_of(model):
    return [variable.get_value() for _, variable in named_weights(model)]


def exported(folder):
    return convert(folder, f"{folder}-released", "safetensors").destination


def test_an_unchanged_model_saves_as_its_released_files(tmp_path):
    save_model(*loaded(golden()[0]), tmp_path / "saved", False)
    assert files_of(exported(tmp_path / "saved")) == files_of(golden()[0])


def test_changed_weights_are_saved_after_the_source_is_gone(folder, tmp_path):
    llm, expected = load_small(folder), read_tensors(folder)
    shutil.rmtree(folder)
    mixer = llm.model.layers[3].mixer
    mixer.key_up.set_value(np.float32(mixer.key_up.get_value()) * 1.001)  # half of a fused BF16 tensor
    llm.model.head.set_value(-llm.model.head.get_value())
    llm.save(saved := tmp_path / "saved")
    for ours, theirs in zip(weights_of(saved), values_of(llm.model), strict=True):
        np.testing.assert_array_equal(np.float32(ours), np.float32(theirs))
    head = "language_model.lm_head.weight"
    same_weights([read_tensors(exported(saved))[head]], [-expected[head]])
    assert hla_jax.load_tokenizer(saved).encode("a") == [97]


@pytest.mark.parametrize("name", ["glm-fp8", "qwen3.5-moe"])
def test_padded_weights_on_several_meshes(name, tmp_path):
    source, places = committed(name)[0], [split(0, 3, copies=2), split(-1, 2, spare=1), split(1, 5)]
    save_model(*loaded(source, lambda weight: places[weight.size % 7 % 3](weight)), tmp_path / "saved", False)
    same_weights(weights_of(tmp_path / "saved"), weights_of(source))


@needs_devices
def test_from_orbax_onto_a_mesh_and_back(demo_folder, demo_orbax, tmp_path):
    load_small(demo_orbax, mesh="pp=2,tp=2,ep=2").save(tmp_path / "saved")
    same_weights(weights_of(tmp_path / "saved"), weights_of(demo_folder))


def test_no_more_than_a_piece_leaves_the_devices_at_once(tmp_path, monkeypatch):
    source, sizes, slice_on = write_tiny(tmp_path / "source"), [], gathering._slice_on

    def counted(*where):
        sizes.append((values := slice_on(*where)).nbytes)
        return values

    monkeypatch.setattr(gathering, "_slice_on", counted)
    with cut_into(2080, 1 << 20):  # the embedding has 3,072 bytes
        save_model(*loaded(source, split(-1, 1, copies=2)), tmp_path / "saved", False)
    assert (max(sizes), sum(sizes)) == (2080, 6752)
    assert files_of(exported(tmp_path / "saved")) == files_of(source)


def test_a_fused_fp8_tensor_of_which_one_part_stays_packed_is_widened(tmp_path):
    source, rng = copy_of(committed("qwen3.5")[0], tmp_path), np.random.default_rng(0)
    with editing_tensors(source) as tensors:
        name = min(name for name in tensors if "in_proj_qkv" in name)
        blocks = [-(-size // 20) for size in tensors[name].shape]
        tensors[name] = tensors[name].astype(ml_dtypes.float8_e4m3fn)
        tensors[f"{name}_scale_inv"] = scales = rng.random(blocks, np.float32)
        widened = np.kron(scales, np.ones((20, 20), np.float32))[tuple(map(slice, tensors[name].shape))]
        widened *= np.float32(tensors[name])
    with editing_json(source / "config.json") as config:
        config["quantization_config"] = {"quant_method": "fp8", "weight_block_size": [20, 20]}
    origin, model = loaded(source)
    assert [type(each).__name__ for each in (model.layers[0].mixer.query, model.layers[0].mixer.key)] == [
        "QuantisedWeight",
        "Param",
    ]
    save_model(origin, model, tmp_path / "saved", False)
    same_weights([read_tensors(exported(tmp_path / "saved"))[name]], [widened])


def test_what_save_refuses_leaves_no_trace(tmp_path):
    llm = load_small(source := write_tiny(tmp_path / "source"))
    (target := tmp_path / "target").write_text("mine")
    with pytest.raises(hla_jax.CheckpointError, match="exists"):
        llm.save(target)
    with pytest.raises(hla_jax.CheckpointError, match="overlaps the source"):
        llm.save(source, force=True)
    with pytest.raises(hla_jax.CheckpointError, match=r"File too large$"), no_file_larger_than(2500):
        llm.save(target, force=True)
    embedding = llm.model.embedding.get_value()
    for wrong, phrase in ((embedding[1:], r"\[95, 16\], not \[96, 16\]"), (embedding > 0, "is bool")):
        llm.model.embedding.set_value(wrong)
        with pytest.raises(hla_jax.CheckpointError, match=f"embedding .*{phrase}"):
            llm.save(target, force=True)
    assert (names_in(tmp_path), target.read_text()) == (["source", "target"], "mine")
    llm.model.embedding.set_value(embedding)
    llm.save(target, force=True)
    same_weights(weights_of(target), jax.tree.leaves(llm.model))


def test_a_failed_write_is_reported_only_once_no_more_files_appear(tmp_path, monkeypatch):
    late = ["one", "two"]

    def write_a_late_chunk(seconds):
        if late:
            (tmp_path / late.pop()).touch()

    monkeypatch.setattr(arrays, "time", types.SimpleNamespace(sleep=write_a_late_chunk))
    with pytest.raises(OSError, match="File too large"), no_file_larger_than(2500):
        arrays.save_arrays(tmp_path / "piece", {"stack": np.random.default_rng(0).random((2, 2000))})
    assert not late
