import errno
import json
import os
import signal
import subprocess
import sys
import zipfile

import pytest

import hla_jax
from hla_jax.prompts.inputs import Tokens

from support.caching import REPLY, TIERS, assert_as_cold, assert_same_completions, noise_image
from support.checkpoints import ROOT, editing_tensors, golden, load_small, random_ids

PIECES = [random_ids(seed, length) for seed, length in enumerate([1, 1, 14, 37, 70])]


def assert_goes_on(session, cold, prompt=()):
    context = session.tokens + list(prompt)
    reply = session.generate(prompt, **REPLY)
    assert session.tokens == context + reply.tokens
    assert_as_cold([reply], [context], cold)
    return reply


@pytest.fixture
def saved(llm, tmp_path):
    llm.session().append(PIECES[4]).save(path := tmp_path / "saved")
    return path


def test_pieces_and_replies_are_computed_once(llm, cold):
    session = llm.session()
    for piece in PIECES:
        session.append(piece)
    assert assert_goes_on(session, cold).cached_tokens == 122
    assert assert_goes_on(session, cold, [1, 2, 3]).cached_tokens == 127
    assert llm.stats.tokens == len(session.tokens) - 1
    assert llm.stats.copied_pages == 0


def test_forks_share_pages_and_copy_the_one_that_they_write(llm, cold):
    session = llm.session().append(PIECES[4])
    forks = [session.fork() for _ in range(2)]
    assert llm.stats.held_pages == 5
    for nth, each in enumerate([*forks, session]):
        assert assert_goes_on(each, cold, [nth]).cached_tokens == 69
    assert (llm.stats.copied_pages, llm.stats.held_pages) == (2, 7)
    assert_goes_on(forks[0], cold)
    session.close()
    del forks, each
    assert llm.stats.held_pages == 0
    assert_goes_on(session, cold)


def test_a_session_gives_way_and_is_computed_again(llm, cold):
    session = llm.session().append(PIECES[4])
    assert_as_cold([llm.generate(prompt := random_ids(9, 500), **REPLY)], [prompt], cold)
    assert llm.stats.sessions_dropped == 1
    assert assert_goes_on(session, cold).cached_tokens == 0


def test_a_refused_call_leaves_it_as_it_was(llm, cold):
    with pytest.raises(hla_jax.PromptError, match="session is empty"):
        llm.session().generate()
    session = llm.session().append(PIECES[4]).append("")
    with pytest.raises(hla_jax.PromptError, match="570 tokens, past the cache's limit of 512"):
        session.append([0] * 500)
    with pytest.raises(hla_jax.ConfigError, match="top_p"):
        session.generate([1], top_p=2)
    assert session.tokens == PIECES[4]
    assert assert_goes_on(session, cold).cached_tokens == 69


@pytest.mark.parametrize("settings", [{}, TIERS, {"page_size": 8, "step_tokens": 16}])
def test_resuming_with_images_on_other_pages_or_tiers(llm, cold, demo_folder, tmp_path, settings):
    session = llm.session().append("Look: ").append("at this", [noise_image(0)]).append(" and say")
    session.save(tmp_path)
    resumed, expected = load_small(demo_folder, **settings).resume(tmp_path), session.generate(**REPLY)
    recomputed = resumed.fork()
    recomputed.close()
    resumed.save(tmp_path / "again")
    replies = [each.generate(**REPLY) for each in (resumed, cold.resume(tmp_path / "again"), recomputed)]
    assert [reply.cached_tokens for reply in replies] == [expected.prompt_tokens - 1] * 2 + [0]
    assert_same_completions(replies, [expected] * 3)


@pytest.mark.parametrize("ids", [[], [7]])
def test_a_session_with_nothing_computed_is_saved_too(llm, tmp_path, ids):
    llm.session().append(ids).save(tmp_path / "new" / "short")
    assert llm.resume(tmp_path / "new" / "short").tokens == ids


def test_format_1_still_opens():
    llm, cold = (load_small(golden()[0], prefix_cache=on) for on in (True, False))
    session = llm.resume(ROOT / "tests/golden/session-format-1.zip")
    assert assert_goes_on(session, cold).cached_tokens == 20


def test_the_same_weights_in_orbax_resume_it(saved, demo_orbax, cold):
    assert assert_goes_on(load_small(demo_orbax).resume(saved), cold).cached_tokens == 69


