"""Constrained decoding through the engine: in batches and streams, after a preemption and on a mesh."""

import json
import re
import threading

import numpy as np
import pytest

import hla_jax
from hla_jax.checkpoint.synthetic import write_random
from hla_jax.engine.compile_count import CompilationCounter
from hla_jax.files import read_json
from hla_jax.prompts.constraints import GrammarCompiler

from support.caching import assert_same_completions
from support.chat_formats import USER, calls_of, tool, write_format
from support.checkpoints import changed, load_small
from support.family_cases import committed
from support.meshes import needs_devices
from support.schemas import SCHEMAS, SHORT, WHOLE, record, validate

SAMPLED = {"temperature": 1.0, "seed": 1, "logprobs": 20, "max_new_tokens": 60}
POINT = record(x=WHOLE | {"minimum": 0, "maximum": 99}, name=SHORT)
MIXED = [
    {"json_schema": POINT},
    {"regex": "[a-c]{30}", "presence_penalty": 2.0},
    {"ignore_eos": True, "max_new_tokens": 30},
    {"ignore_eos": True, "max_new_tokens": 30, "frequency_penalty": -1.0, "min_p": 0.1},
]


def run_together(llm, requests):
    ids = [llm.engine.submit("Say it now:", **SAMPLED | options) for options in requests]
    done = {}
    while llm.engine.busy:
        done |= {event.request_id: event.completion for event in llm.engine.step() if event.finished}
    return [done[each] for each in ids]


def test_each_token_is_the_likeliest_that_is_allowed(demo):
    made = demo.generate([1, 2], regex="[0-9]{6}")
    digits = demo.logits([1, 2, *made.tokens])[1:7, ord("0") : ord("9") + 1]
    assert (made.text, made.finish_reason) == ("".join(map(str, digits.argmax(axis=1))), "stop")
    assert made.tokens[:6] != demo.generate([1, 2], max_new_tokens=6).tokens


def test_a_mixed_batch_with_preemption_equals_its_solo_runs_and_streams(demo_folder):
    llm = load_small(demo_folder, step_tokens=16, device_tokens=80)
    alone = [llm.generate("Say it now:", **SAMPLED | options) for options in MIXED]
    assert llm.stats.preemptions == 0
    assert_same_completions(run_together(llm, MIXED), alone)
    assert llm.stats.preemptions > 0
    validate(json.loads(alone[0].text), POINT)
    assert re.fullmatch("[a-c]{30}", alone[1].text)
    assert "".join(llm.stream("Say it now:", **SAMPLED | MIXED[0])) == alone[0].text
    assert llm.session().generate("Say it now:", **SAMPLED | MIXED[0]).text == alone[0].text


@pytest.mark.slow
@pytest.mark.parametrize("mesh", [None, pytest.param("pp=2,tp=2", marks=needs_devices)])
def test_a_mesh_gives_the_same_and_nothing_compiles_after_warm_up(demo, demo_folder, mesh):
    llm, counter = load_small(demo_folder, mesh=mesh, step_tokens=16, device_tokens=80), CompilationCounter()
    llm.engine._core.warm_up(max_patches=1)
    warmed = counter.count
    made = run_together(llm, MIXED)
    llm.generate("a", n=3, logit_bias={1: 2}, repetition_penalty=1.2, choices=["x", "y"])
    assert counter.count == warmed and llm.stats.preemptions > 0
    assert_same_completions(made, run_together(demo, MIXED))


def test_a_reply_that_is_cut_says_length(demo):
    whole = demo.generate("a", json_schema=POINT, **SAMPLED)
    assert whole.finish_reason == "stop"
    cut = demo.generate("a", json_schema=POINT, **SAMPLED | {"max_new_tokens": len(whole.tokens) - 2})
    assert (cut.text, cut.finish_reason) == (whole.text[:-1], "length")
    forced = demo.chat([USER], [tool("f")], False, tool_choice="required", max_new_tokens=30)
    assert (forced.finish_reason, forced.tool_calls) == ("length", [])


def test_no_bias_or_ignore_eos_gets_round_a_constraint(demo):
    bias = {ord("x"): np.inf, ord("a"): -np.inf} | dict.fromkeys(demo.tokenizer.stop_ids, -100)
    made = demo.generate("a", choices=["aa"], logit_bias=bias, ignore_eos=True, top_k=1, **SAMPLED)
    assert (made.text, made.finish_reason) == ("aa", "stop")


def test_a_grammar_compiles_while_others_decode(demo, monkeypatch):
    started, other_finished, compile_grammar = threading.Event(), threading.Event(), GrammarCompiler.compile

    def slowly(*arguments):
        started.set()
        assert other_finished.wait(60)
        return compile_grammar(*arguments)

    monkeypatch.setattr(GrammarCompiler, "compile", slowly)
    made = []
    thread = threading.Thread(target=lambda: made.append(demo.generate("a", choices=["yes"]).text))
    thread.start()
    assert started.wait(60)
    demo.generate("b", max_new_tokens=2)
    other_finished.set()
    thread.join()
    assert made == ["yes"]


def test_a_bad_schema_is_refused_before_any_step(demo):
    steps = demo.stats.steps
    with pytest.raises(hla_jax.ConfigError, match="uniqueItems"):
        demo.generate(["a", "b"], json_schema={"type": "array", "uniqueItems": True})
    assert demo.stats.steps == steps and not demo.engine.busy


def tiny_model(folder, case, template):
    """Random weights of a family, with its released chat template."""
    section, library = "text_config." * (case == "glm"), write_format(folder, template)
    changes = {
        f"{section}vocab_size": 384,
        f"{section}max_position_embeddings": 4096,
        "image_token_id": library.token_to_id("<|image|>"),
    }
    return write_random(folder, changed(read_json(committed(case)[0] / "config.json"), changes))


@pytest.mark.slow
@pytest.mark.parametrize("family", ["kimi", "glm", "qwen3.5"])
def test_forced_calls_of_tiny_models_are_valid(tmp_path, demo_folder, family):
    template = {"glm": "glm-5.3-flash", "qwen3.5": "qwen3.5-35b-a3b"}.get(family)
    folder = tiny_model(tmp_path / "model", family, template) if template else demo_folder
    llm = load_small(folder, device_tokens=8192, max_sequences=10)
    # Random weights would seldom pick a token that ends a string, or the reasoning.
    ends = [llm.tokenizer.special_ids["</think>" if template else "<|close|>"], *llm.tokenizer.encode('"')]
    options = {"temperature": 1.0, "seed": 0, "n": 10, "logit_bias": dict.fromkeys(ends, 3.5)}
    options |= {"tool_choice": {"type": "function", "function": {"name": "f"}}, "max_new_tokens": 300}
    finished = 0
    for name, schema in SCHEMAS.items():
        for reply in llm.chat([USER], [tool("g"), tool("f", schema)], "none", **options):
            if reply.finish_reason != "length":
                ((called, arguments),) = calls_of(reply)
                assert (called, reply.text, reply.finish_reason) == ("f", "", "tool_calls"), name
                validate(arguments, schema)
                finished += 1
    assert finished > 100, "most replies end, so that there is something to validate"
