"""Early stopping on a column of `rounds/`."""

import dataclasses
import math
import re
from typing import Any

from fedbeam.core.contracts.round_state import Progress
from fedbeam.protos.task_pb2 import Task

_COSTS = re.compile(
    r"loss|error|entropy|divergence|hinge|huber|cosh|poisson|perplexity|false_|fail"
    r"|(mse|mae|mape|msle)(_|$)"
)


def watched_metric(task: Task) -> str:
    default = "eval_loss" if task.HasField("evaluation") else "loss"
    return task.training.early_stopping.metric or default


def lower_is_better(metric: str) -> bool:
    return bool(_COSTS.search(metric))


def watch(task: Task, progress: Progress, row: dict[str, Any]) -> Progress:
    """Takes note of a round's row. A round without the metric changes nothing."""
    if not task.training.HasField("early_stopping"):
        return progress
    config, metric = task.training.early_stopping, watched_metric(task)
    value = row.get(metric)
    if value is None or not math.isfinite(value):
        return progress
    mode = config.mode or ("min" if lower_is_better(metric) else "max")
    sign = 1 if mode == "max" else -1
    if progress.best is None or sign * (value - progress.best) > config.min_delta:
        return dataclasses.replace(progress, best=float(value), stale=0)
    stale = progress.stale + 1
    reason = f"{metric} has not improved on {progress.best:.4g} in {stale} values"
    return dataclasses.replace(
        progress, stale=stale, stopped=reason if stale >= config.patience else ""
    )
