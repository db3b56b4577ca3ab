"""Runs tasks of lm-evaluation-harness."""

import importlib.util
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from hla_jax.errors import ConfigError, HlaError, brief, is_number, require_integer
from hla_jax.evaluation.journal import Journal, Output
from hla_jax.evaluation.results import Evaluation, finished
from hla_jax.llm import LLM


def _require_harness() -> None:
    if not importlib.util.find_spec("lm_eval"):
        raise ConfigError("these tasks need lm-evaluation-harness, which comes with the `eval` extra")


def harness_model(llm: LLM) -> Any:
    """Wraps `llm` as an `lm_eval.api.model.LM`, for your own call of `lm_eval.simple_evaluate`."""
    _require_harness()
    from hla_jax.evaluation.adapter import HarnessModel

    return HarnessModel(llm, Journal(None, llm, {}))


def resolve_tasks(tasks: str | Sequence[str], include_path: Output) -> tuple[Any, list[str]]:
    """Returns the harness's task manager, and the validated task names."""
    _require_harness()
    from lm_eval.tasks import TaskManager

    names = [name.strip() for name in (tasks.split(",") if isinstance(tasks, str) else tasks) if name.strip()]
    if include_path is not None and not Path(include_path).is_dir():
        raise ConfigError(f"include_path {include_path} is not a folder")
    own = None if include_path is None else os.fspath(include_path)
    # The harness takes seconds to list its own tasks.
    for with_defaults in (False, True) if own else (True,):
        manager = TaskManager(include_path=own, include_defaults=with_defaults)
        if names and set(names) <= set(manager.all_tasks):
            return manager, names
    unknown = [name for name in names if name not in manager.all_tasks]
    raise ConfigError(
        f"there is no task {brief(unknown[0] if unknown else tasks)}; `lm-eval ls tasks` lists them"
    )


def harness(
    llm: LLM,
    tasks: str | Sequence[str],
    *,
    shots: int | None = None,
    limit: int | None = None,
    chat: bool = False,
    include_path: Output = None,
    output: Output = None,
) -> Evaluation:
    """Runs tasks of lm-evaluation-harness. Metrics are named `task/metric`.

    shots: the number of few-shot examples. By default, the task's own number.
    limit: the maximum number of questions per task.
    chat: whether prompts go into the model's chat format.
    include_path: a folder with your own tasks' YAML files.
    """
    for name, value, least in ("shots", shots, 0), ("limit", limit, 1):
        require_integer(name, least if value is None else value, least)
    manager, names = resolve_tasks(tasks, include_path)
    import lm_eval

    from hla_jax.evaluation.adapter import HarnessModel

    settings = {"kind": "harness", "tasks": names, "shots": shots, "limit": limit, "chat": bool(chat)}
    with Journal(output, llm, settings | {"context_limit": llm.context_limit}, "lm-eval") as journal:
        options = {"num_fewshot": shots, "limit": limit, "apply_chat_template": bool(chat)}
        try:
            report = lm_eval.simple_evaluate(
                HarnessModel(llm, journal), tasks=names, task_manager=manager, log_samples=False, **options
            )
        except HlaError:
            raise
        except Exception as cause:  # errors of the harness and its data sets share no base class
            reason = f"{type(cause).__name__}: {str(cause)[:500]}"
            raise ConfigError(f"lm-evaluation-harness failed: {reason}") from cause
        rows = [
            {
                "task": task,
                "metric": name.removesuffix(",none"),
                "value": float(value),
                "version": report["versions"].get(task),
            }
            for task, results in report["results"].items()
            for name, value in results.items()
            if "," in name and is_number(value)
        ]
        return finished(journal, {f"{row['task']}/{row['metric']}": row["value"] for row in rows}, rows)
