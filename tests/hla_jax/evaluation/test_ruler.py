import collections
import json
import random
import re

import pytest

import hla_jax
from hla_jax import evaluation
from hla_jax.evaluation.needles import haystack_text
from hla_jax.evaluation.ruler import task_names
from hla_jax.evaluation.ruler_tasks import TASKS
from hla_jax.evaluation.ruler_tasks.prompts import PromptWriter
from hla_jax.evaluation.ruler_tasks.words import ADJECTIVES, NOUNS
from hla_jax.evaluation.scoring.matching import ruler_score
from hla_jax.prompts.tokenizer import Tokenizer


def solve(task, text):
    """Returns every right answer to a prompt, from its text alone."""
    if task.startswith("lookup"):
        return re.findall(rf"{text[-4:]}(\d+)", text)
    *_, body, question = text.split("\n\n")
    if task.startswith("niah"):
        keys = re.split(", | and ", re.search(r" for (.*)\?", question)[1])
        return [value for key in keys for value in re.findall(rf"code for {key} is (\S+)\.", text)]
    if task == "vt":
        values = {}
        for name, source in re.findall(r"LET (\w+) = (\w+)", text):
            values[name] = source if source.isdigit() else values[source]
        return [name for name, value in values.items() if value == re.search(r"\d+", question)[0]]
    counts, wanted = collections.Counter(re.findall("[a-z]+", body)), int(re.search(r"\d+", question)[0])
    least = sorted(counts.values())[-wanted]
    return [word for word, count in counts.items() if count >= least]  # a tie gives too many


@pytest.fixture(scope="module")
def writer(demo_folder):
    return PromptWriter(Tokenizer(demo_folder), haystack_text(None, 0), 0)


@pytest.fixture(scope="module")
def merging_tokenizer(tmp_path_factory):
    """A tokenizer with merges, whose tokens are of very uneven length."""
    from tokenizers import ByteLevelBPETokenizer

    trained, folder = ByteLevelBPETokenizer(), tmp_path_factory.mktemp("tokenizer")
    trained.train_from_iterator([haystack_text(None, 1)[:20_000], *NOUNS * 2], 2000, show_progress=False)
    trained.save(str(folder / "tokenizer.json"))
    return Tokenizer(folder)


def check(tokenizer, writer, task, length, trial=0):
    prompt = writer.prompt(task, length, trial)
    # A line of two UUIDs is the largest unit of filler.
    slack = max(length * 0.002, 100 if task == "niah_multikey_3" else 60)
    assert 0 <= length - prompt.reply_tokens - prompt.tokens <= slack
    found = [each for ids in prompt.sequences for each in solve(task, tokenizer.decode(ids))]
    assert sorted(found) == sorted(prompt.answers) and len(set(found)) == len(found)
    assert ruler_score(prompt.answers[0], prompt.answers) == 1 / len(found)
    return prompt


@pytest.mark.parametrize("task", TASKS)
def test_a_prompt_fills_its_length_and_has_one_right_answer(demo_folder, writer, merging_tokenizer, task):
    merging = PromptWriter(merging_tokenizer, haystack_text(None, 0), 0)
    for tokenizer, own in (Tokenizer(demo_folder), writer), (merging_tokenizer, merging):
        for trial, more in enumerate([0, 0, 1, 70, 900]):
            check(tokenizer, own, task, own.least_length(task) + more, trial)
        check(tokenizer, own, task, 8192)


@pytest.mark.parametrize("haystack", ["x", "漢字" * 500, "abc=123 max=100\n", "a" + " " * 900])
@pytest.mark.parametrize("task", ["niah_multivalue", "lookup_multiquery"])
def test_any_text_serves_as_the_haystack(merging_tokenizer, haystack, task):
    check(merging_tokenizer, PromptWriter(merging_tokenizer, haystack, 0), task, 1000)


@pytest.mark.slow
@pytest.mark.parametrize("task", ["niah_multikey_2", "cwe", "fwe"])
def test_a_million_tokens_take_a_few_passes(demo_folder, monkeypatch, task):
    tokenizer, sizes = Tokenizer(demo_folder), []
    encode = tokenizer.encode
    monkeypatch.setattr(tokenizer, "encode", lambda text: sizes.append(len(text)) or encode(text))
    check(tokenizer, PromptWriter(tokenizer, "hay", 0), task, 2**20)
    assert sum(sizes) < 5 * 2**20


