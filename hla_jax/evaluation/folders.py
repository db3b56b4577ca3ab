"""Reads a finished evaluation back from its folder."""

import os
from pathlib import Path

from hla_jax.errors import CheckpointError, brief
from hla_jax.evaluation.journal import FORMAT, RESULTS, SETTINGS
from hla_jax.evaluation.reports import REPORTS
from hla_jax.evaluation.results import SUMMARY, Evaluation, report_of
from hla_jax.files import expanded, parse_object

_FIELDS = {"metrics": dict, "rows": list, "settings": dict, "versions": dict, "resumed": int}
_ADVICE = "name an evaluation's --output folder"


def read_evaluation(path: str | os.PathLike[str]) -> Evaluation:
    """Reads an `output` folder, or a file with what `hla eval --json` printed."""
    file = _summary_file(expanded(path))
    try:
        saved = parse_object(file.read_bytes(), file)  # not `read_json`: a summary may pass its limit of size
    except OSError as cause:
        raise CheckpointError(f"cannot read {file}: {cause.strerror}") from None
    has_fields = all(isinstance(saved.get(name), kind) for name, kind in _FIELDS.items())
    if saved.get("format") != FORMAT or not has_fields:
        raise CheckpointError(f"{file} is not an evaluation's summary in format {FORMAT}; {_ADVICE}")
    if (kind := str(saved["settings"].get("kind"))) not in REPORTS:
        raise CheckpointError(f"{file} is of the kind {brief(kind)}, which this hla-jax does not know")
    evaluation = Evaluation(**{name: saved[name] for name in _FIELDS}, details=saved.get("details", []))
    try:
        _require_scores(evaluation)
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError) as cause:
        raise CheckpointError(f"{file} is damaged ({cause!r}); its command writes it again") from None
    return evaluation


def _summary_file(given: Path) -> Path:
    if given.name in (SETTINGS, RESULTS, "results.csv") and (given.parent / SETTINGS).exists():
        given = given.parent
    if (file := given / SUMMARY if given.is_dir() else given).exists():
        return file
    if (given / SETTINGS).exists():
        raise CheckpointError(
            f"the run in {given} has not finished; its command goes on from where it stopped"
        )
    advice = f"name {given / 'a'} or {given / 'b'}" if (given / "b" / SETTINGS).exists() else _ADVICE
    raise CheckpointError(f"there is no {file}; {advice}")


def _require_scores(evaluation: Evaluation) -> None:
    """Reads all that a comparison will, so that damage is blamed on its file."""
    rows = evaluation.rows + evaluation.details
    if not evaluation.rows or not all(isinstance(row, dict) for row in rows):
        raise ValueError("rows are missing")
    for name, estimate in report_of(evaluation).estimates().items():
        if not all(isinstance(each, int | float) for each in (estimate.value, *estimate.interval)):
            raise ValueError(f"{name} has no value")
