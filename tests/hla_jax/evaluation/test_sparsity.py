import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import hla_jax
from hla_jax import evaluation
from hla_jax.evaluation.needles import haystack_text
from hla_jax.evaluation.reports.sparsity import SparsityReport
from hla_jax.evaluation.sparsity_keys import key_prompts

from support.family_cases import committed
from support.meshes import needs_devices


@pytest.mark.slow
def test_recall_is_that_of_whole_traces_and_a_second_run_resumes(hla, tmp_path):
    choices = "--block-tokens", 64, "--top-k-blocks", "2;16", "--cold-ranks", 1, "--output", tmp_path
    command = "eval", "sparsity", "--length", 1024, "--trials", 2, *choices
    result = json.loads(hla(*command, "--json").out)
    rows = {row["setting"]: row for row in result["rows"]}
    assert (
        rows["block-first, 16 of 64"]["recall"] == rows["exact"]["recall"] == rows["exact"]["accuracy"] == 1
    )
    assert 0.5 < rows["8-bit cache"]["recall"] < 1 and rows["cold pages of rank 1"]["accuracy"] == 0

    exact, few = (
        hla_jax.load(
            "demo", engine=hla_jax.EngineConfig(max_sequences=1, device_tokens=1280, top_k_blocks=kept)
        )
        for kept in (None, 2)
    )
    prompts = [ids for ids, _ in key_prompts(exact.tokenizer, haystack_text(None, 0), 1024, 2, 0)]
    due, picked = (
        np.concatenate([t.layers[2].index_ids[-32:] for t in llm.trace(prompts)]) for llm in (exact, few)
    )
    recall = (due[:, :, None] == picked[:, None]).any(axis=2).mean()
    assert rows["block-first, 2 of 64"]["recall"] == pytest.approx(recall) and recall < 0.9

    # Two blocks keep the pass keys and lose lookups.
    asked = [row for row in result["details"] if row["task"] == "lookup_multiquery"]
    scores = {name: [row["score"] for row in asked if row["setting"] == name] for name in rows}
    assert len(result["details"]) == 2 * len(asked) == 28 and scores["exact"] == [1, 1]
    lossy = rows["block-first, 2 of 64"]
    assert lossy["lookup_multiquery_difference"] == np.mean(scores["block-first, 2 of 64"]) - 1 < 0
    assert lossy["accuracy_difference"] == 0 and rows["cold pages of rank 1"]["accuracy_difference"] == -1

    shown = hla(*command).out
    assert "14 results came from an earlier run" in shown and "block attention, 2 of 64" in shown


def test_figures_have_scipys_intervals_and_differences_are_paired():
    from scipy import stats

    rng, settings = np.random.default_rng(0), {"trials": 40, "tasks": ["vt"]}
    found, shares, speeds = rng.integers(0, 2, (2, 40)), rng.random((2, 40)), rng.random(40)
    details = [
        {"setting": setting, "task": task, "score": float(x), "recall": speed, "prefill": speed, "decode": 1}
        for nth, setting in enumerate(["exact", "other"])
        for task, own in [("pass_key", found[nth]), ("vt", shares[nth])]
        for x, speed in zip(own, speeds, strict=True)
    ]
    row = SparsityReport({}, [{"setting": "exact"}, {"setting": "other"}], settings, details).columns("other")
    wilson = stats.binomtest(int(found[1].sum()), 40).proportion_ci(method="wilson")
    mcnemar = stats.binomtest(int((found[1] > found[0]).sum()), int((found[1] != found[0]).sum()))
    assert row["accuracy_interval"] == pytest.approx(list(wilson))
    assert row["accuracy_p_value"] == pytest.approx(mcnemar.pvalue)
    paired = stats.ttest_rel(shares[1], shares[0])
    assert row["vt_difference_interval"] == pytest.approx(list(paired.confidence_interval()))
    assert row["recall_interval"] == pytest.approx(list(stats.ttest_1samp(speeds, 0).confidence_interval()))
    assert row["prefill_interval"] == list(stats.quantile_test(speeds).confidence_interval())


@pytest.mark.slow
def test_a_folder_of_release_143ed6b_goes_on(tmp_path):
    golden = Path(__file__).parents[2] / "golden" / "evaluations-143ed6b" / "sparsity"
    options = {"block_tokens": [64], "top_k_blocks": [2], "cache_bits": [], "cold_ranks": []}
    fresh = evaluation.sparsity("demo", 512, 2, **options, tasks=[], block_outliers=[8], output=tmp_path)
    old = json.loads((golden / "summary.json").read_text())
    for before, now in zip(old["rows"], fresh.rows[:3], strict=True):
        assert (now["setting"], now["accuracy"]) == (before["setting"], before["accuracy"])
        assert now["recall"] == pytest.approx(before["recall"], abs=0.002)  # a tie may fall otherwise
    assert fresh.rows[3]["setting"] == "block-first, 2 of 64, 8 outliers"
    assert fresh.rows[3]["recall"] != fresh.rows[1]["recall"]

    # The settings name the model's folder, so those of this machine stand in for the saved ones.
    assert json.loads((tmp_path / "settings.json").read_text())["settings"].keys() == old["settings"].keys()
    shutil.copy(golden / "results.jsonl", tmp_path)
    resumed = evaluation.sparsity("demo", 512, 2, **options, output=tmp_path)
    assert resumed.resumed == 3 and resumed.metrics.items() >= old["metrics"].items()
    assert all(now.items() >= before.items() for before, now in zip(old["rows"], resumed.rows, strict=True))
    assert resumed.rows[0]["lookup_multiquery"] == 1 and "not paired" in repr(resumed)


@pytest.mark.parametrize(
    ("source", "options", "phrase"),
    [
        (committed("llama")[0], {}, "has no sparse attention"),
        ("demo", {"length": 5}, "a length must be"),
        ("demo", {"top_k_blocks": 4}, "must be a list"),
        ("demo", {"block_tokens": ["a"]}, "block_tokens must be"),
        ("demo", {"cache_bits": [4]}, "must be 8 or None"),
        ("demo", {"cache_dtype": "int4"}, "cache_dtype must be"),
        ("demo", {"block_outliers": [7]}, "block_tokens that 7 divides"),
        ("demo", {"tasks": "needle"}, "choose from niah_single_1"),
        ("demo", {"length": 512, "tasks": "cwe"}, r"cwe needs \d+. Raise --length "),
        pytest.param("demo", {"mesh": "dp=2"}, "leave out dp", marks=[needs_devices, pytest.mark.slow]),
    ],
)
def test_bad_settings_are_named(source, options, phrase):
    with pytest.raises(hla_jax.ConfigError, match=phrase):
        evaluation.sparsity(source, **options)
