"""Scores a model. With an `output` folder, results are saved as they come and a stopped run resumes."""

from hla_jax.evaluation.answers import answers
from hla_jax.evaluation.comparing import compare
from hla_jax.evaluation.comparison import Comparison
from hla_jax.evaluation.differences import rows_needed
from hla_jax.evaluation.needles import needle
from hla_jax.evaluation.results import Evaluation
from hla_jax.evaluation.ruler import ruler
from hla_jax.evaluation.sparsity import sparsity
from hla_jax.evaluation.tasks import harness, harness_model, register_harness_model
from hla_jax.evaluation.texts import perplexity

__all__ = [
    "Comparison",
    "Evaluation",
    "answers",
    "compare",
    "harness",
    "harness_model",
    "needle",
    "perplexity",
    "register_harness_model",
    "rows_needed",
    "ruler",
    "sparsity",
]
