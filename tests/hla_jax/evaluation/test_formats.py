"""Questions in Excel, Parquet and JSON documents, and in the layouts of RULER and VLMEvalKit."""

import base64
import csv
import datetime
import io
import json
import sys
import zipfile

import openpyxl
import pytest
from PIL import Image

import hla_jax
from hla_jax.evaluation.questions import read_questions
from hla_jax.evaluation.tables import formats, parquet, records, workbook

ROWS = [{"prompt": "  a", "answer": 417}, {"prompt": "b", "answer": "x"}]
READ = [("  a", ["417"]), ("b", ["x"])]
CHAT = [{"role": "system", "content": "It's short."}, {"role": "user", "content": "Why?"}]


def png(colour):
    Image.new("RGB", (4, 4), colour).save(data := io.BytesIO(), "PNG")
    return data.getvalue()


RED, BLUE = png("red"), png("blue")


def pairs(path, **options):
    return [(each.prompt, each.answers) for each in read_questions(path, **options)]


def saved_json(folder, value, name="questions.json", indent=None):
    (path := folder / name).write_text(json.dumps(value, indent=indent))
    return path


def saved_workbook(folder, number_formats=None, **sheets):
    book = openpyxl.Workbook()
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
        for cell, number_format in (number_formats or {}).items():
            sheet[cell].number_format = number_format
    book.save(path := folder / "questions.xlsx")
    return path


def edit_sheet(path, old, new):
    with zipfile.ZipFile(path) as archive:
        parts = {name: archive.read(name) for name in archive.namelist()}
    assert old in parts["xl/worksheets/sheet2.xml"]
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in parts.items():
            archive.writestr(name, data.replace(old, new))


@pytest.mark.parametrize("indent", [None, 1])
@pytest.mark.parametrize(
    "value",
    [
        ROWS,
        {"name": "quiz", "tags": [{"id": 1}], "examples": ROWS},
        [["prompt", "answer"], ["  a", 417], ["b", "x"]],
        {"columns": ["prompt", "answer"], "index": [0, 1], "data": [["  a", 417], ["b", "x"]]},
        {"prompt": {"0": "  a", "1": "b"}, "answer": {"0": 417, "1": "x"}},
        {"prompt": ["  a", "b"], "answer": [417, "x"]},
        dict(enumerate(ROWS)),
    ],
)
def test_a_json_document(tmp_path, value, indent):
    questions = read_questions(saved_json(tmp_path, value, "questions.txt", indent))
    assert [(each.prompt, each.answers) for each in questions] == READ
    assert [(each.unit, each.line) for each in questions] == [("item", 1), ("item", 2)]


def test_json_with_one_question_several_lists_or_indented_lines(tmp_path):
    (question,) = read_questions(saved_json(tmp_path, {"messages": CHAT[1:], "answers": ["x"]}, indent=2))
    assert question.messages == CHAT[1:]
    path = saved_json(tmp_path, {"train": ROWS[:1], "test": ROWS})
    with pytest.raises(hla_jax.PromptError, match=r"'train', 'test'.*--sheet"):
        read_questions(path)
    assert pairs(path, sheet="test") == READ
    path.write_text("\n".join(json.dumps(row, indent=2) for row in ROWS))
    assert pairs(path) == READ and [each.line for each in read_questions(path)] == [1, 5]


def test_a_workbook_is_read_as_it_shows(tmp_path):
    values = [417.0, 0.1 + 0.2, True, datetime.date(2024, 2, 1), 0.125, 17, "007", "a_x000D_\nb", "=6*7"]
    rows = [["My quiz"], [], [None, "Prompt", "Answer"], *([None, " q", value] for value in values)]
    path = saved_workbook(tmp_path, {"C8": "0.0%", "C9": "000"}, notes=[["Read me"]], quiz=rows)
    with pytest.raises(hla_jax.PromptError, match="row 12: C12 is a formula that was never computed"):
        read_questions(path)
    path = saved_workbook(tmp_path, {"C8": "0.0%", "C9": "000"}, quiz=rows)
    edit_sheet(path, b"</f>", b"</f><v>42</v>")
    shown = ["417", "0.3", "true", "2024-02-01", "12.5%", "017", "007", "a\nb", "42"]
    assert pairs(path) == [(" q", [answer]) for answer in shown]
    assert [each.line for each in read_questions(path)] == list(range(4, 13))


