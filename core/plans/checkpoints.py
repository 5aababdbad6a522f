"""The two one-file checkpoint formats: TensorFlow V1 and FCv1."""

import io
import math
import os
import pathlib
import tempfile

import numpy as np
from google.protobuf import proto
from google.protobuf.message import DecodeError

from fedbeam.core import files
from fedbeam.core.contracts import tensors
from fedbeam.core.contracts.computation import Tensors
from fedbeam.core.errors import InputError
from fedbeam.core.internals.protobuf_api import encode_varint, read_varint
from fedbeam.core.task.plan_files import read_unzipped
from fedbeam.protos import aggregation_pb2

FCV1_MAGIC = b"FCv1"
V1_MAGIC = bytes.fromhex("57fb808b247547db")
"""The last bytes of a V1 checkpoint."""

_V1_FOOTER_BYTES = 48
_ATTACHMENT_MARK = b"fedbeam1"
"""Between a V1 checkpoint's tables and its footer may stand an attachment, its length in eight
bytes, and this mark. The footer says where the tables are, so a reader passes over the rest."""

_FCV1_FIELDS = {
    "float32": "float_val",
    "float64": "double_val",
    "int32": "int_val",
    "int64": "int64_val",
    "uint64": None,
    "object": "string_val",
}


def read_checkpoint(path: str | os.PathLike[str]) -> Tensors:
    """Reads a checkpoint in either format, plain or gzipped.

    Args:
        path: A TensorFlow V1 or FCv1 checkpoint. Reading a V1 checkpoint imports TensorFlow.

    Returns:
        The arrays by name. A string tensor is an object array of bytes.

    Raises:
        InputError: If the file is missing, corrupt, or in neither format.
    """
    content = read_unzipped(os.fspath(path))
    try:
        if content.startswith(FCV1_MAGIC):
            return decode_fcv1(content)
        if content.endswith(V1_MAGIC):
            return _decode_v1(content)
    except ValueError as error:
        raise InputError(f"the checkpoint {path} is truncated or corrupt: {error}") from error
    raise InputError(f"{path} is truncated, or is not a TensorFlow V1 or FCv1 checkpoint")


def write_v1(path: str, entries: Tensors, attachment: bytes = b"") -> None:
    """Writes a TensorFlow V1 checkpoint: the single file that a server or a device restores.

    Args:
        path: The file to write.
        entries: The arrays by name. A string tensor is an object array of bytes. The format needs
            at least one tensor, so with no entries it gets an empty one named "empty".
        attachment: Bytes for the file to carry, which are no entry of it.

    Raises:
        InputError: If an entry is uint32 or uint64, which the format cannot hold.
    """
    import tensorflow as tf

    if unsupported := [name for name, v in entries.items() if v.dtype in (np.uint32, np.uint64)]:
        raise InputError(
            f"a V1 checkpoint cannot hold {unsupported[0]!r}, a {entries[unsupported[0]].dtype}"
        )
    names = sorted(entries)
    with files.writing(path) as draft:
        if not names:  # SaveSlices needs a tensor.
            entries, names = {"empty": np.zeros(0, np.float32)}, ["empty"]
        values = [tf.constant(entries[n], tensors.DATA_TYPES[entries[n].dtype]) for n in names]
        tf.raw_ops.SaveSlices(
            filename=draft, tensor_names=names, shapes_and_slices=[""] * len(names), data=values
        )
        if attachment:
            with open(draft, "r+b") as file:
                end_of_tables = file.seek(-_V1_FOOTER_BYTES, os.SEEK_END)
                footer = file.read()
                file.seek(end_of_tables)
                file.write(attachment + len(attachment).to_bytes(8) + _ATTACHMENT_MARK + footer)


def read_attachment(path: str) -> bytes | None:
    """What `write_v1` attached to a checkpoint, plain or gzipped; None if there is nothing."""
    content = read_unzipped(path)
    mark_start = len(content) - _V1_FOOTER_BYTES - len(_ATTACHMENT_MARK)
    if not (content.endswith(V1_MAGIC) and content.startswith(_ATTACHMENT_MARK, mark_start)):
        return None
    end = mark_start - 8
    return content[end - int.from_bytes(content[end:mark_start]) : end]


