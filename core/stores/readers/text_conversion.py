"""Converts columns of text to the types that `text_types` has decided."""

import dataclasses
import json
from collections.abc import Collection, Mapping

import pyarrow as pa
import pyarrow.compute as pc

from fedbeam.core.contracts import arrays
from fedbeam.core.stores import schemas
from fedbeam.core.stores.readers import text_readings
from fedbeam.core.stores.readers.text_readings import READINGS, Convention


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
