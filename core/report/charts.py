"""Matplotlib figures as inline SVG. Titles and legends are left to the page, where they wrap."""

import dataclasses
import io
from collections.abc import Sequence

import matplotlib
import numpy as np
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from fedbeam.core.report.elements import Chart, LegendEntry

# Okabe and Ito's colours, which stay apart under colour blindness, and three more.
COLORS = (
    "#0072b2",
    "#e69f00",
    "#009e73",
    "#d55e00",
    "#cc79a7",
    "#56b4e9",
    "#332288",
    "#999933",
    "#882255",
    "#44474d",
)
GREY = "#aab1bb"
MAX_POINTS = 400
_INK = "#57606a"
_STEPS = (1, 2, 5, 10)


@dataclasses.dataclass(frozen=True)
class Line:
    label: str
    x: np.ndarray
    y: np.ndarray
    color: str = COLORS[0]
    dotted: bool = False
    low: np.ndarray | None = None
    high: np.ndarray | None = None
    """With `low`, a band around the line, or error bars where it has few points."""


def color(index: int) -> str:
    return COLORS[index % len(COLORS)]


def downsample(x: np.ndarray, *series: np.ndarray) -> list[np.ndarray]:
    """Reduces to at most MAX_POINTS points by averaging neighbours. The last stays exact."""
    if len(x) <= MAX_POINTS:
        return [x, *series]
    starts = np.append(
        np.linspace(0, len(x) - 1, MAX_POINTS - 1, endpoint=False, dtype=int), len(x) - 1
    )
    return [np.add.reduceat(y, starts) / np.diff(starts, append=len(x)) for y in (x, *series)]


def lines(
    title: str,
    series: Sequence[Line],
    x_label: str,
    caption: str = "",
    *,
    log_x: bool = False,
    from_zero: bool = False,
    shares: bool = False,
    limits: Sequence[float] = (),
) -> Chart:
    """Draws a line chart, without the values that are not finite.

    `shares` labels the y axis in percent, and `limits` are drawn as horizontal lines.
    """
    axes, drawn, thinned = _axes(x_label), [np.zeros(0)], False
    for line in series:
        kept = np.isfinite(line.x) & np.isfinite(line.y)
        band = [edge[kept] for edge in (line.low, line.high) if edge is not None]
        x, y, *band = downsample(line.x[kept], line.y[kept], *band)
        thinned |= len(x) < kept.sum()
        axes.plot(
            x,
            y,
            color=line.color,
            linestyle=":" if line.dotted else "-",
            linewidth=0.8 if line.color == GREY else 1.4,
            marker="o" if len(x) <= (1 if line.dotted else 25) else "",
            markersize=2.6,
        )
        if band and len(x) <= 8:
            axes.vlines(x, band[0], band[1], color=line.color, linewidth=1, alpha=0.6)
        elif band:
            axes.fill_between(x, band[0], band[1], color=line.color, alpha=0.18, linewidth=0)
        drawn.append(y)
    for limit in limits:
        axes.axhline(limit, color=_INK, linewidth=0.8, linestyle=(0, (5, 3)))
    if from_zero or shares:
        axes.set_ylim(bottom=0)
    elif spans_decades(np.concatenate([*drawn, limits])):
        _logarithmic(axes, "y")
        caption = f"Log scale. {caption}"
    if log_x:
        _logarithmic(axes, "x")
    if shares:
        axes.yaxis.set_major_formatter(ticker.PercentFormatter(1))
    if thinned:
        caption += " Neighbouring points are averaged."
    legend = [
        LegendEntry(line.label, line.color, "dotted" if line.dotted else "solid")
        for line in series
        if line.label
    ]
    if limits:
        legend.append(LegendEntry("threshold", _INK, "dashed"))
    return Chart(title, _svg(axes), list(dict.fromkeys(legend)), caption.strip())