def test_a_workbook_with_several_sheets_of_questions(tmp_path):
    header = ["prompt", "answers"]
    path = saved_workbook(tmp_path, Easy=[header, ["a", "['x', 'y']"]], Hard=[header, ["b", "#N/A"]])
    with pytest.raises(hla_jax.PromptError, match=r"'Easy', 'Hard'.*--sheet"):
        read_questions(path)
    assert pairs(path, sheet="easy") == pairs(path, sheet=2) == [("a", ["x", "y"])]
    with pytest.raises(hla_jax.PromptError, match="row 2: B2 holds the error #N/A"):
        read_questions(path, sheet="Hard")
    with pytest.raises(hla_jax.ConfigError, match="--sheet must be one of"):
        read_questions(path, sheet="Medium")


def test_a_workbook_that_is_cut_too_large_or_without_its_reader(tmp_path, monkeypatch):
    path = saved_workbook(tmp_path, quiz=[["prompt", "answer"], ["a", 1]])
    (cut := tmp_path / "cut.xlsx").write_bytes(path.read_bytes()[:-100])
    with pytest.raises(hla_jax.PromptError, match="damaged or cut short"):
        read_questions(cut)
    monkeypatch.setitem(sys.modules, "openpyxl", None)
    with pytest.raises(hla_jax.ConfigError, match="needs openpyxl, which comes with the `eval` extra"):
        read_questions(path)
    edit_sheet(path, b"<sheetData>", b"<sheetData>" + b" " * (1 << 20))
    monkeypatch.setattr(workbook, "MAX_TEXT_MIB", 1)
    with pytest.raises(hla_jax.PromptError, match="1 MiB allowed for an unpacked workbook"):
        read_questions(path)


def test_limits_of_a_text_file(tmp_path, monkeypatch):
    (path := tmp_path / "questions.csv").write_text("prompt,answer\n" + "a,1\n" * 3)
    monkeypatch.setattr(records, "MAX_ROWS", 2)
    with pytest.raises(hla_jax.PromptError, match="more than the 2 rows"):
        read_questions(path)
    with path.open("ab") as file:
        file.truncate((formats.MAX_FILE_MIB << 20) + 1)
    with pytest.raises(hla_jax.PromptError, match="larger than the 2,048 MiB"):
        read_questions(path)


def test_parquet_needs_its_reader(tmp_path, monkeypatch):
    (path := tmp_path / "questions.parquet").write_bytes(b"PAR1")
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(hla_jax.ConfigError, match="needs pyarrow, which comes with the `eval` extra"):
        read_questions(path)


@pytest.mark.slow
def test_what_pandas_and_datasets_write(tmp_path):
    """Parquet gives pandas NumPy arrays, which it writes to CSV and Excel as NumPy prints them."""
    datasets, pd = pytest.importorskip("datasets"), pytest.importorskip("pandas")
    table = {
        "messages": [CHAT, CHAT[1:]],
        "choices": [{"text": ["it's", "a b" * 40], "label": ["A", "B"]}] * 2,
        "answers": [["A", "B"], ["B"]],
        "image": [{"bytes": RED, "path": "red.png"}, None],
        "level": [0.1, 2.0],
    }
    data = datasets.Dataset.from_dict(table).cast_column("image", datasets.Image())
    data.cast_column("level", datasets.Value("float32")).to_parquet(tmp_path / "q.parquet")
    frame = pd.read_parquet(tmp_path / "q.parquet")
    frame.to_csv(tmp_path / "q.csv")
    frame.assign(level=table["level"]).to_excel(tmp_path / "q.xlsx")
    for name in ("q.parquet", "q.csv", "q.xlsx"):
        questions = read_questions(tmp_path / name)
        assert [each.messages for each in questions] == table["messages"]
        assert [each.answers for each in questions] == table["answers"]
        assert [each.images for each in questions] == [[RED], []]
        assert {each.choices for each in questions} == {(("it's", "a b" * 40), ("A", "B"))}
        assert [float(each.columns["level"]) for each in questions] == table["level"]
    for orient in ("records", "columns", "index", "split", "table"):
        pd.DataFrame(ROWS).to_json(tmp_path / "q.json", orient=orient)
        assert pairs(tmp_path / "q.json") == READ


@pytest.mark.slow
def test_parquet_that_is_cut_or_unpacks_to_too_much(tmp_path, monkeypatch):
    pd, path = pytest.importorskip("pandas"), tmp_path / "questions.parquet"
    pd.DataFrame({"prompt": ["a" * 10_000] * 200, "answer": 417.0}).to_parquet(path)
    assert read_questions(path)[-1].answers == ["417"]
    monkeypatch.setattr(parquet, "MAX_FILE_MIB", 1)
    with pytest.raises(hla_jax.PromptError, match="1 MiB allowed for unpacked Parquet"):
        read_questions(path)
    path.write_bytes(path.read_bytes()[:-10])
    with pytest.raises(hla_jax.PromptError, match="damaged or cut short"):
        read_questions(path)


