"""A sweep's metric against epsilon: the chart from which a cohort and a budget are chosen."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fedbeam.core.report import charts
from fedbeam.core.report.charts import Line
from fedbeam.core.report.elements import Chart
from fedbeam.core.results.summary import counted

NOISE_KEYS = ("privacy.target_epsilon", "privacy.noise_multiplier", "privacy.max_epsilon")
"""A line runs along these keys. Every other key, such as the cohort, tells lines apart."""

_Row = dict[str, Any]
"""A row of `comparison/`."""


def epsilon_name(row: _Row) -> str:
    """The epsilon that a setting is judged by: the deployment's, where it has one."""
    return "epsilon" if row.get("deployment_epsilon_mean") is None else "deployment_epsilon"


def by_epsilon(
    rows: Sequence[_Row], keys: list[str], metric: str, label: Callable[[_Row, list[str]], str]
) -> list[Chart]:
    """The chart, unless epsilon does not vary. `label` words a row's values of some keys."""
    rows = [row for row in rows if row[f"{metric}_mean"] is not None]
    private = [row for row in rows if np.isfinite(_epsilon(row))]
    epsilons = np.unique([_epsilon(row) for row in private])
    if len(epsilons) < 2:
        return []
    others = [key for key in keys if key not in NOISE_KEYS]
    groups: dict[str, list[_Row]] = {}
    for row in sorted(rows, key=lambda row: [(row[key] is None, row[key]) for key in others]):
        groups.setdefault(label(row, others), []).append(row)
    series = [
        line
        for color, (name, group) in zip(charts.COLORS, groups.items(), strict=False)
        for line in _lines(name, group, metric, color, epsilons[[0, -1]])
    ]
    names = {epsilon_name(row) for row in private}
    axis = "epsilon" if "epsilon" in names else "deployment_epsilon"
    caption = "Bars are standard deviations over seeds. " * any(
        row.get(f"{metric}_std") for row in private
    )
    if len(names) > 1:
        caption += "Epsilon is the deployment's where a setting has one. "
    if (hidden := len(groups) - len(charts.COLORS)) > 0:
        caption += f"{counted(hidden, 'further line')} not drawn."
    wide = charts.spans_decades(epsilons, 10)
    return [charts.lines(f"{metric} by {axis}", series, axis, caption, log_x=wide)]


def _epsilon(row: _Row) -> float:
    epsilon = row.get(f"{epsilon_name(row)}_mean")
    return np.inf if epsilon is None else epsilon


def _lines(name: str, rows: list[_Row], metric: str, color: str, ends: np.ndarray) -> list[Line]:
    """The private settings as a curve, and a setting without noise as a level between `ends`."""
    points = [[_epsilon(r), r[f"{metric}_mean"], r.get(f"{metric}_std") or 0] for r in rows]
    x, y, spread = np.array(sorted(points), float).T
    found = []
    if np.isfinite(x[0]):
        found.append(Line(name, x, y, color, low=y - spread, high=y + spread))
    if np.isinf(x[-1]):
        level = np.full(2, y[-1])
        found.append(Line(f"{name}, no noise".removeprefix(", "), ends, level, color, dotted=True))
    return found
