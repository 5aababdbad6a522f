"""Reads a store: any cohort by the index, at a cost that does not depend on the population."""

import base64
import functools
import itertools
import os
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fedbeam.core import files
from fedbeam.core.contracts import arrays, tables
from fedbeam.core.contracts.population import RECORD, ClientRows
from fedbeam.core.errors import InputError, RunError, suggest
from fedbeam.core.stores import example_encoding, folders, pages, providers, schemas
from fedbeam.core.stores.readers import example_parsing

PLACE = ("part", "offset", "length", "checksum", "page_rows", "row")
"""The index's columns that locate a client: its page, and its first row in that page."""

REMEDY = "A run or `fedbeam shard` builds the store again, if the task names its input"

_BYTES_AT_ONCE = 16 << 20
_SLICE_BYTES = 1 << 14  # Runs with this much in each column are handed out without a copy.


class Store:
    """Clients' examples on disk, as `fedbeam shard`, a run or `write_store` left them.

        store = Store("stores/train")
        rows = store.read([0, 5], ["x", "y"])  # Clients by position in store.ids.
        records = list(store.provider("alice").make_dataset(b""))

    A Store pickles as its path, and goes on reading the same data if its folder is rebuilt.
    `len(store)` is the number of clients.

    Args:
        path: The store's folder, local or on gs://.
        collection: The position of the collection to read. `select` finds one by selector.

    Attributes:
        path: The edition that this object reads. `Store(store.path)` opens the same one.
        schema: The examples' columns.
        copied: Whether every client has the same rows, as under the shard policy OFF.
        has_records: Whether the input was serialized records, and not a table.
        conventions: The decimal mark or the order of dates that each text column was read with.
        rules: The version of the readers that read its files.
        manifest: The content of manifest.json.

    Raises:
        InputError: The folder is not a finished store.
    """

    def __init__(self, path: str | os.PathLike[str], collection: int = 0):
        folder = files.absolute(path)
        self.path = folders.current(folder)
        if not files.stat(files.join(self.path, folders.MANIFEST)):
            self.path = folders.only_edition(folder) or self.path
        self._lock = folders.EditionLock(self.path)
        manifest = folders.read_manifest(self.path)
        if manifest is None:
            if self.path != folder or files.stat(files.join(folder, folders.MANIFEST)):
                lost = files.join(self.path, folders.MANIFEST)
                raise InputError(f"{lost} is missing or damaged. {REMEDY}")
            raise InputError(f"{path} is not a finished store: `fedbeam shard` writes one")
        self.manifest, self._collection = manifest, collection
        self._entry = manifest["collections"][collection]
        self._parts = [files.join(self.path, part["name"]) for part in self._entry["parts"]]
        self._siblings: dict[int, Store] = {}
        self.schema = pa.ipc.read_schema(pa.py_buffer(base64.b64decode(self._entry["schema"])))
        self.copied: bool = self._entry["copied"]
        self.has_records: bool = self._entry["records"]
        self.conventions = self._entry.get("conventions", {})
        self.rules = manifest.get("rules", 1)

    def __reduce__(self) -> tuple[Any, ...]:
        return Store, (self.path, self._collection)

    def __len__(self) -> int:
        return self.manifest["clients"]

    def _read_index(self, *names: str) -> list[pa.Array]:
        path = files.join(self.path, self._entry["index"])
        try:
            table = tables.read_part(path, names)
        except (OSError, pa.ArrowException) as error:
            raise InputError(f"the store's index {path} is damaged. {REMEDY}") from error
        return [arrays.whole(table[name]) for name in names]

    @functools.cached_property
    def ids(self) -> pa.Array:
        """Each client's id, as text, sorted by length and then by bytes."""
        return self._read_index("id")[0]

    @functools.cached_property
    def keys(self) -> np.ndarray:
        """A uint64 hash of each client's id, which seeds that client's random choices."""
        return self._read_index("key")[0].to_numpy()

    @functools.cached_property
    def counts(self) -> np.ndarray:
        """Each client's number of examples. It may be 0."""
        return self._read_index("count")[0].to_numpy()

    @functools.cached_property
    def sizes(self) -> np.ndarray:
        """The size of each client's examples, in bytes."""
        return self._read_index("size")[0].to_numpy()

    @functools.cached_property
    def _places(self) -> list[np.ndarray]:
        return [column.to_numpy() for column in self._read_index(*PLACE)]

    @functools.cached_property
    def _errors(self) -> pa.Array:
        return self._read_index("error")[0]

    @property
    def source(self) -> dict[str, Any]:
        """What the store was made of. It is equal for equal content, whenever that was written."""
        source = self.manifest["source"]
        digests = [entry["digest"] for entry in self.manifest["collections"]]
        return source if source.get("files") else {**source, "examples": digests}

    def describe(self) -> dict[str, Any]:
        """Returns the store's totals, columns and collections, as JSON values."""
        counts = self.counts if len(self) else np.zeros(1)
        return {
            "path": self.path,
            "format_version": self.manifest["version"],
            "split": self.manifest["split"],
            "files": len(self.source.get("files", ())),
            "clients": len(self),
            "empty_clients": int((self.counts == 0).sum()),
            "examples": self._entry["examples"],
            "example_size_bytes": int(self.sizes.sum()),
            "examples_per_client": {
                "min": int(counts.min()),
                "median": float(np.median(counts)),
                "max": int(counts.max()),
            },
            "columns": {field.name: str(field.type) for field in self.schema},
            "collections": {
                entry["uri"]: entry["examples"]
                for entry in self.manifest["collections"]
                if entry["uri"]
            },
        }

    def select(self, selector: bytes) -> "Store":
        """Returns the collection that serves a plan's selector.

        A collection stored for exactly this selector comes first, then one with its URI. A store
        with a single collection serves any selector, unless the two have different URIs.

        Args:
            selector: A serialized ExampleSelector.

        Raises:
            InputError: No collection serves it.
        """
        from fedbeam.protos.plan_pb2 import ExampleSelector

        uri = providers.parse_selector(ExampleSelector, selector).collection_uri
        collections = self.manifest["collections"]
        for number, entry in enumerate(collections):
            if entry["selector"] == selector.hex():
                return self._open_collection(number)
        for number, entry in enumerate(collections):
            if entry["selector"] is None and entry["uri"] == uri:
                return self._open_collection(number)
        named = [number for number, entry in enumerate(collections) if entry["uri"] == uri]
        if len(named) == 1:
            return self._open_collection(named[0])
        if len(collections) == 1 and not (uri and collections[0]["uri"]):
            return self._open_collection(0)
        if named:
            raise InputError(f"the data has no examples for the plan's criteria in {uri!r}")
        hint = suggest(uri, [entry["uri"] for entry in collections if entry["uri"]])
        raise InputError(f"the plan reads collection {uri!r}, which the data lacks; {hint}")

    def _open_collection(self, number: int) -> "Store":
        if number != self._collection and number not in self._siblings:
            self._siblings[number] = Store(self.path, number)
        return self._siblings.get(number, self)

    def provider(self, client: int | str) -> providers.ExternalDatasetProvider:
        """Returns one client's examples as a plan reads them: as serialized records.

        Args:
            client: The client's id, or its position in `ids`.

        Raises:
            InputError: The store has no such client.
        """
        position = pc.index(self.ids, client).as_py() if isinstance(client, str) else client
        if not 0 <= position < len(self):
            raise InputError(f"the store has no client {client!r}")
        return _ClientProvider(self, position)

    def read(self, clients: np.ndarray, columns: Sequence[str]) -> ClientRows:
        """Reads the examples of some clients.

        Args:
            clients: Positions in `ids`.
            columns: Names from `schema`. The name "_record" gives each example serialized.

        Returns:
            The clients' rows in `table`, in the order asked for. Client i has rows `offsets[i]`
            to `offsets[i + 1]`. A client whose provider failed is listed in `unreadable`, and one
            with a bad record in `unparsable`.

        Raises:
            RunError: A page of the store is missing or fails its checksum.
        """
        clients = np.asarray(clients, np.int64)
        fields = pa.schema(
            [self.schema.field(name) for name in dict.fromkeys(columns) if name != RECORD]
        )
        for field in fields:
            schemas.require_certain(field)
        stored = schemas.RECORDS if self.has_records else self.schema
        needed = stored.names if self.has_records or RECORD in columns else fields.names
        table, counts, unreadable = self._read_stored(clients, stored, needed or stored.names[:1])
        offsets, unparsable = arrays.offsets_of(counts), {}
        if self.has_records and fields:
            records = arrays.whole(table[RECORD])
            table, causes = example_parsing.parse(records, fields)
            table = table.append_column(RECORD, records)
            # Last row first, so that a client's first bad record is the one that is reported.
            rows = np.array(sorted(causes, reverse=True), np.int64)
            owners = np.searchsorted(offsets, rows, side="right") - 1
            for row, owner in zip(rows.tolist(), owners.tolist(), strict=True):
                unparsable[owner] = f"record {row - offsets[owner] + 1} {causes[row]}"
        elif not self.has_records and RECORD in columns:
            table = table.append_column(RECORD, example_encoding.serialize(table))
        return ClientRows(table.select(list(columns)), offsets, unreadable, unparsable)

    def stored_rows(self, clients: np.ndarray) -> pa.Table:
        """Returns the clients' rows as they are stored: records, or all columns, ambiguous too."""
        stored = schemas.RECORDS if self.has_records else self.schema
        return self._read_stored(clients, stored, stored.names)[0]

    def _read_stored(
        self, clients: np.ndarray, stored: pa.Schema, names: list[str]
    ) -> tuple[pa.Table, np.ndarray, dict[int, str]]:
        """Returns the clients' stored rows, their counts, and why any could not be read."""
        counts, unreadable = self.counts[clients], {}
        if self._errors.null_count < len(self):
            errors = self._errors.take(clients)
            failed = np.flatnonzero(errors.is_valid().to_numpy(zero_copy_only=False))
            unreadable = dict(zip(failed.tolist(), errors.drop_null().to_pylist(), strict=True))
        nonempty = np.flatnonzero(counts)
        part, offset, length, checksum, page_rows, row = (
            values[clients[nonempty]] for values in self._places
        )
        page_ids = part << 40 | offset
        new_bytes = length * (np.diff(page_ids, prepend=-1) != 0)
        tables = []
        for first, last in itertools.pairwise(arrays.cut(new_bytes, _BYTES_AT_ONCE).tolist()):
            # For each distinct page, one client on it; and for each client, its page.
            _, page_clients, page = np.unique(
                page_ids[first:last], return_index=True, return_inverse=True
            )
            page_clients += first
            places = (values[page_clients].tolist() for values in (offset, length, checksum))
            paths = [self._parts[number] for number in part[page_clients].tolist()]
            contents = pages.fetch(list(map(pages.Page, paths, *places)))
            if None in contents:
                raise RunError(f"{paths[contents.index(None)]} is missing or damaged. {REMEDY}")
            table = pages.decode(stored, list(filter(None, contents)), names)
            starts = arrays.offsets_of(page_rows[page_clients])[page] + row[first:last]
            tables.append(_take_ranges(table, starts, counts[nonempty[first:last]]))
        return pa.concat_tables(tables or [stored.empty_table().select(names)]), counts, unreadable


