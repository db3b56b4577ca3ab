"""Files that earlier saves and other tools leave in a checkpoint's folder."""

import pytest
import safetensors.numpy

import hla_jax
from hla_jax.checkpoint.conversion import convert
from hla_jax.checkpoint.formats import read_contents, read_model_contents
from hla_jax.families import read_release
from hla_jax.files import read_json

from support.checkpoints import INDEX, editing_json, read_tensors
from support.conversions import TINY, write_tiny
from support.weights import same_weights, weights_of

SINGLE, FIRST, SECOND = "model.safetensors", *(f"model-0000{n}-of-000002.safetensors" for n in (1, 2))


@pytest.fixture
def sharded(tmp_path):
    return write_tiny(tmp_path / "sharded")


@pytest.fixture(scope="module")
def other(tmp_path_factory):
    """Other weights of the same shapes."""
    return write_tiny(tmp_path_factory.mktemp("other"), seed=1)


@pytest.mark.parametrize("deleted", [(FIRST, SECOND), (SECOND,), (INDEX,)])
def test_one_file_saved_over_shards(sharded, other, deleted):
    safetensors.numpy.save_file(read_tensors(other), sharded / SINGLE)
    for name in deleted:
        (sharded / name).unlink()
    same_weights(weights_of(sharded), weights_of(other))
    assert read_contents(sharded).index_file is None


def test_two_whole_sets_of_weights_load_only_if_they_are_equal(sharded, other):
    expected = weights_of(sharded)
    safetensors.numpy.save_file(read_tensors(sharded), sharded / SINGLE)
    same_weights(weights_of(sharded), expected)
    safetensors.numpy.save_file(read_tensors(other), sharded / SINGLE)
    with pytest.raises(
        hla_jax.CheckpointError, match=f"two different sets of weights: {SINGLE}.*{INDEX}.*delete"
    ):
        weights_of(sharded)


@pytest.mark.parametrize("name", ["consolidated.safetensors", "model-00001-of-00001.safetensors"])
def test_files_that_the_index_does_not_list(sharded, other, name):
    expected = weights_of(sharded)
    safetensors.numpy.save_file(read_tensors(other), sharded / name)
    same_weights(weights_of(sharded), expected)


def test_a_variant_beside_one_file(sharded, other):
    safetensors.numpy.save_file(read_tensors(sharded), sharded / "model.fp16.safetensors")
    safetensors.numpy.save_file(read_tensors(other), sharded / SINGLE)
    (sharded / INDEX).unlink()
    same_weights(weights_of(sharded), weights_of(other))


def test_an_index_of_other_shards_says_to_delete_it(sharded):
    expected = weights_of(sharded)
    (sharded / SECOND).rename(sharded / "model-00002-of-00002.safetensors")
    with pytest.raises(hla_jax.CheckpointError, match=f"{SECOND} is absent. If {INDEX} .* delete it"):
        weights_of(sharded)
    (sharded / INDEX).unlink()
    same_weights(weights_of(sharded), expected)


def test_an_index_copied_from_the_base_model(sharded, tmp_path):
    names = set(read_tensors(sharded))
    with editing_json(sharded / INDEX) as index:
        index["weight_map"] |= {"lm_head.weight": FIRST, "model.rotary_emb.inv_freq": FIRST}
        del index["weight_map"]["model.norm.weight"]
    assert set(read_model_contents(sharded, read_release(TINY), None).tensors) == names
    converted = convert(sharded, tmp_path / "converted", "safetensors").destination
    assert set(read_json(converted / INDEX)["weight_map"]) == names


@pytest.mark.parametrize("name", ["pytorch_model.bin", "consolidated.safetensors"])
def test_weights_in_a_format_that_we_do_not_read(tmp_path, name):
    (tmp_path / name).touch()
    with pytest.raises(hla_jax.CheckpointError, match=f"no weights.*{name} is not read"):
        read_contents(tmp_path)
