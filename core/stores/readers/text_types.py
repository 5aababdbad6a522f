"""Decides the type of each column of text files, from all of its values in all files.

Nothing is guessed. A column that can be read in two ways, or that holds numbers with a few other
values among them, stays text and is marked as ambiguous: a task that uses it gets an error.
"""

import dataclasses
import enum
import functools
import re
from collections.abc import Callable, Iterable, Mapping

import pyarrow as pa

from fedbeam.core.contracts import arrays
from fedbeam.core.errors import InputError
from fedbeam.core.stores import schemas
from fedbeam.core.stores.readers import text_files, text_readings
from fedbeam.core.stores.readers.text_readings import READINGS, SERIAL, Convention
from fedbeam.protos.task_data_pb2 import Data

_NUMBERS = ("integer", "number")
_NAMES_A_DATE = re.compile(
    r"(?i:(?<![a-z])(date|day|datetime|timestamp))$|[a-z]Date$|(?i:^date[_ ])"
)
_SERIALS = [index for index, reading in enumerate(READINGS) if reading.convention == SERIAL]


class Clue(enum.Enum):
    """A kind of cell that bears on a column's type. The value is the pattern that finds it."""

    CODE = text_readings.CODE
    POINT_OR_COMMA = text_readings.AMBIGUOUS_NUMBER
    COMMA = ","
    YEAR_LAST = text_readings.AMBIGUOUS_DATE


@dataclasses.dataclass(frozen=True)
class Cell:
    """A cell's text and where it is, for messages."""

    value: str
    place: str

    def __str__(self) -> str:
        return f"{self.value[:40]!r} ({self.place})"


@dataclasses.dataclass
class ColumnSurvey:
    """Which readings some cells of a column allow. `add` merges the surveys of several pieces."""

    values: int = 0
    """How many cells are not missing."""
    typed_values: int = 0
    """How many of the values look like a number or a date."""
    blank: bool = True
    """Whether every cell is empty."""
    has_placeholders: bool = False
    """Whether a missing value is anywhere spelled out, such as "NA"."""
    semicolons: bool = False
    """Whether a file's separator is a semicolon, which suggests decimal commas."""
    misfits: dict[int, Cell] = dataclasses.field(default_factory=dict)
    """For each of READINGS that is ruled out, the first cell that rules it out."""
    clues: dict[Clue, Cell] = dataclasses.field(default_factory=dict)
    """The first cell of each kind that was found."""
    misfit_rows: dict[int, int] = dataclasses.field(default_factory=dict)
    """For each of `misfits`, how many values came before it."""

    def add(self, later: "ColumnSurvey") -> None:
        reached = {index: self.values + rows for index, rows in later.misfit_rows.items()}
        self.misfit_rows = reached | self.misfit_rows
        self.misfits, self.clues = later.misfits | self.misfits, later.clues | self.clues
        self.values += later.values
        self.typed_values += later.typed_values
        self.blank &= later.blank
        self.has_placeholders |= later.has_placeholders
        self.semicolons |= later.semicolons


@dataclasses.dataclass(frozen=True)
class TypeDecision:
    """The type chosen for a column, and how its text is converted."""

    type: pa.DataType
    reading: int | None = None
    """A position in READINGS, or None if the column stays text."""
    ambiguity: str | None = None
    """The error to give a task that uses the column, if its type could not be decided."""
    has_placeholders: bool = True

    def apply(self, column: pa.ChunkedArray) -> pa.Array:
        cells = arrays.whole(column)
        if self.reading is not None:
            values = text_readings.without_missing(cells) if self.has_placeholders else cells
            return READINGS[self.reading].parse(values)
        return pa.nulls(len(cells)) if self.type == pa.null() else cells