@pytest.mark.parametrize(("task", "needs_all"), [("niah_multivalue", True), ("qa_1", False)])
def test_rulers_layout(tmp_path, task, needs_all):
    row = {"index": 0, "input": "Keys?", "outputs": ["1", "2"], "length": 4096, "answer_prefix": " They are"}
    (tmp_path / task).mkdir()
    (question,) = read_questions(saved_json(tmp_path / task, row, "validation.jsonl"))
    assert (question.prompt, question.answer_prefix, question.answers) == ("Keys?", " They are", ["1", "2"])
    assert (question.layout, question.needs_all) == ("ruler", needs_all)
    assert question.columns == {"index": "0", "length": "4096"}


def test_vlmevalkits_layout(tmp_path, caplog):
    red, blue = (base64.b64encode(image).decode() for image in (RED, BLUE))
    rows = [
        ["index", "question", "hint", "A", "B", "C", "answer", "category", "image", "image_path"],
        [7, "Colour?", "Look.", "red", "None", "", "A", "colour", "8.0", "unsaved.png"],
        [8, "Colour?", "", "blue", "green", "red", "C", "colour", red, "unsaved.png"],
        [9, "Which?", "", "", "", "", ["both", "two"], "pair", [red, blue], ["a.png", "b.png"]],
        [10, "This?", "", "x", "y", "", "B", "path", "", "saved.png"],
    ]
    with (path := tmp_path / "bench.tsv").open("w", newline="") as file:
        csv.writer(file, delimiter="\t", quoting=csv.QUOTE_ALL).writerows(rows)
    first, second, third, _ = questions = read_questions(path)
    assert [each.images for each in questions] == [[RED], [RED], [RED, BLUE], [tmp_path / "saved.png"]]
    assert (first.prompt, first.choices.texts) == ("Hint: Look.\nQuestion: Colour?", ("red", "None"))
    assert (second.prompt, second.choices.labels, second.layout) == ("Colour?", ("A", "B", "C"), "vlmevalkit")
    assert (third.choices.texts, third.answers, third.columns["category"]) == ((), ["both", "two"], "pair")
    assert not caplog.text


@pytest.mark.parametrize(
    "row",
    [
        {"Problem": "q", "Solution": "long", "Answer": ["a", "b"]},
        {"input": "q", "ideal": ["a", "b"]},
        {"question": "q", "answer": {"aliases": ["b", "a"], "normalized_value": "x", "value": "a"}},
        {"question": "q", "answers": {"text": ["a", "b"], "answer_start": [1, 2]}},
        {"question": "q", "answers": [{"text": "a", "answer_start": 1}, {"text": "b", "answer_start": 2}]},
    ],
    ids=["aime", "openai-evals", "trivia-qa", "squad", "squad-original"],
)
def test_the_columns_of_common_benchmarks(tmp_path, row):
    assert pairs(saved_json(tmp_path, [row])) == [("q", ["a", "b"])]


def test_mmmus_layout(tmp_path):
    row = {"question": "q", "options": "['x', 'y']", "answer": "B"}
    images = {"image_1": "a.png", "image_2": "b.png", "image_3": None}
    (question,) = read_questions(saved_json(tmp_path, [row | images]))
    assert (question.choices.texts, question.images) == (("x", "y"), [tmp_path / "a.png", tmp_path / "b.png"])


def test_an_image_needs_no_prompt(tmp_path):
    (question,) = read_questions(saved_json(tmp_path, {"image": "a.png", "answer": "x"}))
    assert (question.prompt, question.images) == ("", [tmp_path / "a.png"])


def test_images_as_data_urls_and_inside_messages(tmp_path):
    url = "data:image/png;base64," + base64.b64encode(RED).decode()
    parts = [{"type": "image_url", "image_url": {"url": "a.png"}}, {"type": "text", "text": "What?"}]
    rows = [{"prompt": "a", "image": url}, {"prompt": [{"role": "user", "content": parts}]}]
    first, second = read_questions(saved_json(tmp_path, [row | {"answer": "x"} for row in rows]))
    assert first.images == [RED] and second.prompt == "user: <image_url> What?"
    assert second.messages[0]["content"] == [{"type": "image", "image": str(tmp_path / "a.png")}, parts[1]]
