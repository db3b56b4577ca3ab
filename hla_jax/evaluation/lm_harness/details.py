"""Makes rows from the harness's results: one for each metric, and one for each document."""

import collections
import math
import numbers
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from lm_eval.api import metrics as harness_metrics
from lm_eval.api.instance import Instance
from lm_eval.tasks import TaskManager

from hla_jax.errors import is_number
from hla_jax.evaluation.journal import Row
from hla_jax.evaluation.reports.harness import PSEUDO_VALUE

_OF_LOSSES = "perplexity", "weighted_perplexity", "bits_per_byte"
_AGGREGATIONS = "mean", "median", *_OF_LOSSES
_JACKKNIFE_BLOCKS, _JACKKNIFE_SECONDS, _SHOWN_OF_TEXT = 100, 120, 200


class RecordingTaskManager(TaskManager):
    """Keeps the tasks and groups that the harness loads, since its results do not have them."""

    def load(self, task_list: Any) -> Any:
        loaded = super().load(task_list)
        self.loaded_tasks, self.loaded_groups = loaded["tasks"], loaded["groups"]
        return loaded

    def question_of(self, request: Instance) -> str:
        """Returns a document's question without few-shot examples. Of a text to score, it is the start."""
        task = self.loaded_tasks[request.task_name]
        if request.request_type == "loglikelihood_rolling":
            return str(request.args[0][:_SHOWN_OF_TEXT])
        if getattr(task, "multiple_input", False):  # the choices are contexts, as in Winogrande
            return "\n".join(task.doc_to_choice(request.doc))
        return str(task.doc_to_text(request.doc))


def tabulate(
    results: Mapping[str, Any], manager: RecordingTaskManager, counts: Mapping[tuple[str, int, str], int]
) -> tuple[list[Row], list[Row]]:
    """Returns `rows` and `details`. `counts` is `Run.counts`."""
    tasks, groups = manager.loaded_tasks, manager.loaded_groups
    documents = {name: _documents(manager, name, counts) for name in tasks}
    grouped = {task.task_name for group in groups.values() for task in group.get_all_tasks()}
    rows = []
    for name, values in results["results"].items():
        scores = _scores_by_metric(results["samples"].get(name, ()))
        for key, value in values.items():
            if "," not in key or not is_number(value):
                continue
            metric, version = key.removesuffix(",none"), results["versions"].get(name)
            row = {"task": name, "metric": metric, "value": float(value), "version": version}
            if key in scores:
                function = tasks[name].aggregation().get(key.rpartition(",")[0], harness_metrics.mean)
                row["aggregation"] = _add_scores(documents[name], row, scores[key], function)
                # A group averages its tasks' values, so it needs even a perplexity as a mean.
                if row["aggregation"] == "corpus" or (name in grouped and row["aggregation"] in _OF_LOSSES):
                    _add_pseudo_values(documents[name], row, scores[key], function)
            elif name in groups and (weights := _weights(groups[name], key, results["results"])):
                row["weights"] = weights
            rows.append(row)
    return rows, [document for own in documents.values() for document in own.values()]


def _documents(
    manager: RecordingTaskManager, name: str, counts: Mapping[tuple[str, int, str], int]
) -> dict[int, Row]:
    task = manager.loaded_tasks[name]
    requests: dict[int, list[Instance]] = collections.defaultdict(list)
    for request in task.instances:
        requests[request.doc_id].append(request)
    documents = {}
    for doc_id, own in requests.items():
        labels = {"task": name, "doc_id": doc_id, "question": manager.question_of(own[0])}
        losses = {kind: count for kind in ("cut", "truncated") if (count := counts.get((name, doc_id, kind)))}
        documents[doc_id] = labels | _target_and_output(task, own) | losses
    return documents


