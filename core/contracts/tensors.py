"""Between TensorFlow's TensorProto and NumPy, without TensorFlow. Strings are bytes objects."""

import dataclasses
import math

import numpy as np

from fedbeam.core.errors import InputError
from fedbeam.protos import tensor_pb2
from fedbeam.protos.tensor_pb2 import TensorProto, TensorShapeProto

_TYPES: dict[int, tuple[str, str]] = {
    tensor_pb2.DT_FLOAT: ("float32", "float_val"),
    tensor_pb2.DT_DOUBLE: ("float64", "double_val"),
    tensor_pb2.DT_HALF: ("float16", "half_val"),
    tensor_pb2.DT_INT8: ("int8", "int_val"),
    tensor_pb2.DT_INT16: ("int16", "int_val"),
    tensor_pb2.DT_INT32: ("int32", "int_val"),
    tensor_pb2.DT_INT64: ("int64", "int64_val"),
    tensor_pb2.DT_UINT8: ("uint8", "int_val"),
    tensor_pb2.DT_UINT16: ("uint16", "int_val"),
    tensor_pb2.DT_UINT32: ("uint32", "uint32_val"),
    tensor_pb2.DT_UINT64: ("uint64", "uint64_val"),
    tensor_pb2.DT_BOOL: ("bool", "bool_val"),
    tensor_pb2.DT_STRING: ("object", "string_val"),
}
DATA_TYPES = {np.dtype(name): number for number, (name, _) in _TYPES.items()}

Shape = tuple[int, ...] | None
"""None for an unknown rank, and -1 for an unknown size."""


@dataclasses.dataclass(frozen=True)
class Spec:
    dtype: np.dtype
    shape: Shape = None

    @classmethod
    def of(cls, array: np.ndarray) -> "Spec":
        return cls(array.dtype, array.shape)

    @property
    def size(self) -> int | None:
        """The number of elements, where the shape is known."""
        return None if self.shape is None or -1 in self.shape else math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        """0 for strings, and where the shape is not known."""
        return 0 if self.dtype.hasobject else (self.size or 0) * self.dtype.itemsize

    def admits(self, array: np.ndarray) -> bool:
        shape = array.shape if self.shape is None else self.shape
        return (array.dtype, array.ndim) == (self.dtype, len(shape)) and all(
            wanted in (-1, size) for wanted, size in zip(shape, array.shape, strict=True)
        )

    def __str__(self) -> str:
        name = "string" if self.dtype.hasobject else self.dtype.name
        return name if self.shape is None else f"{name}{list(self.shape)}"


def misfit(specs: dict[str, Spec], tensors: dict[str, np.ndarray]) -> str:
    """What is wrong with the tensors, as the end of a sentence; empty if nothing is."""
    if missing := [name for name in specs if name not in tensors]:
        more = f" and {len(missing) - 1} more" if len(missing) > 1 else ""
        return f"lacks {missing[0]!r}{more}"
    for name, spec in specs.items():
        if not spec.admits(tensors[name]):
            return f"has {name!r} as {Spec.of(tensors[name])}, where the plan needs {spec}"
    return ""


def numpy_type(data_type: int) -> np.dtype:
    if data_type not in _TYPES:
        raise InputError(f"the plan exchanges a tensor of unsupported DataType {data_type}")
    return np.dtype(_TYPES[data_type][0])


def shape_of(shape: TensorShapeProto) -> Shape:
    return None if shape.unknown_rank else tuple(dim.size for dim in shape.dim)


def as_array(value: object) -> np.ndarray:
    """What a session or a tensor gives, as an array. Trailing zero bytes are kept."""
    return np.asarray(value, object if isinstance(value, bytes) else None)


def from_proto(tensor: TensorProto) -> np.ndarray:
    """As in TensorFlow, the last of too few values is repeated, and none means zeros."""
    dtype, shape = numpy_type(tensor.dtype), shape_of(tensor.tensor_shape) or ()
    if tensor.tensor_content:
        return np.frombuffer(tensor.tensor_content, dtype).reshape(shape)
    given = list(getattr(tensor, _TYPES[tensor.dtype][1])) or [b"" if dtype.hasobject else 0]
    values = np.array(given, np.uint16 if dtype == np.float16 else dtype)
    values = values.view(dtype) if dtype == np.float16 else values
    return values[np.minimum(np.arange(math.prod(shape)), len(values) - 1)].reshape(shape)


def to_proto(array: np.ndarray) -> TensorProto:
    tensor = TensorProto(
        dtype=tensor_pb2.DataType.Name(DATA_TYPES[array.dtype]),
        tensor_shape={"dim": [{"size": size} for size in array.shape]},
    )
    if array.dtype.hasobject:
        tensor.string_val.extend(array.flat)
    else:
        tensor.tensor_content = array.tobytes()
    return tensor
