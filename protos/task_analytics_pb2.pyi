from fedbeam.protos import rules_pb2 as _rules_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable
from typing import ClassVar as _ClassVar, Optional as _Optional

DESCRIPTOR: _descriptor.FileDescriptor

class Analytics(_message.Message):
    __slots__ = ("client_sql", "group_by", "sum")
    CLIENT_SQL_FIELD_NUMBER: _ClassVar[int]
    GROUP_BY_FIELD_NUMBER: _ClassVar[int]
    SUM_FIELD_NUMBER: _ClassVar[int]
    client_sql: str
    group_by: _containers.RepeatedScalarFieldContainer[str]
    sum: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, client_sql: _Optional[str] = ..., group_by: _Optional[_Iterable[str]] = ..., sum: _Optional[_Iterable[str]] = ...) -> None: ...