def stacked(
    title: str, layers: Sequence[Line], x_label: str, caption: str = "", shares: bool = False
) -> Chart:
    """Draws a stacked step chart of layers that have the same x."""
    axes = _axes(x_label)
    x, *heights = downsample(layers[0].x, *(layer.y for layer in layers))
    edges = np.concatenate([[x[0] - 0.5], (x[1:] + x[:-1]) / 2, [x[-1] + 0.5]])
    steps = [np.append(height, height[-1]) for height in heights]
    axes.stackplot(edges, steps, colors=[layer.color for layer in layers], step="post", linewidth=0)
    axes.margins(x=0, y=0 if shares else 0.05)
    if shares:
        axes.yaxis.set_major_formatter(ticker.PercentFormatter(1))
    else:
        axes.yaxis.set_major_locator(ticker.MaxNLocator(7, integer=True, steps=_STEPS))
    legend = [LegendEntry(layer.label, layer.color, "area") for layer in layers]
    return Chart(title, _svg(axes), legend, caption)


def histogram(title: str, sizes: np.ndarray, x_label: str, caption: str = "") -> Chart:
    """Draws a histogram of positive whole numbers, on a log scale if they range widely."""
    axes, least, most = _axes(x_label), sizes.min(), sizes.max()
    if most > 30 * least:
        caption = f"Log scale. {caption}"
        # Narrower bins would hold unequal numbers of the small integers.
        bins_per_octave = 1 if least < 8 else 2
        low, high = np.floor(bins_per_octave * np.log2([least, most]))
        edges = 2 ** (np.arange(low, high + 2) / bins_per_octave)
        _logarithmic(axes, "x")
    else:
        step = (most - least) // 30 + 1
        edges = np.arange(least, most + step + 1, step) - 0.5
        axes.set_xlim(edges[0] - 2 * step, edges[-1] + 2 * step)
    heights = np.histogram(sizes, edges)[0]
    axes.bar(edges[:-1], heights, np.diff(edges), align="edge", color=COLORS[0], edgecolor="white")
    axes.yaxis.set_major_locator(ticker.MaxNLocator(7, integer=True, steps=_STEPS))
    return Chart(title, _svg(axes), (), caption.strip())


def spans_decades(values: np.ndarray, factor: float = 200) -> bool:
    """Says whether the values are positive and range widely enough for a log scale."""
    return bool(len(values)) and values.min() > 0 and values.max() > factor * values.min()


def _axes(x_label: str) -> Axes:
    # Fixed margins: a layout engine would draw each figure twice.
    axes = Figure(figsize=(4.4, 2.6)).add_axes((0.125, 0.17, 0.835, 0.8))
    axes.spines[["top", "right", "left"]].set_visible(False)
    axes.spines["bottom"].set_color(GREY)
    axes.tick_params(labelsize=9, labelcolor=_INK, color=GREY, left=False, length=3, pad=2)
    axes.grid(axis="y", color="#e6e9ed", linewidth=0.7)
    axes.set_axisbelow(True)
    axes.set_xlabel(x_label, fontsize=9, color=_INK, labelpad=3, parse_math=False)
    counted = x_label.startswith(("round", "client", "row", "examples"))
    axes.xaxis.set_major_locator(
        ticker.MaxNLocator(6, integer=counted, steps=_STEPS, min_n_ticks=1)
    )
    axes.yaxis.set_major_locator(ticker.MaxNLocator(7, steps=_STEPS))
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(_tick)
    return axes


def _logarithmic(axes: Axes, which: str) -> None:
    axes.set(**{f"{which}scale": "log"})
    axis = axes.xaxis if which == "x" else axes.yaxis
    low, high = axis.get_data_interval()
    steps = (1, 2, 5) if 0 < high < 200 * low else (1,)  # Few decades would have few ticks.
    axis.set_major_locator(ticker.LogLocator(subs=steps, numticks=6))
    axis.set_major_formatter(_tick)
    axis.set_minor_locator(ticker.NullLocator())


def _tick(value: float, _position: float) -> str:
    for unit, suffix in ((1e9, "G"), (1e6, "M"), (1e3, "k")):
        if max(unit, 1e4) <= abs(value) < 1e12:
            return f"{value / unit:.4g}{suffix}"
    return f"{value:.5g}".replace("e-0", "e-").replace("e+", "e")


def _svg(axes: Axes) -> str:
    text = io.StringIO()
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "fedbeam"}):
        blank = dict.fromkeys(("Creator", "Date", "Format", "Type"))
        axes.get_figure(root=True).savefig(text, format="svg", metadata=blank, transparent=True)  # type: ignore[union-attr]
    return "<svg" + text.getvalue().partition("<svg")[2]
