"""A user's own file of questions, as CSV or JSON Lines."""

import csv
import io
import json
import random

import pytest

import hla_jax
from hla_jax import evaluation
from hla_jax.evaluation.questions import Question, read_questions
from hla_jax.files import read_encoded_text

ROWS = [("a, b; c", "1.50"), ('two\n"lines"', "é"), ("=1+1", "2")]
CLEAN = 'prompt,answer\n"a, b; c",1.50\n"two\n""lines""",é\n=1+1,2\n'
JSON_LINES = "".join(json.dumps({"prompt": prompt, "answer": answer}) + "\n" for prompt, answer in ROWS)


def written(folder, text, name="questions.csv", encoding="utf-8"):
    (path := folder / name).write_bytes(text.encode(encoding))
    return path


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (CLEAN, "utf-8"),
        (CLEAN.replace("=1+1", "Prompt,Answer\n=1+1"), "utf-8"),
        (CLEAN.replace("\n", "\r\n"), "utf-8-sig"),
        ('\n\n"Prompt"; ANSWER ;\n\n"a, b; c";1.50;\n;;\n"two\n""lines""";é\n=1+1; 2', "utf-8"),
        ('sep=|\nid|Question|Answer\n1|a, b; c|1.50\n2|"two\n""lines"""|é\n3|=1+1|2\n', "utf-8"),
        ('answer\tprompt\n1.50\ta, b; c\né\t"two\n""lines"""\n2\t=1+1\n', "utf-16"),
        (JSON_LINES.replace("\n", "\r\n\r\n").replace("answer", "Answer"), "utf-8-sig"),
        (JSON_LINES.replace('"1.50"', "1.50").replace('"2"', "[2]"), "utf-8"),
    ],
)
def test_a_file_as_people_save_it(tmp_path, text, encoding):
    questions = read_questions(written(tmp_path, text, "questions.txt", encoding))
    assert [(each.prompt, *each.answers) for each in questions] == ROWS


@pytest.mark.parametrize(
    ("text", "problems"),
    [
        ('prompt,answer\n"a\nb",1\n\nc,\nd,e,f\n', ["line 5: it has no answer", "line 6: it has more cells"]),
        ('prompt,answer\na,1\n"b,2\nc,3\n', ["line 3: its quotes do not match"]),
        ("text,label\na,1\n", ["needs a header with the columns prompt and answer"]),
        ("prompt,answer\n\n", ["has no rows"]),
        (
            '{"prompt": "a", "answer": "b"}\n\n{"prompt": "a",\n[1]\n',
            ["line 3: it is not valid", "line 4: each line"],
        ),
        ('{"prompt": ["a"], "answer": "b"}', ["line 1: the prompt must be text"]),
        ("prompt,answer,image\na,1,\nb,2,absent.png\n", ["line 3:", "absent.png"]),
        (f"prompt,answer\na,1\n{'b' * 600},2\n", ["line 3: the prompt has 600 tokens"]),
    ],
    ids=range(8),
)
def test_a_bad_row_is_named_before_the_run(demo, tmp_path, text, problems):
    steps = demo.stats.steps
    with pytest.raises(hla_jax.PromptError) as caught:
        evaluation.answers(demo, written(tmp_path, text), output=tmp_path / "out")
    assert all(problem in str(caught.value) for problem in problems)
    assert demo.stats.steps == steps and not (tmp_path / "out").exists()


def read_table(folder, rows, **options):
    csv.writer(text := io.StringIO()).writerows(rows)
    return read_questions(written(folder, text.getvalue()), **options)


@pytest.mark.parametrize(
    ("text", "prompts"),
    [
        ('prompt,answer\n    a,1\n b, "1,5"\n" c",1\n', ["    a", " b", " c"]),
        ('answer,prompt\n1,    a\n"1""",\tb\n1, "c, d"\n', ["    a", "\tb", "c, d"]),
        ("id, prompt, answer\n1, a, 1\n2,b,1\n3,     c, 1\n", ["a", "b", "    c"]),
        ("id,prompt,answer\n1, a, 1\n2,  b,1\n", ["a", "  b"]),
        ("answer, prompt\n1,      a\n22,     b\n", ["a", "b"]),
        ("id,prompt,answer\n1,    a,    b\n", ["    a"]),
        ("  prompt,answer\n  a,1\n", ["a"]),
    ],
)
def test_a_prompt_keeps_its_spaces_but_not_the_files_padding(tmp_path, text, prompts):
    assert [each.prompt for each in read_questions(written(tmp_path, text))] == prompts


