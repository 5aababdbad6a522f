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
import pyarrow.parquet as pq

from fedbeam.core import files
from fedbeam.core.contracts import arrays
from fedbeam.core.contracts.population import RECORD, ClientRows
from fedbeam.core.errors import InputError, suggest
from fedbeam.core.stores import example_encoding, folders, pages, providers, schemas
from fedbeam.core.stores.readers import example_parsing

PLACE = ("part", "offset", "length", "checksum", "page_rows", "row")
"""The index's columns that locate a client: its page, and its first row in that page."""

_BYTES_AT_ONCE = 16 << 20
_SLICE_BYTES = 1 << 14  # Runs with this much in each column are handed out without a copy.


class Store:
    """A Population on disk. It pickles as its path, and stays the same if its folder is rebuilt."""

    def __init__(self, path: str | os.PathLike[str], collection: int = 0):
        self.path = folders.current(files.absolute(path))
        """The edition that this object reads. `Store(store.path)` opens the same one."""
        self._hold = folders.Hold(self.path)
        manifest = folders.read_json(self.path, folders.MANIFEST)
        if manifest is None:
            raise InputError(f"{path} is not a finished store: `fedbeam shard` writes one")
        self._manifest, self._number = manifest, collection
        self._about = manifest["collections"][collection]
        self._parts = [files.join(self.path, part["name"]) for part in self._about["parts"]]
        self._others: dict[int, Store] = {}
        self.schema = pa.ipc.read_schema(pa.py_buffer(base64.b64decode(self._about["schema"])))
        self.copied: bool = self._about["copied"]
        self.has_records: bool = self._about["records"]
        """Whether the input was serialized records, and not a table."""

    def __reduce__(self) -> tuple[Any, ...]:
        return Store, (self.path, self._number)

    def __len__(self) -> int:
        return self._manifest["clients"]

    def _index(self, *names: str) -> list[pa.Array]:
        path = files.join(self.path, self._about["index"])
        try:
            with files.open_read(path) as file:
                table = pq.ParquetFile(file, page_checksum_verification=True).read(names)
        except (OSError, pa.ArrowInvalid) as error:
            raise InputError(
                f"the store's index {path} is damaged; delete the store and shard again ({error})"
            ) from error
        return [arrays.whole(table[name]) for name in names]

    @functools.cached_property
    def ids(self) -> pa.Array:
        return self._index("id")[0]

    @functools.cached_property
    def keys(self) -> np.ndarray:
        return self._index("key")[0].to_numpy()

    @functools.cached_property
    def counts(self) -> np.ndarray:
        return self._index("count")[0].to_numpy()

    @functools.cached_property
    def sizes(self) -> np.ndarray:
        return self._index("size")[0].to_numpy()

    @functools.cached_property
    def _places(self) -> list[np.ndarray]:
        return [column.to_numpy() for column in self._index(*PLACE)]

    @functools.cached_property
    def _errors(self) -> pa.Array:
        return self._index("error")[0]

    @property
    def source(self) -> dict[str, Any]:
        """What the store was made of. It is equal for equal content, whenever that was written."""
        source = self._manifest["source"]
        digests = [each["digest"] for each in self._manifest["collections"]]
        return source if source.get("files") else {**source, "examples": digests}

    def describe(self) -> dict[str, Any]:
        counts = self.counts if len(self) else np.zeros(1)
        return {
            "path": self.path,
            "format_version": self._manifest["version"],
            "split": self._manifest["split"],
            "files": len(self.source.get("files", ())),
            "clients": len(self),
            "empty_clients": int((self.counts == 0).sum()),
            "examples": self._about["examples"],
            "example_size_bytes": int(self.sizes.sum()),
            "examples_per_client": {
                "min": int(counts.min()),
                "median": float(np.median(counts)),
                "max": int(counts.max()),
            },
            "columns": {field.name: str(field.type) for field in self.schema},
            "collections": {
                each["uri"]: each["examples"]
                for each in self._manifest["collections"]
                if each["uri"]
            },
        }

    def is_whole(self) -> bool:
        """Whether every file is there and no part is cut short. It reads no examples."""
        sizes = {os.path.basename(info.path): info.size for info in files.walk(self.path)}
        return all(
            each["index"] in sizes
            and all(sizes.get(part["name"], -1) >= part["size"] for part in each["parts"])
            for each in self._manifest["collections"]
        )

    def select(self, selector: bytes) -> "Store":
        from fedbeam.protos.plan_pb2 import ExampleSelector

        uri = providers.parse_selector(ExampleSelector, selector).collection_uri
        collections = self._manifest["collections"]
        for wanted in {"selector": selector.hex()}, {"selector": None, "uri": uri}:
            for number, each in enumerate(collections):
                if wanted.items() <= each.items():
                    return self._other(number)
        named = [number for number, each in enumerate(collections) if each["uri"] == uri]
        if len(named) == 1:
            return self._other(named[0])
        if len(collections) == 1 and not (uri and collections[0]["uri"]):
            return self._other(0)
        if named:
            raise InputError(f"the data has no examples for the plan's criteria in {uri!r}")
        hint = suggest(uri, [each["uri"] for each in collections if each["uri"]])
        raise InputError(f"the plan reads collection {uri!r}, which the data lacks; {hint}")

    def _other(self, number: int) -> "Store":
        if number != self._number and number not in self._others:
            self._others[number] = Store(self.path, number)
        return self._others.get(number, self)

    def provider(self, client: int | str) -> providers.ExternalDatasetProvider:
        """The examples of one client, given by position or by id, as a plan reads them."""
        position = pc.index(self.ids, client).as_py() if isinstance(client, str) else client
        if not 0 <= position < len(self):
            raise InputError(f"the store has no client {client!r}")
        return _ClientProvider(self, position)

    def read(self, clients: np.ndarray, columns: Sequence[str]) -> ClientRows:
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
            rows = np.array(sorted(causes, reverse=True), np.int64)
            owners = np.searchsorted(offsets, rows, side="right") - 1
            for row, owner in zip(rows.tolist(), owners.tolist(), strict=True):
                unparsable[owner] = f"record {row - offsets[owner] + 1} {causes[row]}"
        elif not self.has_records and RECORD in columns:
            table = table.append_column(RECORD, example_encoding.serialize(table))
        return ClientRows(table.select(list(columns)), offsets, unreadable, unparsable)

    def _read_stored(
        self, clients: np.ndarray, stored: pa.Schema, names: list[str]
    ) -> tuple[pa.Table, np.ndarray, dict[int, str]]:
        counts, unreadable = self.counts[clients], {}
        if self._errors.null_count < len(self):
            errors = self._errors.take(clients)
            failed = np.flatnonzero(errors.is_valid().to_numpy(zero_copy_only=False))
            unreadable = dict(zip(failed.tolist(), errors.drop_null().to_pylist(), strict=True))
        asked = np.flatnonzero(counts)
        part, offset, length, checksum, page_rows, row = (v[clients[asked]] for v in self._places)
        page_ids = part << 40 | offset
        new_bytes = length * (np.diff(page_ids, prepend=-1) != 0)
        tables = []
        for first, last in itertools.pairwise(arrays.cut(new_bytes, _BYTES_AT_ONCE).tolist()):
            _, one, page = np.unique(page_ids[first:last], return_index=True, return_inverse=True)
            one += first
            places = (values[one].tolist() for values in (offset, length, checksum))
            paths = [self._parts[number] for number in part[one].tolist()]
            contents = pages.fetch(list(map(pages.Page, paths, *places)))
            whole = np.array([content is not None for content in contents])
            for at in np.flatnonzero(~whole[page]).tolist():
                unreadable[int(asked[first + at])] = f"{paths[page[at]]} is missing or damaged"
                counts[asked[first + at]] = 0
            table = pages.decode(stored, list(filter(None, contents)), names)
            starts = arrays.offsets_of(page_rows[one] * whole)[page] + row[first:last]
            tables.append(_rows(table, starts, counts[asked[first:last]]))
        return pa.concat_tables(tables or [stored.empty_table().select(names)]), counts, unreadable


def _rows(table: pa.Table, starts: np.ndarray, counts: np.ndarray) -> pa.Table:
    """Those ranges of rows, in few chunks."""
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
