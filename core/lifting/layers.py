"""Rules for matrix products, convolutions and pooling."""

from typing import Any

from fedbeam.core.lifting.arithmetic import fused
from fedbeam.core.lifting.graph import GraphBuilder, Value
from fedbeam.core.lifting.layout import reshape, size_of, transpose, untransposed, vector
from fedbeam.core.lifting.rules import Call, Rule, UnsupportedError, direct


def add_bias(graph: GraphBuilder, x: Value, bias: Value | None) -> Value:
    """Adds a bias, unless it is all zeros, which the converter gives to a layer that has none."""
    if bias is None or (bias.constant is not None and not bias.constant.any()):
        return x
    return graph.op("BiasAdd" if bias.rank == 1 else "AddV2", x, bias)


def matmul(
    graph: GraphBuilder, x: Value, y: Value, transpose_x: bool = False, transpose_y: bool = False
) -> Value:
    """Multiplies two matrices, folding a Transpose that produced either into the MatMul."""
    (x, x_transposed), (y, y_transposed) = untransposed(x), untransposed(y)
    return graph.op(
        "MatMul",
        x,
        y,
        transpose_a=transpose_x != x_transposed,
        transpose_b=transpose_y != y_transposed,
    )


def _fully_connected(call: Call, x: Value, weights: Value, bias: Value | None = None) -> Value:
    """x·Wᵀ + b, on x flattened to rows as long as those of W."""
    graph = call.graph
    if call.options.weightsFormat:
        raise UnsupportedError("shuffled weights")
    matrix, transposed = untransposed(weights)
    if transposed:
        matrix = matrix.shaped(weights.shape and weights.shape[::-1])
        units, width = size_of(graph, matrix, 1), size_of(graph, matrix, 0)
    else:
        matrix = matrix.shaped(weights.shape)
        units, width = size_of(graph, matrix, 0), size_of(graph, matrix, 1)
    # Only the converter's folding of a reshape, which needs known sizes, makes the widths differ.
    is_matrix = x.rank == 2 and (x.dim(1) == weights.dim(1) or -1 in (x.dim(1), weights.dim(1)))
    rows = x if is_matrix else reshape(graph, x, vector(graph, -1, width))
    product = add_bias(graph, matmul(graph, rows, weights, transpose_y=True), bias)
    if is_matrix or not call.options.keepNumDims:
        return product
    if x.rank is None:
        leading = graph.op("StridedSlice", graph.op("Shape", x), [0], [-1], [1])
        return reshape(graph, product, graph.op("ConcatV2", [leading, vector(graph, units)], 0))
    sizes = [size_of(graph, x, axis) for axis in range(x.rank - 1)]
    return reshape(graph, product, vector(graph, *sizes, units))


def _batch_matmul(call: Call, x: Value, y: Value) -> Value:
    options = call.options
    if x.rank == y.rank == 2:
        return matmul(call.graph, x, y, options.adjX, options.adjY)
    return call.graph.op("BatchMatMulV2", x, y, adj_x=options.adjX, adj_y=options.adjY)


def _window_attrs(options: Any, axes: str) -> dict[str, Any]:
    """Padding, strides and dilations along `axes`, which is HW or DHW."""
    return {
        "padding": ("SAME", "VALID")[options.padding],
        "strides": [1, *(getattr(options, f"stride{axis}") for axis in axes), 1],
        "dilations": [1, *(getattr(options, f"dilation{axis}Factor", 1) for axis in axes), 1],
    }


def _conv_2d(call: Call, x: Value, filters: Value, bias: Value | None = None) -> Value:
    hwio = transpose(call.graph, filters, [1, 2, 3, 0])
    result = call.graph.op("Conv2D", x, hwio, **_window_attrs(call.options, "HW"))
    is_grouped = 0 < filters.dim(3) < x.dim(3)
    if bias and is_grouped:  # TensorFlow would fuse a BiasAdd into a kernel that refuses groups.
        return call.graph.op("AddV2", result, bias)
    return add_bias(call.graph, result, bias)


