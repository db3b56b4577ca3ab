"""That the benchmarks of long contexts measure what they name."""

import gc
import json

import pytest
from PIL import Image

from hla_jax.cli.tables import cache as cache_tables
from hla_jax.families.presets import tiny_config
from hla_jax.tools.bench import context, depth, plots, prefixes, speed, tiers, turns
from hla_jax.tools.bench.settings import Settings

from support.operators import needs_native


def test_a_knee_is_where_a_token_costs_twice_its_least():
    figures = (1, 4.0, 1.0), (4, 4.0, 1.9), (16, 33.0, 2.0), (64, 999.0, 1.0)
    rows = [
        dict(zip(("tokens", "first_token_seconds", "token_seconds"), row, strict=True)) for row in figures
    ]
    assert context.knees(rows) == {"first_token_seconds": 16, "token_seconds": None}


@pytest.mark.slow
def test_a_shorter_document_gives_its_pages_to_the_next():
    reader = context.Reader("auto", 2048, {})
    gc.disable()
    try:
        reader.read(1024)
        reader.decode(1)
        reader.read(2048)
        assert reader._llm.stats.held_pages == (2048 - 512) // 64
    finally:
        gc.enable()


@pytest.mark.slow
def test_context_finds_its_keys_and_draws_its_plot(hla, tmp_path, capsys):
    options = "--prompt-tokens", 2048, "--rounds", 1, "--plot", tmp_path / "plot.png", "--json"
    report = json.loads(hla("bench", "context", *options).out)["context"]
    for rows in report["selections"].values():
        assert [(row["tokens"], row["found"] >= 99) for row in rows] == [(1024, True), (2048, True)]
    assert report["selections"][context.EXACT][-1]["looked_up"] >= 18
    assert Image.open(tmp_path / "plot.png").width > 500
    report["knees"][context.EXACT]["token_seconds"] = 2048
    assert "knee" in [text.get_text() for text in plots.plot_report({"context": report}).axes[1].texts]
    cache_tables.show_context("context", report)
    assert "in decode at 2,048 tokens" in capsys.readouterr().out


@pytest.mark.slow
@needs_native
def test_tiers_give_the_resident_logits_and_prefetch_and_importance_lower_the_misses(tmp_path, monkeypatch):
    monkeypatch.setattr(tiers, "WIDE", {"tiny": tiny_config(2)})
    report = tiers.measure_tiers(Settings(8192, 8), tmp_path, print)
    for own in report.values():
        assert max(row["logit_difference"] for row in own["engines"].values()) < 1e-4
        assert own["engines"]["host tier"]["per_token"]["misses"] > 0
    with_both, *without_one = (
        report["demo"]["engines"][name]["per_token"]["misses"] for name in tiers.TIERED
    )
    assert with_both < min(without_one)
    cache_tables.show_tiers("tiers", report)


@needs_native
def test_depth_decodes_after_a_short_cache_and_a_long_one(tmp_path, monkeypatch):
    monkeypatch.setitem(speed.SHAPES, depth.SHAPE, speed.Shape(tiny_config(2), ()))
    monkeypatch.setattr(depth, "SHORT", 64)
    starts, time_interleaved = {}, depth.time_interleaved

    def watched(decodings, steps):
        starts.update({name: each.cached_tokens + len(each.logits) for name, each in decodings.items()})
        return time_interleaved(decodings, steps)

    monkeypatch.setattr(depth, "time_interleaved", watched)
    report = depth.measure_depth(Settings(256, 3), tmp_path, print)
    assert report["tokens"] == {"short": 64, "long": 256}
    assert starts == {"short": 65, "long": 257}


@pytest.mark.slow
def test_the_second_question_hits_a_prefix_and_gets_the_same_answer():
    report = prefixes._second_question("auto", 2048, rounds=1)
    assert (report["prefix_hits"], report["difference"]) == (2, 0)


@pytest.mark.parametrize(
    ("options", "phrase"),
    [
        (("context", "--prompt-tokens", 5), "--prompt-tokens for context"),
        (("startup", "--plot", "a.png"), "no effect without"),
        (("context", "--plot", "absent/a.png"), "absent is not a folder"),
    ],
)
def test_bad_options_are_refused_before_the_work(hla, options, phrase):
    assert phrase in hla("bench", *options, status=2).err


@pytest.mark.slow
def test_each_turn_computes_only_what_its_template_has_changed(hla, monkeypatch, capsys):
    monkeypatch.setattr(turns, "TURNS", 4)
    monkeypatch.setattr(turns, "REPLY_TOKENS", reply := 300)
    monkeypatch.setattr("hla_jax.LLM.warm_up", lambda llm: None)
    report = json.loads(hla("bench", "turns", "--rounds", 1, "--prompt-tokens", 20, "--json").out)["turns"]
    kept, dropped = report["templates"].values()
    new = kept[0]["prompt_tokens"] + 5
    assert all(turn["computed_tokens"] <= new + 128 < turn["prompt_tokens"] for turn in kept[1:])
    assert all(reply < turn["computed_tokens"] <= reply + new + 128 for turn in dropped[1:])
    assert all(turn["same_first_token"] for turn in kept + dropped)
    cache_tables.show_turns("turns", report)
    assert capsys.readouterr().out.count("turn 4") == 2


@pytest.mark.slow
def test_constraints_are_timed_beside_plain_decoding(hla, demo, monkeypatch):
    monkeypatch.setattr("hla_jax.tools.bench.harness.our_model", lambda backend: demo)
    monkeypatch.setattr("hla_jax.tools.bench.constraints.BATCHES", (1, 2))
    rows = hla("bench", "constraints", "--rounds", 1, "--decode-tokens", 8).out.splitlines()
    found = [row.split() for row in rows if row.endswith("%")]
    assert [row[:2] for row in found] == [
        [name, n] for n in "12" for name in ("plain", "schema", "penalties")
    ]
    assert all(float(row[2]) > 0 for row in found) and found[0][3] == "+0.0%"
