from fedbeam.protos import rules_pb2 as _rules_pb2
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class AutoShardPolicy(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    AUTO: _ClassVar[AutoShardPolicy]
    FILE: _ClassVar[AutoShardPolicy]
    DATA: _ClassVar[AutoShardPolicy]
    OFF: _ClassVar[AutoShardPolicy]

class ExternalStatePolicy(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    WARN: _ClassVar[ExternalStatePolicy]
    IGNORE: _ClassVar[ExternalStatePolicy]
    FAIL: _ClassVar[ExternalStatePolicy]
AUTO: AutoShardPolicy
FILE: AutoShardPolicy
DATA: AutoShardPolicy
OFF: AutoShardPolicy
WARN: ExternalStatePolicy
IGNORE: ExternalStatePolicy
FAIL: ExternalStatePolicy

class DistributeOptions(_message.Message):
    __slots__ = ("auto_shard_policy", "num_devices")
    AUTO_SHARD_POLICY_FIELD_NUMBER: _ClassVar[int]
    NUM_DEVICES_FIELD_NUMBER: _ClassVar[int]
    auto_shard_policy: AutoShardPolicy
    num_devices: int
    def __init__(self, auto_shard_policy: _Optional[_Union[AutoShardPolicy, str]] = ..., num_devices: _Optional[int] = ...) -> None: ...

class MapVectorization(_message.Message):
    __slots__ = ("enabled", "use_choose_fastest")
    ENABLED_FIELD_NUMBER: _ClassVar[int]
    USE_CHOOSE_FASTEST_FIELD_NUMBER: _ClassVar[int]
    enabled: bool
    use_choose_fastest: bool
    def __init__(self, enabled: _Optional[bool] = ..., use_choose_fastest: _Optional[bool] = ...) -> None: ...

class OptimizationOptions(_message.Message):
    __slots__ = ("apply_default_optimizations", "autotune", "autotune_buffers", "autotune_cpu_budget", "autotune_ram_budget", "filter_fusion", "filter_with_random_uniform_fusion", "hoist_random_uniform", "map_and_batch_fusion", "map_and_filter_fusion", "map_fusion", "map_parallelization", "map_vectorization", "noop_elimination", "parallel_batch", "reorder_data_discarding_ops", "shuffle_and_repeat_fusion")
    APPLY_DEFAULT_OPTIMIZATIONS_FIELD_NUMBER: _ClassVar[int]
    AUTOTUNE_FIELD_NUMBER: _ClassVar[int]
    AUTOTUNE_BUFFERS_FIELD_NUMBER: _ClassVar[int]
    AUTOTUNE_CPU_BUDGET_FIELD_NUMBER: _ClassVar[int]
    AUTOTUNE_RAM_BUDGET_FIELD_NUMBER: _ClassVar[int]
    FILTER_FUSION_FIELD_NUMBER: _ClassVar[int]
    FILTER_WITH_RANDOM_UNIFORM_FUSION_FIELD_NUMBER: _ClassVar[int]
    HOIST_RANDOM_UNIFORM_FIELD_NUMBER: _ClassVar[int]
    MAP_AND_BATCH_FUSION_FIELD_NUMBER: _ClassVar[int]
    MAP_AND_FILTER_FUSION_FIELD_NUMBER: _ClassVar[int]
    MAP_FUSION_FIELD_NUMBER: _ClassVar[int]
    MAP_PARALLELIZATION_FIELD_NUMBER: _ClassVar[int]
    MAP_VECTORIZATION_FIELD_NUMBER: _ClassVar[int]
    NOOP_ELIMINATION_FIELD_NUMBER: _ClassVar[int]
    PARALLEL_BATCH_FIELD_NUMBER: _ClassVar[int]
    REORDER_DATA_DISCARDING_OPS_FIELD_NUMBER: _ClassVar[int]
    SHUFFLE_AND_REPEAT_FUSION_FIELD_NUMBER: _ClassVar[int]
    apply_default_optimizations: bool
    autotune: bool
    autotune_buffers: bool
    autotune_cpu_budget: int
    autotune_ram_budget: int
    filter_fusion: bool
    filter_with_random_uniform_fusion: bool
    hoist_random_uniform: bool
    map_and_batch_fusion: bool
    map_and_filter_fusion: bool
    map_fusion: bool
    map_parallelization: bool
    map_vectorization: MapVectorization
    noop_elimination: bool
    parallel_batch: bool
    reorder_data_discarding_ops: bool
    shuffle_and_repeat_fusion: bool
    def __init__(self, apply_default_optimizations: _Optional[bool] = ..., autotune: _Optional[bool] = ..., autotune_buffers: _Optional[bool] = ..., autotune_cpu_budget: _Optional[int] = ..., autotune_ram_budget: _Optional[int] = ..., filter_fusion: _Optional[bool] = ..., filter_with_random_uniform_fusion: _Optional[bool] = ..., hoist_random_uniform: _Optional[bool] = ..., map_and_batch_fusion: _Optional[bool] = ..., map_and_filter_fusion: _Optional[bool] = ..., map_fusion: _Optional[bool] = ..., map_parallelization: _Optional[bool] = ..., map_vectorization: _Optional[_Union[MapVectorization, _Mapping]] = ..., noop_elimination: _Optional[bool] = ..., parallel_batch: _Optional[bool] = ..., reorder_data_discarding_ops: _Optional[bool] = ..., shuffle_and_repeat_fusion: _Optional[bool] = ...) -> None: ...

class ThreadingOptions(_message.Message):
    __slots__ = ("max_intra_op_parallelism", "private_threadpool_size")
    MAX_INTRA_OP_PARALLELISM_FIELD_NUMBER: _ClassVar[int]
    PRIVATE_THREADPOOL_SIZE_FIELD_NUMBER: _ClassVar[int]
    max_intra_op_parallelism: int
    private_threadpool_size: int
    def __init__(self, max_intra_op_parallelism: _Optional[int] = ..., private_threadpool_size: _Optional[int] = ...) -> None: ...

class Options(_message.Message):
    __slots__ = ("deterministic", "distribute_options", "optimization_options", "slack", "threading_options", "external_state_policy")
    DETERMINISTIC_FIELD_NUMBER: _ClassVar[int]
    DISTRIBUTE_OPTIONS_FIELD_NUMBER: _ClassVar[int]
    OPTIMIZATION_OPTIONS_FIELD_NUMBER: _ClassVar[int]
    SLACK_FIELD_NUMBER: _ClassVar[int]
    THREADING_OPTIONS_FIELD_NUMBER: _ClassVar[int]
    EXTERNAL_STATE_POLICY_FIELD_NUMBER: _ClassVar[int]
    deterministic: bool
    distribute_options: DistributeOptions
    optimization_options: OptimizationOptions
    slack: bool
    threading_options: ThreadingOptions
    external_state_policy: ExternalStatePolicy
    def __init__(self, deterministic: _Optional[bool] = ..., distribute_options: _Optional[_Union[DistributeOptions, _Mapping]] = ..., optimization_options: _Optional[_Union[OptimizationOptions, _Mapping]] = ..., slack: _Optional[bool] = ..., threading_options: _Optional[_Union[ThreadingOptions, _Mapping]] = ..., external_state_policy: _Optional[_Union[ExternalStatePolicy, str]] = ...) -> None: ...
