"""Users' files: finding them, telling their formats, and reading each a batch at a time."""

import contextlib
import dataclasses
import glob
import os
import re
import urllib.parse
from collections.abc import Iterator, Sequence

import pyarrow as pa
import pyarrow.parquet as pq
from google.protobuf.message import DecodeError

from fedbeam.core import files
from fedbeam.core.contracts.population import RECORD
from fedbeam.core.errors import InputError
from fedbeam.core.stores import folders, schemas
from fedbeam.core.stores.readers import example_parsing, text_files, text_types, tfrecord
from fedbeam.core.stores.store import Store
from fedbeam.protos.task_data_pb2 import Data

TEXT = ("csv", "jsonl")
RECORDS = ("tfrecord", "dataset")

_EXTENSIONS = {
    **dict.fromkeys(["parquet", "parq", "pq"], "parquet"),
    **dict.fromkeys(["tfrecord", "tfrecords", "tfrec"], "tfrecord"),
    **dict.fromkeys(["csv", "tsv", "txt"], "csv"),
    **dict.fromkeys(["jsonl", "ndjson", "json"], "jsonl"),
    **dict.fromkeys(["pb", "binpb"], "dataset"),
}
_ENDING = re.compile(
    rf"\.({'|'.join(_EXTENSIONS)})(-\d+(?:-of-\d+)?)?(\.(?:gz|zst|bz2))?$", re.IGNORECASE
)
_BATCH_BYTES = 64 << 20
_SAMPLE_ROWS = 128
_PEEK_BYTES = 2 << 20
_PEEK_FILES = 20


@dataclasses.dataclass(frozen=True, order=True)
class File:
    """One input file."""

    path: str
    size: int
    version: tuple[int, ...]
    """Changes whenever the content may have."""
    format: str
    folder_columns: tuple[tuple[str, str], ...] = ()
    """The columns of a partitioned Parquet data set, from folders named `column=value`."""

    @property
    def stem(self) -> str:
        """The name without its extension."""
        name = os.path.basename(self.path)
        stem, found = _ENDING.subn(r"\2", name)
        return stem if found else os.path.splitext(name)[0]


def find(
    patterns: Sequence[str], key: str, format: str = "", otherwise: str = "", store: str = ""
) -> list[File]:
    """Returns the files that paths, globs and folders name, sorted, except those inside `store`.

    Their format is `format`, or else what each name tells, or else `otherwise`. `key` is the task's
    key that gave the patterns, for errors.
    """
    found = {}
    is_store = store and folders.read_json(store, folders.POINTER)
    skipped_prefixes = (store + "/",) if is_store else ()
    for pattern in patterns:
        matched = files.match(pattern) or _files_in(pattern)
        matched = [info for info in matched if not info.path.startswith(skipped_prefixes)]
        if not matched:
            verb = "matches" if glob.has_magic(pattern) else "at"
            raise InputError(f"{key}: no file {verb} {pattern}")
        for info in matched:
            ending = _ENDING.search(info.path)
            kind = format or (_EXTENSIONS[ending[1].lower()] if ending else otherwise)
            if not kind:
                raise InputError(
                    f"{key}: cannot tell the format of {info.path} from its name, which should end "
                    "in .parquet, .tfrecord, .csv, .jsonl or .pb: set data.format, or use a glob "
                    "that leaves this file out"
                )
            columns = _folder_columns(info.path, pattern) if kind == "parquet" else ()
            found[info.path] = File(info.path, info.size, version(info), kind, columns)
    return sorted(found.values())


def _folder_columns(path: str, pattern: str) -> tuple[tuple[str, str], ...]:
    """Returns the (column, value) of each `column=value` folder on the path.

    Folders above the pattern's first wildcard are the same for all files, and do not count.
    """
    fixed = re.split(r"/[^/]*[*?]", pattern)[0].count("/") + 1
    pairs = (name.partition("=") for name in path.split("/")[fixed:-1] if "=" in name)
    return tuple((name, urllib.parse.unquote(value)) for name, _, value in pairs)


def version(info: files.FileInfo) -> tuple[int, ...]:
    """Returns numbers that change whenever the file's content may have.

    They include the inode's change time, since copying tools can restore the modification time.
    """
    changed = () if files.is_remote(info.path) else (os.stat(info.path).st_ctime_ns,)
    return info.size, info.version, *changed


def _files_in(folder: str) -> list[files.FileInfo]:
    """A folder's files, without the hidden ones and markers such as _SUCCESS."""
    start = len(folder.rstrip("/"))
    return [info for info in files.walk(folder) if not re.search("/[._]", info.path[start:])]


def read(file: File, data: Data) -> Iterator[tuple[bytes | None, pa.Table]]:
    """Batches of a file's rows, each with the serialized ExampleSelector that it is for, if any.

    A Dataset proto names its clients in a column CLIENT; a null record stands for no examples.
    """
    if file.format == "dataset":
        yield from _read_dataset(file.path)
        return
    if file.format == "parquet":
        tables = read_parquet(file)
    elif file.format == "tfrecord":
        tables = (pa.table({RECORD: records}) for records in tfrecord.read(file.path))
    elif file.format == "csv":
        tables = text_files.read_csv(file.path, data)
    else:
        tables = text_files.read_json(file.path, data, [data.partition.column, *data.types])
    for table in tables:
        yield None, table


