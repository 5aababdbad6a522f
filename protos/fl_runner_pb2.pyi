import datetime

from fedbeam.protos import tensor_pb2 as _tensor_pb2
from google.protobuf import duration_pb2 as _duration_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class PhaseOutcome(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    PHASE_OUTCOME_UNDEFINED: _ClassVar[PhaseOutcome]
    COMPLETED: _ClassVar[PhaseOutcome]
    INTERRUPTED: _ClassVar[PhaseOutcome]
    ERROR: _ClassVar[PhaseOutcome]
    INSUFFICIENT_DATA: _ClassVar[PhaseOutcome]
PHASE_OUTCOME_UNDEFINED: PhaseOutcome
COMPLETED: PhaseOutcome
INTERRUPTED: PhaseOutcome
ERROR: PhaseOutcome
INSUFFICIENT_DATA: PhaseOutcome

class FLRunnerResult(_message.Message):
    __slots__ = ("retry_info", "contribution_result", "error_message", "error_status", "example_stats")
    class ContributionResult(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        UNSPECIFIED: _ClassVar[FLRunnerResult.ContributionResult]
        SUCCESS: _ClassVar[FLRunnerResult.ContributionResult]
        FAIL: _ClassVar[FLRunnerResult.ContributionResult]
    UNSPECIFIED: FLRunnerResult.ContributionResult
    SUCCESS: FLRunnerResult.ContributionResult
    FAIL: FLRunnerResult.ContributionResult
    class ErrorStatus(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        ERROR_STATUS_UNSPECIFIED: _ClassVar[FLRunnerResult.ErrorStatus]
        TENSORFLOW_ERROR: _ClassVar[FLRunnerResult.ErrorStatus]
        INVALID_ARGUMENT: _ClassVar[FLRunnerResult.ErrorStatus]
        EXAMPLE_ITERATOR_ERROR: _ClassVar[FLRunnerResult.ErrorStatus]
        NOT_ELIGIBLE: _ClassVar[FLRunnerResult.ErrorStatus]
    ERROR_STATUS_UNSPECIFIED: FLRunnerResult.ErrorStatus
    TENSORFLOW_ERROR: FLRunnerResult.ErrorStatus
    INVALID_ARGUMENT: FLRunnerResult.ErrorStatus
    EXAMPLE_ITERATOR_ERROR: FLRunnerResult.ErrorStatus
    NOT_ELIGIBLE: FLRunnerResult.ErrorStatus
    class ExampleStats(_message.Message):
        __slots__ = ("example_count", "example_size_bytes")
        EXAMPLE_COUNT_FIELD_NUMBER: _ClassVar[int]
        EXAMPLE_SIZE_BYTES_FIELD_NUMBER: _ClassVar[int]
        example_count: int
        example_size_bytes: int
        def __init__(self, example_count: _Optional[int] = ..., example_size_bytes: _Optional[int] = ...) -> None: ...
    RETRY_INFO_FIELD_NUMBER: _ClassVar[int]
    CONTRIBUTION_RESULT_FIELD_NUMBER: _ClassVar[int]
    ERROR_MESSAGE_FIELD_NUMBER: _ClassVar[int]
    ERROR_STATUS_FIELD_NUMBER: _ClassVar[int]
    EXAMPLE_STATS_FIELD_NUMBER: _ClassVar[int]
    retry_info: RetryInfo
    contribution_result: FLRunnerResult.ContributionResult
    error_message: str
    error_status: FLRunnerResult.ErrorStatus
    example_stats: FLRunnerResult.ExampleStats
    def __init__(self, retry_info: _Optional[_Union[RetryInfo, _Mapping]] = ..., contribution_result: _Optional[_Union[FLRunnerResult.ContributionResult, str]] = ..., error_message: _Optional[str] = ..., error_status: _Optional[_Union[FLRunnerResult.ErrorStatus, str]] = ..., example_stats: _Optional[_Union[FLRunnerResult.ExampleStats, _Mapping]] = ...) -> None: ...

class RetryInfo(_message.Message):
    __slots__ = ("retry_token", "minimum_delay")
    RETRY_TOKEN_FIELD_NUMBER: _ClassVar[int]
    MINIMUM_DELAY_FIELD_NUMBER: _ClassVar[int]
    retry_token: str
    minimum_delay: _duration_pb2.Duration
    def __init__(self, retry_token: _Optional[str] = ..., minimum_delay: _Optional[_Union[datetime.timedelta, _duration_pb2.Duration, _Mapping]] = ...) -> None: ...

class FLRunnerTensorflowSpecResult(_message.Message):
    __slots__ = ("outcome", "checkpoint_output_filename", "output_tensors")
    class OutputTensorsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: _tensor_pb2.TensorProto
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[_tensor_pb2.TensorProto, _Mapping]] = ...) -> None: ...
    OUTCOME_FIELD_NUMBER: _ClassVar[int]
    CHECKPOINT_OUTPUT_FILENAME_FIELD_NUMBER: _ClassVar[int]
    OUTPUT_TENSORS_FIELD_NUMBER: _ClassVar[int]
    outcome: PhaseOutcome
    checkpoint_output_filename: str
    output_tensors: _containers.MessageMap[str, _tensor_pb2.TensorProto]
    def __init__(self, outcome: _Optional[_Union[PhaseOutcome, str]] = ..., checkpoint_output_filename: _Optional[str] = ..., output_tensors: _Optional[_Mapping[str, _tensor_pb2.TensorProto]] = ...) -> None: ...
