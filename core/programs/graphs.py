"""Helpers for building and reading TensorFlow graphs."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from fedbeam.core.internals import tensorflow_api
from fedbeam.core.programs.program import Nest


def specs(nest: Nest) -> Nest:
    return tf.nest.map_structure(lambda value: tf.TensorSpec(value.shape, value.dtype), nest)


def shaped_like(before: Nest, after: Nest) -> Nest:
    """Gives tensors back the static shapes that a loop needs them to keep."""

    def restore(old: Any, new: Any) -> Any:
        if isinstance(old, tf.TensorArray) or new.shape.is_subtype_of(old.shape):
            return new
        return tf.ensure_shape(new, old.shape)

    return tf.nest.map_structure(restore, before, after)


def kept(value: tf.Tensor) -> tf.Tensor:
    """Has XLA write the value out as it is, and fuse nothing across it."""
    return tensorflow_api.optimization_barrier(value)[0]


def loop(
    first: tf.Tensor, last: tf.Tensor, carried: Nest, body: Callable[[tf.Tensor, Nest], Nest]
) -> Nest:
    """`for index in range(first, last): carried = body(index, carried)`, in the graph."""

    def once(index: tf.Tensor, *flat: Any) -> list[Any]:
        before = tf.nest.pack_sequence_as(carried, flat)
        return [index + 1, *tf.nest.flatten(shaped_like(before, body(index, before)))]

    flat = [first, *tf.nest.flatten(carried)]
    flat = tf.while_loop(lambda index, *_: index < last, once, flat, parallel_iterations=1)
    return tf.nest.pack_sequence_as(carried, tf.nest.flatten(flat)[1:])


def needed(ops: Sequence[tf.Operation], results: Sequence[tf.Tensor]) -> list[tf.Operation]:
    """Those of `ops`, which are in the order of their making, that have an effect on anything."""
    wanted = {value.op for value in results}
    kept = []
    for op in reversed(ops):
        if op in wanted or op.op_def.is_stateful:
            kept.append(op)
            wanted.update((value.op for value in op.inputs), op.control_inputs)
    return kept[::-1]


def called(node: Any, graph: tf.Graph) -> list[Any]:
    """The FunctionDefs that a NodeDef calls, such as the body of a loop."""
    names = [value.func.name for value in node.attr.values() if value.HasField("func")]
    return [tensorflow_api.function_def(graph, name) for name in names]


def flops(graph: tf.Graph) -> float:
    """Roughly the arithmetic of a graph whose shapes are static. Loops are not entered."""
    total = 0
    for op in graph.get_operations():
        sizes = [value.shape.num_elements() or 0 for value in (*op.outputs[:1], *op.inputs[:2])]
        if op.type.startswith(("Conv", "Depthwise")) and len(sizes) == 3 and sizes[0]:
            total += 2 * sizes[0] * sizes[2] // op.outputs[0].shape[-1]
        elif "MatMul" in op.type or op.type == "Einsum":
            total += 2 * math.isqrt(math.prod(sizes))
    return total
