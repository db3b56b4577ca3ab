"""Accuracy on a user's own file of prompts, images and answers."""

import os
from collections.abc import Mapping, Sequence

from hla_jax.evaluation.journal import Output
from hla_jax.evaluation.results import Evaluation
from hla_jax.evaluation.scoring.run import AnswersRun
from hla_jax.llm import LLM


def answers(
    llm: LLM,
    path: str | os.PathLike[str],
    *,
    match: str | None = None,
    chat: bool = False,
    max_new_tokens: int | None = None,
    stop: str | Sequence[str] | None = None,
    thinking: bool | str = False,
    n: int = 1,
    temperature: float = 0.0,
    top_p: float | None = None,
    top_k: int | None = None,
    seed: int | None = None,
    pass_k: int | Sequence[int] | None = None,
    extract: str | None = None,
    tolerance: float | str | None = None,
    all_of: bool = False,
    answer_as: str | None = None,
    by: str | Sequence[str] | None = None,
    columns: Mapping[str, str] | str | None = None,
    encoding: str | None = None,
    sheet: str | None = None,
    output: Output = None,
) -> Evaluation:
    """Scores a model on a file of questions and answers. Reasoning is never scored.

    match: "contains", "starts", "exact", "number", "math", "regex", "letter", "likelihood" or "ruler". The
        default is "contains", unless the row suits another, as a multiple choice or a worked solution does.
    chat: whether each prompt is a user's message. Otherwise it is continued.
    max_new_tokens: by default 64, or 128 for RULER's files, or 8,192 if the model reasons first.
    stop: strings that end an answer.
    thinking: True, or an effort from "minimal" to "max".
    n: the samples of each question. More than one needs a `temperature`, and gives pass@k and a majority.
    temperature, top_p, top_k: as in `LLM.generate`.
    seed: by default 0. A question's samples depend only on this and its prompt.
    pass_k: the k of each pass@k. The default is the powers of two, and `n`.
    extract: which part of a reply is judged: "auto" for the answer that it marks, as in a box; "none" for
        all; or a regular expression's last match. It is "auto" for numbers and letters, and with thinking.
    tolerance: of numbers: absolute, as 0.01, or relative to the answer, as "1%".
    all_of: whether a reply needs all of a row's answers, and not just one.
    answer_as: how answers name a choice, if the file leaves that open: "label", "text", "index0" or "index1".
    by: columns, for each of whose values the metrics are also given, as in "accuracy/category=math".
    columns: the file's own names of columns, as in {"prompt": "text"}.
    encoding, sheet: that of a text file, and that of a workbook.
    """
    options = {name: value for name, value in locals().items() if name not in ("llm", "path", "output")}
    return AnswersRun(path, **options).run(llm, output)
