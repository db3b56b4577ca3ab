"""Runs tasks of lm-evaluation-harness."""

import contextlib
import importlib.util
import logging
import os
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from hla_jax.errors import ConfigError, HlaError, brief, require_integer
from hla_jax.evaluation.journal import Journal, Output
from hla_jax.evaluation.reasoning import thinking_setting
from hla_jax.evaluation.results import Evaluation, finished
from hla_jax.llm import LLM
from hla_jax.prompts.tokenizer import Thinking

MODEL_NAME = "hla"


def _require_harness() -> None:
    if not importlib.util.find_spec("lm_eval"):
        raise ConfigError("these tasks need lm-evaluation-harness, which comes with the `eval` extra")


def harness_model(llm: LLM, *, max_length: int | None = None, thinking: Thinking = False) -> Any:
    """Wraps `llm` as an `lm_eval.api.model.LM`, for your own call of `lm_eval.simple_evaluate`.

    max_length: the most tokens in a context and its reply. By default, `llm.context_limit`.
    thinking: True or an effort lets the model reason before it answers in a chat.
    """
    _require_harness()
    from hla_jax.evaluation.lm_harness.model import HarnessModel

    return HarnessModel(llm, max_length=max_length, thinking=thinking)


def register_harness_model() -> None:
    """Registers the model `hla`, as in `lm_eval.simple_evaluate("hla", "pretrained=demo", tasks)`."""
    _require_harness()
    import lm_eval.models  # noqa: F401  # the harness adds its own models only to an empty registry
    from lm_eval.api.registry import model_registry

    from hla_jax.evaluation.lm_harness.model import HarnessModel

    model_registry.register(MODEL_NAME, target=HarnessModel)


def resolve_tasks(tasks: str | Sequence[str], include_path: Output) -> tuple[Any, list[str]]:
    """Returns the harness's task manager, and the validated task names."""
    _require_harness()
    from hla_jax.evaluation.lm_harness.details import RecordingTaskManager

    names = [name.strip() for name in (tasks.split(",") if isinstance(tasks, str) else tasks) if name.strip()]
    if include_path is not None and not Path(include_path).is_dir():
        raise ConfigError(f"include_path {include_path} is not a folder")
    own = None if include_path is None else os.fspath(include_path)
    # The harness takes seconds to list its own tasks.
    for with_defaults in (False, True) if own else (True,):
        manager = RecordingTaskManager(include_path=own, include_defaults=with_defaults)
        if names and set(names) <= set(manager.all_tasks):
            return manager, names
    unknown = [name for name in names if name not in manager.all_tasks]
    raise ConfigError(
        f"there is no task {brief(unknown[0] if unknown else tasks)}; `hla lm-eval ls tasks` lists them"
    )


def harness(
    llm: LLM,
    tasks: str | Sequence[str],
    *,
    shots: int | None = None,
    limit: int | None = None,
    chat: bool = False,
    thinking: Thinking = False,
    seed: int = 0,
    include_path: Output = None,
    output: Output = None,
) -> Evaluation:
    """Runs tasks of lm-evaluation-harness. Metrics are named `task/metric`.

    shots: the number of few-shot examples. By default, the task's own number.
    limit: the maximum number of questions per task.
    chat: whether prompts go into the model's chat format.
    thinking: with `chat`, True or an effort lets the model reason before a generated answer.
    seed: for tasks that sample. The few-shot examples stay the same.
    include_path: a folder with your own tasks' YAML files.
    """
    require_harness_options(shots, limit, chat, thinking, seed)
    thinking = thinking_setting(thinking)
    manager, names = resolve_tasks(tasks, include_path)
    from lm_eval import simple_evaluate

    from hla_jax.evaluation.lm_harness.details import tabulate
    from hla_jax.evaluation.lm_harness.model import HarnessModel

    settings = {"kind": "harness", "tasks": names, "shots": shots, "limit": limit, "chat": bool(chat)}
    # The defaults are left out, so that folders from before these options go on.
    settings |= {name: value for name, value in (("thinking", thinking), ("seed", seed)) if value}
    with Journal(output, llm, settings | {"context_limit": llm.context_limit}, "lm-eval") as journal:
        model = HarnessModel(llm, journal, thinking=thinking, question_of=manager.question_of)
        with harness_errors(), contextlib.redirect_stdout(sys.stderr):  # it prints while it bootstraps
            results = simple_evaluate(
                model,
                tasks=names,
                task_manager=manager,
                num_fewshot=shots,
                limit=limit,
                apply_chat_template=bool(chat),
                random_seed=int(seed or 0),
                log_samples=True,
            )
        rows, details = tabulate(results, manager, model.run.counts)
        metrics = {f"{row['task']}/{row['metric']}": row["value"] for row in rows}
        return finished(journal, metrics, rows, details)


def require_harness_options(
    shots: Any = None, limit: Any = None, chat: bool = False, thinking: Any = False, seed: Any = 0
) -> None:
    """Checks the options of `harness` that need no model and no task."""
    for name, value, least in ("shots", shots, 0), ("limit", limit, 1), ("seed", seed, 0):
        if value is not None:
            require_integer(name, value, least)
    if thinking_setting(thinking) and not chat:
        raise ConfigError("--thinking needs --chat (chat=True)")


@contextlib.contextmanager
def harness_errors() -> Iterator[None]:
    """Turns what the harness raises into a `ConfigError`. LMEVAL_LOG_LEVEL=DEBUG shows the traceback."""
    try:
        yield
    except HlaError:
        raise
    except Exception as cause:  # errors of the harness and its data sets share no base class
        logging.getLogger("lm_eval").debug("The harness failed.", exc_info=True)
        reason = f"{type(cause).__name__}: {str(cause)[:500]}"
        raise ConfigError(f"lm-evaluation-harness failed: {reason}") from cause