def _decode_v1(content: bytes) -> Tensors:
    import tensorflow as tf

    # TensorFlow takes only a path, and reads it as a glob.
    with tempfile.TemporaryDirectory() as scratch:
        path = files.join(scratch, "checkpoint")
        pathlib.Path(path).write_bytes(content)
        try:
            dtypes = dict(
                sorted(tf.train.load_checkpoint(path).get_variable_to_dtype_map().items())
            )
            if not dtypes:
                raise ValueError("it lists no tensors, as the .index of a V2 checkpoint does not")
            values = tf.raw_ops.RestoreV2(
                prefix=path,
                tensor_names=list(dtypes),
                shape_and_slices=[""] * len(dtypes),
                dtypes=list(dtypes.values()),
            )
        except (tf.errors.OpError, RuntimeError) as error:
            raise ValueError("TensorFlow cannot read its table") from error
    return {name: tensors.as_array(v.numpy()) for name, v in zip(dtypes, values, strict=True)}


def encode_fcv1(entries: Tensors) -> bytes:
    """Serializes arrays in Federated Compute's FCv1 format. It needs no TensorFlow.

    Args:
        entries: The arrays by name. Each is float32, float64, int32, int64, uint64, or an object
            array of bytes.

    Returns:
        The content of the checkpoint file.

    Raises:
        InputError: If an entry has another dtype, or an empty name.
    """
    stream = io.BytesIO()
    stream.write(FCV1_MAGIC)
    for name, array in entries.items():
        if array.dtype.name not in _FCV1_FIELDS or not name:
            raise InputError(f"an FCv1 checkpoint cannot hold {name!r}, a {array.dtype}")
        if array.dtype.hasobject:
            content = b"".join([*(encode_varint(len(value)) for value in array.flat), *array.flat])
        else:
            content = array.tobytes()
        dtype = aggregation_pb2.DataType.Name(tensors.DATA_TYPES[array.dtype])
        stream.write(encode_varint(len(name.encode())) + name.encode())
        proto.serialize_length_prefixed(
            aggregation_pb2.TensorProto(
                dtype=dtype, shape={"dim_sizes": array.shape}, content=content
            ),
            stream,
        )
    return stream.getvalue() + bytes(4)


def decode_fcv1(content: bytes) -> Tensors:
    """Parses a checkpoint in Federated Compute's FCv1 format. It needs no TensorFlow.

    Args:
        content: The content of the file, starting with `FCV1_MAGIC`.

    Returns:
        The arrays by name. If a name occurs twice, the first is kept.

    Raises:
        ValueError: If the content is truncated or corrupt.
    """
    entries: Tensors = {}
    stream = io.BytesIO(content[len(FCV1_MAGIC) :])
    try:
        while length := read_varint(stream):
            name = stream.read(length).decode()
            tensor = proto.parse_length_prefixed(aggregation_pb2.TensorProto, stream)
            if tensor is None:
                raise ValueError("it ends after a name")
            entries.setdefault(name, _decode_tensor(name, tensor))
    except (DecodeError, OverflowError) as error:
        raise ValueError("a tensor does not parse") from error
    return entries


def _decode_tensor(name: str, tensor: aggregation_pb2.TensorProto) -> np.ndarray:
    dtype, shape = tensors.numpy_type(tensor.dtype), tuple(tensor.shape.dim_sizes)
    field, count = _FCV1_FIELDS.get(dtype.name), math.prod(shape)
    listed = getattr(tensor, field) if field else []
    if listed and tensor.content:
        raise ValueError(f"{name!r} has both content and {field}")
    if not tensor.content:
        values = np.array(list(listed), dtype)
    elif dtype.hasobject:
        stream = io.BytesIO(tensor.content)
        lengths = [read_varint(stream) for _ in range(min(count, len(tensor.content)))]
        if stream.tell() + sum(lengths) != len(tensor.content):
            raise ValueError(f"the strings of {name!r} do not fill its content")
        values = np.array(list(map(stream.read, lengths)), object)
    else:
        values = np.frombuffer(tensor.content, dtype)
    if values.size != count:
        raise ValueError(f"{name!r} has {values.size} values for the shape {list(shape)}")
    return values.reshape(shape)
