"""Hugging Face's cache and refusals, and a bucket that lies in this process's memory."""

import json
import shutil
import tempfile
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub
import jax
import numpy as np
import pytest
import safetensors.numpy
from etils.epath import backend, gpath
from fsspec.implementations.memory import MemoryFileSystem
from huggingface_hub import constants, errors

import hla_jax
from hla_jax.checkpoint import bucket
from hla_jax.checkpoint.conversion import convert
from hla_jax.checkpoint.quantising import quantize
from hla_jax.training.lora import add_lora

from support.adapters import load_with
from support.checkpoints import load_small
from support.conversions import files_of, write_tiny
from support.weights import same_weights

COMMIT, URL = 40 * "c", "gs://bucket/runs/model"


def loaded(source):
    return jax.tree.leaves(load_small(source).model)


@pytest.fixture
def source(tmp_path):
    return write_tiny(tmp_path / "source")


@pytest.fixture
def cached(source, tmp_path, monkeypatch):
    """Caches owner/name, offline. The files that are named are in the repository, but not cached."""
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)

    def cache(*uncached):
        trees = pytest.importorskip("huggingface_hub._tree_cache")  # older versions keep no list of files
        entry = tmp_path / "models--owner--name"
        shutil.copytree(source, entry / "snapshots" / COMMIT, ignore=shutil.ignore_patterns(*uncached))
        (entry / "refs").mkdir()
        (entry / "refs/main").write_text(COMMIT)
        listing = {
            name: trees.TreeCacheEntry(size=1, blob_id=COMMIT) for name in (*files_of(source), *uncached)
        }
        trees.write_tree_cache(str(entry), COMMIT, listing)

    return cache


@pytest.mark.parametrize("name", ["owner/name", f"owner/name@{COMMIT}"])
def test_offline_only_the_needed_files_must_be_cached(cached, source, caplog, name):
    cached("LICENSE", "merges.txt", "chat_template.jinja")
    same_weights(loaded(name), loaded(source))
    assert caplog.text.count("Using only the cached files of owner/name") == 1


@pytest.mark.parametrize("uncached", ["adapter_config.json", "model-00001-of-000002.safetensors"])
def test_offline_an_adapter_or_a_shard_is_not_done_without(cached, uncached):
    cached(uncached)
    with pytest.raises(hla_jax.CheckpointError, match="Hugging Face did not give it"):
        load_small("owner/name")