@pytest.mark.parametrize("delimiter", ",;\t|")
def test_whatever_the_csv_module_writes_is_read_back(tmp_path, delimiter):
    draw = random.Random(0)
    prompts = ["".join(draw.choices('  ab"\n\t,;|[]', k=draw.randrange(8))) + "?" for _ in range(300)]
    rows = [["id", "prompt", "answer"], *([f'"{at}', prompt, at] for at, prompt in enumerate(prompts))]
    csv.writer(text := io.StringIO(), delimiter=delimiter).writerows(rows)
    assert [each.prompt for each in read_questions(written(tmp_path, text.getvalue()))] == prompts


@pytest.mark.parametrize(
    ("text", "line"),
    [
        ("My quiz\n\nprompt,answer\na,1\n", 4),
        ('[Draft] A quiz, by me\n"unclosed\nQuestion;;\nprompt;answer;topic\na;1;x\n', 5),
        ('prompt,answer\n\ufeff"answer","prompt"\n1,a\n', 3),
    ],
)
def test_a_title_or_a_second_header_is_no_question(tmp_path, text, line):
    assert [each[:3] for each in read_questions(written(tmp_path, text))] == [(line, "a", ["1"])]


@pytest.mark.parametrize("encoding", ["windows-1252", "utf-16-le", "utf-32"])
def test_another_encoding_is_named_by_the_user(tmp_path, encoding):
    path = written(tmp_path, CLEAN, encoding=encoding)
    with pytest.raises(hla_jax.PromptError, match=r"is not UTF-8 text.*--encoding"):
        read_questions(path)
    assert [(each.prompt, *each.answers) for each in read_questions(path, encoding=encoding)] == ROWS
    assert read_encoded_text(path, encoding) == CLEAN


@pytest.mark.parametrize(
    ("column", "cell", "answers", "advice"),
    [
        ("answers", "['417', \"it's\"]", ["417", "it's"], ""),
        ("answers", "['a' 'b c'\n 'd']", ["a", "b c", "d"], ""),
        ("answers", "[np.str_('a'), nan, 'x|y']", ["a", "x|y"], ""),
        ("answers", "{'text': array(['a', 'b'], dtype=object), 'start': array([1, 2])}", ["a", "b"], ""),
        ("answers", "[417.   4.5]", ["417", "4.5"], "answer_text=answers"),
        ("answers", "417|four", ["417", "four"], "answer_text=answers"),
        ("answer", '["a", "b"]', ["a", "b"], "answer_text=answer"),
        ("answer", "[0, 1]", ["[0, 1]"], "any_of=answer"),
        ("answer", "0|1", ["0|1"], "any_of=answer"),
        ("any_of", "[0, 1]", ["0", "1"], ""),
        ("all_of", "a|b", ["a", "b"], ""),
        *(("answer", cell, [cell], "") for cell in ("[]", "{1, 2}", "417.0")),
        *(("answers", cell, [cell], "") for cell in ("|x|", "P(A|B)", "[a, b]", "[0, 1)", "[[1], [2]]")),
    ],
)
def test_an_answer_that_looks_like_a_list(tmp_path, caplog, column, cell, answers, advice):
    rows = [["prompt", column], ["['a', 'b']", cell]]
    (question,) = read_table(tmp_path, rows)
    assert (question.prompt, question.answers) == ("['a', 'b']", answers)
    assert question.needs_all == (column == "all_of")
    assert f"--columns {advice}" in caplog.text if advice else not caplog.text
    if advice:
        caplog.clear()
        (settled,) = read_table(tmp_path, rows, columns=advice)
        assert settled.answers == (["0", "1"] if answers == [cell] else [cell]) and not caplog.text


def test_text_in_json_stays_text(tmp_path):
    row = {"prompt": '[{"role": "user", "content": "a"}]', "answer": "['a', 'b']"}
    (question,) = read_questions(written(tmp_path, json.dumps(row)))
    assert (question.prompt, question.messages, question.answers) == (row["prompt"], None, [row["answer"]])


