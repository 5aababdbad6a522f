from fedbeam.protos import rules_pb2 as _rules_pb2
from google.protobuf import struct_pb2 as _struct_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Model(_message.Message):
    __slots__ = ("keras", "features", "label", "loss", "metrics", "custom_objects")
    KERAS_FIELD_NUMBER: _ClassVar[int]
    FEATURES_FIELD_NUMBER: _ClassVar[int]
    LABEL_FIELD_NUMBER: _ClassVar[int]
    LOSS_FIELD_NUMBER: _ClassVar[int]
    METRICS_FIELD_NUMBER: _ClassVar[int]
    CUSTOM_OBJECTS_FIELD_NUMBER: _ClassVar[int]
    keras: str
    features: _struct_pb2.Value
    label: _struct_pb2.Value
    loss: _struct_pb2.Value
    metrics: _containers.RepeatedCompositeFieldContainer[_struct_pb2.Value]
    custom_objects: str
    def __init__(self, keras: _Optional[str] = ..., features: _Optional[_Union[_struct_pb2.Value, _Mapping]] = ..., label: _Optional[_Union[_struct_pb2.Value, _Mapping]] = ..., loss: _Optional[_Union[_struct_pb2.Value, _Mapping]] = ..., metrics: _Optional[_Iterable[_Union[_struct_pb2.Value, _Mapping]]] = ..., custom_objects: _Optional[str] = ...) -> None: ...
