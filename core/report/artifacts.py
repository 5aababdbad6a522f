"""What only some folders hold: an analytics result and its error, and TFLite measurements."""

import os
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from fedbeam.core import files
from fedbeam.core.contracts import tables
from fedbeam.core.contracts.names import LATENCY_COLUMNS
from fedbeam.core.report import charts, elements
from fedbeam.core.report.charts import Line
from fedbeam.core.report.elements import Element, Note, Section, Table, TableCell, number
from fedbeam.core.report.views import RunView, titled

_ERRORS = {
    "relative_error": "in all",
    "bounding_error": "from bounding",
    "dropped_error": "from dropped groups",
    "noise_error": "from noise",
}


_Row = dict[str, Any]
"""A row of one of the run's Parquet tables."""


def analytics(views: Sequence[RunView]) -> Section:
    blocks: list[Element] = []
    for view in views:
        result = view.run.result
        if result.num_columns:
            keys = view.record.get("notes", {}).get("key_columns", ())
            blocks.append(Table.of(titled("The result", view, views), result, keys))
    return Section("Analytics", blocks)


def analytics_error(views: Sequence[RunView]) -> Section:
    blocks: list[Element] = []
    for view in views:
        errors = view.run.table("errors")
        if not errors.num_rows:
            continue
        size = errors["magnitude"].to_numpy()
        size = np.where(size > 0, size, np.nan)
        for name in ("bounding_error", "dropped_error", "noise_error"):
            share = pa.array(errors[name].to_numpy() / size)
            errors = errors.set_column(errors.schema.get_field_index(name), name, share)
        kept = [*_ERRORS, "groups", "groups_released"]
        means = errors.group_by(["column", "epsilon"], use_threads=False).aggregate(
            [(name, "mean") for name in kept]
        )
        means = means.sort_by([("column", "ascending"), ("epsilon", "ascending")]).to_pylist()
        if len({row["epsilon"] for row in means}) > 1:
            blocks.append(_error_chart(titled("Relative error by epsilon", view, views), means))
        rows = [
            [
                row["column"],
                row["epsilon"],
                *(_percent_cell(row[f"{name}_mean"]) for name in _ERRORS),
                TableCell(
                    f"{row['groups_released_mean']:,.0f} of {row['groups_mean']:,.0f}", "number"
                ),
            ]
            for row in means
        ]
        header = ["column", "epsilon", *_ERRORS.values(), "groups released"]
        caption = "Absolute errors over the exact total, as a mean over the draws of noise."
        blocks.append(Table(titled("Relative error", view, views), header, rows, caption))
    warning = Note("These errors are computed from the exact sums, and are not private.")
    return Section("Analytics error", [warning, *blocks] if blocks else [])


def _percent_cell(value: float | None) -> TableCell | None:
    if value is None or not np.isfinite(value):
        return None
    return TableCell(number(100 * round(value, 9), 2) + "%", "number")


def _error_chart(title: str, means: list[_Row]) -> Element:
    series = []
    for index, column in enumerate(dict.fromkeys(row["column"] for row in means)):
        points = [
            (row["epsilon"], row["relative_error_mean"]) for row in means if row["column"] == column
        ]
        x, y = np.array(points, float).T
        series.append(Line(column, x, y, charts.color(index)))
    wide = charts.spans_decades(series[0].x, 15)
    return charts.lines(title, series, "epsilon", log_x=wide, shares=True)


def device(folders: Sequence[str]) -> Section:
    """The `tflite/` and `export/` tables in the folders, at any depth."""
    latencies, exports = [], []
    for folder in folders:
        start = os.path.dirname(folder) if len(folders) > 1 else folder
        for table in dict.fromkeys(map(os.path.dirname, tables.parts(folder))):
            parent, kind = os.path.split(table)
            place = parent.removeprefix(start).strip("/")
            if kind == "tflite":
                rows = tables.read_table(table).to_pylist()
                latencies += [row | {"name": _model_name(row, place, len(rows))} for row in rows]
            elif kind == "export":
                exports += [row | {"name": place} for row in tables.read_table(table).to_pylist()]
    blocks = _latency(latencies[: elements.MAX_ROWS]) if latencies else []
    if exports:
        blocks.append(_export(exports))
    return Section("On the device", blocks)


def _model_name(row: _Row, place: str, models: int) -> str:
    return place if place and models == 1 else files.join(*row["model"].split("/")[-2:])


def _size_cell(row: _Row) -> TableCell:
    return TableCell(elements.data_size(row["model_bytes"]), "number")


def _latency(models: list[_Row]) -> list[Element]:
    times = [[row[name] for name in LATENCY_COLUMNS.values()] for row in models]
    series = [
        Line(
            row["name"],
            np.fromiter(LATENCY_COLUMNS, float),
            np.array(latencies),
            charts.color(index),
        )
        for index, (row, latencies) in enumerate(zip(models, times, strict=True))
    ]
    rows = [
        [row["name"], *latencies, row["load_ms"], _size_cell(row), row["max_error"]]
        for row, latencies in zip(models, times, strict=True)
    ]
    header = ["model", *(f"p{p} ms" for p in LATENCY_COLUMNS), "load ms", "size", "largest error"]
    caption = "Measured on the machine that ran the benchmark, which is not a phone."
    return [
        charts.lines("TFLite latency, in ms", series[:10], "percentile of runs", from_zero=True),
        Table("TFLite benchmark", header, rows, caption),
    ]


def _export(exports: list[_Row]) -> Table:
    def lost(row: _Row) -> TableCell | None:
        share = row["accuracy_lost"]
        return None if share is None else TableCell(f"{100 * share:.2f} points", "number")

    def sample(row: _Row) -> str:
        if row["examples"] is None:
            return "private examples, so not kept"
        return f"{row['examples']:,} {row['data']} examples"

    rows = [
        [
            row["name"] or "export",
            row["precision"],
            _size_cell(row),
            lost(row),
            row["max_error"],
            f"{sample(row)}, round {row['round']:,}",
        ]
        for row in exports
    ]
    header = ["folder", "precision", "size", "accuracy lost", "largest error", "measured on"]
    return Table("Against the Keras model", header, rows)
