"""A bad checkpoint is refused by name, before any weight is read."""

import numpy as np
import pytest

import hla_jax
from hla_jax import loading, memory

from support.checkpoints import INDEX, editing_json, editing_tensors, load_small

SHARD = "model-00002-of-000006.safetensors"
LAYER = "language_model.model.layers.3."
POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12345\n"


@pytest.fixture
def refused(folder, monkeypatch):
    def check(*phrases, error=hla_jax.CheckpointError, **engine):
        monkeypatch.setattr(loading, "read_weights", lambda *_: pytest.fail("the long work began"))
        with pytest.raises(error) as raised:
            load_small(folder, **engine)
        for phrase in phrases:
            assert phrase in str(raised.value)

    return check


@pytest.mark.parametrize(
    ("file", "damage", "phrase"),
    [
        (SHARD, lambda data: data[:-1], "cut short"),
        (SHARD, lambda data: data[:100], "cut short"),
        (SHARD, lambda data: b"", "cut short"),
        (SHARD, lambda data: data + b"\0", "bytes after"),
        (SHARD, lambda data: b"<html>Not found</html>", "not a safetensors file"),
        (SHARD, lambda data: data.replace(b"{", b"[", 1), "not valid JSON"),
        (SHARD, lambda data: data.replace(b"BF16", b"F32 ", 1).replace(b'F32 "', b'F32" '), "damaged"),
        (SHARD, lambda data: POINTER, "Git LFS pointer"),
        (INDEX, lambda data: POINTER, "Git LFS pointer"),
        (INDEX, lambda data: data[:-9], "not valid JSON"),
        (INDEX, lambda data: b"{}", "weight_map"),
        ("config.json", lambda data: data[:-9], "not valid JSON"),
        ("config.json", lambda data: b"[]", "JSON object"),
        ("config.json", lambda data: b"[" * 100_000, "not valid JSON"),
        ("config.json", lambda data: b"\xe9" + data, "not UTF-8"),
        ("tiktoken.model", lambda data: POINTER, "Git LFS pointer"),
        ("tiktoken.model", lambda data: data + b"what?", "line 257"),
        ("tiktoken.model", lambda data: data[: data.index(b"\n", 900)], "damaged"),
        ("tokenizer_config.json", lambda data: data[:-1], "not valid JSON"),
    ],
)
def test_a_damaged_file(folder, refused, file, damage, phrase):
    (folder / file).write_bytes(damage((folder / file).read_bytes()))
    refused(file, phrase)


@pytest.mark.parametrize("file", [SHARD, "config.json"])
def test_an_absent_file(folder, refused, file):
    (folder / file).unlink()
    refused(file)


@pytest.mark.parametrize("place", ["../{}", "sub/../../{}", "..\\{}", "C:\\{}", "{parent}/{}"])
def test_an_index_that_points_outside_its_folder(folder, refused, place):
    (folder / SHARD).rename(folder.parent / SHARD)
    with editing_json(folder / INDEX) as index:
        places = index["weight_map"]
        places |= {
            name: place.format(SHARD, parent=folder.parent) for name in places if places[name] == SHARD
        }
    refused(INDEX, "outside its folder", SHARD)


def test_an_index_that_lists_a_tensor_which_its_file_lacks(folder, refused):
    with editing_json(folder / INDEX) as index:
        index["weight_map"]["ghost.weight"] = SHARD
    refused("ghost.weight", SHARD)


@pytest.mark.parametrize(
    "name", ["self_attn.indexer.k_norm.bias", "block_sparse_moe.experts.7.w2.weight_scale"]
)
def test_a_missing_tensor(folder, refused, name):
    with editing_tensors(folder) as tensors:
        del tensors[LAYER + name]
    refused(f"{LAYER}{name} is missing")


def test_misshapen_mistyped_and_unexpected_tensors_are_listed_together(folder, refused):
    with editing_tensors(folder) as tensors:
        tensors[LAYER + "self_attn.o_proj.weight"] = np.zeros((64, 96), np.float32)
        tensors[LAYER + "input_layernorm.weight"] = np.zeros(96, np.uint8)
        tensors[LAYER + "self_attn.sinks"] = np.zeros(4, np.float32)
    refused("o_proj.weight has shape [64, 96], not [96, 64]", "layernorm.weight is U8", "sinks is unexpected")


def test_an_indexer_that_the_config_does_not_announce(folder, refused):
    with editing_json(folder / "config.json") as config:
        config["model_type"] = "kimi_k3"
        del config["text_config"]["dsa_config"]
    refused("indexer.wk.weight is unexpected")


def test_weights_or_a_cache_too_large_for_the_memory(refused, monkeypatch):
    monkeypatch.setattr(memory, "device_bytes", lambda: 10**8)
    refused("100.00 MB free", "device_tokens", error=hla_jax.CapacityError, device_tokens=10**6)
    monkeypatch.setattr(memory, "device_bytes", lambda: 10**5)
    refused("the weights", "100.00 kB free", error=hla_jax.CapacityError)


def test_the_scale_byte_that_stands_for_nan(folder):
    with editing_tensors(folder) as tensors:
        tensors[name := LAYER + "block_sparse_moe.experts.2.w1.weight_scale"][3, 1] = 255
    with pytest.raises(hla_jax.CheckpointError, match=f"{name}.*255"):
        load_small(folder)


@pytest.mark.parametrize("source", ["", None, "/no/such/folder", "./relative", "x" * 5000, __file__])
def test_a_source_that_is_no_folder(source):
    with pytest.raises(hla_jax.CheckpointError, match="folder"):
        hla_jax.load(source)
