from fedbeam.protos import rules_pb2 as _rules_pb2
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Privacy(_message.Message):
    __slots__ = ("clip_norm", "noise_multiplier", "delta", "target_epsilon", "max_epsilon", "mechanism", "adaptive_clip", "deployment")
    CLIP_NORM_FIELD_NUMBER: _ClassVar[int]
    NOISE_MULTIPLIER_FIELD_NUMBER: _ClassVar[int]
    DELTA_FIELD_NUMBER: _ClassVar[int]
    TARGET_EPSILON_FIELD_NUMBER: _ClassVar[int]
    MAX_EPSILON_FIELD_NUMBER: _ClassVar[int]
    MECHANISM_FIELD_NUMBER: _ClassVar[int]
    ADAPTIVE_CLIP_FIELD_NUMBER: _ClassVar[int]
    DEPLOYMENT_FIELD_NUMBER: _ClassVar[int]
    clip_norm: float
    noise_multiplier: float
    delta: float
    target_epsilon: float
    max_epsilon: float
    mechanism: str
    adaptive_clip: AdaptiveClip
    deployment: Deployment
    def __init__(self, clip_norm: _Optional[float] = ..., noise_multiplier: _Optional[float] = ..., delta: _Optional[float] = ..., target_epsilon: _Optional[float] = ..., max_epsilon: _Optional[float] = ..., mechanism: _Optional[str] = ..., adaptive_clip: _Optional[_Union[AdaptiveClip, _Mapping]] = ..., deployment: _Optional[_Union[Deployment, _Mapping]] = ...) -> None: ...

class Deployment(_message.Message):
    __slots__ = ("population", "clients_per_round", "min_separation", "max_participations")
    POPULATION_FIELD_NUMBER: _ClassVar[int]
    CLIENTS_PER_ROUND_FIELD_NUMBER: _ClassVar[int]
    MIN_SEPARATION_FIELD_NUMBER: _ClassVar[int]
    MAX_PARTICIPATIONS_FIELD_NUMBER: _ClassVar[int]
    population: int
    clients_per_round: int
    min_separation: int
    max_participations: int
    def __init__(self, population: _Optional[int] = ..., clients_per_round: _Optional[int] = ..., min_separation: _Optional[int] = ..., max_participations: _Optional[int] = ...) -> None: ...

class AdaptiveClip(_message.Message):
    __slots__ = ("target_quantile", "learning_rate", "count_stddev")
    TARGET_QUANTILE_FIELD_NUMBER: _ClassVar[int]
    LEARNING_RATE_FIELD_NUMBER: _ClassVar[int]
    COUNT_STDDEV_FIELD_NUMBER: _ClassVar[int]
    target_quantile: float
    learning_rate: float
    count_stddev: float
    def __init__(self, target_quantile: _Optional[float] = ..., learning_rate: _Optional[float] = ..., count_stddev: _Optional[float] = ...) -> None: ...
