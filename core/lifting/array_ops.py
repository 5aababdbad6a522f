"""Rules for ops that make, cut, join and rearrange tensors."""

import math

import numpy as np
import tensorflow as tf

from fedbeam.core.lifting.arithmetic import fused
from fedbeam.core.lifting.graph import Value
from fedbeam.core.lifting.layout import reshape, scalar, shape_of, transpose
from fedbeam.core.lifting.rules import Call, Rule, UnsupportedError, direct

_MAX_CONSTANT_INDICES = 1 << 16
"""A scatter with more indices than this computes them at run time."""

# The builtins that take the same inputs as a TensorFlow op, and have no options.
_SAME_INPUTS = {
    "BATCH_TO_SPACE_ND": "BatchToSpaceND",
    "BROADCAST_ARGS": "BroadcastArgs",
    "BROADCAST_TO": "BroadcastTo",
    "EXPAND_DIMS": "ExpandDims",
    "FILL": "Fill",
    "GATHER_ND": "GatherNd",
    "MATRIX_DIAG": "MatrixDiag",
    "MATRIX_SET_DIAG": "MatrixSetDiag",
    "PAD": "Pad",
    "RANGE": "Range",
    "RANK": "Rank",
    "REVERSE_V2": "ReverseV2",
    "SCATTER_ND": "ScatterNd",
    "SLICE": "Slice",
    "SPACE_TO_BATCH_ND": "SpaceToBatchND",
    "TILE": "Tile",
    "WHERE": "Where",
    "ZEROS_LIKE": "ZerosLike",
}


def _reshape(call: Call, x: Value, shape: Value | None = None) -> Value:
    """The new shape is the second input if that is a vector, or else is in the options."""
    if shape is None or shape.rank not in (None, 1):
        return reshape(call.graph, x, call.options.newShape.tolist())
    return reshape(call.graph, x, shape)


def _transpose(call: Call, x: Value, order: Value) -> Value:
    if order.constant is None:
        return call.graph.op("Transpose", x, order)
    return transpose(call.graph, x, (order.constant % max(order.constant.size, 1)).tolist())


def _concatenate(call: Call, *parts: Value) -> Value:
    return call.graph.op("ConcatV2", parts, call.options.axis) if len(parts) > 1 else parts[0]


def _squeeze(call: Call, x: Value) -> Value:
    axes = call.options.squeezeDims
    return call.graph.op("Squeeze", x, squeeze_dims=[] if axes is None else axes.tolist())


def _strided_slice(call: Call, x: Value, begin: Value, end: Value, strides: Value) -> Value:
    options = call.options
    return call.graph.op(
        "StridedSlice",
        x,
        begin,
        call.graph.op("AddV2", begin, end) if options.offset else end,
        strides,
        begin_mask=options.beginMask,
        end_mask=options.endMask,
        ellipsis_mask=options.ellipsisMask,
        new_axis_mask=options.newAxisMask,
        shrink_axis_mask=options.shrinkAxisMask,
    )


def _split(call: Call, axis: Value, x: Value) -> list[Value]:
    return call.graph.ops("Split", scalar(call.graph, axis), x, num_split=len(call.outputs))


def _split_v(call: Call, x: Value, sizes: Value, axis: Value) -> list[Value]:
    return call.graph.ops("SplitV", x, sizes, scalar(call.graph, axis), num_split=len(call.outputs))


def _gather(call: Call, x: Value, indices: Value) -> Value:
    options = call.options
    return call.graph.op("GatherV2", x, indices, options.axis, batch_dims=options.batchDims)


def _mirror_pad(call: Call, x: Value, paddings: Value) -> Value:
    return call.graph.op("MirrorPad", x, paddings, mode=("REFLECT", "SYMMETRIC")[call.options.mode])


def _unique(call: Call, x: Value) -> list[Value]:
    return call.graph.ops("Unique", x, out_idx=tf.as_dtype(call.outputs[1].dtype))


def _update_slice(call: Call, x: Value, update: Value, start: Value) -> Value:
    """DYNAMIC_UPDATE_SLICE, as a scatter over the leading axes along which the update is partial.

    XLA can compile a scatter whose start is known only at run time, but not a strided assignment.
    """
    graph, rank = call.graph, start.dim(0)
    if rank < 0:
        raise UnsupportedError("of unknown rank")
    partial_depths = [a + 1 for a in range(rank) if x.dim(a) < 0 or x.dim(a) != update.dim(a)]
    if not partial_depths:
        return update
    depth, size = max(partial_depths), shape_of(graph, update)
    max_start = graph.op("Sub", shape_of(graph, x), size)
    start = graph.op(
        "Minimum", graph.op("Maximum", graph.op("Cast", start, DstT=tf.int32), 0), max_start
    )
    leading = [update.dim(axis) for axis in range(depth)]
    if -1 not in leading and math.prod(leading) <= _MAX_CONSTANT_INDICES:
        grid = graph.constant(np.moveaxis(np.indices(leading), 0, -1), tf.int32)
    else:
        sizes = graph.op("Slice", size, [0], [depth])
        coordinates = graph.op("Where", graph.op("Fill", sizes, graph.constant(True, tf.bool)))
        grid_shape = graph.op("ConcatV2", [sizes, [depth]], 0)
        grid = reshape(graph, graph.op("Cast", coordinates, DstT=tf.int32), grid_shape)
    indices = graph.op("AddV2", grid, graph.op("Slice", start, [0], [depth]))
    return graph.op("TensorScatterUpdate", x, indices, update)


def _resize(op: str) -> Rule:
    return direct(op, align_corners="alignCorners", half_pixel_centers="halfPixelCenters")


RULES: dict[str, Rule] = {
    **{name: direct(op) for name, op in _SAME_INPUTS.items()},
    "CONCATENATION": fused(_concatenate),
    "DEPTH_TO_SPACE": direct("DepthToSpace", block_size="blockSize"),
    "DYNAMIC_UPDATE_SLICE": _update_slice,
    "EMBEDDING_LOOKUP": lambda call, ids, table: call.graph.op("GatherV2", table, ids, 0),
    "GATHER": _gather,
    "MIRROR_PAD": _mirror_pad,
    "ONE_HOT": direct("OneHot", axis="axis"),
    "PACK": lambda call, *parts: call.graph.op("Pack", parts, axis=call.options.axis),
    "PADV2": lambda call, x, pad, fill: call.graph.op("PadV2", x, pad, scalar(call.graph, fill)),
    "RESHAPE": _reshape,
    "RESIZE_BILINEAR": _resize("ResizeBilinear"),
    "RESIZE_NEAREST_NEIGHBOR": _resize("ResizeNearestNeighbor"),
    "REVERSE_SEQUENCE": direct("ReverseSequence", seq_dim="seqDim", batch_dim="batchDim"),
    "SHAPE": direct("Shape", dtype="out_type"),
    "SPACE_TO_DEPTH": direct("SpaceToDepth", block_size="blockSize"),
    "SPARSE_TO_DENSE": lambda call, *inputs: call.graph.op(
        "SparseToDense", *inputs, validate_indices=False
    ),
    "SPLIT": _split,
    "SPLIT_V": _split_v,
    "SQUEEZE": _squeeze,
    "STRIDED_SLICE": _strided_slice,
    "TRANSPOSE": _transpose,
    "UNIQUE": _unique,
    "UNPACK": direct("Unpack", num="num", axis="axis"),
}
