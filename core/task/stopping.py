"""Early stopping on a column of `rounds/`."""

import dataclasses
import math
import re
from typing import Any

from fedbeam.core.contracts.resolved_task import ResolvedTask
from fedbeam.core.contracts.round_state import Progress

_COSTS = re.compile(
    r"loss|error|entropy|divergence|hinge|huber|cosh|poisson|perplexity|false_|fail"
    r"|(mse|mae|mape|msle)(_|$)"
)


def lower_is_better(metric: str) -> bool:
    return bool(_COSTS.search(metric))


def watch(task: ResolvedTask, progress: Progress, row: dict[str, Any]) -> Progress:
    """Takes note of a round's row. A round without the metric changes nothing."""
    if not task.stopping_metric:
        return progress
    config, metric = task.settings.training.early_stopping, task.stopping_metric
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
