import codecs
import shutil
import tracemalloc

import huggingface_hub
import jax
import numpy as np
import pytest

import hla_jax
from hla_jax import memory
from hla_jax.checkpoint import reading
from hla_jax.checkpoint.synthetic import write_random
from hla_jax.families.presets import tiny_config

from support.checkpoints import INDEX, changed, editing_tensors, load_small, read_tensors, within

TEXT_FILES = ("config.json", INDEX, "tokenizer_config.json", "tiktoken.model")


def test_weights_stay_as_stored(demo):
    layer = demo.model.layers[1]
    assert layer.feed_forward.gate.packed.get_value().dtype == np.uint8
    assert layer.mixer.query.get_value().dtype == jax.numpy.bfloat16
    assert layer.mixer.decay_bias.get_value().dtype == np.float32


def test_jax_adopts_the_buffers_that_were_read_into(demo_folder, monkeypatch):
    buffers, allocate = [], reading.aligned_empty
    monkeypatch.setattr(
        reading, "aligned_empty", lambda *sizes: buffers.append(allocate(*sizes)) or buffers[-1]
    )
    addresses = {leaf.unsafe_buffer_pointer() for leaf in jax.tree.leaves(load_small(demo_folder).model)}
    assert addresses == {buffer.ctypes.data for buffer in buffers}


@pytest.mark.slow
def test_the_loaders_scratch_memory_does_not_grow_with_depth(tmp_path):
    scratch, sizes = [], []
    for layers in (4, 12):
        config = changed(tiny_config(layers), {"text_config.moe_intermediate_size": 4096})
        folder = write_random(tmp_path / str(layers), config)
        load_small(folder)  # compiles
        tracemalloc.start()
        llm = load_small(folder)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        sizes.append(sum(leaf.nbytes for leaf in jax.tree.leaves(llm.model)))
        scratch.append(peak - sizes[-1])
    assert scratch[1] - scratch[0] < 0.05 * (sizes[1] - sizes[0])


@pytest.mark.parametrize(
    "save",
    [
        lambda text: codecs.BOM_UTF8 + text.encode(),
        lambda text: f"\n{text}\n\n".replace("\n", "\r\n").encode(),
        lambda text: text.encode("utf-16"),
    ],
    ids=["BOM", "CRLF and blank lines", "UTF-16"],
)
def test_text_files_as_editors_save_them(folder, demo, save):
    for name in TEXT_FILES:
        (folder / name).write_bytes(save((folder / name).read_text()))
    np.testing.assert_array_equal(load_small(folder).logits("é!"), demo.logits("é!"))


def test_one_file_without_an_index_and_with_float16(folder, demo):
    with editing_tensors(folder) as tensors:
        name = "language_model.model.norm.weight"
        tensors[name] = tensors[name].astype(np.float16)
    within(load_small(folder).logits("abc"), demo.logits("abc"), 1e-6)


def test_a_progress_bar_goes_to_stderr(demo_folder, capsys):
    hla_jax.load(demo_folder, engine=hla_jax.EngineConfig(device_tokens=64), progress=True)
    shown = capsys.readouterr()
    assert "Loading weights" in shown.err
    assert shown.out == ""


def test_written_checkpoints_open_in_the_safetensors_library(demo_folder, demo):
    stored = read_tensors(demo_folder)["language_model.lm_head.weight"]
    np.testing.assert_array_equal(stored, demo.model.head.get_value())


@pytest.fixture
def hub(folder, tmp_path, monkeypatch):
    """Stands in for Hugging Face, with `folder` as owner/name. Gives the snapshot that it fills."""
    (folder / "modeling_kimi.py").write_text("raise SystemExit")
    (snapshot := tmp_path / "c0ffee").mkdir()

    def download(name, revision, allow_patterns):
        if name != "owner/name" or revision not in (None, "v1", snapshot.name):
            raise OSError("404 Not Found")
        for file in (file for pattern in allow_patterns for file in folder.glob(pattern)):
            shutil.copy(file, snapshot)
        return str(snapshot)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    return snapshot


@pytest.mark.parametrize("source", ["owner/name", "owner/name@v1"])
def test_a_hub_id_fetches_weights_and_no_code(hub, demo, source):
    np.testing.assert_array_equal(load_small(source).logits("abc"), demo.logits("abc"))
    assert not list(hub.glob("*.py"))


def test_no_weights_are_fetched_for_a_tokenizer_or_a_model_too_large(hub, monkeypatch):
    assert hla_jax.load_tokenizer("owner/name").encode("a") == [97]
    monkeypatch.setattr(memory, "device_bytes", lambda: 10**5)
    with pytest.raises(hla_jax.CapacityError):
        hla_jax.load("owner/name")
    assert not list(hub.glob("*.safetensors"))


@pytest.mark.parametrize("source", ["owner/other", "owner/name@v2"])
def test_an_id_that_the_hub_lacks(hub, source):
    with pytest.raises(hla_jax.CheckpointError, match=r"owner/.* 404"):
        hla_jax.load(source)
