"""Matrix products in the forms that XLA runs fastest."""

import functools

import tensorflow as tf

from fedbeam.core.internals.tensorflow_api import creation_index, optimization_barrier
from fedbeam.core.programs.graphs import kept

NARROW = 16
"""XLA vectorises along the last axis, so a matrix with fewer columns is best kept transposed."""

MOST_OUTER_PRODUCTS = 16

LARGE_KERNEL = 1 << 16
"""In values."""


def multiply(op: tf.Operation) -> tf.Tensor | None:
    """A tensor that can stand for a MatMul's output, or None."""
    if not all(value.shape.is_fully_defined() for value in op.inputs):
        return None
    if op.get_attr("transpose_a") == op.get_attr("transpose_b"):
        return None
    return _kernel_gradient(op) if op.get_attr("transpose_a") else _input_gradient(*op.inputs)


def _input_gradient(gradient: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor | None:
    """`gradient @ kernel.T`. XLA would transpose the kernel, where the batch is far smaller."""
    if kernel.shape.num_elements() < LARGE_KERNEL or 8 * gradient.shape[0] > min(kernel.shape):
        return None
    return kept(tf.transpose(kept(kernel @ kept(tf.transpose(gradient)))))


def _kernel_gradient(op: tf.Operation) -> tf.Tensor | None:
    """`left.T @ right`. On a small batch it becomes a sum of one outer product for each example.

    XLA fuses that with the optimizer's arithmetic into one pass over the kernel, in place. As a
    matrix product it is packed, written out and read back, which takes twice as long. The barriers
    keep XLA from undoing either form.
    """
    left, right = op.inputs
    if left.shape[0] > MOST_OUTER_PRODUCTS:  # XLA's faster library takes no transposed left side.
        return kept(tf.transpose(left)) @ right
    transposed = all(user.type == "Transpose" for user in op.outputs[0].consumers())
    if (left if transposed else right).shape[1] < NARROW:
        return None
    for user in right.consumers():
        sibling = user.type == "MatMul" and user.get_attr("transpose_b")
        # Made just before `op`, by the same gradient function, so it cannot depend on `op`.
        if (
            sibling
            and user.outputs[0].consumers()
            and creation_index(user) == creation_index(op) - 1
        ):
            # It reads the old kernel, which XLA would copy unless the update waited for it.
            left += 0 * user.outputs[0][0, 0]
    left, right = optimization_barrier(left, right)
    pairs = zip(tf.unstack(left), tf.unstack(right), strict=True)
    return functools.reduce(tf.add, (column[:, None] * row for column, row in pairs))
