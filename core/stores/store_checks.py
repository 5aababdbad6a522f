"""Whether a store's files are as they were written, and whether two stores hold the same."""

import functools
import itertools
import os

import numpy as np
import pyarrow as pa

from fedbeam.core import files
from fedbeam.core.contracts import arrays
from fedbeam.core.errors import FedbeamError
from fedbeam.core.stores.store import Store

_BYTES_AT_ONCE = 32 << 20


def damage(store: Store) -> str | None:
    """Says which file of the store is missing or damaged, or returns None if none is."""
    for number, entry in enumerate(store.manifest["collections"]):
        expected = {entry["index"]: entry.get("index_crc32c")}
        expected |= {part["name"]: part.get("crc32c") for part in entry["parts"]}
        for name, stated in expected.items():
            path = files.join(store.path, name)
            if not (info := files.stat(path)):
                return f"{path} is missing"
            changed = 0 if files.is_remote(path) else os.stat(path).st_ctime_ns
            if stated and _remembered_checksum(info, changed) != stated:
                return f"{path} is damaged"
        # Stores of 0.2.0 and before have checksums only for their pages.
        if not all(expected.values()) and (cause := _unreadable(Store(store.path, number))):
            return cause
    return None


@functools.lru_cache(maxsize=8192)
def _remembered_checksum(info: files.FileInfo, changed: int) -> str | None:
    """The trials of a sweep share a store, and need not each read it through."""
    return files.checksum(info.path)


def _unreadable(store: Store) -> str | None:
    try:
        _ = store.ids, store.keys
        for clients in _batches(store):
            store.read(clients, [])
    except FedbeamError as error:
        return str(error).partition(". ")[0]
    return None


def _batches(store: Store) -> list[np.ndarray]:
    sizes = store.sizes[:1] if store.copied else store.sizes
    bounds = arrays.cut(sizes + 1, _BYTES_AT_ONCE).tolist()
    return [np.arange(first, last) for first, last in itertools.pairwise(bounds)]


def difference(before: Store, now: Store) -> str | None:
    """Says how the examples of two stores differ, or returns None. `now` may have more columns."""
    entries = before.manifest["collections"], now.manifest["collections"]
    if len(entries[0]) != len(entries[1]) or before.ids != now.ids:
        return "the clients differ"
    for number, (old, new) in enumerate(zip(*entries, strict=True)):
        if (old["digest"], old["schema"]) == (new["digest"], new["schema"]):
            continue
        if found := _difference(Store(before.path, number), Store(now.path, number)):
            return found
    return None


def _difference(before: Store, now: Store) -> str | None:
    if not np.array_equal(before.counts, now.counts):
        return "the clients' numbers of examples differ"
    for clients in _batches(before):
        old, new = before.stored_rows(clients), now.stored_rows(clients)
        for name, values in zip(old.column_names, old.columns, strict=True):
            if name in new.column_names and not _same_values(values, new[name]):
                return f"column {name!r} differs"
            if name not in new.column_names and values.null_count < len(values):
                return f"column {name!r} is gone"
    return None


def _same_values(old: pa.ChunkedArray, new: pa.ChunkedArray) -> bool:
    """Whether the values are equal, NaN included, even if one column has a wider type."""
    both = [pa.schema({"": old.type}), pa.schema({"": new.type})]
    try:
        [wider] = pa.unify_schemas(both, promote_options="permissive").types
        old, new = old.cast(wider), new.cast(wider)
    except (pa.ArrowInvalid, pa.ArrowTypeError):
        return False
    return old.equals(new) or repr(arrays.to_python(old)) == repr(arrays.to_python(new))
