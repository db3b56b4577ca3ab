"""`compare`, `hla eval compare` and `--against`."""

import csv
import dataclasses
import json
import math
import shutil
from pathlib import Path

import pytest
from scipy import stats

import hla_jax
from hla_jax import evaluation
from hla_jax.checkpoint import progress
from hla_jax.evaluation.folders import read_evaluation

OLD = Path(__file__).parents[2] / "golden/evaluations-143ed6b"
KINDS = "answers", "needle", "perplexity", "harness", "sparsity"


def run(marks, outputs=None, **settings):
    """Returns an evaluation in the released shape. In `marks`, + is a right row."""
    rows = [
        {
            "line": n + 2,
            "prompt": f"q{n}",
            "answer": "a",
            "output": (outputs or marks)[n],
            "correct": mark == "+",
        }
        for n, mark in enumerate(marks)
    ]
    metrics = {"accuracy": marks.count("+") / len(marks), "rows": len(marks)}
    settings = {"kind": "answers", "family": "llama", "backend": "xla", "dtype": "float32"} | settings
    return evaluation.Evaluation(metrics, rows, settings, {}, 0)


def test_rows_are_paired_in_any_order_and_the_flipped_ones_listed():
    a, b = run("+" * 9 + "-" + "+-" * 5), run("-" * 8 + "++" + "+-" * 5, dtype="bfloat16")
    found = evaluation.compare(a, dataclasses.replace(b, rows=b.rows[::-1]))
    assert (found.metric, found.a, found.b, found.rows) == ("accuracy", 0.7, 0.35, 20)
    assert (found.difference, found.p_value) == pytest.approx((-0.35, stats.binomtest(1, 9).pvalue))
    assert found.interval[0] < -0.35 < found.interval[1] < 0
    assert [(row["line"], row["b"]) for row in found.flipped] == [*((n + 2, 0) for n in range(8)), (11, 1)]
    assert found.changed_settings == {"dtype": ("float32", "bfloat16")}
    assert found.rows_needed(0.05) == evaluation.rows_needed(0.05, 9 / 20)
    assert "B's accuracy is lower than A's" in repr(found) and "B lost 8 and gained 1" in repr(found)
    assert a.intervals == {"accuracy": pytest.approx((0.4810, 0.8545), abs=1e-4), "rows": (20, 20)}


def test_outputs_that_differ_are_counted_although_no_score_does():
    found = evaluation.compare(run("++-", "abc"), run("++-", "aBC"))
    assert (found.flipped, found.changed_outputs) == ([], 2) and "differs in 2 of 3 rows" in repr(found)
    assert evaluation.compare(OLD / "perplexity", OLD / "perplexity").changed_outputs is None


def test_runs_with_other_numbers_of_samples_are_paired():
    a, b = (dataclasses.replace(run("+-"), details=[{"line": 2, "sample": 0}] * n) for n in (4, 8))
    assert evaluation.compare(a, b).rows == 2


def test_a_metric_that_is_not_finite_has_no_verdict_and_valid_json():
    a = read_evaluation(OLD / "perplexity")
    b = dataclasses.replace(a, rows=[row | {"log_likelihood": -1e6} for row in a.rows])
    found = evaluation.compare(a, b)
    assert found.b == math.inf and "not finite" in repr(found)
    assert json.loads(json.dumps(found.as_dict(), allow_nan=False))["p_value"] is None


def test_runs_over_different_rows_are_refused_with_the_difference():
    other = run("++++")
    other.rows[1]["answer"] = "b"
    with pytest.raises(hla_jax.ConfigError) as caught:
        evaluation.compare(run("+++"), other)
    assert str(caught.value).splitlines() == [
        "the runs are over different rows, so they cannot be paired: A has 3, B 4.",
        "Only A has 1:",
        "  line 3, prompt 'q1', answer 'a'",
        "Only B has 2:",
        "  line 3, prompt 'q1', answer 'b'",
        "  line 5, prompt 'q3', answer 'a'",
    ]
    with pytest.raises(hla_jax.ConfigError, match="A is of the kind needle, and B answers"):
        evaluation.compare(OLD / "needle", other)
    text = read_evaluation(OLD / "perplexity")
    with pytest.raises(hla_jax.ConfigError, match=r"text is .* in A, and 'another' in B"):
        evaluation.compare(text, dataclasses.replace(text, settings=text.settings | {"text": "another"}))


