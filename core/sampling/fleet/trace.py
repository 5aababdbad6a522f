"""A trace: a table of measured devices, a row each."""

import difflib
import functools

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fedbeam.core import files, randomness
from fedbeam.core.contracts.population import Population
from fedbeam.core.contracts.seeds import whole_seed
from fedbeam.core.errors import InputError
from fedbeam.core.stores import schemas
from fedbeam.core.stores.readers import finding, formats, text_conversion, text_types
from fedbeam.protos.task_data_pb2 import Data
from fedbeam.protos.task_pb2 import Task

KEY = "fleet.trace"
ID = "client_id"
MAX_BYTES = 1 << 30
RANGES = {
    "examples_per_second": (1e-9, 1e12),
    "download_mbps": (1e-9, 1e12),
    "upload_mbps": (1e-9, 1e12),
    "dropout": (0, 1),
    "start_hour": (0, 24),
    "hours": (0, 24),
}


def read_trace(task: Task) -> pa.Table:
    """Returns the trace's known columns, checked and under their standard names."""
    path = task.fleet.trace
    if not files.stat(path):
        raise InputError(f"{KEY}: {path} is not a file")
    (file,) = finding.find([path], KEY, otherwise="csv")
    if file.size > MAX_BYTES:
        raise InputError(f"{KEY}: {path} is larger than the limit of {MAX_BYTES >> 30} GiB")
    return _read(file, task.data.decimal or None, task.data.encoding)


@functools.lru_cache(maxsize=1)
def _read(file: finding.File, decimal: str | None, encoding: str) -> pa.Table:
    place = f"{KEY}: {file.path}"
    data = Data(decimal=decimal, encoding=encoding)
    batches = [table for _, table in formats.read(file, data) if table.num_rows]
    if not batches:
        raise InputError(f"{place} has no rows")
    table = _known_columns(pa.concat_tables(batches), place)
    decisions = text_types.decide_table(table, place, data, [ID])
    table = text_conversion.apply(table, decisions)
    columns = {}
    for name, column in zip(table.column_names, table.columns, strict=True):
        if name in decisions and (ambiguity := decisions[name].ambiguity):
            # The data's remedy of reading the column as text would not help here.
            raise InputError(ambiguity.partition(", or set data.types")[0])
        columns[name] = _ids(column, place) if name == ID else _numbers(column, name, place)
    return pa.table(columns)


def _known_columns(table: pa.Table, place: str) -> pa.Table:
    known: dict[str, str] = {}
    for written in table.column_names:
        name = "_".join(schemas.fold_name(written).split())
        if name in known:
            raise InputError(f"{place} has two columns for {name}")
        if name == ID or name in RANGES:
            known[name] = written
        elif near := difflib.get_close_matches(name, [ID, *RANGES], n=1, cutoff=0.8):
            raise InputError(f"{place} has a column {written!r}; did you mean {near[0]!r}?")
    if not known.keys() - {ID}:
        raise InputError(f"{place} has none of the columns {', '.join(RANGES)}")
    if ("start_hour" in known) != ("hours" in known):
        raise InputError(f"{place}: a daily window needs both start_hour and hours")
    fields = [table.field(written).with_name(name) for name, written in known.items()]
    schema = pa.schema(fields, table.schema.metadata)
    return pa.table([table[written] for written in known.values()], schema=schema)


def _refuse_gaps(column: pa.ChunkedArray, name: str, place: str) -> None:
    if column.null_count:
        row = pc.index(column.is_null(), True).as_py()
        raise InputError(f"{place}: device {row + 1} has no {name}")


def _numbers(column: pa.ChunkedArray, name: str, place: str) -> np.ndarray:
    _refuse_gaps(column, name, place)
    try:
        values = column.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
    except pa.ArrowException as error:
        raise InputError(f"{place}: {name} must hold numbers: {error}") from error
    low, high = RANGES[name]
    wrong = np.flatnonzero(~((values >= low) & (values <= high)))  # NaN is out of range too.
    if len(wrong):
        raise InputError(
            f"{place}: device {wrong[0] + 1} has {name} {values[wrong[0]]:g}, "
            f"which must be from {low:g} to {high:g}"
        )
    return values


def _ids(column: pa.ChunkedArray, place: str) -> pa.ChunkedArray:
    _refuse_gaps(column, ID, place)
    try:
        ids = column.cast(pa.string())
    except pa.ArrowException as error:
        raise InputError(f"{place}: {ID} must hold text or whole numbers: {error}") from error
    counts = pc.value_counts(ids)
    if len(counts) < len(ids):
        repeated = counts.field("values").filter(pc.greater(counts.field("counts"), 1))[0]
        raise InputError(f"{place} has more than one row for client {repeated.as_py()!r}")
    return ids


def traced_columns(task: Task, population: Population) -> dict[str, np.ndarray]:
    """Each client's row: the one with its id or, where the table has no ids, one at random."""
    table, path, seed = read_trace(task), task.fleet.trace, whole_seed(task)
    if ID in table.column_names:
        rows = pc.index_in(population.ids.cast(pa.string()), table[ID])
        if rows.null_count:
            missing = population.ids.filter(rows.is_null())
            raise InputError(
                f"{KEY}: {path} has no row for client {missing[0].as_py()!r} ({len(missing)} of "
                f"{len(rows)} lack one). Without a {ID} column, each client draws a row"
            )
    else:
        rows = randomness.client_bits(population.keys, seed, "device", "row") % table.num_rows
    return {name: table[name].take(rows).to_numpy() for name in table.column_names if name != ID}
