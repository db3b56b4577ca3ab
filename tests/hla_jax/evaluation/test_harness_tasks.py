"""Whole runs of lm-evaluation-harness, on local tasks."""

import dataclasses
import json
import math
import random
import shutil

import numpy as np
import pytest
from scipy import stats

import hla_jax
from hla_jax import evaluation
from hla_jax.evaluation.folders import read_evaluation
from hla_jax.evaluation.journal import model_settings
from hla_jax.evaluation.results import report_of
from hla_jax.evaluation.tasks import register_harness_model
from hla_jax.tools.bench import harness
from hla_jax.tools.demo import drawings

from support.checkpoints import ROOT
from support.meshes import needs_devices
from support.scripted import saying

lm_eval = pytest.importorskip("lm_eval")
pytestmark = pytest.mark.slow

RELEASED = ROOT / "tests/golden/evaluations-143ed6b/harness"
SMALL = "page_size=16,step_tokens=64,max_sequences=4,device_tokens=512"
CHOICE = {"output_type": "multiple_choice", "doc_to_choice": "choices", "doc_to_target": "label"}


@pytest.fixture(autouse=True)
def _quick_harness(monkeypatch):
    """Listing its own tasks and describing the machine take the harness seconds each time."""
    from lm_eval import evaluator, tasks

    class OwnTasks(tasks.TaskManager):
        def __init__(self, **options):
            super().__init__(**options | {"include_defaults": False})

    monkeypatch.setattr(tasks, "TaskManager", OwnTasks)
    monkeypatch.setattr(evaluator, "add_env_info", id)
    monkeypatch.setattr(evaluator, "set_torch_seed", id)
    monkeypatch.setenv("DISABLE_MULTIPROC", "1")


def write_task(folder, name, documents, **config):
    (data := folder / f"{name}.jsonl").write_text("\n".join(map(json.dumps, documents)))
    where = {"data_files": {"test": str(data)}, "cache_dir": str(folder / "cache")}
    shared = {"task": name, "dataset_path": "json", "dataset_kwargs": where, "test_split": "test"}
    (folder / f"{name}.yaml").write_text(json.dumps(shared | {"doc_to_text": "text"} | config))


