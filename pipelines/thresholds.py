"""Holds a finished run to the thresholds in its task."""

from typing import Any

from fedbeam.core.errors import InputError
from fedbeam.core.results.record import Record
from fedbeam.core.results.run import Run
from fedbeam.protos.task_pb2 import Task, Threshold


def check_baselines(task: Task) -> None:
    """Finds a baseline that cannot serve before the run starts."""
    for threshold in task.thresholds:
        if threshold.baseline:
            _baseline(threshold)


def record_verdicts(task: Task, run: Run) -> None:
    """Puts the verdicts on a finished run in its run.json."""
    record = Record(run.folder)
    if record["status"] == "finished" and (verdicts := _judge(task, run)) != record["thresholds"]:
        record.save(thresholds=verdicts)


def _judge(task: Task, run: Run) -> list[dict[str, Any]]:
    """A JSON object for each threshold. A metric with no value misses its threshold."""
    if not task.thresholds:
        return []
    metrics = run.metrics
    if any(threshold.metric.startswith("tflite_") for threshold in task.thresholds):
        from fedbeam.pipelines.exporting import device_metrics

        metrics |= device_metrics(run, "float32")
    return [_verdict(threshold, metrics.get(threshold.metric)) for threshold in task.thresholds]


def _baseline(threshold: Threshold) -> float:
    baseline = Run(threshold.baseline)
    judged = {each["metric"]: each["value"] for each in baseline.record["thresholds"]}
    value = (judged | baseline.metrics).get(threshold.metric)
    if not isinstance(value, int | float):
        raise InputError(f"the baseline {threshold.baseline} has no value of {threshold.metric!r}")
    return value


def _verdict(threshold: Threshold, value: Any) -> dict[str, Any]:
    base = _baseline(threshold) if threshold.baseline else 0.0
    low = base + threshold.min if threshold.HasField("min") else None
    high = base + threshold.max if threshold.HasField("max") else None
    met = (
        isinstance(value, int | float)
        and (low is None or value >= low)
        and (high is None or value <= high)
    )
    verdict = {"metric": threshold.metric, "value": value, "min": low, "max": high, "met": met}
    return verdict | ({"baseline": base} if threshold.baseline else {})


def describe(verdict: dict[str, Any]) -> str:
    value = verdict["value"]
    words = {"min": "at least", "max": "at most"}
    bounds = [f"{words[end]} {verdict[end]:.6g}" for end in words if verdict[end] is not None]
    found = f"is {value:.6g}" if isinstance(value, int | float) else "has no finite value"
    return f"{verdict['metric']} {found}, and must be {' and '.join(bounds)}"
