"""Decides the type of each column of text files, from all of its values in all files.

Nothing is guessed. A column that can be read in two ways, or that holds numbers with a few other
values among them, stays text and is marked as ambiguous: a task that uses it gets an error.
"""

import dataclasses
import json
import re
from collections.abc import Collection, Iterable, Mapping

import pyarrow as pa
import pyarrow.compute as pc

from fedbeam.core.contracts import arrays
from fedbeam.core.errors import InputError
from fedbeam.core.stores import schemas
from fedbeam.core.stores.readers import text_readings, text_surveys
from fedbeam.core.stores.readers.text_readings import READINGS, SERIAL, Convention
from fedbeam.core.stores.readers.text_surveys import SERIALS, Clue, ColumnSurvey
from fedbeam.protos.task_data_pb2 import Data

_NUMBERS = ("integer", "number")
_TEST_KINDS = [
    (pa.types.is_boolean, ("boolean",)),
    (pa.types.is_integer, _NUMBERS),
    (pa.types.is_floating, ("number",)),
    (pa.types.is_decimal, ("number",)),
    (pa.types.is_date, ("date", "timestamp")),
    (pa.types.is_timestamp, ("timestamp",)),
    (arrays.is_list, ("list",)),
]
"""For each type in the training data, the readings that a test set's text may have."""
_NAMES_A_DATE = re.compile(
    r"(?i:(?<![a-z])(date|day|datetime|timestamp))$|[a-z]Date$|(?i:^date[_ ])"
)


@dataclasses.dataclass(frozen=True)
class TrainingTypes:
    """How the training files were read, so that a test set is read in the same way."""

    schema: pa.Schema
    conventions: Mapping[str, Convention]
    """The decimal mark or the order of dates, for each column whose text showed one."""

    def types(self) -> dict[str, pa.DataType]:
        """The columns that have a certain type, by folded name."""
        certain = (f for f in self.schema if f.type != pa.null() and not f.metadata)
        return {schemas.fold_name(field.name): field.type for field in certain}


@dataclasses.dataclass(frozen=True)
class TypeDecision:
    """The type chosen for a column, and how its text is converted."""

    type: pa.DataType
    reading: int | None = None
    """A position in READINGS, or None if the column stays text."""
    ambiguity: str | None = None
    """The error to give a task that uses the column, if its type could not be decided."""
    has_placeholders: bool = True
    convention: Convention = ""
    """The decimal mark or the order of dates, if any cell depends on it."""
    takes_json: bool = False
    """Whether JSON's own numbers and booleans become text too, to match the other files."""

    def covers(self, field: pa.Field) -> bool:
        return schemas.is_untyped(field) or (self.takes_json and is_json_value(field))

    def type_of(self, given: pa.DataType) -> pa.DataType:
        """The type that `apply` gives: the decided one, within as many lists as `given` has."""
        return pa.list_(self.type_of(given.value_type)) if arrays.is_list(given) else self.type

    def apply(self, column: pa.Array | pa.ChunkedArray) -> pa.Array:
        cells = arrays.whole(column)
        if arrays.is_list(cells.type):
            offsets = arrays.offsets_of(pc.list_value_length(cells).fill_null(0).to_numpy())
            items = self.apply(cells.flatten())
            return pa.ListArray.from_arrays(offsets.astype("int32"), items, mask=cells.is_null())
        if self.reading is not None:
            cells = text_readings.trimmed(cells)
            values = text_readings.without_missing(cells) if self.has_placeholders else cells
            return READINGS[self.reading].parse(values)
        if pa.types.is_floating(cells.type):  # Arrow would write 1.0 as "1".
            texts = [value if value is None else json.dumps(value) for value in cells.to_pylist()]
            return pa.array(texts, pa.string())
        return pa.nulls(len(cells)) if self.type == pa.null() else cells.cast(pa.string())


def is_json_value(field: pa.Field) -> bool:
    """Whether the column has a type that JSON's syntax gives, or is lists of such."""
    return schemas.item_type(field.type) in (pa.int64(), pa.float64(), pa.bool_())


def decide(
    columns: Mapping[str, ColumnSurvey],
    data: Data,
    as_text: Iterable[str] = (),
    training: TrainingTypes | None = None,
) -> dict[str, TypeDecision]:
    """Each column's type. `data.types` overrules it, and the columns in `as_text` stay text.

    In a test set, a column that the `training` data has too is read as it is there.
    """
    kinds = {schemas.fold_name(name): kind.lower() for name, kind in data.types.items()}
    kinds |= {schemas.fold_name(name): "text" for name in as_text}
    # A column that only one convention fits tells which one the files follow.
    fitting = (
        {READINGS[index].convention for index in _fitting_readings(column, data)}
        for column in columns.values()
    )
    evident = {convention for found in fitting if len(found) == 1 for convention in found}
    types = training.types() if training else {}
    conventions = training.conventions if training else {}
    conventions = {schemas.fold_name(name): each for name, each in conventions.items()}
    decisions = {}
    for name, column in columns.items():
        key = schemas.fold_name(name)
        if key in types and key not in kinds:
            decision = _as_in_training(
                name, column, types[key], conventions.get(key, ""), data, evident
            )
        else:
            decision = _decide(name, column, kinds.get(key), data, evident)
        takes_json = bool(column.json_values) and decision.type == pa.string()
        decisions[name] = dataclasses.replace(decision, takes_json=takes_json)
    return decisions


