"""Convolutions as gathers and matrix products.

XLA's own convolution gradients are many times slower inside a loop. Each public function takes an
operation, and gives a tensor that can stand for its output, or None where that would not pay.
"""

import math

import numpy as np
import tensorflow as tf

from fedbeam.core.programs.rewrites.products import NARROW
from fedbeam.core.programs.rewrites.windows import Windows
from fedbeam.core.programs.rewrites.winograd import LONGEST_KERNEL, Winograd

MOST_VALUES = 1 << 24
"""In a layer's images or patches. TensorFlow's kernels need several times less memory."""

# With more values in its patches, TensorFlow's kernels are faster on a layer that has:
MOST_WITH_FEW_FILTERS = 1 << 18
MOST_WITH_MANY_CHANNELS = 1 << 21


class _Patches:
    """Any convolution, as one product with a matrix that has a row for each window."""

    def __init__(self, windows: Windows, kernel: tuple[int, ...]) -> None:
        self._windows, self._shape = windows, kernel
        self._matrix = (math.prod(kernel[:3]), kernel[3])

    def _rows(self, image: tf.Tensor) -> tf.Tensor:
        return tf.reshape(self._windows.gather(image), [-1, self._matrix[0]])

    def forward(self, image: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
        rows = self._rows(image) @ tf.reshape(kernel, self._matrix)
        return tf.reshape(rows, [image.shape[0], *self._windows.counts, -1])

    def to_kernel(self, image: tf.Tensor, gradient: tf.Tensor) -> tf.Tensor:
        gradient = tf.reshape(gradient, [-1, self._shape[3]])
        return tf.reshape(tf.matmul(self._rows(image), gradient, transpose_a=True), self._shape)

    def to_image(self, kernel: tf.Tensor, gradient: tf.Tensor) -> tf.Tensor:
        gradient = tf.reshape(gradient, [-1, self._shape[3]])
        rows = tf.matmul(gradient, tf.reshape(kernel, self._matrix), transpose_b=True)
        return self._windows.overlap_add(rows)


def _convolution(
    op: tf.Operation, image: tf.Tensor, kernel: tf.Tensor, output: tf.Tensor
) -> _Patches | Winograd | None:
    if not all(value.shape.is_fully_defined() for value in (image, kernel, output)):
        return None
    shape, positions = tuple(kernel.shape), math.prod(output.shape[:3])
    usual = op.get_attr("data_format") == b"NHWC" and op.get_attr("padding") != b"EXPLICIT"
    if not usual or image.shape[3] != shape[2] or positions * max(shape[2:]) > MOST_VALUES:
        return None
    strides, dilations = op.get_attr("strides")[1:3], op.get_attr("dilations")[1:3]
    axes = [
        np.arange(output.shape[i + 1])[:, None] * strides[i] + np.arange(shape[i]) * dilations[i]
        for i in range(2)
    ]
    lacking = np.array([axis.max() + 1 for axis in axes]) - tuple(image.shape[1:3])
    windows = Windows(tuple(image.shape), np.maximum(lacking, 0) // 2, *axes)
    dense = 1 < max(shape[:2]) <= LONGEST_KERNEL and strides == dilations == [1, 1]
    # On few channels or a small image, the transforms cost more than they save.
    wide = min(shape[2:]) >= NARROW and max(windows.counts) >= 7
    if dense and wide and image.dtype.size >= 4:
        return Winograd(windows, shape)
    most = MOST_VALUES if shape[2] < NARROW else MOST_WITH_MANY_CHANNELS
    most = MOST_WITH_FEW_FILTERS if shape[3] < NARROW else most
    return _Patches(windows, shape) if positions * math.prod(shape[:3]) <= most else None


def convolve(op: tf.Operation) -> tf.Tensor | None:
    image, kernel = op.inputs
    way = _convolution(op, image, kernel, op.outputs[0])
    return way and way.forward(image, kernel)


def kernel_gradient(op: tf.Operation) -> tf.Tensor | None:
    image, _, gradient = op.inputs
    way = _convolution(op, image, op.outputs[0], gradient)
    return way and way.to_kernel(image, gradient)


def image_gradient(op: tf.Operation) -> tf.Tensor | None:
    _, kernel, gradient = op.inputs
    way = _convolution(op, op.outputs[0], kernel, gradient)
    return way and way.to_image(kernel, gradient)
