"""Serialized tf.train.Examples as Arrow columns, with no TensorFlow and no Python per record.

NumPy walks the wire format of all records in step. A record that is not laid out as protobuf's
own writers do it (unpacked numbers, unknown fields) is first rewritten by the protobuf library.
"""

import collections
import dataclasses
import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from google.protobuf.message import DecodeError

from fedbeam.core.stores import arrays

BYTES, FLOAT, INT64 = 0x0A, 0x12, 0x1A
"""The tags of a Feature's three kinds of list."""

_FIRST, _SECOND = 0x0A, 0x12  # The tags of length-delimited fields 1 and 2.
_TYPES = {BYTES: pa.string(), FLOAT: pa.float32(), INT64: pa.int64()}
_BYTES_AT_ONCE = 8 << 20


@dataclasses.dataclass
class FeatureSurvey:
    """What some records hold. Surveys of several pieces add up."""

    records: collections.Counter[tuple[str, int]] = dataclasses.field(
        default_factory=collections.Counter
    )
    """How many records have each (name, kind)."""
    lists: set[tuple[str, int]] = dataclasses.field(default_factory=set)
    binary: set[str] = dataclasses.field(default_factory=set)

    def add(self, other: "FeatureSurvey") -> None:
        self.records.update(other.records)
        self.lists |= other.lists
        self.binary |= other.binary

    def schema(self) -> pa.Schema:
        """A feature has its commonest kind, and is a list if any record has several values."""
        fields = {}
        for name, kind in sorted(self.records, key=lambda key: (key[0], self.records[key], key[1])):
            value = pa.binary() if kind == BYTES and name in self.binary else _TYPES[kind]
            fields[name] = pa.list_(value) if (name, kind) in self.lists else value
        return pa.schema(fields)


def survey(records: pa.Array) -> FeatureSurvey:
    total = FeatureSurvey()
    for _, parsed in _in_batches(records):
        total.add(parsed.survey())
    return total


def parse(records: pa.Array, schema: pa.Schema) -> tuple[pa.Table, dict[int, str]]:
    """The schema's features, null where a record lacks one, and what is wrong with each bad row."""
    tables, causes = [schema.empty_table()], {}
    for first, parsed in _in_batches(records):
        tables.append(pa.table([parsed.column(field) for field in schema], schema=schema))
        causes.update({first + row: cause for row, cause in parsed.causes.items()})
    return pa.concat_tables(tables[1:] or tables), causes


def _in_batches(records: pa.Array) -> Iterator[tuple[int, "_Parsed"]]:
    bounds = arrays.cut(np.diff(arrays.bytes_of(records)[1]), _BYTES_AT_ONCE).tolist()
    for first, last in itertools.pairwise(bounds):
        yield first, _Parsed(records[first:last])


class _Spans(NamedTuple):
    """Length-delimited fields, in the order of their bytes."""

    row: np.ndarray
    parent: np.ndarray
    tag: np.ndarray
    start: np.ndarray
    end: np.ndarray

    def take(self, which: np.ndarray) -> "_Spans":
        return _Spans(*(values[which] for values in self))