def _take_ranges(table: pa.Table, starts: np.ndarray, counts: np.ndarray) -> pa.Table:
    """Returns the rows from each start on, as many as its count, in few chunks."""
    starts, counts = starts[counts > 0], counts[counts > 0]
    if not len(starts):
        return table.schema.empty_table()
    runs = np.flatnonzero(np.append(True, starts[1:] != (starts + counts)[:-1]))
    if table.column(0).num_chunks > 1:
        table = table.combine_chunks()
    size = table.get_total_buffer_size() * counts.sum() / table.num_rows
    if len(runs) > 1 and size < _SLICE_BYTES * len(runs) * table.num_columns:
        return table.take(arrays.ranges(starts, counts))
    lengths = np.add.reduceat(counts, runs)
    return pa.concat_tables(map(table.slice, starts[runs].tolist(), lengths.tolist()))


class _ClientProvider(providers.ExternalDatasetProvider):
    def __init__(self, store: Store, client: int):
        self._store, self._client = store, client

    def make_dataset(self, selector: bytes) -> providers.ExternalDataset:
        collection = self._store.select(selector)

        def records() -> Iterator[bytes]:
            rows = collection.read(np.array([self._client]), [RECORD])
            if rows.unreadable:
                raise OSError(rows.unreadable[0])
            for batch in rows.table.to_batches(max_chunksize=1024):
                yield from batch[RECORD].to_pylist()

        return providers.ExternalDataset.from_function(records)
