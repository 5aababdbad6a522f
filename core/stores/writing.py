"""Writes a store's parts, then its indexes, and its manifest last. docs/data.md has the format."""

import base64
import dataclasses
import os
import secrets
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from fedbeam.core import files
from fedbeam.core.contracts import arrays
from fedbeam.core.contracts.population import RECORD
from fedbeam.core.stores import folders, ids, pages, schemas
from fedbeam.core.stores.readers import example_parsing
from fedbeam.core.stores.store import PLACE, Store

# Small pages make a cohort quick to read. A full scan pays for each column of each page, so wide
# tables get larger pages.
_PAGE_BYTES = 4096
_PAGE_BYTES_PER_COLUMN = 512

ClientExamples: TypeAlias = pa.Table | Sequence[bytes]


@dataclasses.dataclass(frozen=True)
class Part:
    """One file of examples, and a row of the index for each client in it."""

    name: str
    size: int
    checksum: str | None
    index: pa.Table


@dataclasses.dataclass(frozen=True)
class CollectionContents:
    """One collection, ready to commit."""

    uri: str
    schema: pa.Schema
    records: bool
    """The parts hold serialized records, and `schema` gives the features found in them."""
    parts: Sequence[Part]
    selector: bytes | None = None
    """The whole ExampleSelector that it answers, where the URI alone does not identify it."""
    unreadable: Mapping[str, str] = dataclasses.field(default_factory=dict)
    copied: bool = False
    """Every client has the examples of the one client in the parts."""
    conventions: Mapping[str, str] = dataclasses.field(default_factory=dict)
    """The decimal mark or the order of dates that each column of a text file was read with."""


def write_part(edition: str, table: pa.Table, clients: pa.Array, counts: np.ndarray) -> Part:
    """Writes rows that are grouped by client. No client is empty, and none spans two pages."""
    table = table.combine_chunks()
    starts = arrays.offsets_of(counts)
    sizes = np.diff(arrays.offsets_of(arrays.row_sizes(table))[starts])
    target = max(_PAGE_BYTES, _PAGE_BYTES_PER_COLUMN * table.num_columns)
    bounds = arrays.cut(sizes + counts, target)
    rows = starts[bounds]
    written = pages.write(edition, table, rows, durable=True)
    offset, length, checksum = np.array(
        [(page.offset, page.length, page.checksum) for page in written]
    ).T
    page = np.repeat(np.arange(len(written)), np.diff(bounds))
    index = {
        "id": clients,
        "count": counts,
        "size": sizes,
        "offset": offset[page],
        "length": length[page],
        "checksum": checksum[page],
        "page_rows": np.diff(rows)[page],
        "row": starts[:-1] - rows[page],
    }
    path, size = written[0].path, int(offset[-1] + length[-1])
    return Part(os.path.basename(path), size, files.checksum(path), pa.table(index))


def commit(
    edition: str,
    collections: Sequence[CollectionContents],
    clients: pa.Array,
    source: dict[str, Any],
    split: str,
    rules: int = 0,
) -> None:
    """Finishes an edition by writing its indexes and its manifest.

    `clients` are ids to include even if they have no rows. `source` says what the store was made
    of, `split` how its examples were given to clients, and `rules` which readers read its files.
    """
    stored_ids = [
        arrays.whole(part.index["id"])
        for collection in collections
        if not collection.copied
        for part in collection.parts
    ]
    population, _ = ids.rank(pa.chunked_array([*stored_ids, clients], pa.string()))
    keys = ids.keys(population)
    entries = [_write_index(edition, collection, population, keys) for collection in collections]
    folders.write_json(
        edition,
        folders.MANIFEST,
        clients=len(population),
        collections=entries,
        source=source,
        split=split,
        rules=rules,
    )


