import numpy as np
import pytest

from fedbeam.core.aggregation import converters
from fedbeam.core.errors import InputError
from fedbeam.protos import aggregation_pb2, tensor_pb2
from tests.core.aggregation.configs import INT64, spec


@pytest.mark.parametrize("name", tensor_pb2.DataType.keys())
def test_five_dtypes_convert_and_the_rest_are_named(name):
    number = tensor_pb2.DataType.Value(name)
    if name in ("DT_FLOAT", "DT_DOUBLE", "DT_INT32", "DT_INT64", "DT_STRING"):
        assert converters.convert_data_type(number) == aggregation_pb2.DataType.Value(name)
    else:
        with pytest.raises(InputError, match=name):
            converters.convert_data_type(number)


@pytest.mark.parametrize("shape", [(), (0,), (2, 0, 3)])
def test_a_spec_keeps_its_name_dtype_and_shape(shape):
    converted = converters.convert_tensor_spec(spec("x", INT64, shape))
    assert converted == converters.TensorSpec("x", np.dtype(np.int64), shape)


def test_an_unknown_size_is_refused_unless_asked_for():
    with pytest.raises(InputError, match=r"'x'.*\[2, -1\]"):
        converters.convert_tensor_spec(spec("x", shape=[2, -1]))
    assert converters.convert_tensor_spec(spec("x", shape=[-1]), unknown_sizes=True).shape == (-1,)
    with pytest.raises(InputError, match="-2"):
        converters.convert_tensor_spec(spec("x", shape=[-2]), unknown_sizes=True)


def test_the_dtype_is_checked_before_the_shape():
    with pytest.raises(InputError, match="DT_BOOL"):
        converters.convert_tensor_spec(spec("x", tensor_pb2.DT_BOOL, [-1]))


def test_an_array_is_not_copied_and_stays_writable_for_its_owner():
    array = np.arange(6.0).reshape(2, 3)
    converted = converters.convert_tensor(array)
    assert np.shares_memory(array, converted)
    assert array.flags.writeable and not converted.flags.writeable


@pytest.mark.parametrize("array", [np.ones(1, bool), np.ones(1, np.uint64), np.array([1], object)])
def test_other_arrays_are_refused(array):
    with pytest.raises(InputError):
        converters.convert_tensor(array)


def test_tensorflow_objects_convert_without_a_copy():
    import tensorflow as tf

    tensor = tf.reshape(tf.range(6.0), [2, 3])
    converted = converters.convert_tensor(tensor)
    assert converted.tolist() == [[0, 1, 2], [3, 4, 5]]
    assert np.shares_memory(converted, np.asarray(memoryview(tensor)))
    assert converters.convert_tensor(tf.constant([b"a\0", b""])).tolist() == [b"a\0", b""]
    assert converters.convert_tensor(tf.constant(b"a\0")).item() == b"a\0"
    assert converters.convert_tensor_spec(tf.TensorSpec([4], tf.int32, "n")).shape == (4,)
    with pytest.raises(InputError, match="rank"):
        converters.convert_shape(tf.TensorShape(None))
    with pytest.raises(InputError, match="DT_BFLOAT16"):
        converters.convert_tensor(tf.zeros(1, tf.bfloat16))
