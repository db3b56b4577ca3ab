"""The Orbax format: what goes in comes out, whole or in slices, and damage is named."""

import json
import re
import shutil
import zlib

import numpy as np
import pytest
import safetensors.numpy

import hla_jax
from hla_jax.checkpoint.conversion import convert
from hla_jax.checkpoint.formats import read_contents
from hla_jax.checkpoint.orbax.arrays import SavedArray
from hla_jax.checkpoint.regions import box_of, format_ranges

from support.checkpoints import ROOT, copy_of, editing_json, golden, load_small, read_tensors
from support.conversions import FORMAT_1, cut_into, files_of, flip_byte_of
from support.family_cases import committed
from support.weights import same_weights, split, weights_of

MANIFEST = "hla_manifest.json"
HEAD = "language_model.lm_head.weight"


@pytest.mark.parametrize("name", ["kimi-k3.1", "glm-fp8", "qwen3.5-moe"])
def test_there_and_back_gives_the_same_weights_and_the_same_files(name, tmp_path):
    source = (golden(name) if name == "kimi-k3.1" else committed(name))[0]
    with cut_into(1 << 20, 2048 if name == "kimi-k3.1" else 512):
        convert(source, orbax := tmp_path / "orbax")
    same_weights(weights_of(orbax, None if name == "kimi-k3.1" else split(-1, 3)), weights_of(source))
    convert(orbax, tmp_path / "back", "safetensors")
    released = {file: data for file, data in files_of(source).items() if file != "expected.npz"}
    assert files_of(tmp_path / "back") == released


def test_load_and_load_tokenizer_take_it(demo, demo_orbax):
    llm = load_small(demo_orbax)
    same_weights([llm.model.head.get_value()], [demo.model.head.get_value()])
    assert llm.image_placeholder == demo.image_placeholder
    assert hla_jax.load_tokenizer(demo_orbax).encode("é") == [0xC3, 0xA9]


@pytest.fixture(scope="module")
def odd(tmp_path_factory):
    """Tensors that no family has, in pieces of 16 kB and chunks of 1 kB."""
    source, rng = tmp_path_factory.mktemp("odd"), np.random.default_rng(0)
    tensors = {f"expert.{number}": rng.random((32, 32), np.float32) for number in range(3)} | {
        "cut": rng.random((3, 37, 64), np.float32),
        "empty": np.zeros((0, 4), np.float32),
        "scalar": np.array(-0.0, np.float16),
        "integers": rng.integers(2**62, size=(3, 5)),
        "nan/../é": np.arange(2**32 - 4, 2**32, dtype=np.uint32).view(np.float32),
        "zeros": np.zeros(300, np.float32),
    }
    safetensors.numpy.save_file(tensors, source / "model.safetensors", {"note": "kept"})
    (source / "config.json").write_text('{"model_type": "unheard_of"}')
    with cut_into(16384, 1024):
        return source, convert(source, tmp_path_factory.mktemp("odd") / "a b%20#?é").destination, tensors


def test_tensors_of_any_kind_come_back(odd, tmp_path):
    convert(odd[1], tmp_path / "back", "safetensors")
    assert files_of(tmp_path / "back") == files_of(odd[0])


def test_any_box_of_a_tensor_that_spans_pieces(odd):
    stored, values, rng = read_contents(odd[1]).tensors["cut"], odd[2]["cut"], np.random.default_rng(0)
    for shape in [values.shape, (111, 2, 32), (37, 192), (4, 8, 222)] * 8:
        index = [slice(*sorted(rng.choice(size + 1, 2, replace=False).tolist())) for size in shape]
        index = tuple(at if rng.random() < 0.6 else slice(None) for at in index)
        expected = values.reshape(shape)[index]
        runs = format_ranges(box_of(index, shape), box_of((), shape))
        stored.read_into(actual := np.empty(expected.shape, np.float32), runs)
        np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize("index", [np.s_[:16,], np.s_[:, 16:], np.s_[16:, :16]])
def test_a_slice_reads_only_its_chunks(odd, monkeypatch, index):
    sizes, read = [], SavedArray.read

    def counted(array, boxes):
        assert array.chunk == (1, 16, 16)
        return (sizes.append(chunk.nbytes) or chunk for chunk in read(array, boxes))

    monkeypatch.setattr(SavedArray, "read", counted)
    target, runs = (
        np.empty_like(odd[2]["expert.1"][index]),
        format_ranges(box_of(index, (32, 32)), (range(32),) * 2),
    )
    read_contents(odd[1]).tensors["expert.1"].read_into(target, runs)
    assert sum(sizes) == target.nbytes


