"""Matches a benchmark's nodes and features with the model's tensors, and checks that they fit."""

import dataclasses
import math
from collections.abc import Collection, Mapping, Sequence
from typing import Literal

import numpy as np

from fedbeam.core.errors import InputError, suggest
from fedbeam.core.tflite.interpreter import Port, ports_by_name
from fedbeam.protos.benchmark_pb2 import FlatBufferModelSpecProto
from fedbeam.protos.example_pb2 import Feature

MAX_ELEMENTS = 1 << 30
"""In one input."""

_LIST_DTYPES = {"float_list": np.float32, "int64_list": np.int64, "bytes_list": object}


@dataclasses.dataclass(frozen=True)
class BoundTensor:
    """A tensor, with what the benchmark's files say of it."""

    label: str
    """Such as "input 'x'", for messages."""
    port: Port
    dims: tuple[int, ...]
    values: np.ndarray | None
    """Flat, in the type of the feature's list."""

    def feed(self) -> np.ndarray:
        """The input's tensor. Floats for a quantised one are rounded to its scale."""
        port, shape = self.port, self._input_shape()
        if self.values is None:
            return np.full(shape, b"" if port.dtype.kind == "S" else port.zero_point, port.dtype)
        values = self.values.reshape(shape)
        if port.dtype.kind in "iub":
            low, high = 0, 1
            if port.dtype.kind != "b":
                low, high = np.iinfo(port.dtype).min, np.iinfo(port.dtype).max
            if values.dtype.kind == "f":
                values = np.clip(np.round(values / port.scale) + port.zero_point, low, high)
            outside = values[~((low <= values) & (values <= high))]
            if outside.size:
                raise InputError(f"{self.label} is {port.dtype}, which cannot hold {outside[0]}")
        return values if values.dtype.hasobject else np.asarray(values, port.dtype)

    def _input_shape(self) -> tuple[int, ...]:
        """The model's shape, with its open dimensions taken from `dims` or from the values."""
        declared = self.port.shape
        shape = tuple(map(abs, declared))  # An open dimension, -1, is 1 by default.
        if len(self.dims) == len(declared) and all(
            size == given or (size < 0 and given >= 0)
            for size, given in zip(declared, self.dims, strict=True)
        ):
            shape = self.dims
        elif -1 in declared and not self.dims and self.values is not None:
            last_open = max(axis for axis, size in enumerate(declared) if size == -1)
            size = max(self.values.size // max(math.prod(shape), 1), 1)
            shape = (*shape[:last_open], size, *shape[last_open + 1 :])
        self.check_shape(shape, declared)
        if math.prod(shape) > MAX_ELEMENTS:
            raise InputError(f"{self.label} has more than {MAX_ELEMENTS:,} elements")
        return shape

    def check_shape(self, shape: Sequence[int], declared: Sequence[int]) -> None:
        """Dims may differ from the tensor's shape by dimensions of 1."""
        if self.dims and [n for n in self.dims if n != 1] != [n for n in shape if n != 1]:
            raise InputError(
                f"{self.label} has dims {list(self.dims)}, "
                f"but the model's tensor {self.port.index} has shape {list(declared)}"
            )
        if self.values is not None and self.values.size != math.prod(shape):
            raise InputError(
                f"{self.label} has shape {list(shape)}, which takes {math.prod(shape)} values, "
                f"but its feature has {self.values.size}"
            )

    def errors(self, output: np.ndarray) -> np.ndarray:
        """Absolute differences from the expected values.

        A wrong string counts as 1. A NaN on just one side counts as infinite.
        """
        self.check_shape(output.shape, output.shape)
        expected = self.values
        if expected is None:
            return np.zeros(0)
        actual = output.ravel()
        if expected.dtype.hasobject:
            return (actual.astype(object) != expected).astype(float)
        if expected.dtype.kind == "i":
            actual = actual.astype(np.int64)
            gaps = np.maximum(actual, expected) - np.minimum(actual, expected)
            return gaps.view(np.uint64).astype(float)  # A gap may overflow int64.
        actual = actual.astype(float)
        if self.port.scale:
            actual = (actual - self.port.zero_point) * self.port.scale
        with np.errstate(invalid="ignore"):
            gaps = np.abs(actual - expected)
        same = (actual == expected) | (np.isnan(actual) & np.isnan(expected))
        return np.where(same, 0, np.where(np.isnan(gaps), np.inf, gaps))


def bind(
    side: Literal["input", "output"],
    ports: Sequence[Port],
    specs: Mapping[str, FlatBufferModelSpecProto.NodeSpec],
    features: Mapping[str, Feature] | None,
) -> list[BoundTensor]:
    """Binds the model's inputs or its outputs. With no specs, features are matched by name."""
    named = _by_index(side, ports, specs) if specs else _by_name(side, ports, features or ())
    if features is not None:
        if without_feature := named.keys() - features.keys():
            name = min(without_feature)
            raise InputError(f"{side} {name!r} has no feature; {suggest(name, features)}")
        if unknown := features.keys() - named.keys():
            name = min(unknown)
            raise InputError(f"the feature {name!r} is no {side}; {suggest(name, named)}")
    if side == "input":
        _require_each_once(ports, named.values())
    nodes = []
    for name, port in sorted(named.items()):
        label, dims = f"{side} {name!r}", tuple(specs[name].dims) if specs else ()
        values = None if features is None else _values(label, port, features[name])
        nodes.append(BoundTensor(label, port, dims, values))
    return nodes


def _require_each_once(inputs: Sequence[Port], given: Collection[Port]) -> None:
    indices = [port.index for port in given]
    for port in inputs:
        count = indices.count(port.index)
        if count != 1:
            tensor = f"the model's input {port.names[0]!r}, index {port.index},"
            raise InputError(f"{tensor} must be given once, but is given {count} times")


def _by_index(
    side: str, ports: Sequence[Port], specs: Mapping[str, FlatBufferModelSpecProto.NodeSpec]
) -> dict[str, Port]:
    known = {port.index: port for port in ports}
    for name, spec in sorted(specs.items()):
        if spec.index not in known:
            listed = ", ".join(f"{port.index} ({port.names[0]})" for port in ports)
            raise InputError(
                f"{side} {name!r} has index {spec.index}, but the model's {side}s are {listed}"
            )
    return {name: known[spec.index] for name, spec in specs.items()}


def _by_name(side: str, ports: Sequence[Port], names: Collection[str]) -> dict[str, Port]:
    if not names:
        return {port.names[0] or str(port.index): port for port in ports}
    if len(names) == len(ports) == 1:
        return dict(zip(names, ports, strict=True))
    known = ports_by_name(ports)
    if unknown := set(names) - known.keys():
        name = min(unknown)
        raise InputError(f"the feature {name!r} is no {side}; {suggest(name, known)}")
    return {name: known[name] for name in names}


def _accepted_lists(port: Port) -> list[str]:
    """The kinds of Feature that can give a tensor's values."""
    if port.dtype.kind == "S":
        return ["bytes_list"]
    if port.dtype.kind == "f":
        return ["float_list"]
    if port.dtype.kind == "c":
        return []
    if port.scale:  # A quantised tensor takes its stored integers, or the floats they stand for.
        return ["int64_list", "float_list"]
    return ["int64_list"]


def _values(label: str, port: Port, feature: Feature) -> np.ndarray:
    accepted = _accepted_lists(port)
    kind = feature.WhichOneof("kind") or "empty feature"
    if kind not in accepted:
        dtype = "string" if port.dtype.kind == "S" else port.dtype
        raise InputError(
            f"{label} is {dtype} and takes {' or '.join(accepted) or 'no feature'}, not {kind}"
        )
    return np.array(getattr(feature, kind).value[:], _LIST_DTYPES[kind])
