"""Decides the type of each column of text files, from all of its values in all files.

Nothing is guessed. A column that can be read in two ways, or that holds numbers with a few other
values among them, stays text and carries a doubt, which is an error for any task that uses it.
"""

import dataclasses
import functools
import re
from collections.abc import Callable, Iterable, Mapping

import pyarrow as pa

from fedbeam.core.contracts import arrays
from fedbeam.core.errors import InputError
from fedbeam.core.stores import schemas
from fedbeam.core.stores.readers import text_files, text_readings
from fedbeam.core.stores.readers.text_readings import READINGS, SERIAL
from fedbeam.protos.task_data_pb2 import Data

KINDS = ("text", "integer", "number", "boolean", "date", "timestamp", "list")

_NUMBERS = ("integer", "number")
_NAMES_A_DATE = re.compile(
    r"(?i:(?<![a-z])(date|day|datetime|timestamp))$|[a-z]Date$|(?i:^date[_ ])"
)
_SERIALS = [at for at, reading in enumerate(READINGS) if reading.convention == SERIAL]
_SIGNS = {
    "code": text_readings.CODE,
    "mark": text_readings.AMBIGUOUS_NUMBER,
    "comma": ",",
    "order": text_readings.AMBIGUOUS_DATE,
}


@dataclasses.dataclass(frozen=True)
class Cell:
    value: str
    place: str

    def __str__(self) -> str:
        return f"{self.value[:40]!r} ({self.place})"


@dataclasses.dataclass
class ColumnSurvey:
    """What some cells of a column allow. Surveys of several pieces add up."""

    values: int = 0
    typed: int = 0
    """How many of the values look like a number or a date."""
    blank: bool = True
    placeholders: bool = False
    """Whether a missing value is anywhere spelled out."""
    semicolons: bool = False
    misfits: dict[int, Cell] = dataclasses.field(default_factory=dict)
    """For each of READINGS that is ruled out, the first cell that rules it out."""
    signs: dict[str, Cell] = dataclasses.field(default_factory=dict)
    first_rows: dict[int, int] = dataclasses.field(default_factory=dict)
    """How many values each ruled-out reading got through."""

    def add(self, later: "ColumnSurvey") -> None:
        reached = {at: self.values + rows for at, rows in later.first_rows.items()}
        self.first_rows = reached | self.first_rows
        self.misfits, self.signs = later.misfits | self.misfits, later.signs | self.signs
        self.values += later.values
        self.typed += later.typed
        self.blank &= later.blank
        self.placeholders |= later.placeholders
        self.semicolons |= later.semicolons


@dataclasses.dataclass(frozen=True)
class Decision:
    type: pa.DataType
    reading: int | None = None
    doubt: str | None = None
    placeholders: bool = True

    def apply(self, column: pa.ChunkedArray) -> pa.Array:
        cells = arrays.whole(column)
        if self.reading is not None:
            values = text_readings.without_missing(cells) if self.placeholders else cells
            return READINGS[self.reading].parse(values)
        return pa.nulls(len(cells)) if self.type == pa.null() else cells


def survey(table: pa.Table, name: str, locate: Callable[[int], str], done: int = 0) -> ColumnSurvey:
    """`locate` says where a row is, counting the `done` rows that precede the table."""
    column = arrays.whole(table[name])
    cells = text_readings.Cells(column)
    found = ColumnSurvey(values := len(cells), values, blank=column.null_count == len(column))
    found.placeholders = values + column.null_count < len(column)
    found.semicolons = text_files.SEMICOLONS in (table.schema.metadata or {})
    if not values:
        return found

    @functools.cache
    def cell(row: int) -> Cell:
        return Cell(column[row].as_py(), locate(done + row))

    kinds = set()
    for at, reading in enumerate(READINGS):
        if (row := cells.misfit(reading)) is not None:
            found.misfits[at], found.first_rows[at] = cell(row), row
        elif at not in _SERIALS:
            kinds.add(reading.kind)
    if not kinds:
        found.typed = cells.count(text_readings.LOOKS_TYPED)
    signs = ["order"] if "timestamp" in kinds else ["mark", "comma", "code"] if found.typed else []
    for sign in signs:
        if (row := cells.first(_SIGNS[sign])) is not None:
            found.signs[sign] = cell(row)
    return found


def decide(
    columns: Mapping[str, ColumnSurvey], data: Data, as_text: Iterable[str] = ()
) -> dict[str, Decision]:
    """Each column's type. `data.types` overrules it, and the columns in `as_text` stay text."""
    kinds = {schemas.fold(name): kind.lower() for name, kind in data.types.items()}
    kinds |= {schemas.fold(name): "text" for name in as_text}
    # A column that only one convention fits tells which one the files follow.
    fitting = ({READINGS[at].convention for at in _fits(each, data)} for each in columns.values())
    shown = {convention for found in fitting if len(found) == 1 for convention in found}
    return {
        name: _decide(name, column, kinds.get(schemas.fold(name)), data, shown)
        for name, column in columns.items()
    }


