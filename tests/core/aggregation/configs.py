"""Builds ServerAggregationConfigs."""

from fedbeam.protos import tensor_pb2
from fedbeam.protos.plan_pb2 import ServerAggregationConfig

FLOAT, DOUBLE, INT32, STRING, INT64 = 1, 2, 3, 7, 9


def spec(name, dtype=FLOAT, shape=()):
    dimensions = [{"size": size} for size in shape]
    return tensor_pb2.TensorSpecProto(name=name, dtype=dtype, shape={"dim": dimensions})


def column(name, dtype):
    return spec(name, dtype, [-1])


def config(uri, inputs, outputs, parameters=(), inner=()):
    arguments = [{"input_tensor": each} for each in inputs]
    arguments += [{"state_tensor": {"name": name}} for name in parameters]
    return ServerAggregationConfig(
        intrinsic_uri=uri,
        intrinsic_args=arguments,
        output_tensors=outputs,
        inner_aggregations=inner,
    )