def _depthwise_conv_2d(call: Call, x: Value, filters: Value, bias: Value | None = None) -> Value:
    """The filter is [1, height, width, channels * multiplier]."""
    graph = call.graph
    channels, total = x.dim(3), filters.dim(3)
    multiplier = total // channels if min(channels, total) > 0 else -1
    height, width = size_of(graph, filters, 1), size_of(graph, filters, 2)
    hwim = reshape(graph, filters, vector(graph, height, width, size_of(graph, x, 3), multiplier))
    window = _window_attrs(call.options, "HW")
    (_, *strides, _), (_, *rates, _) = window["strides"], window["dilations"]
    if strides[0] != strides[1] or (max(strides) > 1 and max(rates) > 1):
        raise UnsupportedError("with unequal strides, or both strides and dilation")
    if rates == [1, 1]:
        return add_bias(graph, graph.op("DepthwiseConv2dNative", x, hwim, **window), bias)
    # TensorFlow's kernel does not dilate, so space-to-batch splits the input into dense subimages.
    kernel_span = graph.op("Mul", graph.op("Sub", vector(graph, height, width), 1), rates)
    margin = kernel_span if window["padding"] == "SAME" else vector(graph, 0, 0)
    padded = graph.op("AddV2", vector(graph, size_of(graph, x, 1), size_of(graph, x, 2)), margin)
    extra = graph.op("FloorMod", graph.op("Neg", padded), rates)
    before = graph.op("FloorDiv", margin, 2)
    after = graph.op("AddV2", graph.op("Sub", margin, before), extra)
    subimages = graph.op("SpaceToBatchND", x, rates, graph.op("Pack", [before, after], axis=1))
    result = graph.op("DepthwiseConv2dNative", subimages, hwim, strides=[1] * 4, padding="VALID")
    result = graph.op("BatchToSpaceND", result, rates, graph.op("Pack", [[0, 0], extra], axis=1))
    return add_bias(graph, result, bias)


def _transpose_conv(
    call: Call, shape: Value, filters: Value, x: Value, bias: Value | None = None
) -> Value:
    hwoi = transpose(call.graph, filters, [1, 2, 0, 3])
    result = call.graph.op(
        "Conv2DBackpropInput", shape, hwoi, x, **_window_attrs(call.options, "HW")
    )
    return add_bias(call.graph, result, bias)


def _conv_3d(op: str, operands: int) -> Rule:
    """TFLite keeps TensorFlow's layouts in three dimensions. A bias may follow the operands."""

    def rule(call: Call, *inputs: Value | None) -> Value:
        result = call.graph.op(op, *inputs[:operands], **_window_attrs(call.options, "DHW"))
        bias = inputs[operands] if len(inputs) > operands else None
        return add_bias(call.graph, result, bias)

    return rule


def _pool(op: str) -> Rule:
    def rule(call: Call, x: Value) -> Value:
        size = [1, call.options.filterHeight, call.options.filterWidth, 1]
        return call.graph.op(op, x, ksize=size, **_window_attrs(call.options, "HW"))

    return rule


RULES: dict[str, Rule] = {
    "AVERAGE_POOL_2D": fused(_pool("AvgPool")),
    "BATCH_MATMUL": _batch_matmul,
    "CONV_2D": fused(_conv_2d),
    "CONV_3D": fused(_conv_3d("Conv3D", 2)),
    "CONV_3D_TRANSPOSE": fused(_conv_3d("Conv3DBackpropInputV2", 3)),
    "DEPTHWISE_CONV_2D": fused(_depthwise_conv_2d),
    "FULLY_CONNECTED": fused(_fully_connected),
    "LOCAL_RESPONSE_NORMALIZATION": direct(
        "LRN", depth_radius="radius", bias="bias", alpha="alpha", beta="beta"
    ),
    "MAX_POOL_2D": fused(_pool("MaxPool")),
    "TRANSPOSE_CONV": fused(_transpose_conv),
}
