"""Reads a run of lm-evaluation-harness."""

from hla_jax.evaluation.estimates import Estimate, Summary
from hla_jax.evaluation.reports.report import Report


class HarnessReport(Report):
    identity = "task", "doc_id"

    def estimates(self) -> dict[str, Estimate]:
        errors = {name: self.metrics.get(f"{name}_stderr") for name in self.metrics if "_stderr" not in name}
        return {
            name: Summary(self.metrics[name])
            if error is None
            else Summary.of_standard_error(self.metrics[name], error)
            for name, error in errors.items()
        }
