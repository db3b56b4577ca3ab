"""Accuracy on a user's own file of prompts, images and answers."""

import os
import re
import string
import unicodedata
from collections.abc import Callable, Sequence
from typing import Any

from hla_jax.errors import ConfigError, HlaError, brief, require_integer
from hla_jax.evaluation.journal import Journal, Output, Row, digest
from hla_jax.evaluation.questions import Question, read_questions, refuse_rows
from hla_jax.evaluation.results import Evaluation, finished
from hla_jax.llm import LLM
from hla_jax.prompts.inputs import PromptReader

_BATCH = 16


def _pattern(answer: str) -> str:
    """Matches whole words and numbers (4 is not in 48, 4.5 or -4), except in scripts without spaces."""
    spaced = "0-9a-z\u00c0-\u052f"
    before = rf"(?<![{spaced}])" * bool(re.match(f"[{spaced}]", answer))
    after = rf"(?![{spaced}])" * bool(re.match(f"[{spaced}]", answer[-1]))
    before += r"(?<!\d[.,/])(?<!(?<!\w)[-.])" * answer[0].isdigit()
    return before + re.escape(answer) + after + r"(?![.,/]\d)" * answer[-1].isdigit()


def _bare(text: str) -> str:
    return text.lstrip(" \"'*").rstrip(string.whitespace + ".!\"'*")


MATCHES: dict[str, Callable[[str, str], object]] = {
    "contains": lambda output, answer: re.search(_pattern(answer), output),
    "starts": lambda output, answer: re.match(_pattern(answer), output.lstrip(" \"'*")),
    "exact": lambda output, answer: _bare(output) == (_bare(answer) or answer),
}


def is_right(output: str, right: Sequence[str], match: str) -> bool:
    texts = (
        unicodedata.normalize("NFC", x).casefold().replace("\N{MINUS SIGN}", "-") for x in (output, *right)
    )
    reply, *wanted = (" ".join(text.split()) for text in texts)
    return any(MATCHES[match](reply, answer) for answer in wanted)


def answers(
    llm: LLM,
    path: str | os.PathLike[str],
    *,
    match: str = "contains",
    chat: bool = False,
    max_new_tokens: int = 64,
    output: Output = None,
) -> Evaluation:
    """Scores greedy replies to a JSON Lines or CSV file with `prompt`, `answer` and optionally `image`.

    match: "contains", "starts" or "exact". Letter case and spacing do not count.
    chat: whether each prompt is a user's message, without thinking. Otherwise it is continued.
    """
    match = parse_match(match, max_new_tokens)
    questions = read_questions(path)
    keys = question_keys(llm.engine.prompts, questions, chat, path)

    def compute(batch: list[Question]) -> list[Row]:
        options: dict[str, Any] = {"images": [q.images for q in batch], "max_new_tokens": max_new_tokens}
        if chat:
            replies = llm.chat([_message(each) for each in batch], thinking=False, **options)
        else:
            replies = llm.generate([each.prompt for each in batch], **options)
        return [{"output": reply.text} for reply in replies]

    # A reply depends on its prompt alone, so only the new rows of an edited file are run.
    settings = {"kind": "answers", "chat": bool(chat), "max_new_tokens": int(max_new_tokens)}
    with Journal(output, llm, settings) as journal:
        distinct = dict(zip(keys, questions, strict=True))
        replies = dict(zip(distinct, journal.results(distinct, compute, _BATCH), strict=True))
        rows = [
            {
                "line": each.line,
                "prompt": each.prompt,
                "answer": each.answers if each.answers[1:] else each.answers[0],
                "output": replies[key]["output"],
                "correct": is_right(replies[key]["output"], each.answers, match),
            }
            for key, each in zip(keys, questions, strict=True)
        ]
        journal.settings |= {"file": os.fspath(path), "match": match}
        accuracy = sum(bool(row["correct"]) for row in rows) / len(rows)
        return finished(journal, {"accuracy": accuracy, "rows": len(rows)}, rows)


def parse_match(match: str, max_new_tokens: int) -> str:
    require_integer("max_new_tokens", max_new_tokens, 1)
    if (name := str(match).strip().lower()) not in MATCHES:
        raise ConfigError(f"match must be one of {', '.join(MATCHES)}, not {brief(match)}")
    return name


def question_keys(
    prompts: PromptReader, questions: Sequence[Question], chat: bool, file: object
) -> list[str]:
    """Checks that every question suits the model, and returns digests of their tokens and pixels."""
    prompts.require_tokenizer("an evaluation")
    keys, problems = [], []
    if chat:
        prompts.read_chat([{"role": "user", "content": "?"}], thinking=False)  # or every row would be blamed
    for each in questions:
        try:
            if chat:
                read = prompts.read_chat(_message(each), None, False, each.images).tokens
            else:
                read = prompts.read(each.prompt, each.images)
            keys.append(digest([read.ids, [span.picture.digest.hex() for span in read.images]]))
        except HlaError as error:
            problems.append((each.line, str(error)))
    refuse_rows(file, problems)
    return keys


def _message(question: Question) -> list[dict[str, str]]:
    return [{"role": "user", "content": question.prompt}]
