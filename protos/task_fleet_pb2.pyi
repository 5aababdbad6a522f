from fedbeam.protos import rules_pb2 as _rules_pb2
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Fleet(_message.Message):
    __slots__ = ("min_examples", "examples_per_second", "download_mbps", "upload_mbps", "trace", "jitter", "availability", "dropout", "deadline_seconds", "report_goal", "min_reports", "pause_seconds", "min_separation", "max_participations", "retry")
    MIN_EXAMPLES_FIELD_NUMBER: _ClassVar[int]
    EXAMPLES_PER_SECOND_FIELD_NUMBER: _ClassVar[int]
    DOWNLOAD_MBPS_FIELD_NUMBER: _ClassVar[int]
    UPLOAD_MBPS_FIELD_NUMBER: _ClassVar[int]
    TRACE_FIELD_NUMBER: _ClassVar[int]
    JITTER_FIELD_NUMBER: _ClassVar[int]
    AVAILABILITY_FIELD_NUMBER: _ClassVar[int]
    DROPOUT_FIELD_NUMBER: _ClassVar[int]
    DEADLINE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    REPORT_GOAL_FIELD_NUMBER: _ClassVar[int]
    MIN_REPORTS_FIELD_NUMBER: _ClassVar[int]
    PAUSE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    MIN_SEPARATION_FIELD_NUMBER: _ClassVar[int]
    MAX_PARTICIPATIONS_FIELD_NUMBER: _ClassVar[int]
    RETRY_FIELD_NUMBER: _ClassVar[int]
    min_examples: int
    examples_per_second: Distribution
    download_mbps: Distribution
    upload_mbps: Distribution
    trace: str
    jitter: float
    availability: Availability
    dropout: float
    deadline_seconds: float
    report_goal: int
    min_reports: int
    pause_seconds: float
    min_separation: int
    max_participations: int
    retry: Retry
    def __init__(self, min_examples: _Optional[int] = ..., examples_per_second: _Optional[_Union[Distribution, _Mapping]] = ..., download_mbps: _Optional[_Union[Distribution, _Mapping]] = ..., upload_mbps: _Optional[_Union[Distribution, _Mapping]] = ..., trace: _Optional[str] = ..., jitter: _Optional[float] = ..., availability: _Optional[_Union[Availability, _Mapping]] = ..., dropout: _Optional[float] = ..., deadline_seconds: _Optional[float] = ..., report_goal: _Optional[int] = ..., min_reports: _Optional[int] = ..., pause_seconds: _Optional[float] = ..., min_separation: _Optional[int] = ..., max_participations: _Optional[int] = ..., retry: _Optional[_Union[Retry, _Mapping]] = ...) -> None: ...

class Distribution(_message.Message):
    __slots__ = ("median", "sigma", "min", "max")
    MEDIAN_FIELD_NUMBER: _ClassVar[int]
    SIGMA_FIELD_NUMBER: _ClassVar[int]
    MIN_FIELD_NUMBER: _ClassVar[int]
    MAX_FIELD_NUMBER: _ClassVar[int]
    median: float
    sigma: float
    min: float
    max: float
    def __init__(self, median: _Optional[float] = ..., sigma: _Optional[float] = ..., min: _Optional[float] = ..., max: _Optional[float] = ...) -> None: ...

class Availability(_message.Message):
    __slots__ = ("hours", "start_hour", "spread_hours")
    HOURS_FIELD_NUMBER: _ClassVar[int]
    START_HOUR_FIELD_NUMBER: _ClassVar[int]
    SPREAD_HOURS_FIELD_NUMBER: _ClassVar[int]
    hours: float
    start_hour: float
    spread_hours: float
    def __init__(self, hours: _Optional[float] = ..., start_hour: _Optional[float] = ..., spread_hours: _Optional[float] = ...) -> None: ...

class Retry(_message.Message):
    __slots__ = ("after_success_seconds", "after_failure_seconds", "after_ineligible_seconds")
    AFTER_SUCCESS_SECONDS_FIELD_NUMBER: _ClassVar[int]
    AFTER_FAILURE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    AFTER_INELIGIBLE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    after_success_seconds: float
    after_failure_seconds: float
    after_ineligible_seconds: float
    def __init__(self, after_success_seconds: _Optional[float] = ..., after_failure_seconds: _Optional[float] = ..., after_ineligible_seconds: _Optional[float] = ...) -> None: ...
