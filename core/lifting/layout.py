"""Transposes and reshapes that cancel those the converter added for TFLite's own layouts."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from fedbeam.core.lifting.graph import GraphBuilder, Value


def transpose(graph: GraphBuilder, value: Value, order: Sequence[int]) -> Value:
    """Transposes a value, folding constants and merging with a Transpose that produced it."""
    if value.constant is not None:
        return graph.constant(value.constant.transpose(order), value.dtype)
    shape = tuple(value.dim(axis) for axis in order)
    if (earlier := _transpose_order(value, len(order))) is not None:
        value, order = value.node.inputs[0], [earlier[axis] for axis in order]
    if list(order) != list(range(len(order))):
        value = graph.op("Transpose", value, order)
    return value.shaped(shape)


def _transpose_order(value: Value, rank: int) -> list[int] | None:
    """The permutation of the Transpose that produced a value of this rank; None if unknown."""
    if value.node.op != "Transpose":
        return None
    order = _evaluate_order(value.node.inputs[1], value.node.inputs[0], rank)
    return None if order is None else (order % rank).tolist()


def _evaluate_order(value: Value, operand: Value, rank: int, depth: int = 3) -> np.ndarray | None:
    """Evaluates a permutation that is constant, or that is computed from the rank of `operand`.

    TensorFlow transposes a matrix of unknown rank with `range(rank, 0, -1) - 1`.
    """
    node = value.node
    if node.op == "Rank" and node.inputs[0].name == operand.name:
        return np.array(rank)
    if node.op not in ("Range", "Sub") or not depth:
        return value.constant
    inputs = [_evaluate_order(each, operand, rank, depth - 1) for each in node.inputs]
    known: list[Any] = [each for each in inputs if each is not None]
    if len(known) < len(inputs) or any(np.abs(each).max() > rank for each in known):
        return None
    return np.arange(*known) if node.op == "Range" else known[0] - known[1]


def untransposed(value: Value) -> tuple[Value, bool]:
    """A matrix without the Transpose that made it, and whether there was one."""
    if _transpose_order(value, 2) == [1, 0]:
        return value.node.inputs[0], True
    return value, False


def reshape(graph: GraphBuilder, value: Value, shape: Value | Sequence[int]) -> Value:
    """Reshapes a value, folding constants and skipping a Reshape that produced it."""
    if not isinstance(shape, Value):
        shape = graph.constant(shape, tf.int32)
    wanted = None if shape.constant is None else tuple(shape.constant.ravel().tolist())
    if wanted is not None and value.constant is not None:
        return graph.constant(value.constant.reshape(wanted), value.dtype)
    if value.shape != wanted and value.node.op == "Reshape":
        value = value.node.inputs[0]
    if wanted is not None and value.shape == wanted:
        return value
    return graph.op("Reshape", value, shape).shaped(wanted)


def size_of(graph: GraphBuilder, value: Value, axis: int) -> Value:
    """One dimension as an int32 scalar, constant where it is known."""
    if value.dim(axis) >= 0:
        return graph.constant(value.dim(axis), tf.int32)
    shape = graph.op("Shape", value)
    return graph.op("StridedSlice", shape, [axis], [axis + 1], [1], shrink_axis_mask=1)


def vector(graph: GraphBuilder, *sizes: Value | int) -> Value:
    """int32 scalars as a vector, constant where they all are."""
    known = [size.constant if isinstance(size, Value) else size for size in sizes]
    if all(size is not None for size in known):
        return graph.constant(known, tf.int32)
    return graph.op("Pack", sizes)


def shape_of(graph: GraphBuilder, value: Value) -> Value:
    if value.static_shape is not None:
        return graph.constant(value.static_shape, tf.int32)
    return graph.op("Shape", value)


def scalar(graph: GraphBuilder, value: Value) -> Value:
    """Reshapes a tensor of one element to a scalar: TFLite accepts either, TensorFlow does not."""
    return reshape(graph, value, []) if value.rank else value
