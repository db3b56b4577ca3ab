"""`hla convert` when it is killed, runs out of disk, or is aimed at something that must be kept."""

import json
import os
import pathlib
import shutil
import signal
import subprocess
import sys

import pytest

import hla_jax
from hla_jax.checkpoint import conversion, disk
from hla_jax.checkpoint.conversion import convert
from hla_jax.checkpoint.destination import Destination
from hla_jax.checkpoint.orbax import writer

from support.checkpoints import editing_tensors, read_tensors
from support.conversions import cut_into, files_of, flip_byte_of, names_in, no_file_larger_than, write_tiny
from support.weights import same_weights, weights_of

KILLED_IN_THE_SECOND_PIECE = """
import os, signal, sys
from hla_jax import cli
from hla_jax.checkpoint import disk
from hla_jax.checkpoint.orbax import pieces

assert "orbax.checkpoint" not in sys.modules
pieces.PIECE_BYTES = 4096
disk.flush_tree = lambda piece: piece.name == "00001" and os.kill(os.getpid(), signal.SIGKILL)
cli.main(sys.argv[1:])
"""


@pytest.fixture
def source(tmp_path):
    return write_tiny(tmp_path / "source")


@pytest.fixture
def target(tmp_path):
    return tmp_path / "target"


@pytest.fixture
def old(target):
    """Something at the destination already."""
    target.mkdir()
    (target / "notes.txt").write_text("mine")
    return files_of(target)


@pytest.fixture(autouse=True)
def two_pieces():
    with cut_into(4096, 1 << 20):
        yield


def interrupted(source, target, to="orbax"):
    """By Ctrl-C, once all weights are written. Gives the draft."""

    def interrupt(*_):
        raise KeyboardInterrupt

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(conversion, "write_small_files", interrupt)
        convert(source, target, to)
    return pathlib.Path(f"{target}.hla-partial/new")


def test_the_command_reports_and_carries_no_code(hla, source, target, tmp_path):
    for name in ("LICENSE", "chat_template.jinja", "modeling.py"):
        (source / name).write_text(name)
    assert f"11 tensors, 6.75 kB, as orbax in {target}" in hla("convert", source, target).out
    back = tmp_path / "new/back"
    report = json.loads(hla("convert", target, back, "--to", "Safetensors", "--json").out)
    assert report.items() >= {"destination": str(back), "format": "safetensors", "tensor_bytes": 6752}.items()
    assert files_of(back) | {"modeling.py": b"modeling.py"} == files_of(source) != files_of(back)
    assert "orbax or safetensors" in hla("convert", source, tmp_path / "x", "--to", "gguf", status=2).err
    assert names_in(tmp_path) == ["new", "source", "target"]


@pytest.mark.slow
def test_after_sigkill_nothing_loads_and_finished_pieces_are_kept(hla, source, target, tmp_path):
    command = [sys.executable, "-c", KILLED_IN_THE_SECOND_PIECE, "convert", source, target]
    assert subprocess.run(command, check=False).returncode == -signal.SIGKILL
    draft = tmp_path / "target.hla-partial/new"
    for folder, phrase in (
        (target, "has not finished"),
        (draft.parent, "config.json"),
        (draft, "config.json"),
    ):
        with pytest.raises(hla_jax.CheckpointError, match=phrase):
            hla_jax.load(folder)
    finished = files_of(draft / "pieces/00000")
    assert "An earlier run had written 3.62 kB" in hla("convert", source, target).out
    assert files_of(target / "pieces/00000") == finished  # Orbax would name its files anew
    same_weights(weights_of(target), weights_of(source))
    assert names_in(tmp_path) == ["source", "target"]


@pytest.mark.parametrize("to", conversion.FORMATS)
def test_what_was_damaged_between_two_runs_is_written_again(source, target, to):
    flip_byte_of(
        read_tensors(source)["model.embed_tokens.weight"][3].tobytes(), interrupted(source, target, to)
    )
    done = convert(source, target, to)
    assert 0 < done.resumed_bytes < done.tensor_bytes
    same_weights(weights_of(target), weights_of(source))


def test_a_changed_source_starts_again_even_with_its_old_dates(source, target):
    interrupted(source, target)
    dates = {path: path.stat() for path in source.iterdir()}
    write_tiny(source, seed=1)
    for path, status in dates.items():
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert convert(source, target).resumed_bytes == 0
    same_weights(weights_of(target), weights_of(source))


def test_a_source_that_changes_meanwhile_is_refused(source, target, tmp_path, monkeypatch):
    monkeypatch.setattr(conversion, "write_small_files", lambda *_: write_tiny(source, seed=1))
    with pytest.raises(hla_jax.CheckpointError, match="changed while it was read"):
        convert(source, target, "safetensors")
    assert names_in(tmp_path) == ["source"]


