from fedbeam.protos import rules_pb2 as _rules_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Optimizer(_message.Message):
    __slots__ = ("name", "learning_rate", "momentum", "nesterov", "beta_1", "beta_2", "epsilon", "weight_decay", "l2", "form", "initial_accumulator_value", "amsgrad", "schedule", "clipnorm", "global_clipnorm", "clipvalue")
    NAME_FIELD_NUMBER: _ClassVar[int]
    LEARNING_RATE_FIELD_NUMBER: _ClassVar[int]
    MOMENTUM_FIELD_NUMBER: _ClassVar[int]
    NESTEROV_FIELD_NUMBER: _ClassVar[int]
    BETA_1_FIELD_NUMBER: _ClassVar[int]
    BETA_2_FIELD_NUMBER: _ClassVar[int]
    EPSILON_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_DECAY_FIELD_NUMBER: _ClassVar[int]
    L2_FIELD_NUMBER: _ClassVar[int]
    FORM_FIELD_NUMBER: _ClassVar[int]
    INITIAL_ACCUMULATOR_VALUE_FIELD_NUMBER: _ClassVar[int]
    AMSGRAD_FIELD_NUMBER: _ClassVar[int]
    SCHEDULE_FIELD_NUMBER: _ClassVar[int]
    CLIPNORM_FIELD_NUMBER: _ClassVar[int]
    GLOBAL_CLIPNORM_FIELD_NUMBER: _ClassVar[int]
    CLIPVALUE_FIELD_NUMBER: _ClassVar[int]
    name: str
    learning_rate: float
    momentum: float
    nesterov: bool
    beta_1: float
    beta_2: float
    epsilon: float
    weight_decay: float
    l2: float
    form: str
    initial_accumulator_value: float
    amsgrad: bool
    schedule: Schedule
    clipnorm: float
    global_clipnorm: float
    clipvalue: float
    def __init__(self, name: _Optional[str] = ..., learning_rate: _Optional[float] = ..., momentum: _Optional[float] = ..., nesterov: _Optional[bool] = ..., beta_1: _Optional[float] = ..., beta_2: _Optional[float] = ..., epsilon: _Optional[float] = ..., weight_decay: _Optional[float] = ..., l2: _Optional[float] = ..., form: _Optional[str] = ..., initial_accumulator_value: _Optional[float] = ..., amsgrad: _Optional[bool] = ..., schedule: _Optional[_Union[Schedule, _Mapping]] = ..., clipnorm: _Optional[float] = ..., global_clipnorm: _Optional[float] = ..., clipvalue: _Optional[float] = ...) -> None: ...

class Schedule(_message.Message):
    __slots__ = ("name", "warmup_rounds", "decay_rounds", "decay_rate", "staircase", "alpha", "boundaries")
    NAME_FIELD_NUMBER: _ClassVar[int]
    WARMUP_ROUNDS_FIELD_NUMBER: _ClassVar[int]
    DECAY_ROUNDS_FIELD_NUMBER: _ClassVar[int]
    DECAY_RATE_FIELD_NUMBER: _ClassVar[int]
    STAIRCASE_FIELD_NUMBER: _ClassVar[int]
    ALPHA_FIELD_NUMBER: _ClassVar[int]
    BOUNDARIES_FIELD_NUMBER: _ClassVar[int]
    name: str
    warmup_rounds: int
    decay_rounds: int
    decay_rate: float
    staircase: bool
    alpha: float
    boundaries: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, name: _Optional[str] = ..., warmup_rounds: _Optional[int] = ..., decay_rounds: _Optional[int] = ..., decay_rate: _Optional[float] = ..., staircase: _Optional[bool] = ..., alpha: _Optional[float] = ..., boundaries: _Optional[_Iterable[int]] = ...) -> None: ...
