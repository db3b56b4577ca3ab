"""A user's own file of questions, and the folder of results."""

import json

import pytest

import hla_jax
from hla_jax import evaluation
from hla_jax.evaluation.questions import read_questions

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
