"""Pairs two runs by row, and compares each metric that both have."""

import dataclasses
import os
from typing import Any

from hla_jax.errors import ConfigError, brief
from hla_jax.evaluation.comparison import Comparison
from hla_jax.evaluation.differences import paired_difference, unpaired_difference
from hla_jax.evaluation.estimates import Estimate, Scores
from hla_jax.evaluation.folders import read_evaluation
from hla_jax.evaluation.journal import Row
from hla_jax.evaluation.pairing import describe, partners, shared_columns
from hla_jax.evaluation.reports.report import Report
from hla_jax.evaluation.results import Evaluation, report_of

Run = Evaluation | str | os.PathLike[str]


def compare(a: Run, b: Run, metric: str | None = None) -> Comparison:
    """Compares two evaluations of the same rows, or their folders. The difference is `b` minus `a`.

    metric: by default the main one, such as `accuracy`. The rest are in the result's `others`.
    """
    first, second = _evaluation(a), _evaluation(b)
    report_a, report_b = report_of(first), report_of(second)
    _require_same_rows(report_a, report_b)
    of_a, of_b = report_a.estimates(), report_b.estimates()
    if not (names := [name for name in of_a if name in of_b]):
        raise ConfigError(f"the runs share no metric: A has {brief([*of_a])}, and B {brief([*of_b])}")
    if metric is not None and metric not in names:
        raise ConfigError(f"the runs share no metric {brief(metric)}; choose from {brief(names, 500)}")
    others = {name: _compared(name, of_a[name], of_b[name], report_a.identity) for name in names}
    main = others.pop(metric or names[0])
    return dataclasses.replace(main, others=others, changed_settings=_changed_settings(first, second))


def _evaluation(run: Run) -> Evaluation:
    if not isinstance(run, Evaluation | str | os.PathLike):
        raise ConfigError(f"compare takes evaluations or their folders, not {brief(run)}")
    return run if isinstance(run, Evaluation) else read_evaluation(run)


def _require_same_rows(a: Report, b: Report) -> None:
    if (kind_a := a.settings.get("kind")) != (kind_b := b.settings.get("kind")):
        raise ConfigError(f"the runs are over different rows: A is of the kind {kind_a}, and B {kind_b}")
    if changed := [name for name in a.shared_settings if a.settings.get(name) != b.settings.get(name)]:
        changes = (
            f"{x} is {brief(a.settings.get(x))} in A, and {brief(b.settings.get(x))} in B" for x in changed
        )
        raise ConfigError(f"the runs are over different rows, so they cannot be paired: {'; '.join(changes)}")
    # The questions are in `details` if `rows` only sum them up, and so have fewer of their columns.
    in_rows = shared_columns(a.rows, b.rows, a.identity)
    if len(shared_columns(a.details, b.details, a.identity)) > len(in_rows):
        partners(a.details, b.details, a.identity)
    else:
        partners(a.rows, b.rows, a.identity)


def _compared(metric: str, a: Estimate, b: Estimate, identity: tuple[str, ...]) -> Comparison:
    if not (isinstance(a, Scores) and isinstance(b, Scores)):
        found = unpaired_difference(a, b)
        return Comparison(metric, a.value, b.value, found.difference, found.interval, found.p_value)
    b = b.reordered(partners(a.rows, b.rows, identity))
    found, is_share = paired_difference(a, b), a.is_share and b.is_share
    flipped = _flipped(a, b, identity) if is_share else []
    return Comparison(
        *(metric, a.value, b.value, found.difference, found.interval, found.p_value),
        rows=len(a.rows),
        flipped=flipped,
        changed_outputs=_changed_outputs(a, b),
        _variance=found.variance,
        _is_share=is_share,
        # Equal scores say nothing of how much a row can change, so it may go from right to wrong.
        _is_binary=(a.is_binary and b.is_binary) or (is_share and not flipped),
    )


def _changed_outputs(a: Scores, b: Scores) -> int | None:
    pairs = [(x.get("output"), y.get("output")) for x, y in zip(a.rows, b.rows, strict=True)]
    return None if all(x is None for x, _ in pairs) else sum(x != y for x, y in pairs)


def _flipped(a: Scores, b: Scores, identity: tuple[str, ...]) -> list[Row]:
    columns, flipped = shared_columns(a.rows, b.rows, identity), []
    for row_a, row_b, score_a, score_b in zip(a.rows, b.rows, a.values, b.values, strict=True):
        if score_a != score_b:
            outputs = {"output_a": row_a.get("output"), "output_b": row_b.get("output")}
            flipped.append(describe(row_a, columns) | {"a": float(score_a), "b": float(score_b)} | outputs)
    return flipped


def _changed_settings(a: Evaluation, b: Evaluation) -> dict[str, tuple[Any, Any]]:
    old, new = a.settings | a.versions, b.settings | b.versions
    return {name: (old.get(name), new.get(name)) for name in old | new if old.get(name) != new.get(name)}
