"""Reads and writes a benchmark's files: the config, the model's spec and the expected output."""

import dataclasses
import os
from collections.abc import Mapping
from typing import TypeVar

import numpy as np
from google.protobuf import message, text_format

from fedbeam.core import files
from fedbeam.core.errors import InputError
from fedbeam.core.lifting.flatbuffer import has_identifier
from fedbeam.core.tflite.interpreter import PortValue
from fedbeam.protos.benchmark_pb2 import (
    ExpectedInputOutput,
    FlatBufferModelSpecProto,
    TfliteBenchmarkConfig,
)
from fedbeam.protos.example_pb2 import Example

CONFIG_NAME = "config.pbtxt"
DEFAULT_RUNS = 200
MAX_RUNS = 10_000_000

BenchmarkSource = str | os.PathLike[str] | TfliteBenchmarkConfig
"""A config, or the path of one in text format, of an export's folder or of a .tflite file."""

_Message = TypeVar("_Message", bound=message.Message)


@dataclasses.dataclass(frozen=True)
class BenchmarkCase:
    """A config with its files read. A bare model has a spec with no nodes."""

    spec: FlatBufferModelSpecProto
    example: ExpectedInputOutput | None
    num_runs: int


def name_of(source: BenchmarkSource) -> str:
    """The absolute path of the config or model. An export's folder stands for its config."""
    if isinstance(source, TfliteBenchmarkConfig):
        return files.absolute(source.tflite_model_filepath)
    path = files.absolute(source)
    config_inside = files.join(path, CONFIG_NAME)
    return config_inside if files.stat(config_inside) else path


def read_case(source: BenchmarkSource) -> BenchmarkCase:
    config, folder = source, ""
    if not isinstance(config, TfliteBenchmarkConfig):
        path = name_of(config)
        content, folder = _read(path, "it"), os.path.dirname(path)
        if has_identifier(content) or path.lower().endswith(".tflite"):
            return BenchmarkCase(FlatBufferModelSpecProto(model_string=content), None, DEFAULT_RUNS)
        try:
            config = text_format.Parse(content.decode("utf-8-sig"), TfliteBenchmarkConfig())
        except (text_format.ParseError, UnicodeDecodeError) as error:
            raise InputError(f"not a TfliteBenchmarkConfig in text format: {error}") from error
    runs = config.num_runs if config.HasField("num_runs") else DEFAULT_RUNS
    if not 1 <= runs <= MAX_RUNS:
        raise InputError(f"num_runs must be from 1 to {MAX_RUNS:,}, but is {runs}")
    if not config.tflite_model_filepath:
        raise InputError("tflite_model_filepath is missing")
    spec = _read_spec(files.absolute(config.tflite_model_filepath, folder))
    if not config.input_output_filepath:
        return BenchmarkCase(spec, None, runs)
    path = files.absolute(config.input_output_filepath, folder)
    example = _parse(ExpectedInputOutput, _read(path, f"input_output_filepath {path}"), path)
    return BenchmarkCase(spec, example, runs)


def _read(path: str, what: str) -> bytes:
    try:
        return files.read(path)
    except OSError as error:
        raise InputError(f"cannot read {what}: {error.strerror}") from error


def _parse(kind: type[_Message], content: bytes, path: str) -> _Message:
    try:
        return kind.FromString(content)
    except message.DecodeError as error:
        raise InputError(f"{path} is not a binary {kind.__name__}, or is cut short") from error


def _read_spec(path: str) -> FlatBufferModelSpecProto:
    content = _read(path, f"tflite_model_filepath {path}")
    if has_identifier(content):
        return FlatBufferModelSpecProto(model_string=content)
    spec = _parse(FlatBufferModelSpecProto, content, path)
    if not has_identifier(spec.model_string):
        raise InputError(f"{path} is neither a .tflite file nor a spec with one as model_string")
    return spec


def write_case(
    folder: str,
    flatbuffer: bytes,
    inputs: Mapping[str, PortValue],
    outputs: Mapping[str, PortValue],
) -> None:
    """Writes model.tflite and the three files that benchmark it on these values."""
    spec, example = FlatBufferModelSpecProto(model_string=flatbuffer), ExpectedInputOutput()
    for nodes, features, tensors in (
        (spec.required_inputs, example.input, inputs),
        (spec.required_outputs, example.expected_output, outputs),
    ):
        for name, (port, values) in tensors.items():
            nodes[name].index = port.index
            nodes[name].dims.extend(values.shape)
            _add_feature(features, name, values)
    config = TfliteBenchmarkConfig(
        tflite_model_filepath="model_spec.pb",
        input_output_filepath="input_output.pb",
        num_runs=DEFAULT_RUNS,
    )
    contents = {
        "model.tflite": flatbuffer,
        config.tflite_model_filepath: spec.SerializeToString(deterministic=True),
        config.input_output_filepath: example.SerializeToString(deterministic=True),
        CONFIG_NAME: text_format.MessageToBytes(config),
    }
    for name, content in contents.items():
        files.write(files.join(folder, name), content)


def _add_feature(example: Example, name: str, values: np.ndarray) -> None:
    feature, flat = example.features.feature[name], values.ravel()
    if values.dtype.kind in "OS":
        feature.bytes_list.value.extend(flat.tolist())
    elif values.dtype.kind in "iub":
        feature.int64_list.value.extend(flat.astype(np.int64).tolist())
    else:
        feature.float_list.value.extend(flat.tolist())
