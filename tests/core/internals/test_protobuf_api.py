"""Each test fails when protobuf moves or changes the private interface behind a function."""

import io

from fedbeam.core.internals import protobuf_api


def test_a_varint_has_seven_bits_in_each_byte_and_the_lowest_first():
    assert protobuf_api.encode_varint(0) == b"\x00"
    assert protobuf_api.encode_varint(300) == b"\xac\x02"


def test_varints_are_read_one_at_a_time_and_the_end_reads_as_zero():
    stream = io.BytesIO(b"\xac\x02\x05")
    assert [protobuf_api.read_varint(stream) for _ in range(3)] == [300, 5, 0]
