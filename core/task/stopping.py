"""Early stopping on a column of `rounds/`."""

import dataclasses
import math
import re
from typing import Any

from fedbeam.core.contracts.resolved_task import ResolvedTask, TaskKind
from fedbeam.core.contracts.round_state import Progress

_COSTS = re.compile(
    r"loss|error|entropy|divergence|hinge|huber|cosh|poisson|perplexity|false_|fail"
    r"|(mse|mae|mape|msle)(_|$)"
)


def lower_is_better(metric: str) -> bool:
    return bool(_COSTS.search(metric))


def watch(task: ResolvedTask, progress: Progress, row: dict[str, Any]) -> Progress:
    """Takes note of a round's row. A round without the metric changes nothing."""
    value = row.get(task.stopping_metric)
    if value is None or not math.isfinite(value):
        return progress
    config, metric = task.settings.training.early_stopping, task.stopping_metric
    # With an evaluation, only a model that it has scored is delivered: thresholds judge the scores.
    is_scored = not task.evaluates or "eval_example_count" in row
    has_model = task.kind in (TaskKind.KERAS, TaskKind.PLAN)
    if has_model and is_scored and is_better(task, value, progress.best_round_value):
        progress = dataclasses.replace(
            progress, best_round=row["round"], best_round_value=float(value)
        )
    if is_better(task, value, progress.best, config.min_delta):
        return dataclasses.replace(progress, best=float(value), stale=0)
    stale = progress.stale + 1
    reason = f"{metric} has not improved on {progress.best:.4g} in {stale} values"
    return dataclasses.replace(
        progress, stale=stale, stopped=reason if stale >= config.patience else ""
    )


def is_better(task: ResolvedTask, value: float, best: float | None, margin: float = 0.0) -> bool:
    """Whether a value of the watched metric beats `best` by more than the margin."""
    if best is None:
        return True
    mode = task.settings.training.early_stopping.mode
    is_cost = mode == "min" if mode else lower_is_better(task.stopping_metric)
    return (best - value if is_cost else value - best) > margin