def survey(table: pa.Table, name: str, locate: Callable[[int], str], done: int = 0) -> ColumnSurvey:
    """Surveys one column. `locate` says where a row is, counting `done` rows before the table."""
    column = arrays.whole(table[name])
    cells = text_readings.Cells(column)
    values = len(cells)
    found = ColumnSurvey(values=values, typed_values=values, blank=column.null_count == len(column))
    found.has_placeholders = values + column.null_count < len(column)
    found.semicolons = text_files.SEMICOLONS in (table.schema.metadata or {})
    if not values:
        return found

    @functools.cache
    def cell(row: int) -> Cell:
        return Cell(column[row].as_py(), locate(done + row))

    kinds = set()
    for index, reading in enumerate(READINGS):
        if (row := cells.misfit(reading)) is not None:
            found.misfits[index], found.misfit_rows[index] = cell(row), row
        elif index not in _SERIALS:
            kinds.add(reading.kind)
    if not kinds:
        found.typed_values = cells.count(text_readings.LOOKS_TYPED)
    clues = []
    if "timestamp" in kinds:
        clues = [Clue.YEAR_LAST]
    elif found.typed_values:
        clues = [Clue.POINT_OR_COMMA, Clue.COMMA, Clue.CODE]
    for clue in clues:
        if (row := cells.first(clue.value)) is not None:
            found.clues[clue] = cell(row)
    return found


def decide(
    columns: Mapping[str, ColumnSurvey], data: Data, as_text: Iterable[str] = ()
) -> dict[str, TypeDecision]:
    """Each column's type. `data.types` overrules it, and the columns in `as_text` stay text."""
    kinds = {schemas.fold_name(name): kind.lower() for name, kind in data.types.items()}
    kinds |= {schemas.fold_name(name): "text" for name in as_text}
    # A column that only one convention fits tells which one the files follow.
    fitting = (
        {READINGS[index].convention for index in _fitting_readings(column, data)}
        for column in columns.values()
    )
    evident_conventions = {
        convention for found in fitting if len(found) == 1 for convention in found
    }
    return {
        name: _decide(name, column, kinds.get(schemas.fold_name(name)), data, evident_conventions)
        for name, column in columns.items()
    }


def apply(table: pa.Table, decisions: Mapping[str, TypeDecision]) -> pa.Table:
    """The table with each untyped column in its decided type."""
    names = schemas.respell(table.column_names, list(decisions))
    columns = [
        decisions[name].apply(column) if schemas.is_untyped(field) else column
        for name, field, column in zip(names, table.schema, table.columns, strict=True)
    ]
    return pa.table(columns, names=table.column_names)


def decided_schema(schema: pa.Schema, decisions: Mapping[str, TypeDecision]) -> pa.Schema:
    """The schema of what `apply` gives."""
    names = schemas.respell(schema.names, list(decisions))
    return pa.schema(
        (field.name, decisions[name].type if schemas.is_untyped(field) else field.type)
        for name, field in zip(names, schema, strict=True)
    )


def with_ambiguities(schema: pa.Schema, decisions: Mapping[str, TypeDecision]) -> pa.Schema:
    """Returns the schema with each ambiguous column's error in that field's metadata."""
    names = schemas.respell(list(decisions), schema.names)
    ambiguities = {
        name: decision.ambiguity for name, decision in zip(names, decisions.values(), strict=True)
    }
    return pa.schema(
        field.with_metadata({schemas.AMBIGUITY: ambiguities[field.name]})
        if ambiguities.get(field.name)
        else field
        for field in schema
    )


def decide_table(
    table: pa.Table, path: str, data: Data, as_text: Iterable[str]
) -> dict[str, TypeDecision]:
    """Surveys and decides, for one table in memory."""
    surveys = {
        field.name: survey(table, field.name, lambda row: f"{path}, row {row + 1:,}")
        for field in table.schema
        if schemas.is_untyped(field)
    }
    return decide(surveys, data, as_text)


def schema_of(table: pa.Table, path: str, data: Data, as_text: Iterable[str]) -> pa.Schema:
    decisions = decide_table(table, path, data, as_text)
    return with_ambiguities(decided_schema(table.schema, decisions), decisions)


