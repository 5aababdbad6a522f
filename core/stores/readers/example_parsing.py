"""Serialized tf.train.Examples as Arrow columns, with no TensorFlow and no Python per record.

NumPy walks the wire format of all records in step. A record that is not laid out as protobuf's
own writers do it (unpacked numbers, unknown fields) is first rewritten by the protobuf library, and
so is a SequenceExample.
"""

import collections
import dataclasses
import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from fedbeam.core.contracts import arrays
from fedbeam.core.stores import schemas
from fedbeam.core.stores.readers import sequence_examples

BYTES, FLOAT, INT64 = 0x0A, 0x12, 0x1A
"""The tags of a Feature's three kinds of list."""

_FIELD_1, _FIELD_2 = 0x0A, 0x12  # The tags of length-delimited fields 1 and 2.
_TYPES = {BYTES: pa.string(), FLOAT: pa.float32(), INT64: pa.int64()}
_IS_KIND = np.isin(np.arange(256), list(_TYPES))
_BYTES_AT_ONCE = 2 << 20


@dataclasses.dataclass
class FeatureSurvey:
    """The features found in some records. `add` merges the surveys of several pieces."""

    records: collections.Counter[tuple[str, int]] = dataclasses.field(
        default_factory=collections.Counter
    )
    """How many records have each (name, kind)."""
    lists: set[tuple[str, int]] = dataclasses.field(default_factory=set)
    """Each (name, kind) that has several values in some record."""
    binary: set[str] = dataclasses.field(default_factory=set)
    """The features that hold bytes which are not UTF-8."""
    nested: set[str] = dataclasses.field(default_factory=set)
    """The feature lists of SequenceExamples in which some step has not exactly one value."""

    def add(self, other: "FeatureSurvey") -> None:
        self.records.update(other.records)
        self.lists |= other.lists
        self.binary |= other.binary
        self.nested |= other.nested

    def schema(self) -> pa.Schema:
        """A feature has its commonest kind, and is a list if any record has several values."""
        fields = {}
        for name, kind in sorted(self.records, key=lambda key: (key[0], self.records[key], key[1])):
            value = pa.binary() if kind == BYTES and name in self.binary else _TYPES[kind]
            value = pa.list_(value) if name in self.nested else value
            fields[name] = pa.list_(value) if (name, kind) in self.lists else value
        return pa.schema(fields)


def survey(records: pa.Array, path: str = "the data") -> FeatureSurvey:
    """Returns the features that the records hold. `path` names them in an error."""
    total = FeatureSurvey()
    for _, parsed in _in_batches(records):
        schemas.check_width(max(len(parsed.codes), len(total.records)), path)
        total.add(parsed.survey())
    return total


def parse(records: pa.Array, schema: pa.Schema) -> tuple[pa.Table, dict[int, str]]:
    """The schema's features, null where a record lacks one, and what is wrong with each bad row."""
    tables, causes = [schema.empty_table()], {}
    for first, parsed in _in_batches(records):
        tables.append(pa.table([parsed.column(field) for field in schema], schema=schema))
        causes.update({first + row: cause for row, cause in parsed.causes.items()})
    return pa.concat_tables(tables[1:] or tables), causes


def _in_batches(records: pa.Array) -> Iterator[tuple[int, "_FeatureIndex"]]:
    bounds = arrays.cut(np.diff(arrays.bytes_of(records)[1]), _BYTES_AT_ONCE).tolist()
    for first, last in itertools.pairwise(bounds):
        yield first, _FeatureIndex(records[first:last])


class _Spans(NamedTuple):
    """Byte ranges in ascending order, each with the row of its record."""

    row: np.ndarray
    start: np.ndarray
    end: np.ndarray


