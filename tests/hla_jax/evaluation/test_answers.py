"""A run over a user's file: its kinds of question, and its folder of results."""

import csv
import json
import shutil

import numpy as np
import pytest

import hla_jax
from hla_jax import evaluation
from hla_jax.evaluation import journal
from hla_jax.evaluation.questions import read_questions
from hla_jax.evaluation.scoring.cases import make_cases
from hla_jax.evaluation.scoring.options import AnswerOptions

from support.checkpoints import ROOT, editing_json, load_small
from support.images import noise, saved
from support.questions import replying, write_questions

ROWS = [{"prompt": prompt, "answer": "2"} for prompt in ("a", "b", "=1+1")]


def test_a_run_that_is_killed_goes_on_and_gives_the_same(demo, tmp_path, monkeypatch):
    path = write_questions(tmp_path, [{"prompt": f"q{n}", "answer": "x"} for n in range(40)])

    def run(**options):
        return evaluation.answers(demo, path, **{"max_new_tokens": 2, "output": tmp_path / "out"} | options)

    def add_then_stop(self, rows, add=journal.Journal._add):
        add(self, rows)
        raise KeyboardInterrupt

    whole = run(output=None)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(journal.Journal, "_add", add_then_stop)
        run()
    stored = len((tmp_path / "out/results.jsonl").read_text().splitlines())
    with (tmp_path / "out/results.jsonl").open("a") as file:
        file.write('{"key": "cut sh')
    resumed, steps = run(), demo.stats.steps
    assert (resumed.resumed, resumed.rows) == (stored, whole.rows) and 0 < stored < 40
    assert (run(match="exact").resumed, demo.stats.steps) == (40, steps)
    summary = json.loads((tmp_path / "out/summary.json").read_text())
    assert summary["versions"]["hla-jax"] == hla_jax.__version__ and summary["settings"]["dtype"] == "float32"
    with pytest.raises(hla_jax.ConfigError, match="holds another run: max_new_tokens was 2, not 3"):
        run(max_new_tokens=3)
    with pytest.raises(hla_jax.ConfigError, match="has other files in it"):
        run(output=tmp_path)


def test_results_are_not_reused_for_other_weights(folder, tmp_path):
    options = {"path": write_questions(tmp_path, ROWS), "max_new_tokens": 1, "output": tmp_path / "out"}
    evaluation.answers(load_small(folder), **options)
    shard = next(folder.glob("*.safetensors"))
    shard.write_bytes(shard.read_bytes())
    with pytest.raises(hla_jax.ConfigError, match="checkpoint was"):
        evaluation.answers(load_small(folder), **options)


def test_a_folder_of_release_143ed6b_goes_on(tmp_path):
    golden, llm = ROOT / "tests/golden/evaluations-143ed6b", load_small("demo")
    folder = shutil.copytree(golden / "answers", tmp_path / "old")
    old = json.loads((folder / "summary.json").read_text())
    with journal.Journal(None, llm, {}) as here, editing_json(folder / "settings.json") as stored:
        stored["settings"] |= {key: here.settings[key] for key in ("model", "checkpoint", "backend")}
        stored["versions"] = here.versions
    new = evaluation.answers(llm, golden / "questions.csv", max_new_tokens=8, output=folder)
    assert (new.metrics, llm.stats.steps) == (old["metrics"], 0)
    assert [{name: row[name] for name in old["rows"][0]} for row in new.rows] == old["rows"]


def test_a_models_output_stays_text_in_csv_and_html(demo, tmp_path):
    texts = ["=cmd|' /C calc'!A0", " @SUM(1)", "<script>$x$</script>"]
    path = write_questions(tmp_path, [row | {"kind": "<b>\x1b"} for row in ROWS])
    with replying(demo, *texts):
        result = evaluation.answers(demo, path, by="kind", output=tmp_path / "out")
    with (tmp_path / "out/results.csv").open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    assert [row["output"] for row in rows] == [f"'{texts[0]}", f"'{texts[1]}", texts[2]]
    assert rows[2]["prompt"] == "'=1+1" and [row["output"] for row in result.rows] == texts
    html = result._repr_html_()
    assert "&lt;script&gt;" in html and not any(text in html for text in ("$x$", "<b>", "\x1b"))


