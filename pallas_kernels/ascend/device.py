"""Whether the tile kernels can run on an Ascend card."""

import functools
import logging
from typing import Any

from pallas_kernels.ascend import handler, known_answers, lowering, plugin, tools
from pallas_kernels.trials import outside_jit

_log = logging.getLogger("pallas_kernels")


@functools.cache
def problem() -> str:
    """Why the kernels cannot run, or empty. On `npu`, this also registers `pallas_call`'s lowering rule."""
    return _setup_problem() or outside_jit(_known_answer_problem)


def metadata() -> dict[str, Any]:
    """Describes the Ascend setup in plain values. On a card, the known-answer test runs if it has not yet."""
    library = plugin.path()
    return {
        "plugin": str(library) if library else None,
        "active": not plugin.inactive_reason(),
        "chip": plugin.chip() or None,
        "hivmc": tools.find(tools.linker(plugin.chip())),
        "acl": handler.problem() or "ok",
        "known_answer": "not run" if _setup_problem() else "failed" if problem() else "passed",
        "problem": problem() or None,
    }


def _setup_problem() -> str:
    if reason := plugin.inactive_reason():
        return reason
    lowering.register()
    return plugin.environment_problem() or tools.problem() or lowering.linker_problem() or handler.problem()


def _known_answer_problem() -> str:
    # Kernels come first: a plugin without them is then never given an operation that might abort it.
    if reason := known_answers.kernel_problem() or known_answers.operations_problem():
        return reason
    plugin.allow_donation(True)
    if reason := known_answers.donation_problem():
        plugin.allow_donation(False)
        _log.warning("hla-jax copies its cache at every step, since %s.", reason)
    return ""
