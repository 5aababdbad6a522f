"""From TensorFlow's dtypes, shapes, specs and tensors to the aggregation core's.

TensorFlow is not imported: its objects and protos are read through the fields that they share
with ours. An aggregation tensor is a NumPy array, whose strings are objects that are bytes.
"""

import dataclasses
from typing import Any

import numpy as np

from fedbeam.core.contracts.tensors import Spec
from fedbeam.core.errors import InputError
from fedbeam.protos import aggregation_pb2, tensor_pb2

NUMPY_TYPES: dict[int, np.dtype] = {
    aggregation_pb2.DT_FLOAT: np.dtype(np.float32),
    aggregation_pb2.DT_DOUBLE: np.dtype(np.float64),
    aggregation_pb2.DT_INT32: np.dtype(np.int32),
    aggregation_pb2.DT_INT64: np.dtype(np.int64),
    aggregation_pb2.DT_STRING: np.dtype(object),
}
_SUPPORTED = "aggregation takes float32, float64, int32, int64 and string"


@dataclasses.dataclass(frozen=True)
class TensorSpec:
    """The name, NumPy dtype and shape of a tensor that is aggregated. An unknown size is -1."""

    name: str
    dtype: np.dtype
    shape: tuple[int, ...]

    def check(self, tensor: np.ndarray) -> np.ndarray:
        """Returns the tensor, or raises InputError unless it has this dtype and shape."""
        spec = Spec(self.dtype, self.shape)
        if not spec.admits(tensor):
            raise InputError(f"tensor {self.name!r} is {Spec.of(tensor)}, but must be {spec}")
        return tensor


def convert_data_type(dtype: Any) -> int:
    """Converts a TensorFlow dtype.

    Args:
        dtype: A tf.DType, or its number in TensorFlow's DataType enum.

    Returns:
        Its number in the aggregation core's DataType enum.

    Raises:
        InputError: It is not float32, float64, int32, int64 or string.
    """
    number = getattr(dtype, "as_datatype_enum", dtype)
    if number not in NUMPY_TYPES:
        known = number in tensor_pb2.DataType.values()
        name = tensor_pb2.DataType.Name(number) if known else number
        raise InputError(f"unsupported dtype {name}: {_SUPPORTED}")
    return number


def convert_shape(shape: Any, *, unknown_sizes: bool = False) -> tuple[int, ...]:
    """Converts a TensorFlow shape.

    Args:
        shape: A tf.TensorShape or a TensorShapeProto.
        unknown_sizes: Whether a size may be -1, as in the columns of a group-by.

    Returns:
        The size of each dimension. A scalar has none.

    Raises:
        InputError: The rank is unknown, or a size is unknown and that is not allowed.
    """
    message = shape.as_proto() if hasattr(shape, "as_proto") else shape
    if message.unknown_rank:
        raise InputError("unsupported shape: its rank is unknown")
    sizes = tuple(dimension.size for dimension in message.dim)
    least = -1 if unknown_sizes else 0
    if any(size < least for size in sizes):
        raise InputError(f"unsupported shape {list(sizes)}: each size must be at least {least}")
    return sizes


def convert_tensor_spec(spec: Any, *, unknown_sizes: bool = False) -> TensorSpec:
    """Converts a TensorFlow tensor spec.

    Args:
        spec: A tf.TensorSpec or a TensorSpecProto.
        unknown_sizes: Whether a size may be -1.

    Returns:
        Its name, NumPy dtype and shape.

    Raises:
        InputError: The dtype, which is checked first, or the shape is not supported.
    """
    try:
        dtype = NUMPY_TYPES[convert_data_type(spec.dtype)]
        shape = convert_shape(spec.shape, unknown_sizes=unknown_sizes)
    except InputError as error:
        raise InputError(f"tensor {spec.name!r}: {error}") from None
    return TensorSpec(spec.name or "", dtype, shape)


def convert_tensor(tensor: Any) -> np.ndarray:
    """Converts a TensorFlow tensor.

    Args:
        tensor: A tf.Tensor, a NumPy array, or a value that NumPy makes an array of.

    Returns:
        A read-only array. Numbers are not copied, and strings are objects that are bytes.

    Raises:
        InputError: The dtype is not supported.
    """
    if getattr(getattr(tensor, "dtype", None), "as_datatype_enum", None):
        convert_data_type(tensor.dtype)
    array = np.asarray(tensor, object if isinstance(tensor, bytes) else None)
    if array.dtype.kind == "S":
        array = array.astype(object)
    if array.dtype not in NUMPY_TYPES.values():
        raise InputError(f"unsupported dtype {array.dtype}: {_SUPPORTED}")
    if array.dtype.kind == "O" and set(map(type, array.flat)) - {bytes}:
        raise InputError("a string tensor must hold bytes and nothing else")
    view = array.view()
    view.flags.writeable = False
    return view