def test_another_model_or_other_settings_are_refused(saved, folder, demo_folder):
    with editing_tensors(folder) as tensors:
        swapped = tensors["language_model.model.layers.0.mlp.up_proj.weight"]
        swapped[[0, 1]] = swapped[[1, 0]]
    for other, phrase in (
        (load_small(folder), "weights was '"),
        (load_small(golden()[0]), "config was '"),
        (load_small(demo_folder, dtype="bfloat16"), "dtype was 'float32', not 'bfloat16'"),
        (load_small(demo_folder, cache_bits=8), "cache_bits was None, not 8"),
    ):
        with pytest.raises(hla_jax.CheckpointError, match=f"another model.*{phrase}"):
            other.resume(saved)


def test_a_model_with_two_tensors_exchanged_is_refused(saved, folder):
    with editing_tensors(folder) as tensors:
        gate, up = (f"language_model.model.layers.0.mlp.{name}_proj.weight" for name in ("gate", "up"))
        tensors[gate], tensors[up] = tensors[up], tensors[gate]
    with pytest.raises(hla_jax.CheckpointError, match="weights was"):
        load_small(folder).resume(saved)


def test_saving_replaces_no_pipe(llm, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(hla_jax.CheckpointError, match="not a saved session"):
        llm.session().save(tmp_path / "pipe")


def test_damage_anywhere_is_named_or_harmless(saved, llm, cold):
    whole, refusals = saved.read_bytes(), 0
    for place in range(0, len(whole), len(whole) // 60):
        for data in (whole[:place], whole[:place] + bytes([whole[place] ^ 4]) + whole[place + 1 :]):
            saved.write_bytes(data)
            try:
                assert_goes_on(llm.resume(saved), cold)
            except hla_jax.CheckpointError as error:
                refusals += str(saved) in str(error)
    assert refusals > 110
    assert llm.stats.held_pages == 0


def test_a_later_format_and_a_missing_file_are_named(llm, tmp_path):
    with pytest.raises(hla_jax.CheckpointError, match=r"cannot read the session.*No such file"):
        llm.resume(tmp_path / "later")
    with zipfile.ZipFile(tmp_path / "later", "w") as file:
        file.writestr("session.json", json.dumps({"format": 3}))
    with pytest.raises(hla_jax.CheckpointError, match="format 3"):
        llm.resume(tmp_path / "later")


def test_saving_replaces_no_other_kind_of_file(llm, tmp_path):
    (notes := tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(hla_jax.CheckpointError, match="is not a saved session"):
        llm.session().save(notes)
    assert notes.read_text() == "mine"


def test_a_full_disk_leaves_the_earlier_save(saved, llm, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    before = saved.read_bytes()
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(hla_jax.CapacityError, match="No space left"):
        llm.session().append(PIECES[3]).save(saved)
    assert [path.read_bytes() for path in saved.parent.iterdir()] == [before]


KILLED = """
import itertools, os, signal, sys
import hla_jax
from hla_jax.sessions import transfer

engine = hla_jax.EngineConfig(page_size=16, step_tokens=64, max_sequences=4, device_tokens=512)
session = hla_jax.load(sys.argv[1], engine=engine).resume(sys.argv[2])
assert session.generate(max_new_tokens=1).cached_tokens == 69
session.save(sys.argv[2])
whole = transfer.pieces_of

def cut_short(*arguments):
    yield from itertools.islice(whole(*arguments), 6)
    os.kill(os.getpid(), signal.SIGKILL)

transfer.pieces_of = cut_short
session.append([1]).save(sys.argv[2])
"""


@pytest.mark.slow
def test_another_process_goes_on_and_a_kill_leaves_its_earlier_save(saved, llm, cold, demo_folder):
    ended = subprocess.run([sys.executable, "-c", KILLED, demo_folder, saved], capture_output=True, text=True)
    assert ended.returncode == -signal.SIGKILL, ended.stderr
    session = llm.resume(saved)
    assert session.tokens == PIECES[4] + cold.generate(PIECES[4], max_new_tokens=1).tokens
    assert assert_goes_on(session, cold).cached_tokens == 70
    session.save(saved)
    assert list(saved.parent.iterdir()) == [saved]


def test_its_cache_serves_only_a_context_that_extends_it(llm):
    state = llm.session().append(PIECES[3]).append("a", [noise_image(0)]).append(PIECES[2]).state
    ids, (span,) = state.context
    other = span._replace(picture=llm.engine.prompts.picture(noise_image(1), "the image"))
    for tokens in (ids, [*ids, 1], [*ids[:-1], 1, 2]):
        assert state.cache_for(Tokens(tokens, [span])) is state.cache is not None
    for tokens, spans in (ids[:-1], [span]), ([ids[0] ^ 1, *ids[1:]], [span]), (ids, [other]), (ids, []):
        assert state.cache_for(Tokens(tokens, spans)) is None