def questions(count):
    return [{"text": f"Question {nth}", "choices": ["a", "b"], "label": nth % 3 // 2} for nth in range(count)]


def lines_of(path):
    return list(map(json.loads, path.read_text().splitlines()))


def test_the_harness_scores_smollm2_through_us_as_through_its_own_model(tmp_path):
    pytest.importorskip("transformers")
    harness.write_tasks(tmp_path, questions=6)
    models = harness.our_model("auto"), harness.their_model()
    for task in harness.TASKS:
        ours, theirs = (harness.run_task(model, tmp_path, task) for model in models)
        assert ours["metrics"] == pytest.approx(theirs["metrics"], rel=1e-4)
        assert len(ours["responses"]) >= 6
        assert harness.largest_difference(ours["responses"], theirs["responses"]) < 1e-3


def test_a_released_folder_resumes_without_computing_and_gains_details(demo, tmp_path):
    harness.write_tasks(tmp_path, questions=3)
    old, output = read_evaluation(RELEASED), shutil.copytree(RELEASED, tmp_path / "out")
    header = json.loads((output / "settings.json").read_text())
    header["settings"] |= model_settings(demo) | {"context_limit": demo.context_limit}
    header["versions"] = evaluation.harness_model(demo).get_model_info()["hla_versions"]
    header["versions"]["lm-eval"] = lm_eval.__version__
    (output / "settings.json").write_text(json.dumps(header))
    steps = demo.stats.steps
    new = evaluation.harness(demo, harness.TASKS, include_path=tmp_path, output=output)
    assert (new.metrics, new.resumed, demo.stats.steps) == (old.metrics, 18, steps)
    assert [{name: row[name] for name in old.rows[0]} for row in new.rows] == old.rows
    assert len(new.details) == 9 and not old.details
    assert old.intervals["choice/acc"] == pytest.approx(new.intervals["choice/acc"])
    assert old.intervals["generation/exact_match"][1] > new.intervals["generation/exact_match"][1] > 0
    for name, estimate in report_of(new).estimates().items():
        assert estimate.value == pytest.approx(new.metrics[name]), name


def test_every_kind_of_metric_has_scores_that_give_its_value(demo, tmp_path):
    sacrebleu = pytest.importorskip("sacrebleu")
    write_task(tmp_path, "few", questions(4), **CHOICE)
    write_task(tmp_path, "many", questions(9), **CHOICE, num_fewshot=1, fewshot_split="test")
    texts = [{"text": "Say", "answer": f"one two three four {'five ' * nth}"} for nth in range(5)]
    metrics = [{"metric": "bleu"}, {"metric": "exact_match"}]
    filters = [{"name": "first", "filter": [{"function": "take_first"}]}]
    reply = {"metric_list": metrics, "filter_list": filters, "generation_kwargs": {"max_gen_toks": 23}}
    write_task(tmp_path, "reply", texts, doc_to_target="answer", **reply)
    write_task(tmp_path, "text", texts, doc_to_target="answer", output_type="loglikelihood_rolling")
    for name, members, weighted in ("even", ["few", "many"], False), ("all", ["even", "reply", "text"], True):
        averaged = [{"metric": each, "weight_by_size": weighted} for each in ("acc", "bleu", "bits_per_byte")]
        group = {"group": name, "task": members, "aggregate_metric_list": averaged}
        (tmp_path / f"{name}.yaml").write_text(json.dumps(group))
    with saying(list(said := b"one two three four five six")):
        result = evaluation.harness(demo, "all", include_path=tmp_path, output=tmp_path / "out")

    saved = read_evaluation(tmp_path / "out")
    estimates = report_of(saved).estimates()
    assert next(iter(estimates)).endswith("/acc") and {"all/acc", "all/bits_per_byte"} <= estimates.keys()
    assert estimates.keys() == {name for name in result.metrics if "_stderr" not in name}
    for name, estimate in estimates.items():
        assert estimate.value == pytest.approx(result.metrics[name]) and estimate.values, name
    assert result.metrics["all/acc"] != result.metrics["even/acc"], "the weights matter"

    def bleu(answers):
        return sacrebleu.corpus_bleu([said[:23].decode()] * len(answers), [answers]).score

    answers = [each["answer"] for each in texts]
    without = [bleu(answers[:nth] + answers[nth + 1 :]) for nth in range(5)]
    margin = stats.t.ppf(0.975, 4) * math.sqrt(4 * np.var(without))
    assert saved.intervals["reply/bleu,first"] == pytest.approx(bleu(answers) + np.array([-margin, margin]))
    assert "The length limit cut 5 replies" in str(saved)
    assert "all/acc" in str(evaluation.compare(result, tmp_path / "out"))

    last = next(row for row in result.details if (row["task"], row["doc_id"]) == ("many", 8))
    assert (last["question"], last["target"], last["acc"]) == ("Question 8", "b", last["output"] == "b")
    labelled = {
        (row["task"], row["doc_id"], row["question"]) for row in lines_of(tmp_path / "out/results.jsonl")
    }
    assert labelled == {(row["task"], row["doc_id"], row["question"]) for row in result.details}


def test_the_jackknife_of_many_documents_has_the_spread_of_a_mean():
    from hla_jax.evaluation.lm_harness.details import _jackknife

    scores = list(np.random.default_rng(0).normal(size=1234))
    values = _jackknife(np.mean, scores, np.mean(scores))
    assert len(values) == 100 and stats.sem(values) == pytest.approx(stats.sem(scores), rel=0.2)
    assert _jackknife(lambda scores: 1 / 0, scores, 0.0) == []


def test_a_seed_decides_the_samples_by_every_way_in(demo, tmp_path):
    sampling = {"generation_kwargs": {"do_sample": True, "temperature": 1.0, "max_gen_toks": 6, "until": []}}
    write_task(tmp_path, "sampled", questions(2), doc_to_target="text", repeats=2, **sampling)

    def ours(seed, **options):
        result = evaluation.harness(demo, "sampled", seed=seed, include_path=tmp_path, **options)
        return [row["output"] for row in result.details]

    first, other = ours(0), ours(1, output=(output := tmp_path / "out"))
    assert len({text for run in (first, other) for texts in run for text in texts}) == 8
    (output / "results.jsonl").write_text(json.dumps(lines_of(output / "results.jsonl")[0]) + "\n")
    assert ours(1, output=output) == other
    with pytest.raises(hla_jax.ConfigError, match="seed was 1"):
        ours(2, output=output)

    register_harness_model()
    manager = lm_eval.tasks.TaskManager(include_path=str(tmp_path))
    for model, seed, expected in (evaluation.harness_model(demo), 1, other), ("hla", 0, first):
        results = lm_eval.simple_evaluate(
            model, {"pretrained": demo}, ["sampled"], task_manager=manager, random_seed=seed
        )
        assert [sample["resps"][0] for sample in results["samples"]["sampled"]] == expected


@pytest.mark.parametrize("chat", [False, True])
def test_the_demo_model_does_image_tasks(tmp_path, chat):
    llm, documents = hla_jax.load("demo"), []
    drawn = [drawings.draw(random.Random(seed)) for seed in range(3)]
    names = [f"{'An' if each.colour == 'orange' else 'A'} {each.colour} {each.shape}." for each in drawn]
    for nth, each in enumerate(drawn):
        each.image.save(path := tmp_path / f"{nth}.png")
        documents.append({"text": "<image>What is this?", "image": str(path), "choices": names, "label": nth})
    write_task(tmp_path, "choose", documents, doc_to_image=["image"], **CHOICE)
    naming = {
        "generation_kwargs": {"max_gen_toks": 40, "until": ["\n"]},
        "doc_to_target": "{{choices[label]}}",
    }
    write_task(tmp_path, "name", documents, doc_to_image="image", **naming)
    result = evaluation.harness(llm, "choose,name", chat=chat, include_path=tmp_path)
    assert len(set(names)) == 3 and result.metrics["choose/acc"] == 1
    outputs = [row["output"] for row in result.details if row["task"] == "name"]
    if chat:
        asked = [[{"role": "user", "content": "What is this?"}]] * 3
        expected = llm.chat(asked, thinking=False, images=[[each.image] for each in drawn])
    else:
        expected = llm.generate(["What is this?"] * 3, [[each.image] for each in drawn])
    assert outputs == [each.text for each in expected] and list(map(str.strip, outputs)) == names


def test_hla_eval_runs_tasks_in_chat_and_goes_on_from_its_results(hla, tmp_path):
    harness.write_tasks(tmp_path, questions=3)
    command = "eval", "demo", "--include-path", tmp_path, "--chat", "--output", tmp_path / "out", "--json"
    first, second = (json.loads(hla(*command, "--tasks", "choice,generation").out) for _ in range(2))
    assert (first["resumed"], second["resumed"]) == (0, 3 * 4 + 3)
    assert first["metrics"] == second["metrics"] and "choice/acc" in first["metrics"]

    *others, last = lines_of(path := tmp_path / "out/results.jsonl")
    released = {"key": last["key"], "output": "41<|close|>response<|sep|>"}  # as 143ed6b saved a reply
    path.write_text("".join(json.dumps(row) + "\n" for row in (*others, released)))
    third = json.loads(hla(*command, "--tasks", "choice,generation").out)
    assert third["resumed"] == second["resumed"] and "41" in [row["output"] for row in third["details"]]


def test_the_harnesss_own_command_line(hla, demo, demo_folder, tmp_path):
    write_task(tmp_path, "few", questions(2), **CHOICE)
    config = {"tasks": ["few"], "include_path": str(tmp_path), "system_instruction": "Be brief."}
    (path := tmp_path / "run.json").write_text(json.dumps(config))
    command = "lm-eval", "run", "--config", path, "-a", f"pretrained={demo_folder},{SMALL},max_length=400"
    options = "--apply_chat_template", "--log_samples", "--output_path", tmp_path / "out", "-b", "auto"
    assert "|few" in hla(*command, *options, "--use_cache", tmp_path / "cache.db").out
    sample = lines_of(next((tmp_path / "out").glob("*/samples_few_*")))[0]
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Question 0"}]
    expected = demo.score(demo.tokenizer.encode_chat(messages, thinking=False), ["a", "b"])
    assert [float(total) for total, _ in sample["filtered_resps"]] == pytest.approx(
        np.ravel(expected), abs=1e-4
    )

    assert "--model_args" in hla("lm-eval", "run", "--help").out
    assert "unrecognized arguments: --nothing" in hla(*command, "--nothing", status=2).err
    assert "has no 'top_k_block'" in hla(*command, "top_k_block=2", status=2).err
    assert "Tasks not found: nothing" in hla(*command, "--tasks", "nothing", status=2).err
    assert "Specify --output_path" in hla(*command, "--log_samples", status=2).err
    assert "Config file not found" in hla("lm-eval", "--config", tmp_path / "absent.yaml", status=2).err


def test_bad_options_are_refused_before_the_model_loads(hla, tmp_path):
    write_task(tmp_path, "few", questions(2), **CHOICE)
    command = "eval", tmp_path / "absent", "--tasks", "few", "--include-path", tmp_path
    assert "limit must be" in hla(*command, "--limit", 0, status=2).err
    assert "--thinking needs --chat" in hla(*command, "--thinking", "on", status=2).err


def test_released_folders_with_other_limits_are_not_compared():
    old = read_evaluation(RELEASED)
    with pytest.raises(hla_jax.ConfigError, match="limit"):
        evaluation.compare(old, dataclasses.replace(old, settings=old.settings | {"limit": 2}))


@needs_devices
@pytest.mark.parametrize("mesh", ["mesh=dp=2,tp=2", "mesh=dp=2+tp=2"])
def test_model_args_reach_load_and_the_engine(demo_folder, mesh):
    from lm_eval.api.registry import get_model

    register_harness_model()
    arguments = (
        f"pretrained={demo_folder},{mesh},dtype=bfloat16,top_k_blocks=2,device_tokens=512,max_length=99"
    )
    model = get_model("hla").create_from_arg_string(arguments, {"batch_size": "8", "device": "cuda:0"})
    llm, engine = model.run.llm, model.run.llm.engine.config
    assert (llm.mesh, llm.model.dtype, model.max_length) == ("dp=2,tp=2", "bfloat16", 99)
    assert (engine.top_k_blocks, engine.max_sequences) == (2, 8)
    assert get_model("dummy"), "the harness keeps its own models"
