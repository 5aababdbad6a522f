"""Rows of a table as serialized tf.train.Examples, with no TensorFlow."""

from typing import Any, Literal

import numpy as np
import pyarrow as pa

from fedbeam.core.contracts import arrays
from fedbeam.protos.example_pb2 import Example

_BYTES_AT_ONCE = 256 << 10
"""How much of a table is held as messages at one time. They take many times its memory."""

_ListKind = Literal["bytes_list", "float_list", "int64_list"]


def serialize(table: pa.Table) -> pa.ChunkedArray:
    """Returns each row as a serialized tf.train.Example.

    Integers and booleans become an int64_list, other numbers a float_list, and text, bytes and
    dates a bytes_list. Nested lists are flattened. A null, or a list with a null in it, leaves its
    feature out, as do maps and lists of structs, which an Example cannot hold.
    """
    batch_rows = max(1, _BYTES_AT_ONCE * table.num_rows // max(table.nbytes, 1))
    chunks = [
        _serialize_batch(table.slice(first, batch_rows))
        for first in range(0, table.num_rows, batch_rows)
    ]
    return pa.chunked_array(chunks, pa.large_binary())


def _serialize_batch(table: pa.Table) -> pa.Array:
    examples = [Example(features={}) for _ in range(table.num_rows)]
    feature_maps = [example.features.feature for example in examples]
    for name, column in zip(table.column_names, table.columns, strict=True):
        _add_feature(feature_maps, name, arrays.whole(column))
    records = [example.SerializeToString(deterministic=True) for example in examples]
    return pa.array(records, pa.large_binary())


def _add_feature(feature_maps: list[Any], name: str, column: pa.Array) -> None:
    """Adds each row's values to that row's map of features, under `name`."""
    values, offsets = arrays.leaves(column)
    if pa.types.is_nested(values.type) or pa.types.is_null(values.type):
        return
    present = column.is_valid().to_numpy(zero_copy_only=False)
    if values.null_count:
        valid_offsets = arrays.offsets_of(values.is_valid().to_numpy(zero_copy_only=False))[offsets]
        present = present & (np.diff(valid_offsets) == np.diff(offsets))
        values, offsets = values.drop_null(), valid_offsets

    kind, items = _convert(values)
    bounds = offsets.tolist()
    for row in np.flatnonzero(present).tolist():
        feature_list = getattr(feature_maps[row][name], kind)
        feature_list.value.extend(items[bounds[row] : bounds[row + 1]])


def _convert(values: pa.Array) -> tuple[_ListKind, list[bytes] | list[float] | list[int]]:
    """Returns the field of a Feature that holds such values, and the values as it takes them."""
    types, kind = pa.types, values.type
    if types.is_floating(kind) or types.is_decimal(kind):
        return "float_list", values.cast(pa.float32(), safe=False).to_numpy().tolist()
    if types.is_integer(kind) or types.is_boolean(kind) or types.is_duration(kind):
        return "int64_list", values.cast(pa.int64(), safe=False).to_numpy().tolist()
    if types.is_temporal(kind):
        values = values.cast(pa.string())
    return "bytes_list", values.cast(pa.large_binary()).to_pylist()
