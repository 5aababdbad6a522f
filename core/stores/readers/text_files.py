"""CSV and JSON Lines, read by DuckDB. Cells stay text here; `text_types` decides what they are."""

import contextlib
import functools
import io
import json
import logging
import re
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fedbeam.core import files
from fedbeam.core.contracts import arrays
from fedbeam.core.errors import InputError
from fedbeam.core.stores import schemas
from fedbeam.protos.task_data_pb2 import Data

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection

_log = logging.getLogger(__name__)

SEMICOLONS = b"fedbeam.semicolons"
"""Schema metadata: the separator is that of countries which write a decimal comma."""

MAX_LINE_BYTES = 16 << 20
MAX_JSON_DEPTH = 16
MAX_JSON_KEYS = 5000

_CODECS = {"gz": "gzip", "zst": "zstd", "bz2": "bz2"}
_TOTAL = re.compile("(Grand )?[Tt]otals?:?|TOTAL:?|Sum:?")
_SENTINEL_LINE = "\x04end"
_HEADER_WITHIN_ROWS = 100
_HEAD_CHARACTERS = 1 << 18
_SNIFFED_LINES = 20_480
_MIN_BATCH_LINES = 2048
_BATCH_BYTES = 8 << 20
# Short rows are padded with nulls and an empty cell is "", so that the two can be told apart.
_CSV_OPTIONS = (
    "header = false, comment = '', quote = '\"', all_varchar = true, parallel = false, "
    f"null_padding = true, nullstr = chr(0), max_line_size = {MAX_LINE_BYTES}"
)
_JSON_OPTIONS = f"records = true, maximum_object_size = {MAX_LINE_BYTES}"
_JSON_SURVEY = (
    "sample_size = -1, field_appearance_threshold = 0, "
    f"map_inference_threshold = -1, maximum_depth = {MAX_JSON_DEPTH}"
)


@functools.cache
def _database() -> "DuckDBPyConnection":
    import duckdb

    offline = {"autoinstall_known_extensions": False, "autoload_known_extensions": False}
    database = duckdb.connect(config={**offline, "temp_directory": ""})
    database.execute("SET GLOBAL TimeZone = 'UTC'")
    return database


def connect() -> "DuckDBPyConnection":
    """A DuckDB connection for one thread. It neither downloads nor loads extensions."""
    return _database().cursor()


@contextlib.contextmanager
def _opened(
    path: str, data: Data, head: bool = False
) -> Iterator[tuple["DuckDBPyConnection", str, int]]:
    """A connection, and a UTF-8 copy of the file with its size.

    DuckDB sees only the copy's name, since it would take the user's for a pattern or a URL.
    """
    import duckdb

    codec = _CODECS.get(path.rpartition(".")[2].lower())
    with connect() as connection, tempfile.NamedTemporaryFile("w", encoding="utf-8") as copy:
        try:
            with files.open_read(path) as raw:
                text = io.TextIOWrapper(pa.input_stream(raw, compression=codec), data.encoding)
                start = text.read(_HEAD_CHARACTERS).lstrip("\ufeff") + text.readline()
                copy.write(start if start.strip() else "")
                if not head:
                    shutil.copyfileobj(text, copy, 1 << 20)
            copy.flush()
            yield connection, copy.name, copy.tell()
        except UnicodeError as error:
            raise InputError(
                f"{path} is not {data.encoding} text: set data.encoding, such as utf-16 or cp1252"
            ) from error
        except (duckdb.Error, OSError) as error:
            lines = re.split(r"\n\s*(?:Possible|LINE|Try |The search)", str(error))[0].splitlines()
            cause = " ".join(line[:200] for line in lines[:4]).replace(copy.name, path)
            cause = re.sub(r"^(Invalid Input|Binder) Error: | Try auto-detecting.*", "", cause)
            raise InputError(f"cannot read {path}: {cause}") from error


