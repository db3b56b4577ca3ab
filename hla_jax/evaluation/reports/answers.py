"""Reads a run on a user's file of questions. A question is one independent row, whatever its samples."""

import functools
from collections.abc import Callable, Iterator

from hla_jax.display import Block, Table
from hla_jax.errors import brief
from hla_jax.evaluation.estimates import Estimate, Scores, format_interval, format_number
from hla_jax.evaluation.reports.report import SHOWN_CHARACTERS, Report, Row, first_misses
from hla_jax.evaluation.scoring.samples import pass_at_k

_SHOWN_GROUPS = 60


class AnswersReport(Report):
    identity = "prompt", "answer", "choices", "image_digest"

    def estimates(self) -> dict[str, Estimate]:
        return dict(self.scores())

    def scores(self) -> dict[str, Scores]:
        """Returns the metrics of all rows, and then those of each group, such as accuracy/category=math."""
        scores = self._scores_of(self.rows)
        for column in self.settings.get("by", ()):
            for value, rows in self._groups(column).items():
                scores |= {f"{name}/{column}={value}": each for name, each in self._scores_of(rows).items()}
        return scores

    def shown_metrics(self) -> list[str]:
        return [name for name in self.metrics if "/" not in name]

    def blocks(self) -> Iterator[Block]:
        for column in self.settings.get("by", ()):
            groups, lines = self._groups(column), []
            for value, rows in list(groups.items())[:_SHOWN_GROUPS]:
                accuracy = self._scores_of(rows)["accuracy"]
                figures = format_number(accuracy.value), format_interval(accuracy.interval)
                lines.append((_shown(value), f"{len(rows):,}", *figures))
            yield Table((_shown(column), "Rows", "Accuracy", "95% interval"), lines)
            if len(groups) > _SHOWN_GROUPS:
                yield f"{len(groups) - _SHOWN_GROUPS:,} more groups are in the metrics."
        misses = [row for row in self.rows if not row["correct"]]
        yield from first_misses(misses, ("line", "prompt", "image", "answer", "output"))

    def _groups(self, column: str) -> dict[str, list[Row]]:
        groups: dict[str, list[Row]] = {}
        for row in self.rows:
            groups.setdefault(row[f"by/{column}"], []).append(row)
        return {value: groups[value] for value in sorted(groups, key=_whole_numbers_by_size)}

    def _scores_of(self, rows: list[Row]) -> dict[str, Scores]:
        values: dict[str, Callable[[Row], float | None]] = {
            "accuracy": lambda row: row.get("score", row["correct"]),
            "accuracy_norm": lambda row: row.get("correct_norm"),
            **{f"pass@{k}": functools.partial(self._pass_at, k) for k in self.settings.get("pass_k", ())},
            "majority": lambda row: row.get("majority_score"),
        }
        scores = {}
        for name, value_of in values.items():
            if pairs := [(row, float(value)) for row in rows if (value := value_of(row)) is not None]:
                scores[name] = Scores([row for row, _ in pairs], [value for _, value in pairs])
        return scores

    def _pass_at(self, k: int, row: Row) -> float:
        return _pass_at_k(self.settings.get("n", 1), row.get("correct_samples", int(row["correct"])), k)


_pass_at_k = functools.lru_cache(maxsize=1 << 16)(pass_at_k)


def _whole_numbers_by_size(value: str) -> tuple[bool, int, str]:
    return not value.isdecimal(), len(value) if value.isdecimal() else 0, value


def _shown(text: str) -> str:
    """A user's text may have control characters, or any length."""
    return (
        text
        if text and text.isprintable() and len(text) <= SHOWN_CHARACTERS
        else brief(text, SHOWN_CHARACTERS)
    )
