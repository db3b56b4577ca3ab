"""A report for each kind of evaluation. Intervals, comparisons and tables know a kind only through it."""

from hla_jax.evaluation.reports.answers import AnswersReport
from hla_jax.evaluation.reports.harness import HarnessReport
from hla_jax.evaluation.reports.needle import NeedleReport
from hla_jax.evaluation.reports.perplexity import PerplexityReport
from hla_jax.evaluation.reports.report import Report
from hla_jax.evaluation.reports.ruler import RulerReport
from hla_jax.evaluation.reports.sparsity import SparsityReport

REPORTS: dict[str, type[Report]] = {
    "answers": AnswersReport,
    "harness": HarnessReport,
    "needle": NeedleReport,
    "perplexity": PerplexityReport,
    "ruler": RulerReport,
    "sparsity": SparsityReport,
}
