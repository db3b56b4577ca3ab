"""`llm.engine`: submit, step and abort."""

import collections
import contextlib
import inspect
import typing

import pytest

import hla_jax
from hla_jax.engine.requests import Generation
from hla_jax.engine.sampling_params import OPTIONS, GenerationOptions

from support.caching import REPLY, assert_as_cold, noise_image
from support.checkpoints import ROOT, load_small, random_ids
from support.examples import examples_under


@pytest.fixture
def llm(demo_folder):
    return load_small(demo_folder)


@pytest.fixture(scope="module")
def cold(demo_folder):
    return load_small(demo_folder, prefix_cache=False)


def drain(engine):
    """Each request's events, until the engine is idle."""
    events = collections.defaultdict(list)
    while engine.busy:
        for event in engine.step():
            events[event.request_id].append(event)
    return events


def test_requests_join_a_running_batch_and_get_what_generate_gives(llm, cold):
    prompts = [random_ids(0, 5), random_ids(1, 100), "text"]
    ids = [llm.engine.submit(prompts[0], **REPLY)]
    (first,) = llm.engine.step()
    ids += [llm.engine.submit(prompt, **REPLY) for prompt in prompts[1:]]
    events = drain(llm.engine)
    events[ids[0]].insert(0, first)
    assert len(set(ids)) == 3 and llm.stats.mixed_steps > 0
    for own in events.values():
        assert [event.finished for event in own] == [False] * 4 + [True]
        assert [event.tokens for event in own] == [[token] for token in own[-1].completion.tokens]
        assert "".join(delta.text for event in own for delta in event.deltas) == own[-1].completion.text
    assert_as_cold([events[each][-1].completion for each in ids], prompts, cold)
    assert llm.engine.step() == []


def test_a_request_takes_images(llm, cold):
    request = llm.engine.submit("a", [noise_image(0)], **REPLY)
    assert_as_cold([drain(llm.engine)[request][-1].completion], ["a"], cold, [[noise_image(0)]])


def test_an_aborted_request_frees_its_pages_and_has_no_more_events(llm, cold):
    kept, running = (llm.engine.submit(prompt, **REPLY) for prompt in ([1], [2]))
    llm.engine.step()
    waiting = llm.engine.submit([3])
    for request in (running, waiting, running, 12345):
        llm.engine.abort(request)
    events = drain(llm.engine)
    assert list(events) == [kept]
    assert_as_cold([events[kept][-1].completion], [[1]], cold)
    assert llm.stats.free_pages == llm.stats.total_pages
    llm.engine.abort(llm.engine.submit([4]))
    assert not llm.engine.busy


def test_tokens_made_during_another_call_are_still_reported(llm, cold):
    request = llm.engine.submit([1], **REPLY)
    llm.generate([2], max_new_tokens=20, ignore_eos=True)
    assert llm.engine.busy
    (event,) = llm.engine.step()
    assert (event.request_id, event.finished, event.tokens) == (
        request,
        True,
        cold.generate([1], **REPLY).tokens,
    )


def test_a_request_for_no_tokens_finishes_and_one_past_its_deadline_reports_the_error(llm):
    empty, late = llm.engine.submit([1], max_new_tokens=0), llm.engine.submit([1], timeout=1e-9)
    events = drain(llm.engine)
    assert [(event.tokens, event.finished, event.error) for event in events[empty]] == [([], True, None)]
    (event,) = events[late]
    assert (event.finished, event.completion, type(event.error)) == (True, None, hla_jax.DeadlineError)


@pytest.mark.parametrize(
    ("prompt", "options", "phrase"),
    [
        (["a", "b"], {}, "one prompt"),
        ([], {}, "empty"),
        ([9999], {}, "9999"),
        ("a", {"max_tokens": 3}, "no option 'max_tokens'"),
        ("a", {"temperature": -1}, "temperature"),
    ],
)
def test_a_bad_request_is_refused_and_leaves_nothing_behind(demo, prompt, options, phrase):
    with pytest.raises(hla_jax.HlaError, match=phrase):
        demo.engine.submit(prompt, **options)
    assert not demo.engine.busy


def test_every_option_is_a_named_parameter_with_the_engines_default():
    assert set(typing.get_type_hints(GenerationOptions)) == set(OPTIONS)
    defaults = vars(hla_jax.engine.sampling_params.SamplingParams())
    for method in (hla_jax.LLM.generate, hla_jax.LLM.chat):
        parameters = inspect.signature(method).parameters
        assert {name: parameters[name].default for name in OPTIONS} == defaults


def test_after_an_unforeseen_error_only_its_request_fails(demo, monkeypatch):
    receive, engine, options = Generation.receive, demo.engine, {"max_new_tokens": 6, "ignore_eos": True}

    def faulty(self, position, *rest):
        if self.tokens[0] == 2 and position == 3:
            raise RuntimeError("unforeseen")
        receive(self, position, *rest)

    expected = demo.generate([1], **options)
    monkeypatch.setattr(Generation, "receive", faulty)
    sound, failing = (engine.submit([token], **options) for token in (1, 2))
    last = {}
    for _ in range(30):
        with contextlib.suppress(RuntimeError):
            last |= {event.request_id: event for event in engine.step()}
    assert not engine.busy and str(last[failing].error) == "unforeseen"
    assert last[sound].completion.tokens == expected.tokens


def test_the_manuals_loop_runs(demo, capsys):
    (example,) = examples_under((ROOT / "docs/api.md").read_text(), "The engine")
    exec(example, {"llm": demo})
    assert capsys.readouterr().out and not demo.engine.busy


@pytest.mark.slow
def test_a_type_checker_knows_what_each_call_returns(tmp_path):
    api = pytest.importorskip("mypy.api")
    (program := tmp_path / "program.py").write_text("""
from typing import assert_type
from hla_jax import Completion, Trace, load

llm, turn = load("demo"), [{"role": "user", "content": "Hi"}]
assert_type(llm.generate("a", top_k=2), Completion)
assert_type(llm.generate([1, 2]), Completion)
assert_type(llm.generate(["a", "b"]), list[Completion])
assert_type(llm.generate([[1], [2]]), list[Completion])
assert_type(llm.chat(turn), Completion)
assert_type(llm.chat([turn, turn]), list[Completion])
assert_type(llm.trace("a"), Trace)
assert_type(llm.trace(["a"]), list[Trace])
llm.logits("a").shape, llm.logits(["a"]).pop().shape, llm.score("a", "b").shape, llm.score("a", ["b"]).pop()
llm.generate("a", top_q=2)  # type: ignore[call-overload]
""")
    shown, _, status = api.run(["--config-file", str(ROOT / "pyproject.toml"), str(program)])
    assert status == 0, shown