def _target_and_output(task: Any, requests: Sequence[Instance]) -> Row:
    """The output is the reply, or the likeliest choice, or a log-likelihood."""
    first = requests[0]
    if first.request_type == "loglikelihood_rolling":
        return {"target": None, "output": first.resps[0]}
    choices_are_contexts = getattr(task, "multiple_input", False)  # then the "text" says which is right
    target = _plain(task.doc_to_text(first.doc) if choices_are_contexts else task.doc_to_target(first.doc))
    choices = _plain(task.doc_to_choice(first.doc)) if task.get_config("doc_to_choice") else []
    target = choices[target] if isinstance(target, int) and 0 <= target < len(choices) else target
    if first.request_type == "generate_until":
        filtered = {f"output,{name}": _plain(each) for name, each in first.filtered_resps.items()}
        filtered.pop("output,none", None)
        output = first.resps[0] if len(first.resps) == 1 else first.resps
        return {"target": target, "output": output} | filtered
    totals = [each.resps[0][0] for each in requests if each.request_type == "loglikelihood"]
    if not 1 < len(choices) <= len(totals):
        return {"target": target, "output": totals[0] if len(totals) == 1 else totals}
    totals = totals[: len(choices)]  # any others have no context, and are for mutual information
    return {"target": target, "output": choices[int(np.argmax(totals))], "log_likelihoods": totals}


def _scores_by_metric(samples: Sequence[Row]) -> dict[str, dict[int, Any]]:
    scores = collections.defaultdict[str, dict[int, Any]](dict)
    for sample in samples:
        for metric in sample["metrics"]:
            scores[f"{metric},{sample['filter']}"][sample["doc_id"]] = sample[metric]
    return dict(scores)


def _add_scores(documents: dict[int, Row], row: Row, scores: dict[int, Any], function: Any) -> str:
    """Writes one metric's scores into their documents, and returns the name of how they are aggregated."""
    aggregation = next(
        (name for name in _AGGREGATIONS if function is getattr(harness_metrics, name)), "corpus"
    )
    if all(isinstance(score, numbers.Real | np.bool_) for score in scores.values()):
        known = {doc_id: float(score) for doc_id, score in scores.items() if not math.isnan(score)}
        if aggregation == "corpus" and math.isclose(np.mean(list(known.values())), row["value"]):
            aggregation, scores = "mean", known  # such as nanmean, or a task's own function
    for doc_id, score in scores.items():
        documents[doc_id][row["metric"]] = _plain(score)
    return aggregation


def _add_pseudo_values(documents: dict[int, Row], row: Row, scores: dict[int, Any], function: Any) -> None:
    pseudo_values = _jackknife(function, list(scores.values()), row["value"])
    for doc_id, pseudo_value in zip(scores, pseudo_values, strict=False):
        documents[doc_id][PSEUDO_VALUE.format(row["metric"])] = pseudo_value


def _jackknife(function: Callable[[list[Any]], float], scores: list[Any], value: float) -> list[float]:
    """Returns pseudo-values with the mean `value`: number i for the block of scores i, i + blocks, ...

    There are none if the function is too slow, or fails on a part of the scores.
    """
    blocks = min(len(scores), _JACKKNIFE_BLOCKS)
    if blocks < 2:
        return []
    without: list[float] = []  # the metric with each block left out
    for block in range(blocks):
        start = time.monotonic()
        others = [score for nth, score in enumerate(scores) if nth % blocks != block]
        try:
            without.append(float(function(others)))
        except Exception:  # a task's own function may raise anything
            return []
        # The first call may have had imports to do.
        if block == 1 and (time.monotonic() - start) * blocks > _JACKKNIFE_SECONDS:
            return []
    if not np.isfinite(without).all():
        return []
    return [float(each) for each in value + (blocks - 1) * (np.mean(without) - np.array(without))]


def _weights(group: Any, key: str, results: Mapping[str, Row]) -> dict[str, int]:
    """Returns each task's weight in a group's metric. A standard error has none."""
    metric, _, filter_name = key.rpartition(",")
    for config in reversed(group.aggregate_metric_list or ()):
        if config.metric == metric and filter_name in (config.filter_list or [filter_name]):
            return {name: size if config.weight_by_size else 1 for name, size in _sizes(group, key, results)}
    return {}


def _sizes(group: Any, key: str, results: Mapping[str, Row]) -> Iterator[tuple[str, int]]:
    for task in group.get_all_tasks():
        if key in (own := results.get(task.task_name, {})):
            yield task.task_name, own["sample_len"]


def _plain(value: Any) -> Any:
    """Returns what JSON can hold."""
    if isinstance(value, np.generic | np.ndarray):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {str(key): _plain(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    return value if isinstance(value, str | int | float | None) else str(value)
