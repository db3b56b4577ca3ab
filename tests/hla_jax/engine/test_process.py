"""An engine among threads, copies, forks and other models of its process."""

import copy
import os
import pickle
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import hla_jax

from support.checkpoints import load_small

needs_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs fork and /proc")


def output_of(program, *arguments, **environment):
    command = [sys.executable, "-c", program, *map(str, arguments)]
    ended = subprocess.run(command, capture_output=True, text=True, timeout=300, env=os.environ | environment)
    assert ended.returncode == 0, ended.stderr
    return ended


@pytest.mark.parametrize("is_chat", [False, True])
def test_another_thread_closes_a_stream_that_is_being_read(demo_folder, monkeypatch, is_chat):
    llm, in_step, closed = load_small(demo_folder), threading.Event(), threading.Event()
    step, options = llm.engine._core.step, {"max_new_tokens": 300, "ignore_eos": True}
    monkeypatch.setattr(llm.engine._core, "step", lambda: (in_step.set(), closed.wait(), step()))
    messages = [{"role": "user", "content": "a"}]
    stream = llm.stream_chat(messages, **options) if is_chat else llm.stream("a", **options)
    with ThreadPoolExecutor(1) as pool:
        pieces = pool.submit(list, stream)
        in_step.wait()
        try:
            stream.close()
        finally:
            closed.set()
    assert (pieces.result(), list(stream), stream.completion) == ([], [], None)
    assert (llm.stats.tokens, llm.stats.running, llm.stats.waiting, llm.stats.held_pages) == (0, 0, 0, 0)


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy])
def test_a_copy_of_a_session_is_a_fork(demo, duplicate):
    session = demo.session().append([1] * 20)
    twin = duplicate(session)
    assert twin.generate([2], max_new_tokens=1).cached_tokens == 19
    assert (len(session.tokens), len(twin.tokens)) == (20, 22)


def test_what_cannot_be_copied_says_what_to_do(demo):
    for duplicate in (copy.deepcopy, pickle.dumps):
        with pytest.raises(hla_jax.ConfigError, match=r"call hla_jax\.load again"):
            duplicate({"model": demo})
    with pytest.raises(hla_jax.ConfigError, match=r"session\.save"):
        pickle.dumps(demo.session())
    assert copy.copy(demo).engine is demo.engine


FORKED = """
import os, sys, threading, numpy, hla_jax

def in_a_child(*calls):
    if not os.fork():
        for call in calls:
            try:
                print(call() and "ran", flush=True)
            except hla_jax.ConfigError as error:
                print("spawn" in str(error), flush=True)
        os._exit(0)
    os.wait()

load = lambda: hla_jax.load(sys.argv[1], layers="0:1")
in_a_child(load)
llm, holding = load(), threading.Event()
session, stream = llm.session(), llm.stream("a")

def hold():
    with llm.engine._core.lock:
        holding.set()
        threading.Event().wait()

threading.Thread(target=hold, daemon=True).start()
holding.wait()
in_a_child(
    load, lambda: llm.generate("a"), lambda: llm.generate("a", regex="a+"), lambda: llm.logits("a"),
    lambda: llm.model([[1]]), lambda: llm.stats, llm.warm_up, llm.engine.step, lambda: llm.save("never"),
    lambda: session.append("a"), lambda: next(stream), lambda: llm.chat([{"role": "user", "content": "a"}]),
)
"""


@pytest.mark.slow
@needs_linux
def test_a_child_of_fork_is_told_to_spawn_unless_jax_had_not_started(demo_folder):
    assert output_of(FORKED, demo_folder).stdout.split() == ["ran"] + ["True"] * 12


DROPPED = """
import sys, hla_jax
from hla_jax.engine.compile_count import CompilationCounter

def used(slots):
    engine = hla_jax.EngineConfig(max_sequences=slots, device_tokens=64 * slots)
    (llm := hla_jax.load(sys.argv[1], engine=engine, layers="0:1")).generate([1], max_new_tokens=1)
    return llm

def maps():
    return open("/proc/self/maps").read().count("\\n")

kept, counter = used(1), CompilationCounter()
for slots in (2, 3, 4):
    llm = used(slots)
    loaded = maps()
    del llm
    print(loaded, maps())
before = counter.count
kept.generate([1], max_new_tokens=1), used(1)
print(counter.count - before, 0)
"""


@pytest.mark.slow
@needs_linux
def test_a_dropped_model_frees_its_executables_and_no_others(demo_folder):
    lines = [list(map(int, line.split())) for line in output_of(DROPPED, demo_folder).stdout.splitlines()]
    (_, first), _, (loaded, last), (compilations, _) = lines
    assert last - first < (loaded - last) / 2
    assert compilations == 0


CUT = """
import collections, pathlib, sys, jax, hla_jax

events = collections.Counter()
jax.monitoring.register_event_listener(lambda event, **_: events.update([event.rpartition("/")[2]]))
for start in range(3):
    events.clear()
    hla_jax.load(sys.argv[1], layers="0:1").generate([1], max_new_tokens=1)
    print(events["cache_misses"])
    jax.clear_caches()
    for nth, path in enumerate(pathlib.Path(sys.argv[2]).rglob("*-cache") if start == 0 else ()):
        path.write_bytes(path.read_bytes()[: path.stat().st_size * (nth % 3) // 3])
"""


@pytest.mark.slow
def test_a_compilation_cache_with_cut_entries_mends_itself(demo_folder, tmp_path):
    ended = output_of(CUT, demo_folder, tmp_path, XDG_CACHE_HOME=str(tmp_path))
    first, after_damage, next_time = map(int, ended.stdout.split())
    assert (first > 3, after_damage, next_time) == (True, first, 0)
    assert "compilation cache" not in ended.stderr
