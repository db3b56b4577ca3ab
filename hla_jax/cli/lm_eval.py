"""`hla lm-eval`: lm-evaluation-harness's own command, with our model registered."""

import sys
from typing import Annotated

import typer

from hla_jax.evaluation.tasks import MODEL_NAME, harness_errors, register_harness_model


def lm_eval(arguments: Annotated[list[str] | None, typer.Argument()] = None) -> None:
    """Run lm-evaluation-harness's own command line, in which the default model is hla."""
    register_harness_model()
    from lm_eval._cli import HarnessCLI
    from lm_eval.config.evaluate_config import EvaluatorConfig
    from lm_eval.utils import setup_logging

    setup_logging()
    command, own_arguments = HarnessCLI(), sys.argv
    sys.argv = ["lm-eval", *(arguments or ())]  # the harness reads no other place
    try:
        parsed = command.parse_args()
    finally:
        sys.argv = own_arguments
    with harness_errors():
        if parsed.command == "run" and not parsed.model:
            config = EvaluatorConfig.load_yaml_config(parsed.config) if parsed.config else {}
            parsed.model = config.get("model", MODEL_NAME)
        command.execute(parsed)
