from fedbeam.protos import rules_pb2 as _rules_pb2
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Optional as _Optional

DESCRIPTOR: _descriptor.FileDescriptor

class PlanSource(_message.Message):
    __slots__ = ("file", "checkpoint")
    FILE_FIELD_NUMBER: _ClassVar[int]
    CHECKPOINT_FIELD_NUMBER: _ClassVar[int]
    file: str
    checkpoint: str
    def __init__(self, file: _Optional[str] = ..., checkpoint: _Optional[str] = ...) -> None: ...
