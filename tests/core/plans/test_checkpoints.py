import gzip

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from fedbeam.core.contracts import tensors
from fedbeam.core.errors import InputError
from fedbeam.core.plans import checkpoints
from fedbeam.core.plans.graph.hosting import Host
from fedbeam.protos import aggregation_pb2
from fedbeam.protos.tensor_pb2 import DT_INT64, TensorProto

shapes = arrays.array_shapes(min_dims=0, min_side=0, max_side=3)
values = arrays.arrays(st.sampled_from(["f4", "f8", "i4", "i8"]), shapes) | arrays.arrays(
    object, shapes, elements=st.binary(max_size=200)
)


def same(left, right):
    assert list(left) == list(right)
    for name, value in left.items():
        np.testing.assert_array_equal(value, right[name], strict=True)


@given(st.dictionaries(st.text(min_size=1), values, max_size=3))
def test_fcv1_round_trips(entries):
    same(checkpoints.decode_fcv1(checkpoints.encode_fcv1(entries)), entries)


@given(values | arrays.arrays(st.sampled_from(["f2", "u1", "?"]), shapes))
def test_tensor_protos_agree_with_tensorflow(value):
    theirs = tf.make_tensor_proto(value, tensors.DATA_TYPES[value.dtype])
    same({"": tensors.from_proto(TensorProto.FromString(theirs.SerializeToString()))}, {"": value})
    theirs.ParseFromString(tensors.to_proto(value).SerializeToString())
    same({"": tf.make_ndarray(theirs)}, {"": value})


def test_fcv1_is_laid_out_as_documented():
    written = checkpoints.encode_fcv1({"s": np.array([b"ab", b"c"], object)})
    assert written == b"FCv1\x01s\x0e\x08\x07\x12\x03\x0a\x01\x02\x22\x05\x02\x01abc\0\0\0\0"


def entry(**fields):
    tensor = aggregation_pb2.TensorProto(dtype="DT_INT32", shape={"dim_sizes": [2]}, **fields)
    return b"\x01n" + bytes([tensor.ByteSize()]) + tensor.SerializeToString()


def test_fcv1_takes_typed_values_the_first_of_a_name_and_no_terminator(bench):
    path = bench.file(b"FCv1" + entry(int_val=[1, 2]) + entry(int_val=[3, 4]))
    same(checkpoints.read_checkpoint(path), {"n": np.int32([1, 2])})


@pytest.mark.parametrize(
    "content",
    [
        entry(int_val=[1]),
        entry(int_val=[1, 2], content=bytes(8)),
        entry(content=bytes(8))[:-1],
        b"\x05ab",
    ],
)
def test_a_damaged_fcv1_is_refused(bench, content):
    with pytest.raises(InputError, match="truncated or corrupt"):
        checkpoints.read_checkpoint(bench.file(b"FCv1" + content))


def test_v1_is_one_file_that_tensorflow_reads(bench, tmp_path):
    entries = {
        "bool": np.array(True),
        "empty": np.zeros((0, 2), np.float32),
        "half": np.float16([0.5]),
        "matrix": np.arange(6).reshape(2, 3),
        "text": np.array(b"zero\0", object),
    }
    path = tmp_path / "a[1]" / "state.ckp"
    checkpoints.write_v1(str(path), entries)
    assert list(path.parent.iterdir()) == [path]
    same(checkpoints.read_checkpoint(path), entries)
    same(checkpoints.read_checkpoint(bench.file(gzip.compress(path.read_bytes()))), entries)
    reader = tf.train.load_checkpoint(bench.file(path.read_bytes()))
    assert reader.get_tensor("matrix").tolist() == [[0, 1, 2], [3, 4, 5]]
    for damaged in b"", path.read_bytes()[:-9], path.read_bytes()[40:]:
        with pytest.raises(InputError, match="truncated"):
            checkpoints.read_checkpoint(bench.file(damaged))


def test_slices_are_saved_and_restored_in_memory():
    host = Host()
    host.files[b"file"] = None
    parts = [b"3 2 0,1:-", b"3 2 1,2:-"]
    host.save(b"file", [b"v", b"v"], parts, np.array([[1, 2]]), np.array([[3, 4], [5, 6]]))
    (column,) = host.restore([DT_INT64], b"file", b"v", b"3 2 -:1,1")
    assert column.tolist() == [[2], [4], [6]]
