from fedbeam.protos import rules_pb2 as _rules_pb2
from fedbeam.protos import task_privacy_pb2 as _task_privacy_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Aggregation(_message.Message):
    __slots__ = ("aggregator", "stages", "method", "trim_share", "zero_norm", "clip_norm", "adaptive_clip", "top_k_share", "quantize_bits", "secure_sum", "attack")
    AGGREGATOR_FIELD_NUMBER: _ClassVar[int]
    STAGES_FIELD_NUMBER: _ClassVar[int]
    METHOD_FIELD_NUMBER: _ClassVar[int]
    TRIM_SHARE_FIELD_NUMBER: _ClassVar[int]
    ZERO_NORM_FIELD_NUMBER: _ClassVar[int]
    CLIP_NORM_FIELD_NUMBER: _ClassVar[int]
    ADAPTIVE_CLIP_FIELD_NUMBER: _ClassVar[int]
    TOP_K_SHARE_FIELD_NUMBER: _ClassVar[int]
    QUANTIZE_BITS_FIELD_NUMBER: _ClassVar[int]
    SECURE_SUM_FIELD_NUMBER: _ClassVar[int]
    ATTACK_FIELD_NUMBER: _ClassVar[int]
    aggregator: str
    stages: _containers.RepeatedScalarFieldContainer[str]
    method: str
    trim_share: float
    zero_norm: float
    clip_norm: float
    adaptive_clip: _task_privacy_pb2.AdaptiveClip
    top_k_share: float
    quantize_bits: int
    secure_sum: SecureSum
    attack: Attack
    def __init__(self, aggregator: _Optional[str] = ..., stages: _Optional[_Iterable[str]] = ..., method: _Optional[str] = ..., trim_share: _Optional[float] = ..., zero_norm: _Optional[float] = ..., clip_norm: _Optional[float] = ..., adaptive_clip: _Optional[_Union[_task_privacy_pb2.AdaptiveClip, _Mapping]] = ..., top_k_share: _Optional[float] = ..., quantize_bits: _Optional[int] = ..., secure_sum: _Optional[_Union[SecureSum, _Mapping]] = ..., attack: _Optional[_Union[Attack, _Mapping]] = ...) -> None: ...

class SecureSum(_message.Message):
    __slots__ = ("range", "bits", "modulus_bits")
    RANGE_FIELD_NUMBER: _ClassVar[int]
    BITS_FIELD_NUMBER: _ClassVar[int]
    MODULUS_BITS_FIELD_NUMBER: _ClassVar[int]
    range: float
    bits: int
    modulus_bits: int
    def __init__(self, range: _Optional[float] = ..., bits: _Optional[int] = ..., modulus_bits: _Optional[int] = ...) -> None: ...

class Attack(_message.Message):
    __slots__ = ("share", "flip_labels", "scale")
    SHARE_FIELD_NUMBER: _ClassVar[int]
    FLIP_LABELS_FIELD_NUMBER: _ClassVar[int]
    SCALE_FIELD_NUMBER: _ClassVar[int]
    share: float
    flip_labels: bool
    scale: float
    def __init__(self, share: _Optional[float] = ..., flip_labels: _Optional[bool] = ..., scale: _Optional[float] = ...) -> None: ...