def test_what_does_not_read_back_is_refused(source, target, monkeypatch):
    save = writer.save_arrays
    monkeypatch.setattr(writer, "save_arrays", lambda to, held: save(to, {k: v * 2 for k, v in held.items()}))
    monkeypatch.setattr(disk, "flush", lambda path: path.suffix == ".safetensors" and path.write_bytes(b"?"))
    for to in conversion.FORMATS:
        with pytest.raises(hla_jax.CheckpointError, match="does not read back"):
            convert(source, target, to)
    assert not target.exists()


@pytest.mark.parametrize("to", conversion.FORMATS)
def test_a_failing_disk_leaves_the_old_destination_and_the_next_run_ends_the_job(source, target, old, to):
    phrase = r"cannot write .*target: File too large\. What is done is kept"
    with pytest.raises(hla_jax.CheckpointError, match=phrase), no_file_larger_than(2500):
        convert(source, target, to, force=True)
    assert files_of(target) == old
    convert(source, target, to, force=True)
    assert "notes.txt" not in names_in(target)
    same_weights(weights_of(target), weights_of(source))


def test_checks_come_before_the_long_work(source, target, tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: (10**9, 0, 5000))
    with pytest.raises(hla_jax.CapacityError, match=r"6\.75 kB needed, 5\.00 kB free"):
        convert(source, target)
    with editing_tensors(source) as tensors:
        del tensors["model.norm.weight"]
    with pytest.raises(hla_jax.CheckpointError, match=r"model\.norm\.weight is missing"):
        convert(source, target)
    assert names_in(tmp_path) == ["source"]


def test_only_force_replaces_anything(hla, source, target, old, tmp_path):
    (file := tmp_path / "file").write_text("mine")
    (link := tmp_path / "link").symlink_to(target)
    for path in (target, file, link):
        assert "exists; --force" in hla("convert", source, path, status=2).err
    assert (files_of(target), file.read_text()) == (old, "mine")
    for path in (file, link):
        hla("convert", source, path, "--force", "--to", "safetensors")
    assert files_of(file) == files_of(target) == files_of(source)
    assert names_in(tmp_path) == ["file", "link", "source", "target"]


def test_a_destination_that_appears_meanwhile_is_kept(source, target):
    with Destination(target, source, force=False) as place:
        place.begin(0)
        target.write_text("mine")
        with pytest.raises(hla_jax.CheckpointError, match="exists"):
            place.publish()
    assert target.read_text() == "mine"


def test_the_old_destination_comes_back_after_a_kill_between_the_two_moves(source, target, old, tmp_path):
    (tmp_path / "target.hla-partial").mkdir()
    target.rename(tmp_path / "target.hla-partial/old")
    with pytest.raises(hla_jax.CheckpointError, match="exists"):
        convert(source, target)
    assert files_of(target) == old


def test_a_second_writer_is_refused_and_disturbs_nothing(source, target):
    with Destination(target, source, force=False) as first:
        first.begin(0)
        (first.draft / "first").touch()
        with pytest.raises(hla_jax.CheckpointError, match="another conversion or save is writing"):
            convert(source, target, force=True)
        first.publish()
    assert names_in(target) == ["first"]


@pytest.mark.parametrize(
    "name", ["source", "source/inner", "source/../source/", ".", "alias", "alias/inner", "store", "relay"]
)
def test_the_source_is_never_touched(source, tmp_path, name):
    (tmp_path / "alias").symlink_to(source)
    for folder in ("store", "relay"):
        (tmp_path / folder).mkdir()
    (source / "config.json").rename(tmp_path / "store/config.json")
    (tmp_path / "relay/config.json").symlink_to("../store/config.json")
    (source / "config.json").symlink_to("../relay/config.json")
    before = files_of(tmp_path)
    with pytest.raises(hla_jax.CheckpointError, match="overlaps the source"):
        convert(source, f"{tmp_path}/{name}", force=True)
    assert files_of(tmp_path) == before


def test_nor_is_a_source_in_the_hubs_cache_or_where_the_draft_would_go(tmp_path):
    for source, target in (
        ("models--a--b/snapshots/c0ffee", "models--a--b/refs"),
        ("x.hla-partial/new", "x"),
    ):
        with pytest.raises(hla_jax.CheckpointError, match="overlaps the source"):
            convert(write_tiny(tmp_path / source), tmp_path / target, force=True)


def test_force_does_not_take_the_current_or_the_home_folder(source, target, old, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(target / "me"))
    with pytest.raises(hla_jax.CheckpointError, match="holds the home folder"):
        convert(source, target, force=True)
    monkeypatch.chdir(target)
    with pytest.raises(hla_jax.CheckpointError, match="holds the current folder"):
        convert(source, ".", force=True)
    assert files_of(target) == old


@pytest.mark.parametrize("name", ["", "a\0b", "{}/file/inner", "{}/" + "x" * 300])
def test_a_path_that_cannot_be_a_folder(source, tmp_path, name):
    (tmp_path / "file").touch()
    with pytest.raises(hla_jax.HlaError, match=r"must be a folder's path|cannot write"):
        convert(source, name.format(tmp_path))
