"""A sweep's folder: the comparison of its settings, and the curves of its trials."""

import json
from typing import Any

import numpy as np
import pyarrow as pa

from fedbeam.core import files
from fedbeam.core.contracts import tables
from fedbeam.core.contracts.names import SWEEP_FILE
from fedbeam.core.report import charts, curves, elements, tradeoff
from fedbeam.core.report.charts import Line
from fedbeam.core.report.clients import lead_metric
from fedbeam.core.report.elements import (
    Chart,
    Element,
    Note,
    Section,
    Table,
    TableCell,
    Tile,
    Tiles,
    number,
)
from fedbeam.core.report.views import EPSILONS, EVAL, HIDDEN_CAUSE, RunView, all_metrics
from fedbeam.core.results import record
from fedbeam.core.results.run import Run
from fedbeam.core.results.summary import counted
from fedbeam.core.task.stopping import lower_is_better
from fedbeam.core.task.sweeps import as_text

MAX_DRAWN_TRIALS = 5
"""The most trials of one setting whose curves are drawn."""


def is_sweep(folder: str) -> bool:
    return files.stat(files.join(folder, SWEEP_FILE)) is not None


def trials(folder: str) -> dict[str, dict[str, Any]]:
    """The folder of each trial that has begun, and its setting."""
    listed = json.loads(files.read(files.join(folder, SWEEP_FILE)))["trials"]
    settings = {files.join(folder, "trials", trial["name"]): trial["setting"] for trial in listed}
    return {
        path: setting
        for path, setting in settings.items()
        if files.stat(files.join(path, record.NAME))
    }


def sweep_sections(folder: str, private: bool) -> list[Section]:
    """`private` says that the page has a private run, and so quotes no error."""
    settings = trials(folder)
    keys = list({key for setting in settings.values() for key in setting})
    views = [
        RunView(Run(path), _setting_label(setting, list(setting), keys) or "as it is")
        for path, setting in settings.items()
    ]
    metrics = all_metrics(views)
    comparison = tables.read_table(files.join(folder, "comparison"))
    candidates = [EVAL + name for name in metrics] + metrics
    scores = [name for name in candidates if f"{name}_mean" in comparison.column_names]
    evaluated = [name for name in scores if name.startswith(EVAL)]
    lead = lead_metric(evaluated or scores)
    found: list[Element] = [Note("The sweep has no comparison yet.", "warn")]
    if comparison.num_rows:
        if private:
            causes = [cause and HIDDEN_CAUSE for cause in comparison["failure"].to_pylist()]
            place = comparison.schema.get_field_index("failure")
            comparison = comparison.set_column(place, "failure", pa.array(causes))
        has_thresholds = any(view.record["thresholds"] for view in views)
        found = _comparison(comparison, lead, (evaluated or scores)[:5], has_thresholds)
    drawn, hidden = _by_setting(views, lead)
    by_round = curves.by_round(drawn)
    note = "A line for each trial, coloured by its setting."
    if hidden:
        note += f" {counted(hidden, 'further setting')} not drawn."
    return [
        Section("Sweep", found),
        Section(by_round.title, [Note(note), *by_round.blocks] if by_round.blocks else []),
        curves.by_time(drawn),
    ]


def _sort_key(value: float | None, lead: str) -> float:
    """Sorts the best first, and those with no value last."""
    if value is None or not np.isfinite(value):
        return np.inf
    return value if lower_is_better(lead) else -value


def _by_setting(views: list[RunView], lead: str | None) -> tuple[list[RunView], int]:
    """Returns the trials to draw, coloured by setting, and how many settings are left out."""
    groups: dict[str, list[RunView]] = {}
    for view in views:
        groups.setdefault(view.name, []).append(view)

    def rank(name: str) -> float:
        if not lead:
            return 0
        return float(np.mean([_sort_key(view.last(lead).value, lead) for view in groups[name]]))

    drawn = [
        RunView(view.run, name, charts.color(index))
        for index, name in enumerate(sorted(groups, key=rank)[: len(charts.COLORS)])
        for view in groups[name][:MAX_DRAWN_TRIALS]
    ]
    return drawn, max(len(groups) - len(charts.COLORS), 0)


