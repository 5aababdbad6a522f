"""Arrow columns as SQLite's values, and back. SQLite has integers, floats, text and bytes."""

import json
from collections.abc import Sequence
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from fedbeam.core.aggregation import grouping
from fedbeam.core.contracts.arrays import to_python
from fedbeam.core.errors import InputError

DECLARED = {pa.int64(): "INTEGER", pa.float64(): "REAL", pa.string(): "TEXT", pa.binary(): "BLOB"}
_PYTHON = {int: pa.int64(), float: pa.float64(), str: pa.string(), bytes: pa.binary()}


def stored_type(kind: pa.DataType) -> pa.DataType:
    """The type that SQLite sees. A duration is a count of its unit."""
    types = pa.types
    if types.is_integer(kind) or types.is_boolean(kind) or types.is_duration(kind):
        return pa.int64()
    if types.is_decimal(kind):
        return pa.float64() if kind.scale else pa.int64()
    if types.is_floating(kind):
        return pa.float64()
    if types.is_binary(kind) or types.is_fixed_size_binary(kind) or types.is_null(kind):
        return pa.binary()
    return pa.string()


def to_sqlite(column: pa.ChunkedArray, name: str) -> pa.ChunkedArray:
    """Dates and times become ISO text in UTC, lists become JSON, and NaN becomes null."""
    kind = column.type
    if pa.types.is_nested(kind):
        texts = [None if row is None else _json(row) for row in to_python(column)]
        return pa.chunked_array([texts], pa.string())
    if pa.types.is_timestamp(kind):
        column = column.cast(pa.timestamp(kind.unit))
    try:
        column = column.cast(stored_type(kind))
    except pa.ArrowInvalid as error:
        raise InputError(f"column {name!r} does not fit SQLite's integers: {error}") from None
    if pa.types.is_timestamp(kind) or pa.types.is_time(kind):
        return pc.replace_substring_regex(column, r"\.0+$", "")
    return canonical(column)


def _json(row: Any) -> str:
    def encode_other(value: Any) -> str:
        return value.hex() if isinstance(value, bytes) else str(value)

    return json.dumps(row, default=encode_other, ensure_ascii=False, separators=(",", ":"))


def canonical(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Turns NaN into null and -0.0 into 0.0: SQLite has no NaN, and its two zeros are equal."""
    if column.type != pa.float64():
        return column
    return pc.if_else(pc.is_nan(column), None, pc.add(column, 0.0))


def from_sqlite(values: Sequence[Any], name: str) -> pa.ChunkedArray:
    """A column of a query's result. Where integers and floats meet, all become floats."""
    kinds = set(map(type, values)) - {type(None)}
    if len(kinds) > 1:
        parts = [[value for value in values if type(value) is kind] for kind in kinds]
        grouping.unify(
            [pa.chunked_array([part]) for part in parts], name
        )  # Raises unless all are numbers.
        kinds = {float}
    kind = _PYTHON[kinds.pop()] if kinds else pa.null()
    return canonical(pa.chunked_array([pa.array(values, kind)]))


def is_restored(kind: pa.DataType) -> bool:
    """Whether SQLite changes keys of this type into another, so that `restore` is needed."""
    types = pa.types
    return types.is_boolean(kind) or types.is_date(kind) or types.is_timestamp(kind)


def restore(column: pa.ChunkedArray, kind: pa.DataType) -> pa.ChunkedArray:
    """Casts keys back to the type of the data's column that they came from, if all of them fit.

    They need not: a UNION can add a key such as 'total' to a column of dates.
    """
    try:
        naive = pa.timestamp(kind.unit) if pa.types.is_timestamp(kind) else kind
        restored = column.cast(naive).cast(kind)
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
        return column
    same = pa.types.is_null(column.type) or to_sqlite(restored, "").equals(column)
    return restored if same else column