@pytest.mark.parametrize(
    ("cells", "labels"),
    [
        ({"choices": ["x", "y"], "answer": 1}, ""),
        ({"options": "x|y", "answer": "y"}, ""),
        ({"options": {"A": "x", "B": "y"}, "answer": "(B)"}, "AB"),
        ({"choices": {"text": ["x", "y"], "label": ["1", "2"]}, "answerKey": "2"}, "12"),
        ({"choices": [{"label": "A", "text": "x"}, {"label": "B", "text": "y"}], "target": "B"}, "AB"),
        ({"a": "x", "b": "", "c": "y", "answer": "c"}, "AC"),
    ],
)
def test_choices(tmp_path, cells, labels):
    row = {"question": "Which?"} | cells
    for (question,) in (
        read_table(tmp_path, [row, row.values()]),
        read_questions(written(tmp_path, json.dumps(row))),
    ):
        assert (*question.choices, question.columns) == (("x", "y"), tuple(labels), {})


@pytest.mark.parametrize(
    "others",
    [
        {"input": "x", "outputs": "y", "target": "z", "answer_prefix": "p", "hint": "h", "messages": "3"},
        {"a": "5", "b": "0"},
        {"A": "5", "B": "0"},
        {"A": "x", "choices": "4"},
        {"options": "fast|quiet", "match": "Leeds v York", "tolerance": "low"},
    ],
)
def test_a_column_that_only_shares_a_roles_name_changes_nothing(tmp_path, others):
    (question,) = read_table(tmp_path, [["prompt", "answer", *others], ["q", "5", *others.values()]])
    assert question == Question(2, "q", ["5"], [], columns={k.lower(): v for k, v in others.items()})


def test_columns_are_mapped_by_name(tmp_path, caplog):
    rows = [["Context", "Text", "label", "answer", "one", "two", "Match", "tolerance", "topic"]]
    rows.append(["c", "t", "1", "unused", "x", "y", "Exact", "1%", "maths"])
    (question,) = read_table(tmp_path, rows, columns=" prompt = context|text, answer=LABEL,choices=one|two")
    assert (question.prompt, question.answers, question.choices.texts) == ("c\n\nt", ["1"], ("x", "y"))
    assert (question.match, question.tolerance) == ("exact", "1%")
    assert question.columns == {"answer": "unused", "topic": "maths"} and not caplog.text
    (question,) = read_table(tmp_path, rows, columns={"prompt": "text", "match": None})
    assert (question.prompt, question.answers, question.match) == ("t", ["unused"], None)
    assert "not used: ['context']" in caplog.text


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("Quiz\ntext,label\na,1\n", {}, r"has \['text', 'label'\].*--columns prompt=NAME"),
        ('[{"text": "a", "label": 1}]', {}, r"has \['text', 'label'\].*--columns prompt=NAME"),
        ("prompt,question,answer\na,b,1\n", {}, "as prompt and question; choose with --columns prompt="),
        ("prompt,any_of,all_of\na,b,c\n", {}, "both all_of and any_of.*--columns all_of="),
        ('prompt,any_of\na,"[b, c]"\n', {}, "line 2: write the answers as a list"),
        ("prompt,answer,image\na,1,https://example.org/a.png\n", {}, "is a URL"),
        ('[{"prompt": "a", "answer": 1},\n 2]', {}, "item 2: each item must be one JSON object"),
        ('[\n{"prompt": "a", "answer": 1},\n\n{"prompt": }]', {}, "line 4: it is not valid JSON"),
        pytest.param("[" * 5000, {}, "nested too deeply", id="deep"),
        (CLEAN, {"columns": "image=photo"}, "--columns names 'photo'"),
        (CLEAN, {"columns": "text=prompt"}, "--columns .* must be like"),
        (CLEAN, {"encoding": "base64"}, "--encoding .* must be a name"),
        (CLEAN, {"sheet": "Quiz"}, "leave out --sheet"),
    ],
)
def test_a_refusal_names_the_cause_and_the_option(tmp_path, text, options, message):
    with pytest.raises(hla_jax.HlaError, match=message):
        read_questions(written(tmp_path, text), **options)


def test_the_limit_of_a_text_counts_its_bytes(tmp_path, monkeypatch):
    monkeypatch.setattr("hla_jax.files.MAX_TEXT_MIB", 1)
    assert len(read_encoded_text(written(tmp_path, "é" * 2**19), None)) == 2**19
    with pytest.raises(hla_jax.PromptError, match="larger than the 1 MiB"):
        read_encoded_text(written(tmp_path, "é" * (2**19 + 1)), None)
