"""Prepares operations for XLA: refuses those it would get wrong, and rewrites the slow ones."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from fedbeam.core.internals import tensorflow_api
from fedbeam.core.programs import graphs
from fedbeam.core.programs.program import Nest
from fedbeam.core.programs.rewrites import convolutions, pooling, products

# XLA compiles these to what TensorFlow computes, and none of them fails on bad data.
_SAFE = frozenset(
    """
    Abs Add AddN AddV2 All Any ArgMax ArgMin Atan Atan2 BatchMatMul BatchMatMulV2 BatchMatMulV3
    BiasAdd BiasAddGrad Bitcast BitwiseAnd BitwiseOr BitwiseXor BroadcastArgs BroadcastGradientArgs
    BroadcastTo Cast Ceil ClipByValue ConcatOffset ConcatV2 Const Cos Cosh Cumsum DivNoNan
    DynamicStitch Einsum Elu EluGrad EmptyTensorList EnsureShape Equal Erf Erfc Exp ExpandDims Expm1
    Fill Floor FloorDiv FloorMod Greater GreaterEqual Identity IdentityN If InTopKV2
    InvertPermutation IsFinite IsInf IsNan L2Loss LeakyRelu LeakyReluGrad LeftShift Less LessEqual
    ListDiff Log Log1p LogSoftmax LogicalAnd LogicalNot LogicalOr MatMul MatrixBandPart Max Maximum
    Mean Min Minimum MirrorPad MirrorPadGrad Mul MulNoNan Neg NoOp NotEqual OneHot OnesLike Pack Pad
    PadV2 PartitionedCall Placeholder PlaceholderWithDefault Pow PreventGradient Prod Range Rank
    RealDiv Reciprocal ReciprocalGrad Relu Relu6 Relu6Grad ReluGrad Reshape ReverseV2 RightShift
    Rint Round Rsqrt RsqrtGrad Select SelectV2 Selu SeluGrad Shape ShapeN Sigmoid SigmoidGrad Sign
    Sin Sinh Size Slice Softmax SoftmaxCrossEntropyWithLogits Softplus SoftplusGrad Softsign
    SoftsignGrad Split SplitV Sqrt SqrtGrad Square SquaredDifference Squeeze StatefulPartitionedCall
    StatelessIf StatelessWhile StopGradient StridedSlice StridedSliceGrad Sub Sum Tanh TanhGrad
    TensorListElementShape TensorListFromTensor TensorListGetItem TensorListLength TensorListPopBack
    TensorListPushBack TensorListReserve TensorListSetItem TensorListStack Tile Transpose Unpack
    UnsortedSegmentSum While Xdivy Xlog1py Xlogy ZerosLike
    """.split()  # noqa: SIM905
)
_PHILOX = tf.random.Algorithm.PHILOX.value


class Unsuited(Exception):
    """Says why XLA is not to run a function."""


def prepared(function: Callable[[], Nest]) -> tuple[Nest, tf.Tensor]:
    """Traces `function`, in a graph that XLA will compile. Raises Unsuited.

    Also gives whether every index was in range: XLA clamps one at which TensorFlow would fail.
    """
    graph = tf.compat.v1.get_default_graph()
    known = len(graph.get_operations())
    result = tf.nest.map_structure(tf.identity, function())
    valid = tf.constant(True)
    replaced: list[tuple[tf.Tensor, tf.Tensor]] = []
    for op in graphs.needed(graph.get_operations()[known:], tf.nest.flatten(result)):
        if any(value.dtype in (tf.string, tf.resource) for value in op.outputs):
            raise Unsuited(f"{op.type} gives a string or a resource")
        if op.type in _CHECKS:
            indices, limit = _CHECKS[op.type](op)
            valid &= tf.reduce_all((indices >= 0) & (indices < tf.cast(limit, indices.dtype)))
        elif op.type in _REWRITES and (new := _REWRITES[op.type](op)) is not None:
            replaced += zip(op.outputs, tf.nest.flatten(new), strict=True)
        elif unsafe := [kind for kind in _kinds(op.node_def, graph) if kind not in _SAFE]:
            raise Unsuited(f"it has {unsafe[0]}, which TensorFlow's own kernel is to run")
    for old, value in replaced:
        _reroute(old, value)
    return result, valid


def _reroute(old: tf.Tensor, new: tf.Tensor) -> None:
    for consumer in old.consumers():
        for index, value in enumerate(list(consumer.inputs)):
            if value is old:
                tensorflow_api.replace_input(consumer, index, new)


def _kinds(node: Any, graph: tf.Graph) -> Iterator[str]:
    """A node's operation, and those of the functions that it calls."""
    yield node.op
    for function in graphs.called(node, graph):
        for inner in function.node_def:
            yield from _kinds(inner, graph)


def _philox(shape: Any, key: tf.Tensor, counter: tf.Tensor) -> tf.Tensor:
    return tf.raw_ops.StatelessRandomUniformFullIntV2(
        shape=shape, key=key, counter=counter, alg=_PHILOX, dtype=tf.uint32
    )


def _key_and_counter(op: tf.Operation) -> list[tf.Tensor]:
    """Scrambles a seed as TensorFlow's kernel does and XLA's does not."""
    seed = tf.bitcast(tf.cast(op.inputs[0], tf.int64), tf.uint64)
    words = tf.cast(_philox([4], tf.constant([0x02461E293EC8F720], tf.uint64), seed), tf.uint64)
    both = words[::2] | tf.bitwise.left_shift(words[1::2], 32)
    return [both[:1], tf.concat([tf.zeros([1], tf.uint64), both[1:]], 0)]


def _uniform(op: tf.Operation) -> tf.Tensor | None:
    """Takes the same 23 bits as TensorFlow's kernel, so that Dropout drops the same units."""
    shape, key, counter, algorithm = op.inputs
    if op.outputs[0].dtype != tf.float32 or tf.get_static_value(algorithm) not in _DEFAULTS:
        return None
    bits = _philox(shape, key, counter) & np.uint32(0x7FFFFF) | np.uint32(0x3F800000)
    return tf.bitcast(bits, tf.float32) - 1


_DEFAULTS = (_PHILOX, tf.random.Algorithm.AUTO_SELECT.value)

_REWRITES: dict[str, Callable[[tf.Operation], Nest]] = {
    "MatMul": products.multiply,
    "Conv2D": convolutions.convolve,
    "Conv2DBackpropFilter": convolutions.kernel_gradient,
    "Conv2DBackpropInput": convolutions.image_gradient,
    "MaxPool": pooling.pool,
    "MaxPoolGrad": pooling.max_gradient,
    "AvgPool": pooling.pool,
    "AvgPoolGrad": pooling.average_gradient,
    "StatelessRandomGetKeyCounter": _key_and_counter,
    "StatelessRandomUniformV2": _uniform,
}

# The indices of each operation that takes them, and their bound.
_CHECKS: dict[str, Callable[[tf.Operation], tuple[tf.Tensor, tf.Tensor]]] = {
    "GatherV2": lambda op: (op.inputs[1], tf.shape(op.inputs[0])[op.inputs[2]]),
    "SparseSoftmaxCrossEntropyWithLogits": lambda op: (op.inputs[1], tf.shape(op.inputs[0])[1]),
}
