"""JSON Lines, read by DuckDB. Strings stay text here; `text_types` decides what they are."""

import json
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import pyarrow as pa
import pyarrow.compute as pc

from fedbeam.core.errors import InputError
from fedbeam.core.stores import schemas
from fedbeam.core.stores.readers import leaf, text_files
from fedbeam.core.stores.readers.text_files import MAX_LINE_BYTES
from fedbeam.protos.task_data_pb2 import Data

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection

MAX_JSON_DEPTH = 16
MAX_JSON_KEYS = 5000

_JSON_OPTIONS = f"records = true, maximum_object_size = {MAX_LINE_BYTES}"
_JSON_SURVEY = (
    "sample_size = -1, field_appearance_threshold = 0, "
    f"map_inference_threshold = -1, maximum_depth = {MAX_JSON_DEPTH}"
)
_ORIENT = 'If pandas wrote it, write it again with orient="records"'
_OWN_TYPES = ("bigint", "double", "boolean")
"""What JSON itself can say of a value. DuckDB's other types are guesses from one file's strings."""


def read_json(path: str, data: Data) -> Iterator[pa.Table]:
    """Batches with JSON's own types, and an object's fields as columns.

    Strings and mixed values are untyped, at any depth and in lists too. So are the client ids and
    the keys in `data.types`.
    """
    with text_files.utf8_copy(path, data) as (connection, copy, size):
        if not size:
            return
        if content := leaf.parse(copy, path):
            yield from leaf.tables(content, path)
            return
        as_text = set(map(schemas.fold_name, [data.partition.column, *data.types]))
        untyped: dict[str, str] = {}
        found = _json_columns(connection, copy, path)
        kinds = {name: connection.sqltype(kind) for name, kind in found.items()}
        if _is_pandas_frame(kinds) and _count(connection, copy) == 1:
            raise InputError(f"{path} is one JSON object, not one for each example. {_ORIENT}")
        columns = {name: _type_to_read(kinds[name], name, as_text, untyped) for name in kinds}
        rows = connection.sql(
            f"FROM read_json(?, columns = ?, {_JSON_OPTIONS})", params=[copy, columns]
        )
        for batch in rows.to_arrow_reader(8192):
            table = schemas.plain_table(pa.Table.from_batches([batch]))
            schemas.check_names(table.column_names, path)
            fields = [
                field.with_metadata(schemas.UNTYPED) if field.name in untyped else field
                for field in table.schema
            ]
            values = [
                _without_empty_objects(table[name]) if untyped.get(name) == "JSON" else table[name]
                for name in table.column_names
            ]
            yield pa.table(values, schema=pa.schema(fields))


def _is_pandas_frame(kinds: dict[str, Any]) -> bool:
    """Whether objects with these keys are what `to_json` writes in an orient other than records."""
    if set(kinds) - {"index"} in ({"columns", "data"}, {"schema", "data"}):
        return True
    if any(kind.id != "struct" for kind in kinds.values()):
        return False
    inner = {tuple(key for key, _ in kind.children) for kind in kinds.values()}
    return len(inner) == 1 and any(all(map(str.isdecimal, keys)) for keys in (kinds, *inner))


def _count(connection: "DuckDBPyConnection", copy: str) -> int:
    query = f"SELECT count(*) FROM read_json_objects(?, maximum_object_size = {MAX_LINE_BYTES})"
    return connection.execute(query, [copy]).fetchall()[0][0]


def _without_empty_objects(cells: pa.ChunkedArray) -> pa.ChunkedArray:
    """An object without fields fills no column. DuckDB gives it as text, if a file has no other."""
    return pc.if_else(pc.equal(cells, "{}"), None, cells) if cells.type == pa.string() else cells


def _type_to_read(kind: Any, name: str, as_text: set[str], untyped: dict[str, str]) -> str:
    """Returns DuckDB's type with text in place of each guess. Notes the guesses in `untyped`."""
    if kind.id == "struct":
        fields = (
            '"{}" {}'.format(
                key.replace('"', '""'), _type_to_read(field, f"{name}.{key}", as_text, untyped)
            )
            for key, field in kind.children
        )
        return f"STRUCT({', '.join(fields)})"
    if kind.id == "list":
        return _type_to_read(kind.children[0][1], name, as_text, untyped) + "[]"
    if kind.id == "map" or (kind.id in _OWN_TYPES and schemas.fold_name(name) not in as_text):
        return str(kind)
    untyped[name] = str(kind)
    return "VARCHAR"


def _json_columns(connection: "DuckDBPyConnection", copy: str, path: str) -> dict[str, str]:
    """The keys of all lines, each with DuckDB's type for its values."""
    import duckdb

    try:
        # DuckDB's survey takes time in proportion to lines times keys.
        [(keys,)] = connection.execute(
            "SELECT count(DISTINCT key) FROM (SELECT unnest(regexp_extract_all(json, ?)) AS key "
            f"FROM (FROM read_json_objects(?, maximum_object_size = {MAX_LINE_BYTES}) "
            "LIMIT 20000))",
            [r'"[^"\\]*"\s*:', copy],
        ).fetchall()
        if keys > MAX_JSON_KEYS:
            raise InputError(
                f"{path} has more different keys than the limit of {MAX_JSON_KEYS:,}. {_ORIENT}"
            )
        query = f"DESCRIBE FROM read_json(?, {_JSON_OPTIONS}, {_JSON_SURVEY})"
        found = {name: kind for name, kind, *_ in connection.execute(query, [copy]).fetchall()}
    except duckdb.Error:
        _raise_for_bad_line(copy, path)
        raise
    schemas.check_names(list(found), path)
    # Of keys that differ only in case, DuckDB renames the later, which then matches nothing.
    folded = set(map(schemas.fold_name, found))
    for name in found:
        key, _, number = name.rpartition("_")
        if number.isdecimal() and key not in found and schemas.fold_name(key) in folded:
            query = f"SELECT count(#1) FROM read_json(?, columns = ?, {_JSON_OPTIONS})"
            if connection.execute(query, [copy, {name: "JSON"}]).fetchall() == [(0,)]:
                raise InputError(f"{path} spells the key {key!r} in more than one letter case")
    return found


def _raise_for_bad_line(copy: str, path: str) -> None:
    """Raises InputError for the first bad line, if any. DuckDB names the wrong line, or none."""
    with open(copy, encoding="utf-8") as lines:
        for number, line in enumerate(lines, 1):
            if line.strip() in ("[", "{"):  # One JSON document, whose lines mean nothing.
                return
            try:
                if not line.strip() or isinstance(json.loads(line), dict):
                    continue
            except RecursionError:
                raise InputError(f"{path}: line {number:,} is nested too deeply") from None
            except ValueError:
                pass
            raise InputError(f"{path}: line {number:,} is not a JSON object: {line.strip()[:60]!r}")