@pytest.mark.parametrize("kind", KINDS)
def test_every_folder_of_the_release_has_intervals_and_can_be_compared(hla, kind):
    old = read_evaluation(OLD / kind)
    assert old.intervals.keys() == old.metrics.keys()
    assert all(low <= old.metrics[name] <= high for name, (low, high) in old.intervals.items())
    found = json.loads(hla("eval", "compare", OLD / kind, OLD / kind / "summary.json", "--json").out)
    assert (found["difference"], found["p_value"], found["flipped"]) == (0, 1, [])
    assert (found["rows"] > 0) == (kind not in ("harness", "sparsity")), (
        "those two kept no score for each row"
    )


@pytest.mark.slow
def test_a_new_run_pairs_with_the_releases_folder():
    demo = hla_jax.load("demo")
    found = evaluation.compare(
        OLD / "answers", evaluation.answers(demo, OLD / "questions.csv", max_new_tokens=4)
    )
    assert [(row["line"], row["output_a"][:6], row["output_b"]) for row in found.flipped] == [
        (5, " 48213", " 482")
    ]
    new = evaluation.perplexity(demo, OLD / "text.txt", 32)
    found = evaluation.compare(OLD / "perplexity", new, "bits_per_byte")
    assert found.rows == 4 and found.difference == pytest.approx(0, abs=1e-3) and not found.flipped
    assert (found.b, found.others["perplexity"].b) == pytest.approx(
        (new.metrics["bits_per_byte"], new.metrics["perplexity"])
    )


def test_one_window_gives_an_interval_without_bounds_and_valid_json(demo):
    result = evaluation.perplexity(demo, OLD / "text.txt")
    assert [result.intervals[x] for x in ("perplexity", "bits_per_byte")] == [(1, math.inf), (0, math.inf)]
    assert (
        "smaller --window" in repr(result)
        and "unknown" in repr(result)
        and json.dumps(result.as_dict(), allow_nan=False)
    )
    with pytest.raises(hla_jax.ConfigError, match="at least two paired rows"):
        evaluation.compare(result, result).rows_needed(0.1)


@pytest.mark.parametrize(
    ("summary", "phrase"),
    [
        (None, "has not finished"),
        ("{", "is not valid JSON"),
        ({"format": 2}, "in format 1"),
        ({"rows": [{"prompt": "a"}]}, "is damaged"),
        ({"rows": []}, "is damaged"),
        ({"details": 5}, "is damaged"),
        ({"details": [None]}, "is damaged"),
        ({"settings": {"kind": "newer"}}, "does not know"),
    ],
)
def test_a_bad_folder_is_named(hla, tmp_path, summary, phrase):
    file = shutil.copytree(OLD / "answers", tmp_path / "run") / "summary.json"
    if summary is None:
        file.unlink()
    else:
        file.write_text(
            summary if isinstance(summary, str) else json.dumps(json.loads(file.read_text()) | summary)
        )
    assert phrase in hla("eval", "compare", OLD / "answers", file.parent, status=2).err


def test_a_models_output_stays_text_in_a_comparison(tmp_path):
    texts = ["=cmd|' /C calc'!A0", "<script>$x$</script>"]
    (found := evaluation.compare(run("++"), run("--", texts))).save(tmp_path)
    with (tmp_path / "flipped.csv").open(encoding="utf-8-sig", newline="") as file:
        assert [row["output_b"] for row in csv.DictReader(file)] == [f"'{texts[0]}", texts[1]]
    assert "&lt;script&gt;" in found._repr_html_() and "$x$" not in found._repr_html_()


@pytest.mark.slow
def test_against_runs_both_sides_and_resumes_them(hla, tmp_path):
    command = "eval", "demo", "--perplexity", OLD / "text.txt", "--window", 16, "--output", tmp_path
    against = "--against", "cache_bits=8,cache_dtype=int8", "--detect", 100
    found = json.loads(hla(*command, *against, "--json").out)
    assert found["changed_settings"]["cache_bits"] == [None, 8] and found["difference"] != 0
    again = evaluation.compare(tmp_path / "a", tmp_path / "b")
    assert found.pop("rows_needed") == again.rows_needed(100)
    assert (
        found
        == json.loads(json.dumps(again.as_dict()))
        == json.loads((tmp_path / "comparison.json").read_text())
    )
    assert "would show a difference of 100" in hla(*command, *against).out
    assert read_evaluation(tmp_path / "a").resumed == read_evaluation(tmp_path / "b").resumed == 7


