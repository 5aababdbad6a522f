"""A sweep's table: a row for each setting, with the mean and spread over its seeds."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from fedbeam.core import files
from fedbeam.core.contracts import tables
from fedbeam.core.results import summary
from fedbeam.core.results.run import Run
from fedbeam.core.task.sweeps import Trial, as_text

_RESULT_ROWS = "result_rows"


def compare(trials: Sequence[Trial], runs: Sequence[Run]) -> pa.Table:
    """Compares the settings by their trials' last metrics. Unfinished trials are only counted."""
    groups: dict[str, list[summary.RunSummary]] = {}
    settings = {trial.label: trial.setting for trial in trials}
    for trial, run in zip(trials, runs, strict=True):
        summarized = summary.summarize(run)
        result = run.result
        if result.num_columns:
            summarized["metrics"][_RESULT_ROWS] = result.num_rows
        groups.setdefault(trial.label, []).append(summarized)
    columns: dict[str, Any] = {"setting": list(settings)}
    for key in dict.fromkeys(key for setting in settings.values() for key in setting):
        columns[key] = _setting_column([setting.get(key) for setting in settings.values()])
    figures = tables.rounds_table(list(map(_setting_statistics, groups.values())))
    return pa.table(columns | {name: figures[name] for name in figures.column_names})


def _setting_column(values: list[Any]) -> list[Any]:
    """Returns the values as they are if all are numbers or all are booleans, and else as text."""
    kinds = {float if type(value) is int else type(value) for value in values if value is not None}
    if kinds in ({float}, {bool}):
        return values
    return [None if value is None else as_text(value) for value in values]


def _setting_statistics(summaries: list[summary.RunSummary]) -> dict[str, Any]:
    finished = [trial for trial in summaries if trial["status"] == "finished"]
    failures = [trial["message"] for trial in summaries if trial["status"] != "finished"]
    row: dict[str, Any] = {
        "trials": len(summaries),
        "failed": len(failures),
        "failure": failures[0] if failures else "",
        "thresholds_met": sum(
            all(verdict["met"] for verdict in trial["thresholds"]) for trial in finished
        ),
    }
    scores = [
        {**trial["metrics"], "rounds": trial["round"], "seconds": trial["seconds"]}
        for trial in finished
    ]
    for name in dict.fromkeys(name for trial in scores for name in trial):
        values = [trial[name] for trial in scores if isinstance(trial.get(name), int | float)]
        if values:
            with np.errstate(all="ignore"):  # An epsilon may be infinite.
                row[f"{name}_mean"] = np.mean(values)
                row[f"{name}_std"] = np.std(values, ddof=1) if len(values) > 1 else None
    return row


@dataclasses.dataclass(frozen=True)
class SweepResult:
    """What a sweep returns. Printed, it is a table of the settings.

    Attributes:
        folder: The sweep's folder.
        comparison: A row for each setting, with each metric's mean and standard deviation.
        runs: The run of each trial.
    """

    folder: str
    comparison: pa.Table
    runs: list[Run]

    def __str__(self) -> str:
        means = [name for name in self.comparison.column_names if name.endswith("_mean")]
        names = [name.removesuffix("_mean") for name in means]
        shown = summary.without_repeats(
            [name for name in names if summary.is_headline(name) or name == _RESULT_ROWS]
        )
        lines = [["setting", *shown, "failed"]]
        for row in self.comparison.to_pylist():
            scores = [_score(row[f"{name}_mean"], row[f"{name}_std"]) for name in shown]
            lines.append(
                [row["setting"] or "(as it is)", *scores, f"{row['failed']}/{row['trials']}"]
            )
        where = files.join(self.folder, "comparison")
        return "\n".join([*summary.aligned(lines), f"Results: {where}"])

    def _repr_html_(self) -> str:
        from fedbeam.core.report.notebook import html

        return html(self.folder)


def _score(mean: float | None, spread: float | None) -> str:
    if mean is None:
        return "-"
    return f"{mean:.4g}" if spread is None else f"{mean:.4g} +/- {spread:.2g}"