def test_rows_of_several_kinds_and_their_breakdown(demo, tmp_path, caplog):
    rows = [
        ({"answer": 417.0, "topic": "sums"}, "417"),
        ({"answer": "3.14", "tolerance": "1%", "topic": "sums"}, "3.16"),
        ({"answer": "3.1", "topic": "sums"}, "3.10"),
        ({"answer": "gr[ae]y", "match": "regex", "topic": "words"}, "grey"),
        ({"answer": "b", "choices": ["x", "y"], "topic": "words"}, "B"),
        ({"answer": "z"}, ""),
    ]
    path = write_questions(tmp_path, [{"prompt": f"q{n}"} | row for n, (row, _) in enumerate(rows)])
    with replying(demo, *(reply for _, reply in rows)):
        result = evaluation.answers(demo, path, by="Topic")
    assert [row["correct"] for row in result.rows] == [True, True, False, True, True, False]
    by_topic = {"accuracy/topic=": 0, "accuracy/topic=sums": 2 / 3, "accuracy/topic=words": 1}
    assert result.metrics == {"accuracy": 4 / 6, "rows": 6, "cut": 0, "unanswered": 1, **by_topic}
    assert result.intervals["accuracy/topic=words"] == pytest.approx((0.3424, 1), abs=1e-4)  # Wilson's
    assert "1, first on line 3. With --match number" in caplog.text


THINKING = {"chat": True, "thinking": True}


@pytest.mark.parametrize(
    ("cells", "options", "match", "answer"),
    [
        ({"answer": "36 * 2 = <<36*2=72>>72\n#### 1,072"}, {}, "number", "1,072"),
        ({"solution": r"So $x = \boxed{\sqrt{2}}$."}, {}, "math", r"\sqrt{2}"),
        ({"answer": "#### 72"}, {"match": "exact"}, "exact", "#### 72"),
        ({"answer": "#### Title"}, {}, "contains", "#### Title"),
        ({"answer": "2"}, THINKING, "number", "2"),
        ({"answer": r"\pi"}, THINKING, "math", r"\pi"),
        ({"answer": "Paris"}, THINKING, "contains", "Paris"),
        ({"answer": "y", "options": "x|y"}, {"match": "letter"}, "letter", "B"),
        ({"answer": "y", "options": "x|y"}, {"columns": "choices=options"}, "letter", "B"),
        # Release 143ed6b ignored these columns, and scored such rows rightly.
        ({"answer": "y", "options": "x|y"}, {}, "contains", "y"),
        ({"answer": "2", "choices": [2, 7, 1]}, {}, "contains", "2"),
        ({"answer": "1", "A": 1, "B": 0}, {}, "contains", "1"),
        ({"answer": "C", "choices": [["x"], "", "y"]}, {"match": "starts"}, "starts", "C"),
        ({"answer": "y", "tolerance": 0}, {}, "contains", "y"),
    ],
)
def test_the_rule_that_suits_a_row(tmp_path, cells, options, match, answer):
    questions = read_questions(write_questions(tmp_path, [{"prompt": "q"} | cells]))
    (case,) = make_cases(questions, AnswerOptions(**options), "file")
    assert (case.rule.match, case.rule.answers) == (match, [answer])


def test_a_reply_that_is_cut_before_its_number_is_named(demo, tmp_path, caplog):
    with replying(demo, "Answer: 3. " * 9, "First, 1 and " * 9, "3"):
        evaluation.answers(
            demo, write_questions(tmp_path, ROWS), chat=True, match="number", max_new_tokens=10
        )
    assert "cut before their answer count as wrong: 1. Raise --max-new-tokens" in caplog.text


def test_rows_are_told_apart_by_their_images(demo, tmp_path):
    for nth in range(3):
        (tmp_path / f"{nth}.png").write_bytes(saved(noise(nth)))
    shutil.copy(tmp_path / "1.png", tmp_path / "copy.png")

    def run(replies, in_messages=False):
        rows = [{"prompt": "What?", "image": f"{name}.png", "answer": "x"} for name in replies]
        if in_messages:
            parts = ({"type": "image", "image": row["image"]} for row in rows)
            rows = [{"messages": [{"role": "user", "content": [part]}], "answer": "x"} for part in parts]
        with replying(demo, *replies.values()):
            return evaluation.answers(demo, write_questions(tmp_path, rows))

    first = run({0: "x", 1: "y"})
    assert [row["image"] for row in first.rows] == [str(tmp_path / "0.png"), str(tmp_path / "1.png")]
    assert not evaluation.compare(first, run({"copy": "y", 0: "x"})).flipped
    with pytest.raises(hla_jax.ConfigError, match="over different rows"):
        evaluation.compare(first, run({0: "x", 2: "y"}))
    assert run({0: "x"}, in_messages=True).rows[0]["image_digest"] == first.rows[0]["image_digest"]


@pytest.mark.parametrize("chat", [False, True])
def test_rulers_files_get_their_prefix_and_its_partial_credit(demo, tmp_path, chat):
    row = {"index": 0, "input": "Keys?", "outputs": ["12", "34"], "length": 9, "answer_prefix": " They are"}
    with replying(demo, " 123") as prompts:
        result = evaluation.answers(demo, write_questions(tmp_path, [row]), chat=chat, by="length")
    assert result.metrics["accuracy/length=9"] == 0.5 and not result.rows[0]["correct"]
    question = demo.tokenizer.encode_chat([{"role": "user", "content": "Keys?"}], thinking=False)
    assert prompts == [(demo.tokenizer.decode(question) if chat else "Keys?") + " They are"]


