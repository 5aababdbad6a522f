"""Matrix products in the forms that XLA runs fastest."""

import functools

import tensorflow as tf

from fedbeam.core.internals.tensorflow_api import creation_index, optimization_barrier
from fedbeam.core.programs.graphs import barrier

NARROW = 16
"""XLA vectorises along the last axis, so a matrix with fewer columns is best kept transposed."""

MAX_OUTER_PRODUCTS = 16

LARGE_KERNEL = 1 << 16
"""In values."""


def multiply(op: tf.Operation) -> tf.Tensor | None:
    """A tensor that can stand for a MatMul's output, or None.

    Only the two products of a Dense layer's backward pass are rewritten, each of which transposes
    one operand.
    """
    if not all(value.shape.is_fully_defined() for value in op.inputs):
        return None
    if op.get_attr("transpose_a") == op.get_attr("transpose_b"):
        return None
    return _kernel_gradient(op) if op.get_attr("transpose_a") else _input_gradient(*op.inputs)


def _input_gradient(gradient: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor | None:
    """`gradient @ kernel.T`, computed as `(kernel @ gradient.T).T` if the batch is far smaller.

    XLA would otherwise transpose the whole kernel.
    """
    if kernel.shape.num_elements() < LARGE_KERNEL or 8 * gradient.shape[0] > min(kernel.shape):
        return None
    return barrier(tf.transpose(barrier(kernel @ barrier(tf.transpose(gradient)))))


def _kernel_gradient(op: tf.Operation) -> tf.Tensor | None:
    """`inputs.T @ gradient`. On a small batch it becomes a sum of an outer product per example.

    XLA fuses that with the optimizer's arithmetic into one pass over the kernel, in place. As a
    matrix product it is packed, written out and read back, which takes twice as long. The barriers
    keep XLA from undoing either form.
    """
    inputs, gradient = op.inputs
    if inputs.shape[0] > MAX_OUTER_PRODUCTS:  # XLA's faster library takes no transposed left side.
        return barrier(tf.transpose(inputs)) @ gradient
    held_transposed = all(user.type == "Transpose" for user in op.outputs[0].consumers())
    kernel_columns = inputs.shape[1] if held_transposed else gradient.shape[1]
    if kernel_columns < NARROW:
        return None
    for user in gradient.consumers():
        if _is_input_gradient_beside(op, user):
            # That product reads the old kernel. This false dependency makes the update wait for
            # it, and so spares XLA a copy of the kernel.
            inputs += 0 * user.outputs[0][0, 0]
    inputs, gradient = optimization_barrier(inputs, gradient)
    examples = zip(tf.unstack(inputs), tf.unstack(gradient), strict=True)
    return functools.reduce(tf.add, (column[:, None] * row for column, row in examples))


def _is_input_gradient_beside(kernel_gradient: tf.Operation, op: tf.Operation) -> bool:
    """Whether `op` is the same layer's input gradient, and something uses it.

    MatMul's gradient function makes that just before the kernel's gradient, so it cannot depend
    on the kernel's gradient.
    """
    if op.type != "MatMul" or not op.get_attr("transpose_b") or not op.outputs[0].consumers():
        return False
    return creation_index(op) == creation_index(kernel_gradient) - 1