def apply(table: pa.Table, decisions: Mapping[str, Decision]) -> pa.Table:
    """The table with each untyped column in its decided type."""
    names = schemas.spelling(table.column_names, list(decisions))
    columns = [
        decisions[name].apply(column) if schemas.is_untyped(field) else column
        for name, field, column in zip(names, table.schema, table.columns, strict=True)
    ]
    return pa.table(columns, names=table.column_names)


def decided(schema: pa.Schema, decisions: Mapping[str, Decision]) -> pa.Schema:
    """The schema of what `apply` gives."""
    names = schemas.spelling(schema.names, list(decisions))
    return pa.schema(
        (field.name, decisions[name].type if schemas.is_untyped(field) else field.type)
        for name, field in zip(names, schema, strict=True)
    )


def with_doubts(schema: pa.Schema, decisions: Mapping[str, Decision]) -> pa.Schema:
    names = schemas.spelling(list(decisions), schema.names)
    doubts = {name: each.doubt for name, each in zip(names, decisions.values(), strict=True)}
    return pa.schema(
        field.with_metadata({schemas.DOUBT: doubts[field.name]})
        if doubts.get(field.name)
        else field
        for field in schema
    )


def decide_table(
    table: pa.Table, path: str, data: Data, as_text: Iterable[str]
) -> dict[str, Decision]:
    """Surveys and decides, for one table in memory."""
    surveys = {
        field.name: survey(table, field.name, lambda row: f"{path}, row {row + 1:,}")
        for field in table.schema
        if schemas.is_untyped(field)
    }
    return decide(surveys, data, as_text)


def schema_of(table: pa.Table, path: str, data: Data, as_text: Iterable[str]) -> pa.Schema:
    decisions = decide_table(table, path, data, as_text)
    return with_doubts(decided(table.schema, decisions), decisions)


def _allowed(data: Data, kind: str | None = None) -> list[int]:
    """Only a `kind` makes dates of numbers."""
    chosen = {"point": data.decimal, "comma": data.decimal, "": "", SERIAL: "" if kind else "no"}
    return [
        at
        for at, reading in enumerate(READINGS)
        if kind in (None, reading.kind)
        and chosen.get(reading.convention, data.date_order) in ("", reading.convention)
    ]


def _fits(column: ColumnSurvey, data: Data, kind: str | None = None) -> list[int]:
    return [at for at in _allowed(data, kind) if at not in column.misfits]


def _decide(
    name: str, column: ColumnSurvey, kind: str | None, data: Data, shown: set[str]
) -> Decision:
    text = pa.string()
    fits = _fits(column, data, kind)
    if kind == "text" or (not kind and not column.values):
        return Decision(pa.null() if column.blank else text)
    if not fits:
        misfit = column.misfits[max(_allowed(data, kind), key=column.first_rows.__getitem__)]
        if kind:
            raise InputError(f"data.types.{name} is {kind}, but the column holds {misfit}")
        if 2 * column.typed <= column.values or "code" in column.signs:
            return Decision(text)
        return Decision(
            text,
            doubt=f"column {name!r} looks like numbers or dates, but {misfit} cannot be read as "
            f"one: correct it, or set data.types.{name} to text",
        )
    serial = [READINGS[at].kind for at in _SERIALS if at not in column.misfits]
    if not kind and serial and _NAMES_A_DATE.search(name):
        return Decision(
            text,
            doubt=f"column {name!r}: {column.misfits[0]} may be a spreadsheet's number for a date; "
            f"set data.types.{name} to {serial[0]}, or else to {READINGS[fits[0]].kind}",
        )
    # The narrowest reading in each convention that fits.
    choices = {READINGS[at].convention: at for at in reversed(fits)}
    numbers = READINGS[fits[0]].kind in _NUMBERS
    if not kind and numbers and _holds_codes(column, READINGS[fits[0]].kind):
        return Decision(text)
    chosen = fits[0]
    if len(choices) > 1 and (example := column.signs.get("mark" if numbers else "order")):
        convention = _convention(column, set(choices) & shown, numbers)
        if not convention:
            key = (
                "decimal to point or comma" if numbers else "date_order to day_first or month_first"
            )
            doubt = f"column {name!r}: {example} can be read in two ways; set data.{key}"
            return Decision(text, doubt=doubt)
        chosen = choices[convention]
    return Decision(READINGS[chosen].type, chosen, placeholders=column.placeholders)


def _holds_codes(column: ColumnSurvey, kind: str) -> bool:
    code = column.signs.get("code")
    if not code or "mark" in column.signs:
        return False
    return code.value.startswith("0") or kind != "integer"


def _convention(column: ColumnSurvey, shown: set[str], numbers: bool) -> str | None:
    """The convention that the other columns, or the file's separator, leave beyond doubt."""
    if len(shown) == 1 and (column.semicolons or shown != {"comma"}):
        return next(iter(shown))
    if numbers and not shown and not column.semicolons and "comma" not in column.signs:
        return "point"
    return None
