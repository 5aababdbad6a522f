"""The private interfaces of protobuf that fedbeam uses."""

import io

from google.protobuf.internal import decoder, encoder


def encode_varint(number: int) -> bytes:
    """A number that is not negative, in protobuf's variable-length encoding."""
    return encoder._VarintBytes(number)  # type: ignore[attr-defined]


def read_varint(stream: io.BytesIO) -> int:
    """The next number in the stream, or 0 at the end of the data."""
    return decoder._DecodeVarint(stream) or 0  # type: ignore[attr-defined]
