"""The NumPy parser and encoder of tf.train.Example, against the protobuf library."""

import datetime
import decimal
import gzip

import pyarrow as pa
import pytest
from google.protobuf.message import DecodeError
from hypothesis import given, settings
from hypothesis import strategies as st

from fedbeam.core.errors import InputError
from fedbeam.core.stores import example_encoding
from fedbeam.core.stores.readers import example_parsing, tfrecord
from fedbeam.protos.example_pb2 import Example
from tests.core.stores.support import example, framed

TYPES = {"i": pa.int64(), "f": pa.float32(), "é" * 70: pa.binary()}
SCHEMA = pa.schema({name: pa.list_(kind) for name, kind in TYPES.items()})
KINDS = dict(zip(TYPES, ["int64_list", "float_list", "bytes_list"], strict=True))
VALUES = [st.integers(-(2**63), 2**63 - 1), st.floats(width=32, allow_nan=False), st.binary()]
ROWS = st.lists(
    st.fixed_dictionaries(
        {
            name: st.none() | st.lists(kind, max_size=40)
            for name, kind in zip(TYPES, VALUES, strict=True)
        }
    ),
    max_size=5,
)


def by_protobuf(record):
    features = Example.FromString(record).features.feature
    return {
        name: list(getattr(features[name], kind).value)
        if name in features and features[name].HasField(kind)
        else None
        for name, kind in KINDS.items()
    }


def parse(records, schema=SCHEMA):
    table, causes = example_parsing.parse(pa.array(records, pa.large_binary()), schema)
    return table.to_pylist(), causes


@given(ROWS)
def test_encoded_rows_parse_back_with_either_parser(rows):
    records = example_encoding.serialize(pa.Table.from_pylist(rows, SCHEMA)).to_pylist()
    assert list(map(by_protobuf, records)) == rows
    assert parse(records) == (rows, {})
    assert parse([Example.FromString(record).SerializeToString() for record in records])[0] == rows


@settings(max_examples=150)
@given(
    st.lists(st.tuples(st.integers(0, 10_000), st.integers(0, 255)), max_size=3), st.integers(0, 3)
)
def test_a_mangled_record_is_read_as_protobuf_reads_it(changes, cut):
    good = example(i=[1, 300, -1], f=[0.5], other=[b"ab", b""])
    mangled = bytearray(good[: len(good) - cut])
    for at, byte in changes:
        mangled[at % len(mangled)] = byte
    rows, causes = parse([good, bytes(mangled), good])
    assert rows[0] == rows[2] == by_protobuf(good)
    try:
        assert repr(rows[1]) == repr(by_protobuf(bytes(mangled)))
    except DecodeError:
        assert causes == {1: "is not a tf.train.Example"}


def test_unusual_but_valid_layouts():
    unpacked = bytes.fromhex("0a0d0a0b0a016912061a0408050806")
    merged = example(i=1, f=1.0) + example(i=2)
    rows, causes = parse([unpacked, merged, b"", example(i=3) + b"\x10\x01"])
    assert [row["i"] for row in rows] == [[5, 6], [2], None, [3]] and not causes


def test_a_feature_is_a_list_if_any_record_has_several_values():
    records = [example(a=-1, b=1, t=b"x", raw=b"\xff", f=1.0), example(a=300, b=[1, 2], f=2.0)]
    schema = example_parsing.survey(pa.array([*records, example(f=1)], pa.large_binary())).schema()
    lists = {"b": pa.list_(pa.int64()), "f": pa.float32(), "raw": pa.binary(), "t": pa.string()}
    assert schema == pa.schema({"a": pa.int64(), **lists})
    assert parse(records, schema)[0][1] == {"a": 300, "b": [1, 2], "f": 2, "raw": None, "t": None}


def test_every_kind_of_column_becomes_a_feature():
    table = pa.table(
        {
            "flag": [False, True],
            "small": pa.array([0, 200], pa.uint8()),
            "grid": [[[0.0]], [[1.0, 2.0], [3.0]]],
            "price": [decimal.Decimal("0.0"), decimal.Decimal("1.5")],
            "day": [None, datetime.date(2024, 1, 2)],
            "word": ["", "é"],
            "holed": [[1], [1, None]],
            "nothing": [None, None],
        }
    )
    [record] = example_encoding.serialize(table.slice(1)).to_pylist()
    expected = example(
        flag=1, small=200, grid=[1.0, 2.0, 3.0], price=1.5, day=b"2024-01-02", word="é".encode()
    )
    assert Example.FromString(record) == Example.FromString(expected)


def test_an_empty_list_is_a_feature_of_its_kind_and_a_null_is_none():
    records = example_encoding.serialize(pa.Table.from_pylist([{"i": []}, {}], SCHEMA))
    empty, null = records.to_pylist()
    assert empty == Example(features={"feature": {"i": {"int64_list": {}}}}).SerializeToString()
    assert null == Example(features={}).SerializeToString()


def read(path):
    return [record for batch in tfrecord.read(str(path)) for record in batch.to_pylist()]


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_records_cross_the_readers_blocks(tmp_path, monkeypatch, pack):
    monkeypatch.setattr(tfrecord, "_BYTES_AT_ONCE", 50)
    records = [b"g" * 0x8B1F, b"", *(bytes([n]) * n for n in range(70))]  # It starts as gzip does.
    (path := tmp_path / "a.tfrecord").write_bytes(pack(framed(records)))
    assert read(path) == records


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda data: data[:-3], "cut short, in record 2"),
        (lambda data: data[:25], "cut short, in record 2"),
        (lambda data: data.replace(b"two", b"twO"), "record 2 fails its checksum"),
        (lambda data: data[:19] + b"\x7f" + data[20:], "record 2 fails its checksum"),
        (lambda data: gzip.compress(data)[:-9], "cut short or corrupt"),
        (lambda data: b"user,x\n1,2\n3,4\n5,6\n", "not a TFRecord file"),
    ],
)
def test_a_damaged_file_is_refused(tmp_path, change, message):
    (path := tmp_path / "a.tfrecord").write_bytes(change(framed([b"one", b"two"])))
    with pytest.raises(InputError, match=f"a.tfrecord.*{message}"):
        read(path)
