from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class DataType(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    DT_INVALID: _ClassVar[DataType]
    DT_FLOAT: _ClassVar[DataType]
    DT_DOUBLE: _ClassVar[DataType]
    DT_INT32: _ClassVar[DataType]
    DT_STRING: _ClassVar[DataType]
    DT_INT64: _ClassVar[DataType]
    DT_UINT64: _ClassVar[DataType]
DT_INVALID: DataType
DT_FLOAT: DataType
DT_DOUBLE: DataType
DT_INT32: DataType
DT_STRING: DataType
DT_INT64: DataType
DT_UINT64: DataType

class TensorShapeProto(_message.Message):
    __slots__ = ("dim_sizes",)
    DIM_SIZES_FIELD_NUMBER: _ClassVar[int]
    dim_sizes: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, dim_sizes: _Optional[_Iterable[int]] = ...) -> None: ...

class TensorSpecProto(_message.Message):
    __slots__ = ("name", "dtype", "shape")
    NAME_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    name: str
    dtype: DataType
    shape: TensorShapeProto
    def __init__(self, name: _Optional[str] = ..., dtype: _Optional[_Union[DataType, str]] = ..., shape: _Optional[_Union[TensorShapeProto, _Mapping]] = ...) -> None: ...

class SparsityEncoding(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class TensorProto(_message.Message):
    __slots__ = ("dtype", "shape", "sparsity_encoding", "content", "float_val", "double_val", "int_val", "int64_val", "string_val", "name")
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    SPARSITY_ENCODING_FIELD_NUMBER: _ClassVar[int]
    CONTENT_FIELD_NUMBER: _ClassVar[int]
    FLOAT_VAL_FIELD_NUMBER: _ClassVar[int]
    DOUBLE_VAL_FIELD_NUMBER: _ClassVar[int]
    INT_VAL_FIELD_NUMBER: _ClassVar[int]
    INT64_VAL_FIELD_NUMBER: _ClassVar[int]
    STRING_VAL_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    dtype: DataType
    shape: TensorShapeProto
    sparsity_encoding: SparsityEncoding
    content: bytes
    float_val: _containers.RepeatedScalarFieldContainer[float]
    double_val: _containers.RepeatedScalarFieldContainer[float]
    int_val: _containers.RepeatedScalarFieldContainer[int]
    int64_val: _containers.RepeatedScalarFieldContainer[int]
    string_val: _containers.RepeatedScalarFieldContainer[bytes]
    name: str
    def __init__(self, dtype: _Optional[_Union[DataType, str]] = ..., shape: _Optional[_Union[TensorShapeProto, _Mapping]] = ..., sparsity_encoding: _Optional[_Union[SparsityEncoding, _Mapping]] = ..., content: _Optional[bytes] = ..., float_val: _Optional[_Iterable[float]] = ..., double_val: _Optional[_Iterable[float]] = ..., int_val: _Optional[_Iterable[int]] = ..., int64_val: _Optional[_Iterable[int]] = ..., string_val: _Optional[_Iterable[bytes]] = ..., name: _Optional[str] = ...) -> None: ...

class Configuration(_message.Message):
    __slots__ = ("intrinsic_configs",)
    class IntrinsicConfig(_message.Message):
        __slots__ = ("intrinsic_uri", "intrinsic_args", "output_tensors", "inner_intrinsics")
        class IntrinsicArg(_message.Message):
            __slots__ = ("input_tensor", "parameter")
            INPUT_TENSOR_FIELD_NUMBER: _ClassVar[int]
            PARAMETER_FIELD_NUMBER: _ClassVar[int]
            input_tensor: TensorSpecProto
            parameter: TensorProto
            def __init__(self, input_tensor: _Optional[_Union[TensorSpecProto, _Mapping]] = ..., parameter: _Optional[_Union[TensorProto, _Mapping]] = ...) -> None: ...
        INTRINSIC_URI_FIELD_NUMBER: _ClassVar[int]
        INTRINSIC_ARGS_FIELD_NUMBER: _ClassVar[int]
        OUTPUT_TENSORS_FIELD_NUMBER: _ClassVar[int]
        INNER_INTRINSICS_FIELD_NUMBER: _ClassVar[int]
        intrinsic_uri: str
        intrinsic_args: _containers.RepeatedCompositeFieldContainer[Configuration.IntrinsicConfig.IntrinsicArg]
        output_tensors: _containers.RepeatedCompositeFieldContainer[TensorSpecProto]
        inner_intrinsics: _containers.RepeatedCompositeFieldContainer[Configuration.IntrinsicConfig]
        def __init__(self, intrinsic_uri: _Optional[str] = ..., intrinsic_args: _Optional[_Iterable[_Union[Configuration.IntrinsicConfig.IntrinsicArg, _Mapping]]] = ..., output_tensors: _Optional[_Iterable[_Union[TensorSpecProto, _Mapping]]] = ..., inner_intrinsics: _Optional[_Iterable[_Union[Configuration.IntrinsicConfig, _Mapping]]] = ...) -> None: ...
    INTRINSIC_CONFIGS_FIELD_NUMBER: _ClassVar[int]
    intrinsic_configs: _containers.RepeatedCompositeFieldContainer[Configuration.IntrinsicConfig]
    def __init__(self, intrinsic_configs: _Optional[_Iterable[_Union[Configuration.IntrinsicConfig, _Mapping]]] = ...) -> None: ...