def _allowed_readings(data: Data, kind: str | None = None) -> list[int]:
    """Returns the positions in READINGS that the task's settings and the column's `kind` allow."""

    def is_allowed(reading: text_readings.Reading) -> bool:
        if kind not in (None, reading.kind):
            return False
        if reading.convention == SERIAL:  # Numbers are read as dates only on request.
            return bool(kind)
        if reading.convention in ("point", "comma"):
            return data.decimal in ("", reading.convention)
        return not reading.convention or data.date_order in ("", reading.convention)

    return [index for index, reading in enumerate(READINGS) if is_allowed(reading)]


def _fitting_readings(column: ColumnSurvey, data: Data, kind: str | None = None) -> list[int]:
    return [index for index in _allowed_readings(data, kind) if index not in column.misfits]


def _decide(
    name: str,
    column: ColumnSurvey,
    kind: str | None,
    data: Data,
    evident_conventions: set[Convention],
) -> TypeDecision:
    text = pa.string()
    fits = _fitting_readings(column, data, kind)
    if kind == "text" or (not kind and not column.values):
        return TypeDecision(pa.null() if column.blank else text)
    if not fits:
        furthest = max(_allowed_readings(data, kind), key=lambda index: column.misfit_rows[index])
        misfit = column.misfits[furthest]
        if kind:
            raise InputError(f"data.types.{name} is {kind}, but the column holds {misfit}")
        if 2 * column.typed_values <= column.values or Clue.CODE in column.clues:
            return TypeDecision(text)
        return TypeDecision(
            text,
            ambiguity=f"column {name!r} looks like numbers or dates, but {misfit} cannot be read "
            f"as one: correct it, or set data.types.{name} to text",
        )
    serial = [READINGS[index].kind for index in _SERIALS if index not in column.misfits]
    if not kind and serial and _NAMES_A_DATE.search(name):
        return TypeDecision(
            text,
            ambiguity=f"column {name!r}: {column.misfits[0]} may be a spreadsheet's number for "
            f"a date; set data.types.{name} to {serial[0]}, or else to {READINGS[fits[0]].kind}",
        )
    # The narrowest reading in each convention that fits.
    choices = {READINGS[index].convention: index for index in reversed(fits)}
    numbers = READINGS[fits[0]].kind in _NUMBERS
    if not kind and numbers and _holds_codes(column, READINGS[fits[0]].kind):
        return TypeDecision(text)
    chosen = fits[0]
    example = column.clues.get(Clue.POINT_OR_COMMA if numbers else Clue.YEAR_LAST)
    if len(choices) > 1 and example:
        convention = _infer_convention(column, set(choices) & evident_conventions, numbers)
        if not convention:
            key = (
                "decimal to point or comma" if numbers else "date_order to day_first or month_first"
            )
            ambiguity = f"column {name!r}: {example} can be read in two ways; set data.{key}"
            return TypeDecision(text, ambiguity=ambiguity)
        chosen = choices[convention]
    return TypeDecision(READINGS[chosen].type, chosen, has_placeholders=column.has_placeholders)


def _holds_codes(column: ColumnSurvey, kind: str) -> bool:
    """Says whether the digits are identifiers, such as postcodes, which must stay text."""
    code = column.clues.get(Clue.CODE)
    if not code or Clue.POINT_OR_COMMA in column.clues:
        return False
    return code.value.startswith("0") or kind != "integer"


def _infer_convention(
    column: ColumnSurvey, evident_conventions: set[Convention], numbers: bool
) -> Convention | None:
    """The convention that the other columns, or the file's separator, leave beyond doubt."""
    if len(evident_conventions) == 1 and (column.semicolons or evident_conventions != {"comma"}):
        return next(iter(evident_conventions))
    if (
        numbers
        and not evident_conventions
        and not column.semicolons
        and Clue.COMMA not in column.clues
    ):
        return "point"
    return None