def test_plain_orbax_restores_a_piece_as_the_manual_says(demo_folder, demo_orbax, tmp_path, monkeypatch):
    (example,) = re.findall(
        r"```python\n(import json.*?)```", (ROOT / "docs/checkpoints.md").read_text(), re.S
    )
    (tmp_path / "converted").symlink_to(demo_orbax)
    monkeypatch.chdir(tmp_path)
    exec(example, names := {})
    expected = read_tensors(demo_folder)
    same_weights(
        [names["tensors"][name].reshape(each.shape) for name, each in expected.items()], expected.values()
    )


def test_format_1_still_opens(tmp_path):
    """Never write this fixture again: it stands for what users have stored."""
    convert(FORMAT_1, tmp_path / "back", "safetensors")
    shards = sorted((tmp_path / "back").glob("*.safetensors"))
    assert [zlib.crc32(shard.read_bytes()) for shard in shards] == [836801672, 2623040567]
    same_weights(weights_of(FORMAT_1), weights_of(tmp_path / "back"))


def test_a_flipped_bit_is_named_by_load_and_by_convert(demo_folder, demo_orbax, tmp_path):
    flip_byte_of(read_tensors(demo_folder)[HEAD][7].tobytes(), orbax := copy_of(demo_orbax, tmp_path))
    for use in (load_small, lambda folder: convert(folder, tmp_path / "back", "safetensors")):
        with pytest.raises(hla_jax.CheckpointError, match=f"{HEAD} in .*00000 is damaged"):
            use(orbax)
    assert not (tmp_path / "back").exists()


def largest_file(folder):
    return max((path for path in folder.rglob("*") if path.is_file()), key=lambda path: path.stat().st_size)


def zero(path):
    path.write_bytes(bytes(path.stat().st_size))


def swap_pieces(folder):
    for old, new in (("00000", "x"), ("00001", "00000"), ("x", "00001")):
        (folder / "pieces" / old).rename(folder / "pieces" / new)


def in_manifest(**changes):
    def damage(folder):
        with editing_json(folder / MANIFEST) as manifest:
            manifest |= {key: change(manifest[key]) for key, change in changes.items()}

    return damage


def in_record(**changes):
    """With a checksum to match, as someone who forged it would give."""

    def damage(folder):
        with editing_json(path := folder / "pieces/00000.json") as record:
            record["arrays"]["stack_0"] |= changes
        in_manifest(piece_crc32=lambda sums: [zlib.crc32(path.read_bytes()), *sums[1:]])(folder)

    return damage


def shard_named(name):
    return in_manifest(shards=lambda shards: [shards[0] | {"name": name}, *shards[1:]])


@pytest.mark.parametrize(
    ("damage", "phrase"),
    [
        (
            lambda folder: shutil.rmtree(folder / "pieces/00001"),
            "00001 is absent: it holds model.embed_tokens",
        ),
        (lambda folder: largest_file(folder / "pieces/00000").write_bytes(b"x"), "cut short.*embed_tokens"),
        (lambda folder: zero(folder / "pieces/00000/manifest.ocdbt"), "cannot read model.embed_tokens"),
        (swap_pieces, "model.embed_tokens"),
        (lambda folder: (folder / "pieces/00001.json").unlink(), "cannot read .*00001.json"),
        (lambda folder: zero(folder / "pieces/00001.json"), "00001.json is damaged"),
        (lambda folder: zero(folder / "headers/00000.json"), "00000.json is damaged"),
        (lambda folder: (folder / MANIFEST).unlink(), "is not a whole checkpoint"),
        (lambda folder: zero(folder / MANIFEST), "is not valid JSON"),
        (lambda folder: (folder / MANIFEST).write_text(json.dumps({"format": 1})), "lacks 'shards'"),
        (in_manifest(format=lambda _: 2), "format 2, .* upgrade"),
        (in_manifest(format=str), "not a version number"),
        (in_manifest(piece_crc32=lambda sums: sums[:-1]), r"model\.\S+ is missing"),
        (in_manifest(shards=lambda shards: shards[:1]), "in no header"),
        (in_manifest(shards=lambda _: 3), "hla_manifest.json is damaged"),
        (shard_named("../outside.safetensors"), "points outside its folder"),
        (shard_named("/outside.safetensors"), "points outside its folder"),
        (in_record(first_row=1), "does not fit the rest"),
        (in_record(chunk=[1, 0, 1]), "not whole numbers"),
        (in_record(crc32=[]), "00000.json is damaged"),
    ],
)
def test_damage_is_named(tmp_path, damage, phrase):
    damage(folder := copy_of(FORMAT_1, tmp_path))
    with pytest.raises(hla_jax.CheckpointError, match=phrase):
        weights_of(folder)
