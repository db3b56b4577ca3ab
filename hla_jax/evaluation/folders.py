"""Reads a finished evaluation back from its folder."""

import os

from hla_jax.errors import CheckpointError, brief
from hla_jax.evaluation.journal import FORMAT, SETTINGS
from hla_jax.evaluation.reports import REPORTS
from hla_jax.evaluation.results import SUMMARY, Evaluation, report_of
from hla_jax.files import expanded, parse_object

_FIELDS = {"metrics": dict, "rows": list, "settings": dict, "versions": dict, "resumed": int}


def read_evaluation(path: str | os.PathLike[str]) -> Evaluation:
    """Reads an `output` folder, or a file with what `hla eval --json` printed."""
    file = given / SUMMARY if (given := expanded(path)).is_dir() else given
    if not file.exists() and (given / SETTINGS).exists():
        raise CheckpointError(
            f"the run in {given} has not finished; its command goes on from where it stopped"
        )
    if not file.exists():
        is_pair = (given / "a" / SETTINGS).exists()
        advice = f"name {given / 'a'} or {given / 'b'}" if is_pair else "name an evaluation's --output folder"
        raise CheckpointError(f"there is no {file}; {advice}")
    try:
        saved = parse_object(file.read_bytes(), file)  # not `read_json`: a summary may pass its limit of size
    except OSError as cause:
        raise CheckpointError(f"cannot read {file}: {cause.strerror}") from None
    if saved.get("format") != FORMAT or not all(
        isinstance(saved.get(k), kind) for k, kind in _FIELDS.items()
    ):
        raise CheckpointError(f"{file} is not an evaluation's summary in format {FORMAT}; name its folder")
    if (kind := str(saved["settings"].get("kind"))) not in REPORTS:
        raise CheckpointError(f"{file} is of the kind {brief(kind)}, which this hla-jax does not know")
    evaluation = Evaluation(**{name: saved[name] for name in _FIELDS}, details=saved.get("details", []))
    if not evaluation.rows:
        raise CheckpointError(f"{file} is damaged, since it has no rows; its command writes it again")
    try:
        _ = [estimate.interval for estimate in report_of(evaluation).estimates().values()]
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError) as cause:
        raise CheckpointError(f"{file} is damaged ({cause!r}); its command writes it again") from None
    return evaluation
