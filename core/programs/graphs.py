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
    """`after`, with the static shapes of `before`, which a loop needs its variables to keep."""

    def restore(old: Any, new: Any) -> Any:
        if isinstance(old, tf.TensorArray) or new.shape.is_subtype_of(old.shape):
            return new
        return tf.ensure_shape(new, old.shape)

    return tf.nest.map_structure(restore, before, after)


def barrier(value: tf.Tensor) -> tf.Tensor:
    """The same value. XLA writes it out to memory as it is, and fuses nothing across it."""
    return tensorflow_api.optimization_barrier(value)[0]


def loop(
    start: tf.Tensor, stop: tf.Tensor, carried: Nest, body: Callable[[tf.Tensor, Nest], Nest]
) -> Nest:
    """`for index in range(start, stop): carried = body(index, carried)`, in the graph."""

    def once(index: tf.Tensor, *flat: Any) -> list[Any]:
        before = tf.nest.pack_sequence_as(carried, flat)
        return [index + 1, *tf.nest.flatten(shaped_like(before, body(index, before)))]

    flat = [start, *tf.nest.flatten(carried)]
    flat = tf.while_loop(lambda index, *_: index < stop, once, flat, parallel_iterations=1)
    return tf.nest.pack_sequence_as(carried, tf.nest.flatten(flat)[1:])


def live_ops(ops: Sequence[tf.Operation], results: Sequence[tf.Tensor]) -> list[tf.Operation]:
    """Those of `ops` that are stateful, or that a stateful one or a result depends on.

    `ops` must be in the order in which they were made, and the answer keeps that order.
    """
    needed = {value.op for value in results}
    live = []
    for op in reversed(ops):
        if op in needed or op.op_def.is_stateful:
            live.append(op)
            needed.update(value.op for value in op.inputs)
            needed.update(op.control_inputs)
    return live[::-1]


def called_functions(
    node: tf.compat.v1.NodeDef, graph: tf.Graph
) -> list[tensorflow_api.FunctionDef]:
    """The functions that a node calls, such as the body of a loop."""
    names = [value.func.name for value in node.attr.values() if value.HasField("func")]
    return [tensorflow_api.function_def(graph, name) for name in names]


def all_nodes(graph: tf.Graph) -> list[tf.compat.v1.NodeDef]:
    """Those of the graph, and of every function that it calls."""
    definition = graph.as_graph_def()
    inner = (node for function in definition.library.function for node in function.node_def)
    return [*definition.node, *inner]


def unseeded_draws(graph: tf.Graph) -> list[str]:
    """The operations that draw from a generator with a state of its own, as `tf.random`'s do."""
    draws = ("Random", "Truncated", "Parameterized", "Multinomial")
    return [node.name for node in all_nodes(graph) if node.op.startswith(draws)]


def flops(graph: tf.Graph) -> float:
    """Roughly the arithmetic of a graph whose shapes are static. Loops are not entered."""
    total = 0
    for op in graph.get_operations():
        # The sizes of the output and of the two operands.
        sizes = [value.shape.num_elements() or 0 for value in (*op.outputs[:1], *op.inputs[:2])]
        if op.type.startswith(("Conv", "Depthwise")) and len(sizes) == 3 and sizes[0]:
            output_size, _, kernel_size = sizes
            total += 2 * output_size * kernel_size // op.outputs[0].shape[-1]
        elif "MatMul" in op.type or op.type == "Einsum":
            # An (m, k) by (k, n) product has sizes mn, mk and kn, whose product is (mkn)^2.
            total += 2 * math.isqrt(math.prod(sizes))
    return total