def test_messages_are_a_chat_and_get_their_choices(demo, tmp_path):
    messages = [{"role": "system", "content": "Be brief"}, {"role": "user", "content": "Which?"}]
    path = write_questions(tmp_path, [{"messages": messages, "choices": ["x", "y"], "answer": 0}])
    with replying(demo, "The answer is (A).") as prompts:
        assert evaluation.answers(demo, path).metrics["accuracy"] == 1
    messages[1]["content"] += "\nA. x\nB. y\nAnswer with the letter of the right choice."
    assert prompts == [demo.tokenizer.decode(demo.tokenizer.encode_chat(messages, thinking=False))]


@pytest.mark.parametrize("chat", [False, True])
def test_choices_by_likelihood_have_the_scores_of_the_model(demo, tmp_path, chat):
    choices, images = ["a", "b", "a longer one"], [noise(0), noise(1)]
    for nth, image in enumerate(images):
        (tmp_path / f"{nth}.png").write_bytes(saved(image))
    rows = [{"prompt": "It is", "choices": choices, "answer": 2, "image": f"{nth}.png"} for nth in range(2)]
    path = write_questions(tmp_path, rows)
    result = evaluation.answers(demo, path, match="likelihood", chat=chat, answer_as="index0")
    for row, image in zip(result.rows, images, strict=True):
        turn = demo.tokenizer.encode_chat([{"role": "user", "content": "It is"}], None, False, images=[image])
        endings = [" " * (not chat) + choice for choice in choices]
        expected = [each.sum() for each in demo.score(turn if chat else "It is", endings, [image])]
        assert row["log_likelihoods"] == pytest.approx(expected, abs=1e-3)
        assert row["output"] == choices[np.argmax(expected)] and not row["correct"]
        assert row["correct_norm"] == (np.argmax(np.divide(expected, [1, 1, 12])) == 2)
    assert result.rows[0]["log_likelihoods"] != result.rows[1]["log_likelihoods"]
    assert list(result.metrics) == ["accuracy", "accuracy_norm", "rows"]


@pytest.mark.parametrize(
    ("row", "options", "message"),
    [
        ({}, {"n": 2}, "greedy samples would all be the same; give a --temperature"),
        ({}, {"n": 2, "temperature": 1, "pass_k": [3]}, "--pass-k"),
        ({}, {"thinking": True}, r"--thinking \(thinking=\) needs --chat"),
        ({}, {"tolerance": 0.1}, "needs answers that are numbers"),
        ({}, {"tolerance": "-1"}, "is absolute, as 0.01, or relative"),
        ({}, {"match": "fuzzy"}, "match must be one of"),
        ({}, {"extract": "("}, "not a valid regular expression"),
        ({"topic": "a"}, {"by": "subject"}, "names 'subject', but .* has .*topic"),
        ({}, {"match": "number"}, "line 1: its answer 'xx' is not a number"),
        ({}, {"match": "letter"}, "line 1: its answer 'xx' is not a letter"),
        ({}, {"match": "likelihood"}, "line 1: it has no choices"),
        ({"answer": "["}, {"match": "regex"}, "line 1: .* not a valid regular expression"),
        ({"answer": ["a", "b"]}, {"match": "exact", "all_of": True}, "line 1: it needs all"),
        ({"choices": ["xx", "y"]}, {"match": "likelihood", "temperature": 1}, "does not apply"),
        ({"choices": ["xx", "y"]}, {"answer_as": "label"}, "line 1: .* names none of its choices"),
        ({"choices": ["xx", "y" * 600]}, {"match": "likelihood"}, "line 1: the prompt has 602 tokens"),
        ({"choices": ["xx", "", "y"]}, {"match": "letter"}, "line 1: one of its choices is empty"),
        ({"choices": "xx y"}, {"columns": "choices=choices"}, "line 1: write its choices as a list"),
    ],
    ids=range(18),
)
def test_what_does_not_fit_is_refused_before_the_run(demo, tmp_path, row, options, message):
    path, steps = write_questions(tmp_path, [{"prompt": "q", "answer": "xx"} | row]), demo.stats.steps
    with pytest.raises(hla_jax.HlaError, match=message):
        evaluation.answers(demo, path, output=tmp_path / "out", **options)
    assert demo.stats.steps == steps and not (tmp_path / "out").exists()


def test_an_option_without_effect_is_named(demo, tmp_path, caplog):
    evaluation.answers(demo, write_questions(tmp_path, ROWS), max_new_tokens=1, top_p=0.9, all_of=True)
    assert all(f"{name} has no effect" in caplog.text for name in ("(top_p=)", "(all_of=)"))
