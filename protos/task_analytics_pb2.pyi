from fedbeam.protos import rules_pb2 as _rules_pb2
from google.protobuf import struct_pb2 as _struct_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Analytics(_message.Message):
    __slots__ = ("client_sql", "group_by", "sum", "quantiles", "min_clients", "privacy", "errors", "collection_sql", "now", "max_steps", "max_memory_mb")
    class CollectionSqlEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    CLIENT_SQL_FIELD_NUMBER: _ClassVar[int]
    GROUP_BY_FIELD_NUMBER: _ClassVar[int]
    SUM_FIELD_NUMBER: _ClassVar[int]
    QUANTILES_FIELD_NUMBER: _ClassVar[int]
    MIN_CLIENTS_FIELD_NUMBER: _ClassVar[int]
    PRIVACY_FIELD_NUMBER: _ClassVar[int]
    ERRORS_FIELD_NUMBER: _ClassVar[int]
    COLLECTION_SQL_FIELD_NUMBER: _ClassVar[int]
    NOW_FIELD_NUMBER: _ClassVar[int]
    MAX_STEPS_FIELD_NUMBER: _ClassVar[int]
    MAX_MEMORY_MB_FIELD_NUMBER: _ClassVar[int]
    client_sql: str
    group_by: _containers.RepeatedScalarFieldContainer[str]
    sum: _containers.RepeatedScalarFieldContainer[str]
    quantiles: _containers.RepeatedCompositeFieldContainer[AnalyticsQuantile]
    min_clients: int
    privacy: AnalyticsPrivacy
    errors: AnalyticsErrors
    collection_sql: _containers.ScalarMap[str, str]
    now: str
    max_steps: int
    max_memory_mb: int
    def __init__(self, client_sql: _Optional[str] = ..., group_by: _Optional[_Iterable[str]] = ..., sum: _Optional[_Iterable[str]] = ..., quantiles: _Optional[_Iterable[_Union[AnalyticsQuantile, _Mapping]]] = ..., min_clients: _Optional[int] = ..., privacy: _Optional[_Union[AnalyticsPrivacy, _Mapping]] = ..., errors: _Optional[_Union[AnalyticsErrors, _Mapping]] = ..., collection_sql: _Optional[_Mapping[str, str]] = ..., now: _Optional[str] = ..., max_steps: _Optional[int] = ..., max_memory_mb: _Optional[int] = ...) -> None: ...

class AnalyticsQuantile(_message.Message):
    __slots__ = ("column", "quantile", "min", "max")
    COLUMN_FIELD_NUMBER: _ClassVar[int]
    QUANTILE_FIELD_NUMBER: _ClassVar[int]
    MIN_FIELD_NUMBER: _ClassVar[int]
    MAX_FIELD_NUMBER: _ClassVar[int]
    column: str
    quantile: float
    min: float
    max: float
    def __init__(self, column: _Optional[str] = ..., quantile: _Optional[float] = ..., min: _Optional[float] = ..., max: _Optional[float] = ...) -> None: ...

class AnalyticsPrivacy(_message.Message):
    __slots__ = ("epsilon", "delta", "max_groups", "bounds", "domain", "choose_groups_by")
    class BoundsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: AnalyticsBounds
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[AnalyticsBounds, _Mapping]] = ...) -> None: ...
    class DomainEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: _struct_pb2.ListValue
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[_struct_pb2.ListValue, _Mapping]] = ...) -> None: ...
    EPSILON_FIELD_NUMBER: _ClassVar[int]
    DELTA_FIELD_NUMBER: _ClassVar[int]
    MAX_GROUPS_FIELD_NUMBER: _ClassVar[int]
    BOUNDS_FIELD_NUMBER: _ClassVar[int]
    DOMAIN_FIELD_NUMBER: _ClassVar[int]
    CHOOSE_GROUPS_BY_FIELD_NUMBER: _ClassVar[int]
    epsilon: float
    delta: float
    max_groups: int
    bounds: _containers.MessageMap[str, AnalyticsBounds]
    domain: _containers.MessageMap[str, _struct_pb2.ListValue]
    choose_groups_by: str
    def __init__(self, epsilon: _Optional[float] = ..., delta: _Optional[float] = ..., max_groups: _Optional[int] = ..., bounds: _Optional[_Mapping[str, AnalyticsBounds]] = ..., domain: _Optional[_Mapping[str, _struct_pb2.ListValue]] = ..., choose_groups_by: _Optional[str] = ...) -> None: ...

class AnalyticsBounds(_message.Message):
    __slots__ = ("linf", "l1", "l2", "non_negative")
    LINF_FIELD_NUMBER: _ClassVar[int]
    L1_FIELD_NUMBER: _ClassVar[int]
    L2_FIELD_NUMBER: _ClassVar[int]
    NON_NEGATIVE_FIELD_NUMBER: _ClassVar[int]
    linf: float
    l1: float
    l2: float
    non_negative: bool
    def __init__(self, linf: _Optional[float] = ..., l1: _Optional[float] = ..., l2: _Optional[float] = ..., non_negative: _Optional[bool] = ...) -> None: ...

class AnalyticsErrors(_message.Message):
    __slots__ = ("epsilons", "draws")
    EPSILONS_FIELD_NUMBER: _ClassVar[int]
    DRAWS_FIELD_NUMBER: _ClassVar[int]
    epsilons: _containers.RepeatedScalarFieldContainer[float]
    draws: int
    def __init__(self, epsilons: _Optional[_Iterable[float]] = ..., draws: _Optional[int] = ...) -> None: ...