def test_the_tasks_have_rulers_parameters(demo_folder, writer):
    def text(task, length=8192):
        return Tokenizer(demo_folder).decode(writer.prompt(task, length, 0).sequences[0]).split("\n\n")[-2]

    def repeats(words):
        return sorted(collections.Counter(re.findall(r"[a-z]+|\.\.\.", words)).values(), reverse=True)

    assert repeats(text("cwe"))[:11] == [30] * 10 + [3] and repeats(text("cwe", 4095))[:11] == [6] * 10 + [1]
    first, *rest = repeats(text("fwe"))
    assert rest == [first // rank**2 for rank in range(2, len(rest) + 2)] and rest[-1] == 1
    answers = [len(writer.prompt(task, 2048, 0).answers) for task in TASKS]
    assert answers == [1, 1, 1, 1, 1, 1, 4, 4, 5, 10, 3, 1, 4]


def test_needles_lie_at_all_depths(writer):
    prompts = [writer.prompt("niah_single_2", 2048, trial) for trial in range(40)]
    places = [bytes(each.sequences[0]).index(each.answers[0].encode()) for each in prompts]
    assert {place * 4 // 1920 for place in places} == {0, 1, 2, 3}


def test_prompts_depend_on_the_seed_and_answers_not_on_the_tokenizer(demo_folder, writer, merging_tokenizer):
    text = haystack_text(None, 0)
    again, other = (PromptWriter(Tokenizer(demo_folder), text, seed) for seed in (0, 1))
    for task in TASKS:
        prompt = writer.prompt(task, 2048, 0)
        assert again.prompt(task, 2048, 0) == prompt
        assert PromptWriter(merging_tokenizer, text, 0).prompt(task, 2048, 0).answers == prompt.answers
        others = other.prompt(task, 2048, 0), writer.prompt(task, 2048, 1), writer.prompt(task, 2049, 0)
        assert all(each.answers != prompt.answers for each in others)


def test_no_word_is_a_part_of_another():
    words = ADJECTIVES + NOUNS
    assert [word for word in words if " ".join(words).count(word) > 1] == []


def test_in_a_chat_the_reply_has_begun(demo_folder):
    tokenizer = Tokenizer(demo_folder)
    prompt = PromptWriter(tokenizer, "hay ", 0, chat=True).prompt("niah_single_2", 1024, 0)
    question, reply = tokenizer.decode(prompt.sequences[0]).split("<|open|>response<|sep|>")
    assert "Question: What is" in question and re.fullmatch(r"Answer: The locker code for \S+ is", reply)
    assert 1024 - 128 - 20 < prompt.tokens <= 1024 - 128


@pytest.mark.slow
def test_scores_are_those_of_the_harness(writer):
    theirs, rng = pytest.importorskip("lm_eval.tasks.ruler.common_utils"), random.Random(0)
    scores = set()
    for task in [*TASKS] * 20:
        answers = writer.prompt(task, 2048, 0).answers
        forms = str.upper, str.lower, lambda x: x[:-1], lambda x: f"9{x}s", lambda x: f"{x[0]}\0{x[1:]}"
        reply = rng.choice([", ", "\n", ""]).join(rng.choice(forms)(each) for each in answers)
        due = theirs.process_results({"max_length": 4096, "outputs": answers}, [reply])["4096"]
        assert ruler_score(reply, answers) == pytest.approx(due)
        scores.add(due)
    assert len(scores) > 8


@pytest.mark.slow
def test_the_demo_looks_up_and_runs_resume_pair_and_plot(tmp_path):
    from scipy import stats

    demo = hla_jax.load("demo", engine=hla_jax.EngineConfig(max_sequences=1, device_tokens=1280))
    tasks = ["niah_single_1", "lookup_multikey", "lookup_multiquery"]
    evaluation.ruler(demo, [384], "lookup*", 2, output=tmp_path)
    result = evaluation.ruler(demo, [448, 384], tasks[::-1], 3, output=tmp_path)
    assert result.resumed == 4 and result.metrics["rows"] == 18
    assert result.metrics["lookup_multiquery/score"] > 0.9 and result.metrics["niah_single_1/448/score"] == 0
    assert result.metrics["384/score"] == pytest.approx(sum(row["score"] for row in result.rows[:9]) / 9)
    wilson = stats.binomtest(0, 6).proportion_ci(method="wilson")
    assert result.intervals["niah_single_1/score"] == pytest.approx(tuple(wilson))
    assert "0.0 (0 to 56)" in repr(result) and json.dumps(result.as_dict(), allow_nan=False)

    fresh = evaluation.ruler(demo, [384, 448], tasks, 3)
    assert fresh.rows == result.rows and evaluation.compare(tmp_path, fresh).difference == 0
    with pytest.raises(hla_jax.ConfigError, match="seed is 0 in A, and 1 in B"):
        evaluation.compare(result, evaluation.ruler(demo, [384], tasks, 1, seed=1))

    (tmp_path / "hay.txt").write_bytes("The pass key is 48213. Café. ".encode("cp1252"))
    options = {"haystack": tmp_path / "hay.txt", "encoding": "cp1252", "chat": True}
    replies = [row["output"] for row in evaluation.ruler(demo, [512], "niah_single_2", 3, **options).rows]
    assert any(replies) and "<|close|>" not in "".join(replies)

    pytest.importorskip("matplotlib")
    (axes,) = result.plot().axes
    assert [line.get_label() for line in axes.lines] == tasks and len(axes.collections) == 3
    assert list(axes.lines[2].get_ydata()) == [result.metrics[f"{tasks[2]}/{x}/score"] for x in (384, 448)]


def test_task_names_are_read_as_typed():
    assert task_names(" VT; niah_single_*,vt") == ["niah_single_1", "niah_single_2", "niah_single_3", "vt"]


def test_a_short_length_is_refused_with_the_least_that_works(demo, writer):
    least = writer.least_length("niah_single_3")
    with pytest.raises(
        hla_jax.ConfigError, match=rf"single_3 needs {least}\. Raise --lengths .* to {least},"
    ):
        evaluation.ruler(demo, [least - 1, 512], "niah_single*")


@pytest.mark.parametrize(
    ("options", "phrase"),
    [
        ({"tasks": "niah"}, "choose from niah_single_1"),
        ({"tasks": ["qa_1"]}, "run with --file"),
        ({"tasks": []}, "is empty"),
        ({"tasks": 3}, "a list of names"),
        ({"lengths": 4096}, "must be a list"),
        ({"lengths": [2**23]}, "a length must be"),
        ({"lengths": [2**22]}, "its cache hold"),
        ({"lengths": [512], "encoding": "cp1252"}, "no effect without --haystack"),
        ({"trials": 0}, "trials must be"),
    ],
)
def test_bad_options_are_named(demo, options, phrase):
    with pytest.raises(hla_jax.ConfigError, match=phrase):
        evaluation.ruler(demo, **options)