def _write_index(
    edition: str, contents: CollectionContents, population: pa.Array, keys: np.ndarray
) -> folders.CollectionEntry:
    """Writes a collection's index, with a row for every client, and returns its manifest entry."""
    columns = {name: np.zeros(len(population), np.int64) for name in ("count", "size", *PLACE)}
    if contents.parts:
        rows = pa.concat_tables(part.index for part in contents.parts)
        lengths = [part.index.num_rows for part in contents.parts]
        rows = rows.append_column("part", [np.repeat(np.arange(len(lengths)), lengths)])
        where = slice(None) if contents.copied else pc.index_in(rows["id"], population).to_numpy()
        for name, values in columns.items():
            values[where] = rows[name].to_numpy()
    failed = pc.index_in(population, pa.array(contents.unreadable, pa.string()))
    causes = pa.array(contents.unreadable.values(), pa.string()).take(failed)
    name = f"index-{secrets.token_hex(8)}.parquet"
    with files.writing(files.join(edition, name)) as draft, pa.OSFile(draft, "wb") as file:
        table = pa.table({"id": population, "key": keys, **columns, "error": causes})
        pq.write_table(table, file, use_dictionary=False, write_page_checksum=True)
    return {
        "uri": contents.uri,
        "selector": None if contents.selector is None else contents.selector.hex(),
        "records": contents.records,
        "copied": contents.copied,
        "schema": base64.b64encode(contents.schema.serialize()).decode(),
        "examples": int(columns["count"].sum()),
        "digest": pages.digest(
            np.stack([keys.view(np.int64), columns["count"], columns["checksum"]])
        ),
        "index": name,
        "index_crc32c": files.checksum(files.join(edition, name)),
        "parts": [
            {"name": part.name, "size": part.size, "crc32c": part.checksum}
            for part in contents.parts
        ],
        "conventions": dict(contents.conventions),
    }


def write_store(
    folder: str | os.PathLike[str],
    clients: Mapping[str, ClientExamples],
    collections: Mapping[str, Mapping[str, ClientExamples]] | None = None,
) -> Store:
    """Writes a store from examples that are in memory.

        store = write_store("stores/tiny", {"alice": pa.table({"x": [1.0, 2.0]})})

    Args:
        folder: A new or empty folder, or a store to replace.
        clients: For each client id, an Arrow table or a list of serialized records.
        collections: Further such mappings, by `collection_uri`, for plans that read several.

    Returns:
        The store, opened.

    Raises:
        InputError: The folder holds other files, or the clients' tables do not agree.
    """
    folder = files.absolute(folder)
    folders.claim(folder)
    edition = files.join(folder, secrets.token_hex(8))
    _lock = folders.EditionLock(edition, create=True)
    given = {"": clients, **(collections or {})}
    contents = [_write_collection(edition, uri, examples) for uri, examples in given.items()]
    client_ids = pa.array(
        [client for examples in given.values() for client in examples], pa.string()
    )
    commit(edition, contents, client_ids, source={}, split="as given")
    folders.publish(edition)
    return Store(edition)


def _write_collection(
    edition: str, uri: str, clients: Mapping[str, ClientExamples]
) -> CollectionContents:
    order, _ = ids.rank(
        pa.array([client for client in clients if len(clients[client])], pa.string())
    )
    nonempty = {client: clients[client] for client in order.to_pylist()}
    tables = {client: rows for client, rows in clients.items() if isinstance(rows, pa.Table)}
    if tables:
        tables = {
            f"client {client!r}": schemas.plain_table(tables[client])
            for client in nonempty or tables
        }
        schema = schemas.unify({place: rows.schema for place, rows in tables.items()})
        table = pa.concat_tables(schemas.conform(tables[place], schema, place) for place in tables)
    else:
        records = pa.array(
            [record for rows in nonempty.values() for record in rows], pa.large_binary()
        )
        schema, table = example_parsing.survey(records).schema(), pa.table({RECORD: records})
    counts = np.array([len(rows) for rows in nonempty.values()], np.int64)
    parts = [write_part(edition, table, order, counts)] if nonempty else []
    return CollectionContents(uri, schema, not tables, parts)
