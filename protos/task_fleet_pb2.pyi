from fedbeam.protos import rules_pb2 as _rules_pb2
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Optional as _Optional

DESCRIPTOR: _descriptor.FileDescriptor

class Fleet(_message.Message):
    __slots__ = ("min_examples",)
    MIN_EXAMPLES_FIELD_NUMBER: _ClassVar[int]
    min_examples: int
    def __init__(self, min_examples: _Optional[int] = ...) -> None: ...