def apply(
    table: pa.Table, decisions: Mapping[str, TypeDecision], blank: Collection[str] = ()
) -> pa.Table:
    """The table with each untyped column in its decided type, or with none if it is `blank`."""
    columns = [
        pa.nulls(len(column)) if name in blank else decision.apply(column) if decision else column
        for name, decision, column in zip(
            table.column_names, _covering(table.schema, decisions), table.columns, strict=True
        )
    ]
    return pa.table(columns, names=table.column_names)


def decided_schema(
    schema: pa.Schema, decisions: Mapping[str, TypeDecision], blank: Collection[str] = ()
) -> pa.Schema:
    """The schema of what `apply` gives."""
    types = (
        pa.null()
        if field.name in blank
        else decision.type_of(field.type)
        if decision
        else field.type
        for decision, field in zip(_covering(schema, decisions), schema, strict=True)
    )
    return pa.schema(zip(schema.names, types, strict=True))


def _covering(
    schema: pa.Schema, decisions: Mapping[str, TypeDecision]
) -> list[TypeDecision | None]:
    """For each column, the decision that converts it, if any."""
    found = map(decisions.get, schemas.respell(schema.names, list(decisions)))
    return [
        decision if decision and decision.covers(field) else None
        for decision, field in zip(found, schema, strict=True)
    ]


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
        field.name: text_surveys.survey(table, field.name, lambda row: f"{path}, row {row + 1:,}")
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
    if kind == "text":
        return TypeDecision(pa.null() if column.blank else text)
    if not kind and not column.values:
        return TypeDecision(pa.null() if column.blank or column.json_values else text)
    if not fits:
        furthest = max(_allowed_readings(data, kind), key=lambda index: column.misfit_rows[index])
        misfit = column.misfits[furthest]
        if kind:
            raise InputError(f"data.types.{name} is {kind}, but the column holds {misfit}")
        if abridged := column.clues.get(Clue.ABRIDGED):
            return TypeDecision(
                text,
                ambiguity=f"column {name!r}: {abridged} is an array that NumPy printed with most "
                "of its numbers left out: save the table as Parquet, or the arrays as lists",
            )
        mostly_text = 2 * column.typed_values + column.json_values <= column.values
        if mostly_text or Clue.CODE in column.clues:
            return TypeDecision(text)
        return TypeDecision(
            text,
            ambiguity=f"column {name!r} looks like numbers or dates, but {misfit} cannot be read "
            f"as one: correct it, or set data.types.{name} to text",
        )
    serial = [READINGS[index].kind for index in SERIALS if index not in column.misfits]
    if not kind and serial and _NAMES_A_DATE.search(name):
        return TypeDecision(
            text,
            ambiguity=f"column {name!r}: {column.misfits[0]} may be a spreadsheet's number for "
            f"a date; set data.types.{name} to {serial[0]}, or else to {READINGS[fits[0]].kind}",
        )
    narrowest = READINGS[fits[0]].kind
    if not kind and narrowest in _NUMBERS and _holds_codes(column, narrowest):
        return TypeDecision(text)
    return _choose(name, column, fits, evident_conventions)


def _as_in_training(
    name: str,
    column: ColumnSurvey,
    trained: pa.DataType,
    convention: Convention,
    data: Data,
    evident_conventions: set[Convention],
) -> TypeDecision:
    """Reads a test set's column as the type that it has in training, or as a wider one."""
    trained = schemas.item_type(trained) if column.listed else trained
    if trained in (pa.string(), pa.binary()):
        return TypeDecision(pa.null() if column.blank and not column.json_values else pa.string())
    if not column.values:
        return TypeDecision(pa.null())
    kinds = next((kinds for is_one, kinds in _TEST_KINDS if is_one(trained)), None)
    if not kinds or schemas.item_type(trained) == pa.string():
        return _decide(name, column, None, data, evident_conventions)
    allowed = [index for index in _allowed_readings(data) if READINGS[index].kind in kinds]
    if fits := [index for index in allowed if index not in column.misfits]:
        return _choose(name, column, fits, evident_conventions, convention)
    misfit = column.misfits[max(allowed, key=column.misfit_rows.__getitem__)]
    return TypeDecision(
        pa.string(),
        ambiguity=f"column {name!r} is {trained} in the training data, but {misfit} cannot be "
        f"read so: correct it, or set data.types.{name} to text",
    )


def _choose(
    name: str,
    column: ColumnSurvey,
    fits: list[int],
    evident_conventions: set[Convention],
    in_training: Convention = "",
) -> TypeDecision:
    """Chooses among the readings that fit every cell."""
    # The narrowest reading in each convention that fits.
    choices = {READINGS[index].convention: index for index in reversed(fits)}
    numbers = READINGS[fits[0]].kind in _NUMBERS
    chosen = fits[0]
    example = column.clues.get(Clue.POINT_OR_COMMA if numbers else Clue.YEAR_LAST)
    if len(choices) > 1 and example:
        evident = set(choices) & evident_conventions
        convention = _infer_convention(column, evident, numbers)
        if in_training in choices and not (evident and convention):
            convention = in_training
        if not convention:
            key = (
                "decimal to point or comma" if numbers else "date_order to day_first or month_first"
            )
            ambiguity = f"column {name!r}: {example} can be read in two ways; set data.{key}"
            return TypeDecision(pa.string(), ambiguity=ambiguity)
        chosen = choices[convention]
    reading = READINGS[chosen]
    return TypeDecision(
        reading.type,
        chosen,
        has_placeholders=column.has_placeholders,
        convention=reading.convention if example else "",
    )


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