class _Parsed:
    """Where each feature of some records lies."""

    def __init__(self, records: pa.Array):
        self.rows = len(records)
        self.causes: dict[int, str] = {}
        self._walk(records)
        if self._unusual.any():
            plain = records.to_pylist()
            for row in np.flatnonzero(self._unusual).tolist():
                plain[row] = self._rewrite(row, plain[row])
            self._walk(pa.array(plain, pa.large_binary()))

    def _rewrite(self, row: int, record: bytes) -> bytes:
        from fedbeam.protos.example_pb2 import Example

        try:
            example = Example.FromString(record)
        except DecodeError:
            self.causes[row] = "is not a tf.train.Example"
            return b""
        example.DiscardUnknownFields()
        return example.SerializeToString()

    def _walk(self, records: pa.Array) -> None:
        self._data, offsets = arrays.bytes_of(records)
        self._unusual = np.zeros(self.rows, bool)
        rows = np.arange(self.rows)
        examples = _Spans(rows, rows, rows, offsets[:-1], offsets[1:])
        entries = self._fields(self._fields(examples, _FIRST), _FIRST)
        pairs = self._fields(entries, _FIRST, _SECOND)
        keys, features = pairs.take(pairs.tag == _FIRST), pairs.take(pairs.tag == _SECOND)
        lists = self._fields(features, BYTES, FLOAT, INT64)
        values = self._fields(lists, _FIRST)

        for spans in keys, features:
            once = np.bincount(spans.parent, minlength=len(entries.row)) == 1
            self._unusual[entries.row[~once]] = True
        kind, size = lists.tag[values.parent], values.end - values.start
        self._unusual[lists.row[_repeats(lists.parent)]] = True
        self._unusual[values.row[_repeats(values.parent) & (kind != BYTES)]] = True
        self._unusual[values.row[(kind == FLOAT) & (size % 4 > 0)]] = True
        ints = values.take((kind == INT64) & (size > 0))
        self._unusual[ints.row[_bad_varints(self._data, ints)]] = True

        names = arrays.excerpts(self._data, keys.start, keys.end).dictionary_encode()
        codes = names.indices.to_numpy()
        self._codes: dict[str, int] = {}
        for code, name in enumerate(names.dictionary.to_pylist()):
            try:
                self._codes[name.decode()] = code
            except UnicodeDecodeError:
                self._unusual[keys.row[codes == code]] = True
        if self._unusual.any():
            return
        # Now entries, keys and features correspond one to one.
        self._entry_rows, self._values = entries.row, values
        self._kinds, self._first, self._count = np.zeros((3, len(codes)), np.int64)
        counts = np.bincount(values.parent, minlength=len(lists.row))
        self._kinds[lists.parent] = lists.tag
        self._first[lists.parent] = arrays.offsets_of(counts)[:-1]
        self._count[lists.parent] = counts
        self._by_name = np.argsort(codes, kind="stable")
        self._bounds = arrays.offsets_of(np.bincount(codes))

    def _fields(self, messages: _Spans, *tags: int) -> _Spans:
        """The messages' fields. A record with another tag, or an overrun, is marked as unusual."""
        parent = np.flatnonzero(messages.start < messages.end)
        at = messages.start[parent]
        found = [(parent[:0], self._data[:0], at[:0], at[:0])]
        expected = np.zeros(256, bool)
        expected[list(tags)] = True
        while len(parent):
            tag, limit = self._data[at], messages.end[parent]
            length, start = _lengths(self._data, at + 1)
            end = start + length
            if not (good := expected[tag] & (end <= limit)).all():
                self._unusual[messages.row[parent[~good]]] = True
                parent, tag, start, end, limit = (v[good] for v in (parent, tag, start, end, limit))
            found.append((parent, tag, start, end))
            more = end < limit
            parent, at = parent[more], end[more]
        parent, tag, start, end = map(np.concatenate, zip(*found, strict=True))
        spans = _Spans(messages.row[parent], parent, tag, start, end)
        return spans.take(np.argsort(start, kind="stable")) if len(found) > 2 else spans

    def _entries(self, name: str) -> np.ndarray:
        """The entries with that name and a list in them. Of two in a record, the last counts."""
        if name not in self._codes:
            return np.zeros(0, np.int64)
        code = self._codes[name]
        entries = self._by_name[self._bounds[code] : self._bounds[code + 1]]
        entries = entries[np.diff(self._entry_rows[entries], append=-1) != 0]
        return entries[self._kinds[entries] > 0]

    def _payloads(self, entries: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        values = arrays.ranges(self._first[entries], self._count[entries])
        return self._values.start[values], self._values.end[values]

    def survey(self) -> FeatureSurvey:
        found = FeatureSurvey()
        for name in self._codes:
            named = self._entries(name)
            for kind in np.unique(self._kinds[named]).tolist():
                entries = named[self._kinds[named] == kind]
                found.records[name, kind] = len(entries)
                start, end = self._payloads(entries)
                if kind == BYTES:
                    several = self._count[entries] > 1
                    try:
                        arrays.excerpts(self._data, start, end).cast(pa.large_string())
                    except pa.ArrowInvalid:
                        found.binary.add(name)
                elif kind == FLOAT:
                    several = end - start > 4
                else:  # Some byte before the last ends a number.
                    places = np.minimum(start[:, None] + np.arange(10), end[:, None] - 1)
                    several = (self._data[places] < 128) & (places < end[:, None] - 1)
                if several.any():
                    found.lists.add((name, kind))
        return found

    def column(self, field: pa.Field) -> pa.Array:
        listed = pa.types.is_list(field.type)
        value_type = field.type.value_type if listed else field.type
        kind = {pa.float32(): FLOAT, pa.int64(): INT64}.get(value_type, BYTES)
        entries = self._entries(field.name)
        other = self._kinds[entries] != kind
        for row in self._entry_rows[entries[other & (self._count[entries] > 0)]].tolist():
            self.causes[row] = f"has feature {field.name!r} of another type than {value_type}"
        entries = entries[~other]
        values = arrays.excerpts(self._data, *self._payloads(entries))
        offsets = arrays.offsets_of(self._count[entries])
        if kind != BYTES:
            data, bounds = arrays.bytes_of(values)
            numbers, bounds = (
                (data.view("<f4"), bounds // 4) if kind == FLOAT else _ints(data, bounds)
            )
            values, offsets = pa.array(numbers), bounds[offsets]
        values, rows = values.cast(value_type), self._entry_rows[entries]
        lengths, missing = np.zeros(self.rows, np.int64), np.ones(self.rows, bool)
        lengths[rows], missing[rows] = np.diff(offsets), False
        starts = arrays.offsets_of(lengths)
        if listed:
            mask = pa.array(missing) if missing.any() else None
            return pa.ListArray.from_arrays(starts.astype(np.int32), values, mask=mask)
        return values.take(pa.array(starts[:-1], mask=lengths == 0))


def _repeats(parents: np.ndarray) -> np.ndarray:
    return np.diff(parents, prepend=-1) == 0


def _lengths(data: np.ndarray, at: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The varint at each position, huge if it runs past five bytes, and the position after it."""
    byte = data.take(at, mode="clip")
    value, after = (byte & 127).astype(np.int64), at + 1
    more = np.flatnonzero(byte >= 128)
    for shift in 7, 14, 21, 28:
        if not len(more):
            break
        byte = data.take(after[more], mode="clip")
        value[more] |= (byte & 127).astype(np.int64) << shift
        after[more] += 1
        more = more[byte >= 128]
    value[more] = 1 << 40
    return value, after


def _bad_varints(data: np.ndarray, packed: _Spans) -> np.ndarray:
    """Which lists end within a number, or have one of more than ten bytes."""
    bad = data[packed.end - 1] >= 128
    long = np.flatnonzero((packed.end - packed.start > 10) & ~bad)
    joined, bounds = arrays.bytes_of(arrays.excerpts(data, packed.start[long], packed.end[long]))
    words = joined[: len(joined) // 4 * 4].view(np.uint32)
    if (words & 0x80808080 == 0x80808080).any():  # Rules out most data, four bytes at a time.
        last = np.flatnonzero(joined < 128)
        overlong = last[np.diff(last, prepend=-1) > 10]
        bad[long[np.searchsorted(bounds, overlong, side="right") - 1]] = True
    return bad


def _ints(data: np.ndarray, bounds: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Decodes packed varints, and turns byte offsets into offsets among the numbers."""
    last = np.flatnonzero(data < 128)
    numbers = data[last].astype(np.int64)
    longer = np.flatnonzero(data[last - 1] >= 128)  # Before the first comes the last: under 128.
    at = last[longer] - 1
    for _ in range(9):
        numbers[longer] = numbers[longer] << 7 | data[at] & 127
        more = data[at - 1] >= 128
        longer, at = longer[more], at[more] - 1
    return numbers, np.searchsorted(last, bounds)