class _FeatureIndex:
    """Where each feature of some records lies."""

    def __init__(self, records: pa.Array):
        self.rows = len(records)
        self.causes: dict[int, str] = {}
        self._steps: dict[str, dict[int, list[int]]] = {}
        """The number of values in each step, by feature list and row."""
        self._walk(records)
        if self._needs_rewrite.any():
            plain = records.to_pylist()
            for row in np.flatnonzero(self._needs_rewrite).tolist():
                plain[row] = self._rewrite(row, plain[row])
            self._walk(pa.array(plain, pa.large_binary()))

    def _rewrite(self, row: int, record: bytes) -> bytes:
        """Returns a record as protobuf writes it, or empty, with a cause, if it does not parse."""
        try:
            record, lengths = sequence_examples.as_example(record)
        except ValueError as error:
            self.causes[row] = str(error)
            return b""
        for name, steps in lengths.items():
            self._steps.setdefault(name, {})[row] = steps
        return record

    def _walk(self, records: pa.Array) -> None:
        """Locates every feature, and marks the records that protobuf must rewrite first."""
        self._data, offsets = arrays.bytes_of(records)
        self._needs_rewrite = np.zeros(self.rows, bool)
        examples = _Spans(np.arange(self.rows), offsets[:-1], offsets[1:])
        entries, _ = self._repeated_field(self._repeated_field(examples)[0])

        # An entry is a key and a Feature, which is empty or holds one list.
        key_tag, keys = self._first_field(entries)
        feature_tag, features = self._first_field(entries._replace(start=keys.end))
        kinds, lists = self._first_field(features)
        empty = features.start == features.end
        lists.start[empty] = lists.end[empty] = features.end[empty]
        kinds[empty] = 0
        usual = (key_tag == _FIELD_1) & (feature_tag == _FIELD_2) & (features.end == entries.end)
        usual &= (lists.end == entries.end) & (empty | _IS_KIND[kinds])
        if not usual.all():
            self._needs_rewrite[entries.row[~usual]] = True
            entries, keys, lists = (
                _Spans(*(array[usual] for array in spans)) for spans in (entries, keys, lists)
            )
            kinds = kinds[usual]

        # A list holds any number of byte strings, or all of its numbers packed in one field.
        values, counts = self._repeated_field(lists)
        kind = np.repeat(kinds, counts)
        self._needs_rewrite[entries.row[(counts > 1) & (kinds != BYTES)]] = True
        self._needs_rewrite[
            values.row[(kind == FLOAT) & ((values.end - values.start) % 4 != 0)]
        ] = True
        ints = np.flatnonzero((kind == INT64) & (values.start < values.end))
        bad = _bad_varints(self._data, values.start[ints], values.end[ints])
        self._needs_rewrite[values.row[ints[bad]]] = True

        names = arrays.excerpts(self._data, keys.start, keys.end).dictionary_encode()
        codes = names.indices.to_numpy()
        self.codes: dict[str, int] = {}
        for code, name in enumerate(names.dictionary.to_pylist()):
            try:
                self.codes[name.decode()] = code
            except UnicodeDecodeError:
                self._needs_rewrite[keys.row[codes == code]] = True
        self._entry_rows, self._kinds, self._values = entries.row, kinds, values
        self._first, self._count = arrays.offsets_of(counts), counts
        self._by_name = arrays.stable_order(codes)
        self._bounds = arrays.offsets_of(np.bincount(codes))

    def _first_field(self, messages: _Spans) -> tuple[np.ndarray, _Spans]:
        """The tag and the content of each message's first field, taken as length-delimited."""
        length, start = _read_varints(self._data, messages.start + 1)
        tags = self._data.take(messages.start, mode="clip")
        return tags, _Spans(messages.row, start, start + length)

    def _repeated_field(self, messages: _Spans) -> tuple[_Spans, np.ndarray]:
        """Returns the values of field 1, and how many each message has.

        A record with any other field is marked for rewriting.
        """
        parent = np.flatnonzero(messages.start < messages.end)
        rest, steps = _Spans(*(array[parent] for array in messages)), []
        counts = np.zeros(len(messages.row), np.int64)
        while len(parent):
            tags, found = self._first_field(rest)
            good = (tags == _FIELD_1) & (found.end <= rest.end)
            if not good.all():
                self._needs_rewrite[rest.row[~good]] = True
                found.start[~good] = found.end[~good] = rest.end[~good]
            steps.append((parent, found))
            counts[parent] = len(steps)
            more = np.flatnonzero(found.end < rest.end)
            parent, rest = parent[more], _Spans(rest.row[more], found.end[more], rest.end[more])
        if len(steps) == 1:
            return steps[0][1], counts
        offsets = arrays.offsets_of(counts)
        start, end = np.empty((2, offsets[-1]), np.int64)
        for step, (parent, found) in enumerate(steps):
            places = offsets[parent] + step
            start[places], end[places] = found.start, found.end
        return _Spans(np.repeat(messages.row, counts), start, end), counts

    def _entries(self, name: str) -> np.ndarray:
        """The entries with that name and a list in them. Of two in a record, the last counts."""
        if name not in self.codes:
            return np.zeros(0, np.int64)
        code = self.codes[name]
        entries = self._by_name[self._bounds[code] : self._bounds[code + 1]]
        entries = entries[np.diff(self._entry_rows[entries], append=-1) != 0]
        return entries[self._kinds[entries] > 0]

    def _payloads(self, entries: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns where each value of those entries starts and ends."""
        values = arrays.ranges(self._first[entries], self._count[entries])
        return self._values.start[values], self._values.end[values]

    def survey(self) -> FeatureSurvey:
        found = FeatureSurvey()
        for name in self.codes:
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
                else:  # The first number ends before the list does.
                    several = np.zeros(len(start), bool)
                    for place in range(min(10, (end - start).max(initial=0) - 1)):
                        inside = start + place < end - 1
                        several |= inside & (self._data.take(start + place, mode="clip") < 128)
                if several.any() or name in self._steps:
                    found.lists.add((name, kind))
        for name, rows in self._steps.items():
            if any(set(steps) != {1} for steps in rows.values()):
                found.nested.add(name)
        return found

    def column(self, field: pa.Field) -> pa.Array:
        """Returns one feature of every record, null where a record lacks it."""
        listed = pa.types.is_list(field.type)
        value_type = schemas.item_type(field.type)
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
            if kind == FLOAT:
                numbers, bounds = data.view("<f4"), bounds // 4
            else:
                numbers, bounds = _decode_packed_ints(data, bounds)
            values, offsets = pa.array(numbers), bounds[offsets]
        values, rows = values.cast(value_type), self._entry_rows[entries]
        lengths, missing = np.zeros(self.rows, np.int64), np.ones(self.rows, bool)
        lengths[rows], missing[rows] = np.diff(offsets), False
        if listed and pa.types.is_list(field.type.value_type):
            known = self._steps.get(field.name, {})
            steps = [known.get(row, [1] * lengths[row]) for row in rows.tolist()]
            sizes = np.fromiter(itertools.chain.from_iterable(steps), np.int64)
            values = pa.ListArray.from_arrays(arrays.offsets_of(sizes).astype(np.int32), values)
            lengths[rows] = list(map(len, steps))
        starts = arrays.offsets_of(lengths)
        if listed:
            mask = pa.array(missing) if missing.any() else None
            return pa.ListArray.from_arrays(starts.astype(np.int32), values, mask=mask)
        return values.take(pa.array(starts[:-1], mask=lengths == 0))


def _read_varints(data: np.ndarray, at: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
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


def _bad_varints(data: np.ndarray, start: np.ndarray, end: np.ndarray) -> np.ndarray:
    """Which lists end within a number, or have one of more than ten bytes."""
    bad = data[end - 1] >= 128
    long = np.flatnonzero((end - start > 10) & ~bad)
    joined, bounds = arrays.bytes_of(arrays.excerpts(data, start[long], end[long]))
    words = joined[: len(joined) // 4 * 4].view(np.uint32)
    if (words & 0x80808080 == 0x80808080).any():  # Rules out most data, four bytes at a time.
        last = np.flatnonzero(joined < 128)
        overlong = last[np.diff(last, prepend=-1) > 10]
        bad[long[np.searchsorted(bounds, overlong, side="right") - 1]] = True
    return bad


def _decode_packed_ints(data: np.ndarray, bounds: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Decodes packed varints, and turns byte offsets into offsets among the numbers."""
    last = np.flatnonzero(data < 128)
    numbers = data[last].astype(np.int64)
    # At the first byte, index -1 wraps round to the final byte, which also ends a number.
    longer = np.flatnonzero(data[last - 1] >= 128)
    at = last[longer] - 1
    for _ in range(9):
        numbers[longer] = numbers[longer] << 7 | data[at] & 127
        more = data[at - 1] >= 128
        longer, at = longer[more], at[more] - 1
    return numbers, np.searchsorted(last, bounds)
