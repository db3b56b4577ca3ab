"""What the benchmarks of speculative decoding count, on small models."""

import json

import pytest

from hla_jax.checkpoint.description import describe_model
from hla_jax.cli.tables.speculation import show_speculation, show_verification
from hla_jax.families import presets, read_release
from hla_jax.tools.bench import speculation, verification, work
from hla_jax.tools.bench.draft_tasks import TASKS
from hla_jax.tools.bench.settings import Settings

from support.checkpoints import changed


def test_a_rate_leaves_out_the_prompt_and_steps_after_the_last_token():
    assert speculation._rate([(10.0, 1), (11.0, 5), (12.0, 9), (15.0, 9)]) == 4


def test_a_speed_up_is_paired_by_round_and_other_tokens_show():
    def decoded(speed, reply=(1, 2)):
        return speculation.Decoded([list(reply)], speed)

    rounds = [{"plain": decoded(plain), "draft": decoded(draft)} for plain, draft in [(1, 3), (2, 9), (4, 4)]]
    summary = speculation._summary(rounds, "draft", "plain")
    assert (summary["speed_up"], summary["tokens_per_second"], summary["same_tokens"]) == (3, 4, True)
    rounds[2]["draft"] = decoded(4, (1, 3))
    assert not speculation._summary(rounds, "draft", "plain")["same_tokens"]


def test_each_further_expert_adds_its_three_matrices():
    model = describe_model(read_release(presets.kimi_linear_cut()))  # described weights are float32
    assert work.weight_bytes(model, {1: 20, 3: 9}) - work.weight_bytes(model) == 13 * 3 * 2304 * 1024 * 4


@pytest.mark.slow
def test_every_timed_round_verifies_and_commits_four_tokens(tmp_path, capsys):
    narrow = {"hidden_size": 64, "intermediate_size": 64, "moe_intermediate_size": 32}
    config = changed(presets.kimi_linear_cut(), narrow)
    report = verification.measure_verification(Settings(8, 7, 1), tmp_path, print, config)
    assert (report["accepted_share"], report["same_tokens"]) == (1, True)
    assert 8 < report["distinct_experts"] <= 32 and report["predicted"] > 1
    show_verification("verification", json.loads(json.dumps(report)))
    assert "Drafts accepted: 100%" in capsys.readouterr().out


@pytest.mark.slow
def test_both_programs_copy_the_same_text_with_and_without_drafts(tmp_path, capsys):
    pytest.importorskip("transformers")
    report = speculation.measure_speculation(Settings(None, 6, 1), tmp_path, print, {"copy": TASKS["copy"]})
    contenders = report["tasks"]["copy"]["contenders"]
    assert len(contenders) == 5 and all(row["same_tokens"] for row in contenders.values())
    assert contenders["ngram 3"]["accepted"] > 0 == contenders["plain"]["drafted"]
    show_speculation("speculation", json.loads(json.dumps(report)))
    assert "transformers, lookup" in capsys.readouterr().out