@pytest.mark.parametrize(
    ("mistake", "phrase"),
    [
        (("--metric", "acuracy"), "choose from"),
        pytest.param(("--detect", 5), "must be a share", marks=pytest.mark.slow),
    ],
)
def test_a_mistake_that_shows_after_both_runs_does_not_lose_them(hla, monkeypatch, mistake, phrase):
    results = [run("+++"), run("+--")]
    monkeypatch.setattr("hla_jax.cli.evaluate._run", lambda *_: results.pop())
    shown = hla("eval", "demo", "--needle", "--against", "cache_bits=8", *mistake, "--json", status=2)
    assert len(json.loads(shown.out)["flipped"]) == 2 and phrase in shown.err
    assert "0.3333" in shown.err, "each side is shown as it ends"


@pytest.mark.parametrize(
    "against",
    [
        ["dtype=bfloat16,mesh=dp=2,tp=2,top_k_blocks=4,override=index_topk=8"],
        ["DType = bfloat16; mesh=dp=2,tp=2 top-k-blocks=4", "override=index_topk=8"],
        ["--dtype bfloat16 --mesh=dp=2,tp=2 --engine top_k_blocks=4 --override index_topk=8"],
    ],
)
def test_against_as_people_type_it(hla, monkeypatch, against):
    def refuse(source, dtype, backend, mesh, check, layers, stream, settings, **others):
        raise hla_jax.ConfigError(f"{dtype} {mesh} {settings} {others['overrides']}")

    monkeypatch.setattr("hla_jax.cli.options.load_model", refuse)
    flags = [word for each in against for word in ("--against", each)]
    shown = hla("eval", "demo", "--needle", "--engine", "block_tokens=32", *flags, status=2).err
    assert "bfloat16 dp=2,tp=2 ['block_tokens=32', 'top_k_blocks=4'] ['index_topk=8']" in shown


@pytest.mark.parametrize(
    ("arguments", "phrase"),
    [
        (["--against", "bfloat16"], "takes NAME=VALUE"),
        (["--against", "dtyp=bfloat16"], "cannot set 'dtyp'"),
        (["--against", "trials=3"], "cannot set 'trials'"),
        (["--against", "stream=maybe"], "stream takes true or false"),
        (["--against", "mesh=none,dtype=auto"], "changes nothing"),
        (["--against", "top_k_blocks=many"], "top_k_blocks must be"),
        (["--against", "dtype=bfloat16", "--detect", "0"], "must be a number above 0"),
        (["--detect", "0.1"], "--detect has no effect without --against"),
    ],
)
def test_bad_settings_are_refused_before_either_side_runs(hla, tmp_path, arguments, phrase):
    assert phrase in hla("eval", "demo", "--needle", *arguments, "--output", tmp_path / "out", status=2).err
    assert not (tmp_path / "out").exists()


def test_a_mistyped_source_of_a_is_refused_before_b_runs(hla):
    shown = hla("eval", "nowhere", "--needle", "--against", "source=demo", status=2).err
    assert "no folder nowhere" in shown and "Running" not in shown


def test_a_log_gets_progress_at_growing_gaps(capsys, monkeypatch):
    seconds = iter(range(1000))
    monkeypatch.setattr(progress, "time", type("Clock", (), {"monotonic": seconds.__next__}))
    with progress.progress_bar("Evaluating", 200, None, of_bytes=False) as advance:
        for _ in range(200):
            advance(1)
    lines = capsys.readouterr().err.splitlines()
    assert [int(line.split()[1]) for line in lines] == [2, 4, 8, 16, 32, 64, 124, 184, 200]
    assert lines[5] == "Evaluating: 64 of 200, 0:02:16 left"


@pytest.mark.parametrize(("aggregation", "least"), [("weighted_perplexity", 1), ("bits_per_byte", 0)])
def test_the_interval_of_a_harnesss_loss_stops_at_a_loss_of_0(aggregation, least):
    rows = [{"task": "t", "metric": "m", "value": 2.0, "aggregation": aggregation}]
    details = [{"task": "t", "doc_id": n, "m": [total, 10]} for n, total in enumerate([-1.0, -30.0])]
    result = evaluation.Evaluation({"t/m": 2.0}, rows, {"kind": "harness"}, {}, 0, details)
    assert result.intervals["t/m"][0] == least