def _short_key(key: str, keys: list[str]) -> str:
    """The shortest ending of a key that no other key has."""
    parts = key.split(".")
    for size in range(1, len(parts)):
        ending = ".".join(parts[-size:])
        if sum(f".{other}".endswith(f".{ending}") for other in keys) == 1:
            return ending
    return key


def _comparison(
    table: pa.Table, lead: str | None, scores: list[str], has_thresholds: bool
) -> list[Element]:
    names = table.column_names
    keys = names[names.index("setting") + 1 : names.index("trials")]
    rows = table.to_pylist()
    total, failed = (sum(row[name] for row in rows) for name in ("trials", "failed"))
    tiles = [Tile("trials", f"{total:,}", f"of {counted(len(rows), 'setting')}")]
    if failed:
        tiles.append(Tile("trials failed", f"{failed:,}", tone="bad"))
    shown = [*scores, *(name for name in EPSILONS if f"{name}_mean" in names)]
    drawn: list[Element] = []
    if lead:
        rows.sort(key=lambda row: _sort_key(row[f"{lead}_mean"], lead))
        tiles.insert(
            0,
            Tile(
                f"best {lead}", _mean_and_spread(rows[0], lead).text, _setting_label(rows[0], keys)
            ),
        )
        judged = tradeoff.epsilon_name(rows[0])
        if (epsilon := rows[0].get(f"{judged}_mean")) is not None:
            tiles.insert(1, Tile(f"its {judged}", number(epsilon)))
        drawn += _charts(rows, keys, lead)
    listed, counts = rows[: 4 * elements.MAX_ROWS], ["trials", "failed"]
    if has_thresholds:
        counts.append("thresholds_met")
    if failed:
        counts.append("failure")
    cells = [
        [
            *(row[key] for key in keys),
            *(_mean_and_spread(row, name) for name in shown),
            *(row[name] for name in counts),
        ]
        for row in listed
    ]
    header = [*(_short_key(key, keys) for key in keys), *shown, *counts]
    caption = "Mean ± standard deviation over the trials that finished."
    if len(listed) < len(rows):
        caption += f" The first {len(listed)} of {len(rows):,} settings."
    return [Tiles(tiles), Table("Settings, best first", header, cells, caption), *drawn]


def _setting_label(row: dict, keys: list[str], among: list[str] | None = None) -> str:
    """Returns "key=value, ...", with each key shortened as far as it stays unique `among` all."""
    return ", ".join(f"{_short_key(key, among or keys)}={as_text(row[key])}" for key in keys)


def _mean_and_spread(row: dict, metric: str) -> TableCell:
    mean, deviation = row[f"{metric}_mean"], row.get(f"{metric}_std")
    spread = f" ± {number(deviation, 2)}" if deviation and deviation > 1e-12 * abs(mean) else ""
    return TableCell(number(mean) + spread, "number")


def _charts(rows: list[dict], keys: list[str], lead: str) -> list[Chart]:
    """The lead metric against epsilon where that varies, and against each numeric key."""

    def varies(column: str) -> bool:
        given = {row[column] for row in rows if isinstance(row.get(column), int | float)}
        return len({value for value in given if np.isfinite(value)}) > 1

    def chart(column: str, title: str, others: list[str]) -> Chart:
        groups: dict[str, list[list[float]]] = {}
        for row in rows:
            if isinstance(row[column], int | float):
                point = [row[column], row[f"{lead}_mean"], row.get(f"{lead}_std") or 0]
                groups.setdefault(_setting_label(row, others, keys), []).append(point)
        series = []
        for index, (name, points) in enumerate(list(groups.items())[: len(charts.COLORS)]):
            x, y, spread = np.array(sorted(points, key=lambda point: point[0]), float).T
            series.append(Line(name, x, y, charts.color(index), low=y - spread, high=y + spread))
        wide = charts.spans_decades(np.concatenate([line.x for line in series]), 30)
        return charts.lines(f"{lead} by {title}", series, title, log_x=wide)

    found = tradeoff.by_epsilon(rows, keys, lead, lambda row, of: _setting_label(row, of, keys))
    # A chart by the target would repeat the first.
    drawn = [key for key in keys if varies(key) and not (found and key == "privacy.target_epsilon")]
    return found + [
        chart(key, _short_key(key, keys), [other for other in keys if other != key])
        for key in drawn[:5]
    ]
