"""Makes a question's row of results from its replies, or from the likelihoods of its choices."""

import statistics
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from hla_jax.evaluation.journal import Row, digest
from hla_jax.evaluation.reasoning import split_reasoning
from hla_jax.evaluation.scoring.cases import Case
from hla_jax.evaluation.scoring.samples import majority
from hla_jax.evaluation.tables.images import message_images


def question_row(case: Case, groups: Sequence[str]) -> Row:
    question = case.question
    answer = question.answers if question.answers[1:] else question.answers[0]
    row: Row = {"line": question.line, "prompt": question.prompt, "answer": answer}
    if question.choices.texts:
        row["choices"] = list(question.choices.texts)
    if images := message_images(question.messages or []) + question.images:
        row["image"] = "|".join(str(each) if isinstance(each, Path) else "embedded" for each in images)
        # The files' bytes, unlike their paths or a model's pixels, are the same wherever a run was made.
        contents = (each.read_bytes() if isinstance(each, Path) else each for each in images)
        row["image_digest"] = "|".join(map(digest, contents))
    return row | {f"by/{column}": question.group(column) for column in groups}


def sample_row(case: Case, reply: Row) -> Row:
    """Judges a stored reply. Those of release 143ed6b do not say whether they were cut."""
    reasoning, output = split_reasoning(reply["output"])
    verdict = case.rule.judge(output)
    row = {
        "output": output,
        "correct": verdict.score == 1,
        "score": verdict.score,
        "extracted": verdict.answer,
    }
    row |= {name: reply[name] for name in ("cut", "tokens", "reasoning") if name in reply}
    return row | ({"reasoning": reasoning} if reasoning else {})


def summed_up(samples: Sequence[Row]) -> Row:
    """Returns the first sample's reply and verdict, with the mean score and the vote of all."""
    if len(samples) == 1:
        return samples[0]
    winner = majority([each["extracted"] for each in samples])
    return {
        **{name: samples[0][name] for name in ("output", "correct")},
        "score": statistics.fmean(each["score"] for each in samples),
        "correct_samples": sum(each["correct"] for each in samples),
        "majority_answer": None if winner is None else samples[winner]["extracted"],
        "majority_score": 0.0 if winner is None else samples[winner]["score"],
    }


def choice_row(case: Case, log_likelihoods: Sequence[float]) -> Row:
    """Picks the likeliest choice, and the likeliest for each character, as the harness's acc_norm does."""
    choices = case.question.choices.texts
    best = int(np.argmax(log_likelihoods))
    best_by_length = int(np.argmax(np.divide(log_likelihoods, [len(choice) for choice in choices])))
    return {
        "output": choices[best],
        "correct": best in case.right_choices,
        "correct_norm": best_by_length in case.right_choices,
        "log_likelihoods": list(log_likelihoods),
    }
