"""Grouping and adding Arrow columns in a fixed order, with integers kept exact."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fedbeam.core.errors import InputError, RunError

WIDE = pa.decimal128(38, 0)
"""Integers are added in this type, so that only the final sum can overflow."""

_BITS = {pa.float32(): pa.int32(), pa.float64(): pa.int64()}
_KINDS = {pa.string(): "text", pa.binary(): "bytes"}


def as_bits(column: pa.ChunkedArray) -> pa.Array:
    """Views floats as integers, so that keys compare by their bits and NaN equals itself."""
    if pa.types.is_null(column.type):
        return pa.nulls(len(column), pa.int8())
    return column.combine_chunks().view(_BITS.get(column.type, column.type))


def _dense_codes(values: pa.Array) -> np.ndarray:
    """Numbers the distinct values, null among them, in order of first appearance."""
    return values.dictionary_encode("encode").indices.to_numpy().astype(np.int64)


def factorize(keys: Sequence[pa.ChunkedArray], rows: int) -> tuple[np.ndarray, np.ndarray]:
    """Each row's group and each group's first row. Groups are numbered as they appear."""
    groups = np.zeros(rows, np.int64)
    for index, column in enumerate(keys):
        codes = _dense_codes(as_bits(column))
        groups = _dense_codes(pa.array(groups * rows + codes)) if index else codes
    return groups, np.flatnonzero(np.diff(np.maximum.accumulate(groups), prepend=-1))


def key_order(keys: Sequence[pa.ChunkedArray], rows: int) -> np.ndarray:
    """The order of distinct keys, nulls last. It does not depend on the order that they came in."""
    columns = [column for column in keys if not pa.types.is_null(column.type)]
    columns += [as_bits(column) for column in columns if column.type in _BITS]
    if not columns:
        return np.arange(rows)
    names = [str(index) for index in range(len(columns))]
    order = pc.sort_indices(pa.table(columns, names), [(name, "ascending") for name in names])
    return order.to_numpy().astype(np.int64)


def widen(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Numbers in the type that they are added in."""
    return column.cast(pa.float64() if pa.types.is_floating(column.type) else WIDE)


def floats(column: pa.ChunkedArray, null: float = 0.0) -> np.ndarray:
    """As float64, with `null` in place of each null."""
    return column.cast(pa.float64(), safe=False).fill_null(null).to_numpy()


def add_by(groups: np.ndarray, columns: Sequence[pa.ChunkedArray]) -> list[pa.ChunkedArray]:
    """Returns each column's sum for group 0, 1, ..., added in row order.

    As in SQL, a group that has only nulls sums to null.
    """
    names = [f"c{index}" for index in range(len(columns))]
    grouped = pa.table([groups, *columns], ["group", *names]).group_by("group", use_threads=False)
    sums = grouped.aggregate([(name, "sum") for name in names]).sort_by("group")
    return [sums[f"{name}_sum"] for name in names]


def narrow(sums: pa.ChunkedArray | pa.Array, kind: pa.DataType | None, name: str) -> pa.Array:
    """Finished sums in their output type: by default int64 or float64. Overflow is an error."""
    kind = kind or (pa.int64() if sums.type == WIDE else pa.float64())
    if pa.types.is_integer(kind) and sums.type != WIDE:
        sums = pc.round(sums)
    try:
        return sums.cast(kind)
    except pa.ArrowInvalid:
        extreme = max(pc.min_max(sums).as_py().values(), key=abs)
        raise RunError(f"the sum of {name!r} overflows {kind}: it comes to {extreme}") from None


def unify(columns: Sequence[pa.ChunkedArray], name: str) -> pa.ChunkedArray:
    """Concatenates columns in one type. SQL has no fixed types, so integers may meet floats."""
    kinds = {column.type for column in columns} - {pa.null()}
    if len(kinds) > 1 and kinds & _KINDS.keys():
        found = " and ".join(sorted({_KINDS.get(kind, "numbers") for kind in kinds}))
        raise InputError(f"column {name!r} holds both {found}: CAST it to one type")
    kind = pa.float64() if len(kinds) > 1 else next(iter(kinds), pa.null())
    try:
        return pa.chunked_array(
            [chunk for column in columns for chunk in column.cast(kind).chunks], kind
        )
    except pa.ArrowInvalid:
        raise InputError(
            f"column {name!r} holds both floats and integers that no float equals: "
            "CAST it to one type"
        ) from None
