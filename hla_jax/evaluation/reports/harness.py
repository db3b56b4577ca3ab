"""Reads a run of lm-evaluation-harness."""

import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence

from hla_jax.display import Block
from hla_jax.evaluation.estimates import Estimate, Scores, Summary
from hla_jax.evaluation.reports.perplexity import perplexity_of
from hla_jax.evaluation.reports.report import Report, Row

PSEUDO_VALUE = "{}_jackknife"
"""The column of a metric that is no mean. With n of them, number i stands for documents i, i + n, ..."""
_NOTES = {
    "cut": "The length limit cut {:,} replies.",
    "truncated": "{:,} contexts were too long, and lost their start.",
}


class HarnessReport(Report):
    identity = "task", "doc_id", "question"
    shared_settings = ("limit",)

    def estimates(self) -> dict[str, Estimate]:
        """The widest group comes first, since it is the headline."""
        documents: dict[str, list[Row]] = {}
        for document in self.details:
            documents.setdefault(document["task"], []).append(document)
        rows = {(row["task"], row["metric"]): row for row in self.rows if not _is_error(row["metric"])}
        estimates: dict[str, Estimate] = {}
        for (task, metric), row in sorted(rows.items(), key=lambda item: -len(item[1].get("weights", ()))):
            found: Estimate | None
            if weights := row.get("weights"):
                found = _of_group(
                    [_as_mean(rows.get((each, metric)), documents) for each in weights], weights
                )
            else:
                found = _of_task(row, documents)
            estimates[f"{task}/{metric}"] = found or self._summary(row)
        return estimates

    def shown_metrics(self) -> list[str]:
        return list(self.estimates())

    def blocks(self) -> Iterator[Block]:
        for column, note in _NOTES.items():
            if count := sum(document.get(column, 0) for document in self.details):
                yield note.format(count)
        if not self.details:
            yield "This folder lacks the scores of each document. The same command adds them."

    def _summary(self, row: Row) -> Summary:
        """Without documents' scores there is only the harness's standard error, if that."""
        value, error = row["value"], self._error(row)
        if error == 0 and value in (0, 1):
            counts = (self._count(other) for other in self.rows if other["task"] == row["task"])
            return Summary.of_share(value, next(filter(None, counts), 2))  # an error takes at least 2
        if count := self._count(row):
            return Summary.of_share(value, count)
        return Summary.of_standard_error(value, error) if error else Summary(value)

    def _error(self, row: Row) -> float | None:
        metric, comma, filter_name = row["metric"].partition(",")
        return self.metrics.get(f"{row['task']}/{metric}_stderr{comma}{filter_name}")

    def _count(self, row: Row) -> int | None:
        """Returns the number of documents, which a share's standard error tells if each is right or wrong."""
        if not (0 < (share := row["value"]) < 1 and (error := self._error(row))):
            return None
        count = share * (1 - share) / error**2 + 1
        is_whole = all(abs(each - round(each)) < 1e-6 for each in (count, count * share))
        return round(count) if is_whole else None


def _is_error(metric: str) -> bool:
    return metric.partition(",")[0].endswith("_stderr")


def _of_task(row: Row, documents: Mapping[str, list[Row]]) -> Estimate | None:
    scored = _scored(row, documents)
    scores = [document[row["metric"]] for document in scored]
    match row.get("aggregation") if scored else None:
        case "median":
            return dataclasses.replace(Summary.of_median(scores), value=row["value"])
        case "perplexity":
            return Scores(scored, [-total for total in scores], transform=perplexity_of, is_share=False)
        case "weighted_perplexity" | "bits_per_byte" as aggregation:
            kept = [document for document, (_, size) in zip(scored, scores, strict=True) if size]
            losses = [-total / size for total, size in scores if size]
            transform = _bits if aggregation == "bits_per_byte" else perplexity_of
            return Scores(kept, losses, [size for _, size in scores if size], transform, is_share=False)
    return _as_mean(row, documents)


def _as_mean(row: Row | None, documents: Mapping[str, list[Row]]) -> Scores | None:
    """Returns values whose plain mean is the metric: the scores, or else the jackknife's pseudo-values."""
    if row is None or not (scored := _scored(row, documents)):
        return None
    if row.get("aggregation") == "mean":
        values = [float(document[row["metric"]]) for document in scored]
        return Scores(scored, values, is_share=all(0 <= value <= 1 for value in values))
    column = PSEUDO_VALUE.format(row["metric"])
    values = [document[column] for document in scored if column in document]
    blocks = [_as_one_row(scored[first :: len(values)]) for first in range(len(values))]
    # Equal pseudo-values, as of an F1 of 0, would give an interval without width.
    return Scores(blocks, values, is_share=False) if len(set(values)) > 1 else None


def _of_group(tasks: Sequence[Scores | None], weights: Mapping[str, float]) -> Scores | None:
    parts = [(task, weight) for task, weight in zip(tasks, weights.values(), strict=True) if task]
    if len(parts) < len(tasks):
        return None
    return Scores(
        [row for task, _ in parts for row in task.rows],
        [value for task, _ in parts for value in task.values],
        [weight / len(task.values) for task, weight in parts for _ in task.values],
        is_share=all(task.is_share for task, _ in parts),
    )


def _scored(row: Row, documents: Mapping[str, list[Row]]) -> list[Row]:
    return [document for document in documents.get(row["task"], ()) if row["metric"] in document]


def _as_one_row(block: Sequence[Row]) -> Row:
    if len(block) == 1:
        return block[0]
    doc_ids = ", ".join(str(document["doc_id"]) for document in block)
    return {"task": block[0]["task"], "doc_id": doc_ids, "question": block[0]["question"]}


def _bits(loss: float) -> float:
    return max(loss, 0) / math.log(2)
