"""Reads a comparison of approximations with exact selection."""

import collections
import functools
from collections.abc import Callable, Iterator

from hla_jax.display import Block, Table
from hla_jax.evaluation.differences import Difference, paired_difference, unpaired_difference
from hla_jax.evaluation.estimates import Estimate, Scores, Summary, format_interval
from hla_jax.evaluation.exports import json_interval
from hla_jax.evaluation.reports.report import Report, Row

EXACT, PASS_KEY = "exact", "pass_key"
_SPEEDS = "prefill", "decode"
_COSTS = {"recall": "{:.1%}", "prefill": "{:,.0f}", "decode": "{:,.0f}"}


class SparsityReport(Report):
    identity = "setting", "task", "trial", "answer"
    shared_settings = "length", "seed", "haystack"

    def estimates(self) -> dict[str, Estimate]:
        estimates = {
            f"{setting}/{name}": estimate
            for setting, figures in self._figures.items()
            for name, estimate in figures.items()
        }
        return {"exact accuracy": estimates.pop(f"{EXACT}/accuracy"), **estimates}

    def shown_metrics(self) -> list[str]:
        return [name for name in self.metrics if "/" not in name]

    def columns(self, setting: str) -> Row:
        """Returns a setting's figures with their intervals, and its differences from exact selection."""
        row: Row = {}
        for name, estimate in self._figures[setting].items():
            row |= {name: estimate.value, f"{name}_interval": json_interval(estimate.interval)}
            if name not in _COSTS and setting != EXACT:
                change = self._difference(setting, name)
                row[f"{name}_difference"] = change.difference
                row[f"{name}_difference_interval"] = json_interval(change.interval)
                row[f"{name}_p_value"] = change.p_value
        return row

    def blocks(self) -> Iterator[Block]:
        yield "Brackets hold 95% intervals. A difference is from exact selection, on the same prompts."
        lines = [
            (setting, *(_with_interval(own[name], form.format) for name, form in _COSTS.items()))
            for setting, own in self._figures.items()
        ]
        yield Table(("Setting", "Recall", "Prefill, tokens/s", "Decode, tokens/s"), lines)
        for name in self._figures[EXACT]:
            if name not in _COSTS:
                title = {"accuracy": "Keys found", "score": "All generated tasks"}.get(name, name)
                lines = [(setting, *self._score_cells(setting, name)) for setting in self._figures]
                yield Table(("Setting", title, "Difference", "p"), lines)
        if any(isinstance(own["accuracy"], Summary) for own in self._figures.values()):
            yield "An earlier release kept no result for each key, so its differences are not paired."

    @functools.cached_property
    def _figures(self) -> dict[str, dict[str, Estimate]]:
        """Has each setting's figures by name: those of the pass keys, and then the tasks' scores."""
        prompts: dict[tuple[str, str], list[Row]] = collections.defaultdict(list)
        for row in self.details:
            prompts[row["setting"], row["task"]].append(row)
        figures = {}
        for row in self.rows:
            tasks = {task: prompts[row["setting"], task] for task in self.settings.get("tasks", ())}
            if len(tasks) > 1:
                tasks["score"] = [each for own in tasks.values() for each in own]
            scores = {name: Scores(own, [each["score"] for each in own]) for name, own in tasks.items()}
            figures[row["setting"]] = self._key_figures(row, prompts[row["setting"], PASS_KEY]) | scores
        return figures

    def _key_figures(self, row: Row, keys: list[Row]) -> dict[str, Estimate]:
        if not keys:  # an earlier release saved only the setting's row
            accuracy = Summary.of_share(row["accuracy"], self.settings["trials"])
            return {"accuracy": accuracy, **{name: Summary(row[name]) for name in _COSTS}}
        # A prompt's recall is a mean over many tokens, so it has no rare large losses to allow for.
        recall = Scores(keys, [key["recall"] for key in keys], transform=_within_0_and_1, is_share=False)
        return {
            "accuracy": Scores(keys, [key["score"] for key in keys]),
            "recall": Summary(1.0, (1.0, 1.0)) if row["setting"] == EXACT else recall,
            **{name: Summary.of_median([key[name] for key in keys]) for name in _SPEEDS},
        }

    def _difference(self, setting: str, name: str) -> Difference:
        exact, other = self._figures[EXACT][name], self._figures[setting][name]
        if isinstance(exact, Scores) and isinstance(other, Scores):
            return paired_difference(exact, other)
        return unpaired_difference(exact, other)

    def _score_cells(self, setting: str, name: str) -> tuple[str, str, str]:
        score = _with_interval(self._figures[setting][name], "{:.0%}".format)
        if setting == EXACT:
            return score, "", ""
        change = self._difference(setting, name)
        shown = _with_interval(Summary(change.difference, change.interval), "{:+z.0%}".format)
        return score, shown, f"{change.p_value:.2g}"


def _within_0_and_1(value: float) -> float:
    return min(max(value, 0.0), 1.0)


def _with_interval(estimate: Estimate, form: Callable[[float], str]) -> str:
    return f"{form(estimate.value)} ({format_interval(estimate.interval, form)})"
