"""Several samples of each question, and replies that reason first."""

import pytest

import hla_jax
from hla_jax import evaluation
from hla_jax.checkpoint.synthetic import write_random
from hla_jax.evaluation import replies
from hla_jax.evaluation.estimates import Scores
from hla_jax.evaluation.reasoning import answer_parser, without_reasoning
from hla_jax.files import read_json

from support.checkpoints import changed, load_small, released
from support.family_cases import committed
from support.questions import replying, write_questions
from support.vocabularies import write_tokenizer

ALWAYS_THINKS = "{% for m in messages %}<|turn|>{{ m.content }}<|end|>{% endfor %}<|turn|><think>\n"
ROWS = [{"prompt": f"q{n}", "answer": "5"} for n in range(3)]


def samples_by_prompt(result):
    return {
        row["prompt"]: [x["output"] for x in result.details if x["line"] == row["line"]]
        for row in result.rows
    }


def test_samples_depend_on_the_seed_and_the_question_alone(demo, tmp_path, monkeypatch):
    def run(rows, **options):
        options = {"n": 3, "temperature": 1e4, "max_new_tokens": 8} | options  # the draws alone decide
        return evaluation.answers(demo, write_questions(tmp_path, rows), **options)

    first = samples_by_prompt(run(ROWS))
    monkeypatch.setattr(replies, "_BATCHES_PER_QUEUE", 1)
    run(ROWS[1:], n=2, output=tmp_path / "out")
    grown = run(ROWS[::-1], seed=0, output=tmp_path / "out")
    assert (samples_by_prompt(grown), grown.resumed) == (first, 4)
    other = samples_by_prompt(run(ROWS, seed=1))
    assert len({text for each in (first, other) for texts in each.values() for text in texts}) == 18
    with pytest.raises(hla_jax.ConfigError, match="seed was 0, not 1"):
        run(ROWS, seed=1, output=tmp_path / "out")


def test_the_metrics_of_samples_count_each_question_once(demo, tmp_path):
    texts = ["5", "6", "5.0", "7", *["6", "6", "5", "?"], *["?", "?", "?", "1 and 2 and 3"]]
    with replying(demo, *texts):
        result = evaluation.answers(
            demo, write_questions(tmp_path, ROWS), match="number", n=4, temperature=1, max_new_tokens=6
        )
    passes = {"pass@1": 3 / 12, "pass@2": (5 / 6 + 3 / 6) / 3, "pass@4": 2 / 3}
    counts = {"rows": 3, "cut": 1, "unanswered": 4}
    assert result.metrics == pytest.approx({"accuracy": 3 / 12, "majority": 1 / 3, **passes, **counts})
    assert [row["majority_answer"] for row in result.rows] == ["5", "6", "1"]
    assert result.intervals["accuracy"] == Scores(ROWS, [2 / 4, 1 / 4, 0]).interval


def test_a_long_reply_holds_up_no_others(demo, tmp_path):
    """The model has 4 slots, so three of them go through the short replies while the long ones last."""
    path = write_questions(tmp_path, [{"prompt": f"q{n}", "answer": "5"} for n in range(20)])
    start = demo.stats.steps
    with replying(demo, *["a" * 40 if n in (0, 16) else "" for n in range(20)]):
        evaluation.answers(demo, path)
    assert demo.stats.steps - start < 2 * 40


def thinker(folder, template):
    library = write_tokenizer(folder, "byte-level", template, ["<|user|>", "<|assistant|>"])
    sizes = {"vocab_size": library.get_vocab_size(), "max_position_embeddings": 512, "num_hidden_layers": 1}
    return load_small(write_random(folder, changed(read_json(committed("llama")[0] / "config.json"), sizes)))


@pytest.mark.slow
@pytest.mark.parametrize("template", ["ours", "glm-5.3-flash"])
def test_a_template_that_always_thinks_is_scored_on_its_answer(tmp_path, caplog, template):
    source = ALWAYS_THINKS if template == "ours" else (released(template) / "chat_template.jinja").read_text()
    llm, path = thinker(tmp_path / "model", source), write_questions(tmp_path, ROWS)
    with replying(llm, "4. " * 30 + "</think>5", "5?</think>4", "5 " * 99):
        result = evaluation.answers(llm, path, chat=True)
    assert [(row["output"], row["correct"]) for row in result.rows] == [
        ("5", True),
        ("4", False),
        ("", False),
    ]
    with replying(llm, "It is 5, surely</think>5"):
        cut = evaluation.answers(llm, path, chat=True, max_new_tokens=12)
    assert cut.metrics == {"accuracy": 0, "rows": 3, "cut": 3, "unanswered": 3}
    assert "cut before their answer count as wrong: 3" in caplog.text

    path = write_questions(tmp_path, [{"prompt": "q", "choices": ["x", "y"], "answer": "x"}])
    (row,) = evaluation.answers(llm, path, chat=True, match="likelihood").rows
    closed = [
        *llm.tokenizer.encode_chat([{"role": "user", "content": "q"}]),
        llm.tokenizer.special_ids["</think>"],
    ]
    assert row["log_likelihoods"] == pytest.approx([x.sum() for x in llm.score(closed, ["x", "y"])], abs=1e-4)


def test_with_thinking_the_final_answer_is_taken_out_of_the_reply(demo, tmp_path):
    between = "<|close|>think<|sep|><|open|>response<|sep|>"
    texts = f"4{between}Not 4. The answer is 5", f"5{between}Not 5 but \\boxed{{4}}", "The answer is 5"
    with replying(demo, *texts):
        result = evaluation.answers(demo, write_questions(tmp_path, ROWS), chat=True, thinking=True)
    expected = [("4", "5", True), ("5", "4", False), (texts[2], None, False)]
    assert [(row["reasoning"], row["extracted"], row["correct"]) for row in result.rows] == expected


def test_reasoning_whose_tags_are_plain_text_is_not_scored(demo, tmp_path):
    rows = [{"prompt": prompt, "answer": "5"} for prompt in ("a<think>\n", "b<think>", "c", "d")]
    with replying(demo, "4.</think>\n\n5. So", "5", "<think>5</think>4", "\n<think>5"):
        result = evaluation.answers(demo, write_questions(tmp_path, rows), stop=".")
    assert [row["output"] for row in result.rows] == ["5", "", "4", ""]
    tokenizer = demo.tokenizer
    closed = without_reasoning(tokenizer, tokenizer.encode("a<think>"))
    assert tokenizer.decode(closed) == "a<think></think>" and without_reasoning(tokenizer, closed) == closed
    reply = answer_parser(tokenizer, closed)(())
    reply.add(*tokenizer.encode("5"))
    assert reply.joined("text") == "5"