def read_csv(path: str, data: Data, head: bool = False) -> Iterator[pa.Table]:
    """Batches of untyped columns; with `head`, of the first lines only. Blank rows are skipped."""
    with _opened(path, data, head) as (connection, copy, size):
        if not size:
            return
        with open(copy, "rb") as file:  # Long lines make for a smaller sample, and batches.
            lines = max(file.read(_BATCH_BYTES).count(b"\n") + 1, _MIN_BATCH_LINES)
        [(delimiter, escape, width)] = connection.execute(
            "SELECT Delimiter, Escape, len(Columns) "
            f"FROM sniff_csv(?, sample_size = {min(lines, _SNIFFED_LINES)}, {_CSV_OPTIONS})",
            [copy],
        ).fetchall()
        schemas.check_width(width, path)
        with open(copy, "a", encoding="utf-8") as file:
            file.write(f"\n{_SENTINEL_LINE}\n")
        rows = connection.sql(
            f"FROM read_csv(?, delim = ?, escape = ?, columns = ?, auto_detect = false, skip = 0, "
            f"{_CSV_OPTIONS})",
            params=[copy, delimiter, "\\" if escape == "\\" else '"', _varchars(width)],
        )
        # Short rows are padded, so a batch of them holds far more than their bytes.
        batches = rows.to_arrow_reader(max(min(lines, _BATCH_BYTES // width), _MIN_BATCH_LINES))
        yield from _rows_below_header(_until_sentinel(batches, path), path, delimiter)


def _until_sentinel(batches: Iterable[pa.RecordBatch], path: str) -> Iterator[pa.RecordBatch]:
    """Yields the batches up to the sentinel line that was appended to the file.

    DuckDB silently drops all that follows an unclosed quote, so a missing sentinel reveals one.
    """
    rows = 0
    for batch in batches:
        if len(batch) and batch[0][-1].as_py() == _SENTINEL_LINE:
            yield batch[:-1]
            return
        rows += len(batch)
        yield batch
    raise InputError(f"{path} is cut short within quotes, or has a stray quote, near line {rows:,}")


def _rows_below_header(
    batches: Iterable[pa.RecordBatch], path: str, delimiter: str
) -> Iterator[pa.Table]:
    """Yields the data rows below the header, without blank rows or repeated headers."""
    header: dict[int, str] = {}
    rows_read, last_table = 0, None
    for batch in batches:
        cells = list(map(_trimmed, batch.columns))
        filled = np.stack([np.diff(arrays.bytes_of(column)[1]) > 0 for column in cells])
        is_data = np.logical_or.reduce(filled)
        if not is_data.any():
            continue
        if not header:
            row = _header_row(filled[:, : _HEADER_WITHIN_ROWS + is_data.argmax()])
            if titles := is_data[:row].sum():
                _log.info("%s: the header is below %d other lines", path, titles)
            is_data[:row] = False
            header = {
                int(index): cells[index][row].as_py() for index in np.flatnonzero(filled[:, row])
            }
            schemas.check_names(list(header.values()), path)
            if len(cells) == 1 and re.search("[,;\t]", header[0]):  # DuckDB found no dialect.
                raise InputError(f"{path} is cut short within quotes, or has a stray quote")
        repeats = np.flatnonzero(is_data)  # Files that were joined keep their headers.
        for index, name in header.items():
            if len(repeats):
                repeats = repeats[_to_mask(pc.equal(cells[index], name))[repeats]]
        is_data[repeats] = False
        last = max(header)
        uneven = is_data & (_to_mask(cells[last].is_null()) | filled[last + 1 :].any(axis=0))
        if uneven.any():
            row = int(uneven.argmax())
            found = [column[row].as_py() for column in cells if column[row].is_valid]
            raise InputError(
                f"{path}: row {rows_read + is_data[: row + 1].sum():,} has {len(found)} fields and "
                f"the header has {last + 1}: {delimiter.join(found)[:80]!r}"
            )
        metadata = {SEMICOLONS: b""} if delimiter == ";" else None
        schema = pa.schema(map(schemas.untyped, header.values()), metadata)
        has_no_blanks = (filled | ~is_data).all(axis=1)
        kept = [
            cells[index] if has_no_blanks[index] else pc.if_else(filled[index], cells[index], None)
            for index in header
        ]
        table = pa.table(kept, schema=schema)
        if is_data.any():
            rows_read += int(is_data.sum())
            last_table = table if is_data.all() else table.filter(is_data)
            yield last_table
    if last_table:
        _refuse_total(last_table, f"{path}: row {rows_read:,}")


def _refuse_total(table: pa.Table, place: str) -> None:
    """Raises InputError if the last row is a spreadsheet's total, which would pass for a client."""
    column = next((column for column in table.columns if column[-1].is_valid), None)
    if (
        column
        and _TOTAL.fullmatch(column[-1].as_py())
        and pc.sum(pc.equal(column, column[-1])).as_py() == 1
    ):
        raise InputError(f"{place}, {column[-1].as_py()!r}, is a total and no example: delete it")


def _trimmed(cells: pa.Array) -> pa.Array:
    """Returns the cells without surrounding white space."""
    # A quick test first: read as int8, every byte of any UTF-8 white space is at most 32.
    spaced = arrays.bytes_of(cells)[0].view(np.int8).min(initial=127) <= ord(" ")
    return pc.utf8_trim_whitespace(cells) if spaced else cells


def _varchars(width: int) -> dict[str, str]:
    return {f"c{index}": "VARCHAR" for index in range(width)}


def _to_mask(condition: pa.Array) -> np.ndarray:
    return condition.fill_null(False).to_numpy(zero_copy_only=False)


def _header_row(filled: np.ndarray) -> int:
    """Returns the first row that is nearly as full as any: a title or a note fills few cells.

    `filled[column, row]` says whether a cell has text.
    """
    counts = filled.sum(axis=0)
    if len(filled) > 1:
        counts += filled[1] & ~filled[0]  # pandas leaves its index without a name.
    return int(np.argmax(3 * counts > 2 * counts.max()))


def read_json(path: str, data: Data, as_text: list[str]) -> Iterator[pa.Table]:
    """Batches with JSON's own types. Strings, mixed values and keys in `as_text` are untyped."""
    with _opened(path, data) as (connection, copy, size):
        if not size:
            return
        found = _json_columns(connection, copy, path)
        named = set(map(schemas.fold_name, as_text))
        columns, untyped = {}, set()
        for name, kind in found.items():
            scalar = re.fullmatch(r'[A-Z" ]+', kind)
            keeps_json_type = kind in ("BIGINT", "DOUBLE", "BOOLEAN")
            if scalar and (not keeps_json_type or schemas.fold_name(name) in named):
                untyped.add(name)
            columns[name] = "VARCHAR" if name in untyped else kind
        rows = connection.sql(
            f"FROM read_json(?, columns = ?, {_JSON_OPTIONS})", params=[copy, columns]
        )
        for batch in rows.to_arrow_reader(8192):
            fields = [schemas.untyped(f.name) if f.name in untyped else f for f in batch.schema]
            yield schemas.plain_table(pa.table(batch.columns, schema=pa.schema(fields)))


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
            raise InputError(f"{path} has more different keys than the limit of {MAX_JSON_KEYS:,}")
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