@contextlib.contextmanager
def open_parquet(path: str) -> Iterator[pq.ParquetFile]:
    try:
        with files.open_read(path) if files.is_remote(path) else pa.OSFile(path) as source:
            yield pq.ParquetFile(
                source, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True
            )
    except (FileNotFoundError, PermissionError) as error:
        raise InputError(f"cannot read {path}: {os.strerror(error.errno or 0)}") from error
    except (OSError, pa.ArrowInvalid, pa.ArrowNotImplementedError) as error:
        raise InputError(f"{path} is cut short, corrupt or not Parquet: {error}") from error


def sample_parquet(file: File, row_groups: Sequence[int] | None = None) -> pa.Table:
    """The first few rows, which show the columns and a row's size in memory."""
    with open_parquet(file.path) as parquet:
        return _sample(parquet, file, row_groups)


def _sample(parquet: pq.ParquetFile, file: File, row_groups: Sequence[int] | None) -> pa.Table:
    schemas.check_names(parquet.schema_arrow.names, file.path)
    batch = next(parquet.iter_batches(_SAMPLE_ROWS, row_groups), None)
    table = _tidy_parquet(
        pa.Table.from_batches([batch] if batch else [], parquet.schema_arrow), file
    )
    schemas.check_names(table.column_names, file.path)
    return table


def read_parquet(
    file: File, row_groups: Sequence[int] | None = None, columns: Sequence[str] | None = None
) -> Iterator[pa.Table]:
    with open_parquet(file.path) as parquet:
        sample = _sample(parquet, file, row_groups)
        if not row_groups and parquet.metadata.num_rows == sample.num_rows:
            yield sample.select(columns or sample.column_names)
            return
        rows = max(1, _BATCH_BYTES * sample.num_rows // max(sample.nbytes, sample.num_rows, 1))
        for batch in parquet.iter_batches(rows, row_groups, columns):
            table = _tidy_parquet(pa.Table.from_batches([batch]), file)
            yield table.select(columns or table.column_names)


def _tidy_parquet(table: pa.Table, file: File) -> pa.Table:
    """Adds the columns that folder names give, drops pandas's index, and simplifies the types."""
    for name, value in file.folder_columns:
        if name not in table.column_names:
            cell = pa.scalar(None if value == "__HIVE_DEFAULT_PARTITION__" else value, pa.string())
            table = table.append_column(schemas.untyped(name), pa.repeat(cell, table.num_rows))
    row_numbers = [name for name in table.column_names if name.startswith("__index_level_")]
    return schemas.plain_table(table.drop_columns(row_numbers))


def _read_dataset(path: str) -> Iterator[tuple[bytes | None, pa.Table]]:
    from fedbeam.protos.plan_pb2 import Dataset

    try:
        dataset = Dataset.FromString(files.read(path))
    except DecodeError as error:
        raise InputError(f"{path} is cut short, corrupt or not a Dataset proto") from error
    groups: dict[bytes | None, tuple[list[str], list[bytes | None]]] = {}
    for number, client in enumerate(dataset.client_data, 1):
        if not client.client_id:
            raise InputError(f"{path}: client {number:,} of the Dataset proto has no client_id")
        chosen: list[tuple[bytes | None, Sequence[bytes]]] = [
            (s.selector.SerializeToString(), s.example) for s in client.selected_example
        ]
        if client.example or not chosen:
            chosen.insert(0, (None, client.example))
        for selector, examples in chosen:
            clients, records = groups.setdefault(selector, ([], []))
            records.extend(examples or [None])
            clients.extend([client.client_id] * (len(examples) or 1))
    for selector, (clients, records) in groups.items():
        yield selector, records_with_clients(clients, records)


def records_with_clients(clients: Sequence[str], records: Sequence[bytes | None]) -> pa.Table:
    owners = pa.array(clients, pa.string())
    return pa.table({RECORD: pa.array(records, pa.large_binary()), schemas.CLIENT: owners})


def peek_schema(data: Data) -> pa.Schema | None:
    """The examples' columns, from a quick look, or None where only sharding can tell.

    For CSV, the types are those of the first lines. Records and JSON name their own columns, so
    these are known only for small inputs.
    """
    if not data.files:
        if data.store and not data.provider and not data.collections:
            return Store(data.store).schema
        return None
    found = find(data.files, "data.files", data.format, store=data.store)
    largest = max(found[:_PEEK_FILES], key=lambda file: file.size)
    small = len(found) <= _PEEK_FILES and sum(file.size for file in found) <= _PEEK_BYTES
    if largest.format == "parquet":
        table = sample_parquet(largest)
    elif largest.format == "csv":
        try:
            table = next(text_files.read_csv(largest.path, data, head=True), None)
        except InputError:  # The first lines may end within quotes. Sharding reports a real fault.
            return None
    elif small and all(file.format == "tfrecord" for file in found):
        records = [batch for file in found for batch in tfrecord.read(file.path)]
        return example_parsing.survey(pa.concat_arrays(records)).schema() if records else None
    elif small and len(found) == 1 and largest.format == "jsonl":
        table = next((table for _, table in read(largest, data)), None)
    else:
        return None
    if table is None or not table.num_rows:
        return None
    schema = text_types.schema_of(table, largest.path, data, [data.partition.column])
    settled = all(field.type != pa.null() and not field.metadata for field in schema)
    return schema if settled else None