def test_an_adapter_comes_from_the_hub(source, tmp_path, monkeypatch):
    norm = np.full(16, 3, np.float32)
    safetensors.numpy.save_file(
        {"base_model.model.model.norm.weight": norm}, source / "adapter_model.safetensors"
    )
    (source / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA"}))
    (snapshot := tmp_path / COMMIT).mkdir()

    def download(name, revision, allow_patterns):
        for file in (file for pattern in allow_patterns for file in source.glob(pattern)):
            shutil.copy(file, snapshot)
        return snapshot

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    np.testing.assert_array_equal(load_small("owner/name").model.output_port.gain.get_value(), norm)


@pytest.mark.parametrize(
    ("kind", "status", "phrase"),
    [
        (errors.GatedRepoError, 401, "is gated: accept its terms at .*/owner/name, and log in"),
        (errors.GatedRepoError, 403, "is gated: accept its terms"),
        (errors.RepositoryNotFoundError, 401, "Check the name. If it is private or gated, .* log in"),
    ],
)
def test_a_repository_that_needs_a_login(monkeypatch, kind, status, phrase):
    def refuse(*_, **__):
        raise kind(
            f"{status} Client Error", response=SimpleNamespace(status_code=status, headers={}, request=None)
        )

    monkeypatch.setattr(huggingface_hub, "snapshot_download", refuse)
    with pytest.raises(hla_jax.CheckpointError, match=phrase):
        hla_jax.load("owner/name")


@pytest.fixture
def objects(tmp_path, monkeypatch):
    """Sends all of `epath`'s URLs to a store without folders, and gives its objects."""

    class Store(MemoryFileSystem):
        cachable, store, pseudo_dirs = False, {}, [""]

        @classmethod
        def _strip_protocol(cls, path):
            return super()._strip_protocol(path.removeprefix("gs://"))

        def makedirs(self, path, exist_ok=False):
            pass

    in_memory, store = type(backend.fsspec_backend)(), Store()
    in_memory.fs = lambda path: store
    chosen = property(lambda path: in_memory if "://" in str(path) else backend.os_backend)
    monkeypatch.setattr(gpath._GPath, "_backend", chosen)
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    yield Store.store
    assert not list(scratch.glob("hla-*"))


def test_orbax_is_saved_to_a_bucket_and_loaded_from_it(objects, source, tmp_path):
    load_small(source).save(URL)
    assert "/bucket/runs/model/hla_manifest.json" in objects
    llm = load_small(Path(URL))
    same_weights(jax.tree.leaves(llm.model), loaded(source))
    assert str(llm.origin.folder) == URL
    assert files_of(convert(URL, tmp_path / "back", "safetensors").destination) == files_of(source)
    for place in (URL, f"{URL}/inside", "gs://bucket/runs"):
        with pytest.raises(hla_jax.CheckpointError, match="overlaps the source"):
            llm.save(place, force=True)
    del objects[min(name for name in objects if name.endswith(".ocdbt"))]
    with pytest.raises(hla_jax.CheckpointError, match=f"the piece {URL}/pieces/00000 is cut short"):
        load_small(URL)


def test_a_separate_adapter_comes_from_a_bucket_or_the_hub(objects, source, tmp_path, monkeypatch):
    add_lora(llm := load_small(source), 2)
    for place, name in ((URL, "orbax"), (f"{URL}-adapter", "peft"), (tmp_path / "adapter", "peft")):
        llm.save(place, format=name)
    (snapshot := tmp_path / COMMIT).mkdir()

    def download(name, revision, allow_patterns):
        for file in (file for pattern in allow_patterns for file in (tmp_path / "adapter").glob(pattern)):
            shutil.copy(file, snapshot)
        return snapshot

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    for base, adapter in ((URL, None), (source, f"{URL}-adapter"), (source, "owner/adapter")):
        same_weights(jax.tree.leaves(load_with(base, adapter=adapter).model), jax.tree.leaves(llm.model))


def test_what_is_in_a_bucket_is_replaced_only_by_force(objects, source, tmp_path):
    convert(source, URL, "safetensors")
    other = write_tiny(tmp_path / "other", seed=1)
    (other / "generation_config.json").unlink()
    with pytest.raises(hla_jax.CheckpointError, match=f"{URL} exists"):
        convert(other, URL, "safetensors")
    assert str(convert(other, URL, "safetensors", force=True).destination) == URL
    assert {name.rpartition("/")[2]: file.getvalue() for name, file in objects.items()} == files_of(other)
    same_weights(loaded(URL), loaded(other))
    with pytest.raises(hla_jax.ConfigError, match="copy or mount"):
        load_small(URL, stream=True)


def test_a_failed_upload_leaves_nothing(objects, source, monkeypatch):
    def copy(file, target, copy=bucket._copy):
        if file.name == "config.json":
            raise RuntimeError("429 Too Many Requests")
        copy(file, target)

    monkeypatch.setattr(bucket, "_copy", copy)
    with pytest.raises(hla_jax.CheckpointError, match=f"cannot write {URL}: .*429"):
        convert(source, URL, "safetensors")
    assert not objects


def test_urls_that_name_no_checkpoint(objects, source):
    for call, phrase in (
        (lambda: load_small(URL), f"there is no folder {URL}$"),
        (lambda: load_small("gs://"), "names no bucket"),
        (lambda: convert(source, "gs://bucket/", force=True), "is a whole bucket"),
        (lambda: convert(source, "ftp://host/model"), "only gs:// and s3://"),
    ):
        with pytest.raises(hla_jax.CheckpointError, match=phrase):
            call()


def test_modelslims_files_go_through_a_bucket_with_their_rotation(objects, source, tmp_path):
    quantised = quantize(source, tmp_path / "quantised", "w4a8").destination
    (quantised / "optional").mkdir()
    safetensors.numpy.save_file({"global_rotation": np.eye(16)}, quantised / "optional/quarot.safetensors")
    convert(quantised, URL, "safetensors")
    same_weights(loaded(URL), loaded(quantised))
    assert files_of(convert(URL, tmp_path / "back", "safetensors").destination) == files_of(quantised)
