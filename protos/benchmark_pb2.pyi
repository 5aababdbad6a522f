from fedbeam.protos import example_pb2 as _example_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class TfliteBenchmarkConfig(_message.Message):
    __slots__ = ("tflite_model_filepath", "input_output_filepath", "num_runs")
    TFLITE_MODEL_FILEPATH_FIELD_NUMBER: _ClassVar[int]
    INPUT_OUTPUT_FILEPATH_FIELD_NUMBER: _ClassVar[int]
    NUM_RUNS_FIELD_NUMBER: _ClassVar[int]
    tflite_model_filepath: str
    input_output_filepath: str
    num_runs: int
    def __init__(self, tflite_model_filepath: _Optional[str] = ..., input_output_filepath: _Optional[str] = ..., num_runs: _Optional[int] = ...) -> None: ...

class FlatBufferModelSpecProto(_message.Message):
    __slots__ = ("model_string", "required_inputs", "required_outputs")
    class NodeSpec(_message.Message):
        __slots__ = ("index", "dims")
        INDEX_FIELD_NUMBER: _ClassVar[int]
        DIMS_FIELD_NUMBER: _ClassVar[int]
        index: int
        dims: _containers.RepeatedScalarFieldContainer[int]
        def __init__(self, index: _Optional[int] = ..., dims: _Optional[_Iterable[int]] = ...) -> None: ...
    class RequiredInputsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: FlatBufferModelSpecProto.NodeSpec
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[FlatBufferModelSpecProto.NodeSpec, _Mapping]] = ...) -> None: ...
    class RequiredOutputsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: FlatBufferModelSpecProto.NodeSpec
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[FlatBufferModelSpecProto.NodeSpec, _Mapping]] = ...) -> None: ...
    MODEL_STRING_FIELD_NUMBER: _ClassVar[int]
    REQUIRED_INPUTS_FIELD_NUMBER: _ClassVar[int]
    REQUIRED_OUTPUTS_FIELD_NUMBER: _ClassVar[int]
    model_string: bytes
    required_inputs: _containers.MessageMap[str, FlatBufferModelSpecProto.NodeSpec]
    required_outputs: _containers.MessageMap[str, FlatBufferModelSpecProto.NodeSpec]
    def __init__(self, model_string: _Optional[bytes] = ..., required_inputs: _Optional[_Mapping[str, FlatBufferModelSpecProto.NodeSpec]] = ..., required_outputs: _Optional[_Mapping[str, FlatBufferModelSpecProto.NodeSpec]] = ...) -> None: ...

class ExpectedInputOutput(_message.Message):
    __slots__ = ("input", "expected_output")
    INPUT_FIELD_NUMBER: _ClassVar[int]
    EXPECTED_OUTPUT_FIELD_NUMBER: _ClassVar[int]
    input: _example_pb2.Example
    expected_output: _example_pb2.Example
    def __init__(self, input: _Optional[_Union[_example_pb2.Example, _Mapping]] = ..., expected_output: _Optional[_Union[_example_pb2.Example, _Mapping]] = ...) -> None: ...
