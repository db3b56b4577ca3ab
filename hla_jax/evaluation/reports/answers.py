"""Reads a run on a user's file of questions."""

from hla_jax.evaluation.estimates import Estimate, Scores
from hla_jax.evaluation.reports.report import Report


class AnswersReport(Report):
    identity = "prompt", "answer"

    def estimates(self) -> dict[str, Estimate]:
        return {"accuracy": Scores(self.rows, [row["correct"] for row in self.rows])}
