"""What a page is made of, and how numbers are spelled in it. Text here is never markup."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, Literal

import pyarrow as pa

from fedbeam.core.contracts.arrays import to_python

MAX_ROWS = 50
MAX_CHARACTERS = 300

Tone = Literal["", "good", "warn", "bad"]
"""The CSS class that colours a tile or a note."""


@dataclasses.dataclass(frozen=True)
class Tile:
    """One headline figure."""

    label: str
    value: str
    detail: str = ""
    tone: Tone = ""


@dataclasses.dataclass(frozen=True)
class Tiles:
    tiles: Sequence[Tile]


@dataclasses.dataclass(frozen=True)
class Note:
    text: str
    tone: Tone = ""


@dataclasses.dataclass(frozen=True)
class TableCell:
    text: str
    kind: Literal["", "number", "good", "bad"] = ""
    """Its CSS class. Plain text has none."""


@dataclasses.dataclass(frozen=True)
class Table:
    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[Any]]
    caption: str = ""

    @classmethod
    def of(cls, title: str, table: pa.Table, keys: Sequence[str] = ()) -> "Table":
        """Shows the first rows of an Arrow table. Columns in `keys`, such as years, stay text."""
        caption = ""
        if table.num_rows > MAX_ROWS:
            caption = f"The first {MAX_ROWS} of {table.num_rows:,} rows."
        columns = [
            [str(value) if name in keys else value for value in to_python(column[:MAX_ROWS])]
            for name, column in zip(table.column_names, table.columns, strict=True)
        ]
        rows = [list(row) for row in zip(*columns, strict=True)]
        return cls(title, table.column_names, rows, caption)

    def without_first_column(self) -> "Table":
        rows = [row[1:] for row in self.rows]
        return dataclasses.replace(self, header=self.header[1:], rows=rows)

    @property
    def cells(self) -> list[list[TableCell]]:
        return [[_cell(value) for value in row] for row in self.rows]

    @property
    def numeric(self) -> list[bool]:
        """Which columns are set flush right."""
        columns = zip(*self.cells, strict=True)
        return [all(cell.kind == "number" for cell in column) for column in columns]


@dataclasses.dataclass(frozen=True)
class LegendEntry:
    """An entry of a chart's legend."""

    label: str
    color: str
    style: Literal["solid", "dotted", "dashed", "area"] = "solid"


@dataclasses.dataclass(frozen=True)
class Chart:
    title: str
    svg: str
    """Matplotlib's markup, in which any text is already escaped."""
    legend: Sequence[LegendEntry] = ()
    caption: str = ""


Element = Tiles | Note | Table | Chart


@dataclasses.dataclass(frozen=True)
class Section:
    title: str
    blocks: Sequence[Element]
    folded: bool = False


def _cell(value: Any) -> TableCell:
    if isinstance(value, TableCell):
        return value
    if value is None or (isinstance(value, int | float) and not isinstance(value, bool)):
        return TableCell(number(value), "number")
    text = str(value)
    return TableCell(text if len(text) <= MAX_CHARACTERS else text[:MAX_CHARACTERS] + "…")


def number(value: float | None, digits: int = 4) -> str:
    """Formats a number to `digits` significant digits. None and NaN become a dash."""
    if value is None or math.isnan(value):
        return "\N{EN DASH}"
    if math.isinf(value):
        return "∞" if value > 0 else "-∞"
    if isinstance(value, int) or 10 ** (digits - 1) <= abs(value) < 1e15:
        return f"{value:,.0f}" if isinstance(value, float) else f"{value:,}"
    return f"{value:.{digits}g}"


def percent(share: float) -> str:
    """Formats a share as a percentage, and never rounds it to 0% or to 100%."""
    if 0 < share < 0.001:
        return "<0.1%"
    return ">99.9%" if 0.999 < share < 1 else f"{100 * share:.1f}".removesuffix(".0") + "%"


def time_unit(seconds: float) -> tuple[str, float]:
    """Returns the name of a unit that suits the duration, and its length in seconds."""
    units = (("days", 86400), ("hours", 3600), ("minutes", 60))
    return next(((name, size) for name, size in units if seconds >= 2 * size), ("seconds", 1))


def duration(seconds: float) -> str:
    name, size = time_unit(seconds)
    return f"{number(seconds / size, 3)} {name}"


def byte_unit(size: float) -> tuple[str, float]:
    """Returns the name of a unit that suits the size, and its size in bytes."""
    units = (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3))
    return next(((name, unit) for name, unit in units if size >= unit), ("bytes", 1))


def data_size(size: float) -> str:
    name, unit = byte_unit(size)
    return f"{number(size / unit, 3)} {name}"
