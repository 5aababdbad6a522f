"""Matches a benchmark's nodes and features with the model's tensors, and checks that they fit."""

import dataclasses
import math
from collections.abc import Collection, Mapping, Sequence

import numpy as np

from fedbeam.core.errors import InputError, suggest
from fedbeam.core.tflite.interpreter import Port
from fedbeam.protos.benchmark_pb2 import FlatBufferModelSpecProto
from fedbeam.protos.example_pb2 import Feature

MAX_ELEMENTS = 1 << 30
"""Of one input."""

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
            limits = np.iinfo(np.uint8 if port.dtype.kind == "b" else port.dtype)
            low, high = limits.min, 1 if port.dtype.kind == "b" else limits.max
            if values.dtype.kind == "f":
                values = np.clip(np.round(values / port.scale) + port.zero_point, low, high)
            if (outside := values[~((low <= values) & (values <= high))]).size:
                raise InputError(f"{self.label} is {port.dtype}, which cannot hold {outside[0]}")
        return values if values.dtype.hasobject else np.asarray(values, port.dtype)

    def _input_shape(self) -> tuple[int, ...]:
        wanted, shape = self.port.shape, tuple(map(abs, self.port.shape))
        if len(self.dims) == len(wanted) and all(
            size == given or (size < 0 <= given)
            for size, given in zip(wanted, self.dims, strict=True)
        ):
            shape = self.dims
        elif -1 in wanted and not self.dims and self.values is not None:
            last = len(wanted) - 1 - wanted[::-1].index(-1)
            size = max(self.values.size // max(math.prod(shape), 1), 1)
            shape = (*shape[:last], size, *shape[last + 1 :])
        self.check_shape(shape, wanted)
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
        if (expected := self.values) is None:
            return np.zeros(0)
        actual = output.ravel()
        if expected.dtype.hasobject:
            return (actual.astype(object) != expected).astype(float)
        if expected.dtype.kind == "i":
            actual = actual.astype(np.int64)
            gaps = np.maximum(actual, expected) - np.minimum(actual, expected)
            return gaps.view(np.uint64).astype(float)
        actual = actual.astype(float)
        if self.port.scale:
            actual = (actual - self.port.zero_point) * self.port.scale
        with np.errstate(invalid="ignore"):
            gaps = np.abs(actual - expected)
        same = (actual == expected) | (np.isnan(actual) & np.isnan(expected))
        return np.where(same, 0, np.where(np.isnan(gaps), np.inf, gaps))


def bind(
    side: str,
    ports: Sequence[Port],
    specs: Mapping[str, FlatBufferModelSpecProto.NodeSpec],
    features: Mapping[str, Feature] | None,
) -> list[BoundTensor]:
    """The nodes of one side, "input" or "output". With no specs, features go by tensors' names."""
    named = _by_index(side, ports, specs) if specs else _by_name(side, ports, features or ())
    if features is not None:
        for name in sorted(named.keys() - features.keys()):
            raise InputError(f"{side} {name!r} has no feature; {suggest(name, features)}")
        for name in sorted(features.keys() - named.keys()):
            raise InputError(f"the feature {name!r} is no {side}; {suggest(name, named)}")
    indices = [port.index for port in named.values()]
    for port in ports if side == "input" else ():
        if (count := indices.count(port.index)) != 1:
            tensor = f"the model's input {port.names[0]!r}, index {port.index},"
            raise InputError(f"{tensor} must be given once, but is given {count} times")
    nodes = []
    for name, port in sorted(named.items()):
        label, dims = f"{side} {name!r}", tuple(specs[name].dims) if specs else ()
        values = None if features is None else _values(label, port, features[name])
        nodes.append(BoundTensor(label, port, dims, values))
    return nodes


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
    known = {name: port for port in ports for name in port.names}
    for name in sorted(set(names) - known.keys()):
        raise InputError(f"the feature {name!r} is no {side}; {suggest(name, known)}")
    return {name: known[name] for name in names}


def _values(label: str, port: Port, feature: Feature) -> np.ndarray:
    by_kind = {"S": ["bytes_list"], "f": ["float_list"], "c": []}
    fitting = by_kind.get(port.dtype.kind, ["int64_list", "float_list"][: 2 if port.scale else 1])
    if (kind := feature.WhichOneof("kind") or "empty feature") not in fitting:
        dtype = "string" if port.dtype.kind == "S" else port.dtype
        raise InputError(
            f"{label} is {dtype} and takes {' or '.join(fitting) or 'no feature'}, not {kind}"
        )
    return np.array(getattr(feature, kind).value[:], _LIST_DTYPES[kind])
