"""Rows of a table as serialized tf.train.Examples, with no TensorFlow and no Python per row."""

import itertools

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fedbeam.core.contracts import arrays
from fedbeam.core.stores.readers.example_parsing import BYTES, FLOAT, INT64

_BYTES_AT_ONCE = 2 << 20


def serialize(table: pa.Table) -> pa.ChunkedArray:
    """Each row as a tf.train.Example.

    Integers and booleans become an int64_list, other numbers a float_list, and text, bytes and
    dates a bytes_list. Nested lists are flattened. A null, or a list with a null in it, leaves its
    feature out, as do maps and lists of structs, which an Example cannot hold.
    """
    step = max(1, _BYTES_AT_ONCE * table.num_rows // max(table.nbytes, 1))
    chunks = []
    for first in range(0, table.num_rows, step):
        rows = table.slice(first, step)
        entries = [_entry(name, arrays.whole(rows[name])) for name in sorted(rows.column_names)]
        features = _join(*entries)
        chunks.append(_join(_header(0x0A, _length(features)), features))
    return pa.chunked_array(chunks, pa.large_binary())


def _entry(name: str, column: pa.Array) -> pa.Array:
    """Each row's entry in the map of features, or null."""
    values, offsets = arrays.leaves(column)
    types = pa.types
    if types.is_nested(values.type) or types.is_null(values.type):
        return pa.nulls(len(column), pa.large_binary())
    present = column.is_valid().to_numpy(zero_copy_only=False)
    if values.null_count:
        valid = arrays.offsets_of(values.is_valid().to_numpy(zero_copy_only=False))[offsets]
        present = present & (np.diff(valid) == np.diff(offsets))
        values, offsets = values.drop_null(), valid

    if types.is_floating(values.type) or types.is_decimal(values.type):
        floats = values.cast(pa.float32(), safe=False).to_numpy()
        kind, payload = FLOAT, arrays.binary(floats, 4 * offsets)
    else:
        if (
            types.is_integer(values.type)
            or values.type == pa.bool_()
            or types.is_duration(values.type)
        ):
            kind, items = INT64, _varints(values.cast(pa.int64(), safe=False).to_numpy())
        else:
            items = values.cast(pa.string()) if types.is_temporal(values.type) else values
            items = items.cast(pa.large_binary())
            kind, items = BYTES, _join(_header(0x0A, _length(items)), items)
        data, bounds = arrays.bytes_of(items)
        payload = arrays.binary(data, bounds[offsets])

    # Headers are put on from the inside out, so that the payload is copied once.
    size = _length(payload)
    head = _join(b"", arrays.binary(b"", np.zeros(len(column) + 1)))
    for tag in [kind, 0x12] if kind == BYTES else [0x0A, kind, 0x12]:
        head = _join(_header(tag, _length(head) + size), head)
    key = _header(0x0A, np.array([len(name.encode())]))[0].as_py() + name.encode()
    entry = _join(_header(0x0A, len(key) + _length(head) + size), key, head, payload)
    return entry if present.all() else pc.if_else(present, entry, None)


def _length(values: pa.Array) -> np.ndarray:
    return pc.binary_length(values).to_numpy()


def _header(tag: int, lengths: np.ndarray) -> pa.Array:
    return _join(bytes([tag]), _varints(lengths))


def _join(*parts: pa.Array | bytes) -> pa.Array:
    """Concatenates row by row. A null adds nothing."""
    typed = [
        pa.scalar(part, pa.large_binary()) if isinstance(part, bytes) else part
        for part in itertools.chain(parts, [b""])
    ]
    return pc.binary_join_element_wise(*typed, null_handling="replace")


def _varints(numbers: np.ndarray) -> pa.Array:
    rest = numbers.view(np.uint64)
    width = max(1, -(-int(rest.max(initial=0)).bit_length() // 7))
    digits = np.empty((len(rest), width), np.uint8)
    used = np.ones((len(rest), width), bool)
    lengths = np.ones(len(rest), np.uint8)
    for place in range(width - 1):
        used[:, place + 1] = more = rest > 127
        digits[:, place] = rest.astype(np.uint8) & 127 | more.view(np.uint8) << 7
        lengths += more
        rest = rest >> np.uint64(7)
    digits[:, -1] = rest
    return arrays.binary(digits[used], arrays.offsets_of(lengths))
