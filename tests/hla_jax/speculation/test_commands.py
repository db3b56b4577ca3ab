"""`--draft` in the commands that generate."""

import json
import re

import pytest

from hla_jax import loading
from hla_jax.evaluation.journal import model_settings

from support.block_drafts import DRAFTS
from support.checkpoints import copy_of, golden
from support.mtp import with_mtp
from support.speculation import SMALL, load_with

ENGINE = [f"--engine={name}={value}" for name, value in SMALL.items()]
KEY = "The pass key is 48213. Remember it. 48213 is the pass key. What is the pass key? The pass key is"


def counts(shown):
    """Gives the accepted and drafted tokens of each remark."""
    return [tuple(map(int, each)) for each in re.findall(r"accepted (\d+) of (\d+) drafted", shown.err)]


@pytest.mark.slow
def test_generate_and_chat_say_the_same_with_a_draft_and_report_its_acceptance(hla):
    command = "generate", "demo", KEY, "-n", 12, *ENGINE
    plain, drafting = hla(*command), hla(*command, "--draft", "ngram", "--draft-tokens", 2)
    ((accepted, drafted),) = counts(drafting)
    assert drafting.out == plain.out and 0 < accepted <= drafted and "draft" not in plain.err

    command, twice = (
        ("chat", "demo", "--thinking", "off", "-n", 12, *ENGINE),
        f"{KEY}\n/reset\n{KEY}\n".encode(),
    )
    drafting = hla(*command, "--draft", " NGram", stdin=twice)
    first, second = counts(drafting)
    assert drafting.out == hla(*command, stdin=twice).out and first == second


@pytest.mark.slow
def test_a_folder_that_is_named_as_a_kind_of_draft_is_reached_by_its_path(hla, tmp_path, monkeypatch):
    copy_of(DRAFTS / "dspark-window", tmp_path).rename(tmp_path / "mtp")
    monkeypatch.chdir(tmp_path)
    command = "generate", golden()[0], "--ids", "1,2,3", "-n", 6, "--ignore-eos", *ENGINE
    assert "no MTP layer" in hla(*command, "--draft", "mtp", status=2).err
    drafting = hla(*command, "--draft", "./mtp")
    assert drafting.out == hla(*command).out and counts(drafting)


@pytest.mark.slow
def test_an_evaluation_resumes_with_a_draft_and_compares_with_one(hla, tmp_path):
    (file := tmp_path / "rows.jsonl").write_text(json.dumps({"prompt": KEY, "answer": "48213"}))
    command = "eval", "demo", "--file", file, "-n", 12, *ENGINE, "--json"
    first, again = (
        json.loads(hla(*command, "--output", tmp_path / "run", *more).out)
        for more in ((), ("--draft", "ngram"))
    )
    assert (first["resumed"], again["resumed"]) == (0, 1)
    compared = hla(*command, "--draft", "ngram", "--draft-tokens", 3, "--against", "draft=none")
    ((accepted, _),) = counts(compared)
    assert accepted and json.loads(compared.out)["difference"] == 0


def test_a_draft_model_is_no_part_of_an_evaluations_settings(tmp_path):
    for target, draft in (with_mtp("qwen3.5", tmp_path), "mtp"), (golden()[0], DRAFTS / "dspark-window"):
        assert model_settings(load_with(target, draft, draft_step_tokens=4)) == model_settings(
            load_with(target, None)
        )


@pytest.mark.slow
def test_the_harness_takes_a_draft_in_model_args():
    model = pytest.importorskip("hla_jax.evaluation.lm_harness.model").HarnessModel
    engine = ",".join(f"{name}={value}" for name, value in SMALL.items())
    llm = model.create_from_arg_string(f"pretrained=demo,draft=ngram,draft_tokens=1,{engine}").run.llm
    llm.generate(KEY, max_new_tokens=12)
    assert 0 < llm.stats.accepted_tokens <= llm.stats.drafted_tokens < llm.stats.steps


@pytest.mark.parametrize(
    ("arguments", "phrase"),
    [
        (("generate", "demo", "Hi", "--draft-tokens", 3), "needs a draft"),
        (("chat", "demo", "--draft", "ngram", "--draft-tokens", 0), "draft_tokens must be"),
        (("eval", "demo", "--needle", "--draft", "mtp"), "no MTP layer"),
        (("demo", "--draft", DRAFTS / "dflash"), "for another model"),
        (("stress", "--url", "http://127.0.0.1:0", "--draft", "ngram"), "no effect with --url"),
    ],
)
def test_a_bad_draft_is_refused_before_the_weights_are_read(hla, arguments, phrase, monkeypatch):
    monkeypatch.delattr(loading, "read_weights")
    assert phrase in " ".join(hla(*arguments, status=2).err.split())
