"""Reads a comparison of approximations with exact selection."""

from collections.abc import Iterator

from hla_jax.display import Block, Table
from hla_jax.evaluation.estimates import Estimate, Summary
from hla_jax.evaluation.reports.report import Report


class SparsityReport(Report):
    def estimates(self) -> dict[str, Estimate]:
        return {"exact accuracy": Summary.of_share(self.metrics["exact accuracy"], self.settings["trials"])}

    def blocks(self) -> Iterator[Block]:
        forms = "{setting}", "{recall:.1%}", "{accuracy:.0%}", "{prefill:,.0f}", "{decode:,.0f}"
        lines = [tuple(form.format_map(row) for form in forms) for row in self.rows]
        yield Table(("Setting", "Recall", "Keys found", "Prefill, tokens/s", "Decode, tokens/s"), lines)
