"""Columns of `rounds/` against the round and against the simulated clock."""

from collections.abc import Sequence

import numpy as np

from fedbeam.core.report import charts, elements
from fedbeam.core.report.charts import Line
from fedbeam.core.report.elements import Chart, Element, Section, Table, TableCell
from fedbeam.core.report.views import CLIENT_MEAN, EVAL, View, all_metrics

MAX_CHARTS = 9
CLOCK = "simulated_seconds"


def by_round(views: Sequence[View], limit: int = MAX_CHARTS) -> Section:
    views = _with_curves(views)
    found = [_metric(views, metric, "round", 1, "round") for metric in all_metrics(views)[:limit]]
    if private := [view for view in views if np.isfinite(view.values("epsilon")).any()]:
        found.append(_plain(private, "epsilon", "The privacy spent so far."))
    return Section("By round", found)


def by_time(views: Sequence[View]) -> Section:
    if not (views := [view for view in _with_curves(views) if view.has(CLOCK)]):
        return Section("By simulated time", [])
    unit, size = elements.time_unit(max(view.last(CLOCK)[0] or 0 for view in views))
    label = f"simulated {unit}"
    found = [_metric(views, metric, CLOCK, size, label) for metric in all_metrics(views)[:5]]
    progress = [Line(v.name, v.values(CLOCK) / size, v.values("round"), v.color) for v in views]
    found.append(charts.lines("rounds done", _named_if_many(progress), label, from_zero=True))
    return Section("By simulated time", found)


def others(views: Sequence[View]) -> Section:
    """What the stages measured, such as the clip norm, where it changes."""
    views = _with_curves(views)
    shown = all_metrics(views)[:MAX_CHARTS]
    names = dict.fromkeys(
        name
        for view in views
        for name in view.measurements
        if name.removeprefix(EVAL) not in shown and not name.endswith(CLIENT_MEAN)
        if name != "weight" and np.nanmin(view.values(name)) < np.nanmax(view.values(name))
    )
    found = [_plain([v for v in views if v.has(name)], name) for name in list(names)[:MAX_CHARTS]]
    return Section("Other measurements", found)


def traffic(views: Sequence[View]) -> Section:
    views = [view for view in views if view.total("download_bytes") + view.total("upload_bytes")]
    if not views:
        return Section("Bytes", [])
    rows = [
        [
            view.name,
            f"{direction}load",
            *(
                TableCell(
                    elements.data_size(view.total(f"{direction}load_bytes") / parts), "number"
                )
                for parts in (1, view.rounds.num_rows, view.total(payers) or 1)
            ),
        ][len(views) == 1 :]
        for view in views
        for direction, payers in (("down", "selected"), ("up", "succeeded"))
    ]
    header = ["run", "", "in all", "a round", "a client"][len(views) == 1 :]
    caption = "Downloads are shared over the clients selected, and uploads over those that report."
    found: list[Element] = [Table("Traffic", header, rows, caption)]
    if views := _with_curves(views):
        most = max(view.total(f"{way}load_bytes") for view in views for way in ("down", "up"))
        unit, size = elements.byte_unit(most)
        series = [
            Line(
                f"{view.name}, {way}" if len(views) > 1 else f"{way}load",
                view.values("round"),
                np.nancumsum(view.values(f"{way}load_bytes")) / size,
                view.color if len(views) > 1 or way == "up" else charts.color(1),
                dotted=way == "down",
            )
            for view in views
            for way in ("up", "down")
        ]
        found.insert(0, charts.lines(f"Sent so far, in {unit}", series, "round", from_zero=True))
    return Section("Bytes", found)


def _with_curves(views: Sequence[View]) -> list[View]:
    return [view for view in views if view.rounds.num_rows > view.is_analytics]


def _named_if_many(series: list[Line]) -> list[Line]:
    return series if len(series) > 1 else [Line("", series[0].x, series[0].y)]


def _plain(views: Sequence[View], column: str, caption: str = "") -> Chart:
    series = [Line(v.name, v.values("round"), v.values(column), v.color) for v in views]
    return charts.lines(column, _named_if_many(series), "round", caption)


def _metric(views: Sequence[View], metric: str, across: str, unit: float, label: str) -> Chart:
    """One run shows training beside evaluation. Several show one column, the same for all."""
    views = [view for view in views if metric in view.metrics]
    evaluated = [view for view in views if view.has(EVAL + metric)]

    def line(view: View, column: str, name: str, color: str, dotted: bool = False) -> Line:
        return Line(name, view.values(across) / unit, view.values(column), color, dotted)

    title, caption = metric, ""
    if len(views) == 1 and views[0].color == charts.COLORS[0]:
        view = views[0]
        color = charts.GREY if evaluated else view.color
        series = [line(view, metric, "training clients", color)] * view.has(metric)
        series += [line(view, EVAL + metric, view.evaluated_on, view.color)] * len(evaluated)
    else:
        series = [
            line(v, v.score(metric), v.name, v.color, v not in evaluated and bool(evaluated))
            for v in views
        ]
        title = EVAL + metric if evaluated else metric
        if 0 < len(evaluated) < len(views):
            caption = "A dotted run has no evaluation, and shows its training clients."
    watched = {view.score(metric) for view in views}
    limits = {
        verdict[end]
        for view in views
        for verdict in view.record["thresholds"]
        for end in ("min", "max")
        if verdict["metric"] in watched and verdict[end] is not None
    }
    return charts.lines(title, series, label, caption, limits=sorted(limits))
