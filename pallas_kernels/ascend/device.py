"""Whether the tile kernels can run on an Ascend card."""

import functools
import logging
from typing import Any

from pallas_kernels.ascend import handler, known_answers, lowering, plugin, tools
from pallas_kernels.trials import outside_jit

_log = logging.getLogger("pallas_kernels")


@functools.cache
def problem() -> str:
    """Why they cannot; empty if they can. On `npu`, it also gives `pallas_call` its lowering rule."""
    return _missing() or _known_answer_problem()


def facts() -> dict[str, Any]:
    """The set-up, as plain values. On a card this runs the known-answer test, if nothing has yet."""
    library = plugin.path()
    return {
        "plugin": str(library) if library else None,
        "active": not plugin.absence(),
        "chip": plugin.chip() or None,
        "hivmc": tools.find(tools.linker(plugin.chip())),
        "acl": handler.problem() or "ok",
        "known_answer": "not run" if _missing() else "failed" if problem() else "passed",
        "problem": problem() or None,
    }


def _missing() -> str:
    if reason := plugin.absence():
        return reason
    lowering.register()
    return plugin.environment_problem() or tools.problem() or lowering.linker_problem() or handler.problem()


def _known_answer_problem() -> str:
    return outside_jit(_try_the_card)


def _try_the_card() -> str:
    # Kernels come first: a plugin without them is then never given an operation that might abort it.
    if reason := known_answers.kernel_problem() or known_answers.operations_problem():
        return reason
    plugin.allow_donation(True)
    if reason := known_answers.donation_problem():
        plugin.allow_donation(False)
        _log.warning("hla-jax copies its cache at every step, since %s.", reason)
    return ""
