"""Convolutions as gathers and matrix products.

XLA's own convolution gradients are many times slower inside a loop. Each public function takes an
operation, and gives a tensor that can stand for its output, or None where that would not pay.
"""

import dataclasses
import math

import numpy as np
import tensorflow as tf

# Past these numbers of values the work leaves the cache, and TensorFlow's kernels do as well.
MOST_PATCH_VALUES = 1 << 18
MOST_WINOGRAD_VALUES = 1 << 21

LEAST_WINOGRAD_CHANNELS = 16
"""With fewer, the transforms cost more than they save."""

# Winograd's F(4x4, 3x3), from Lavin and Gray (2016): 36 products in place of 144.
_IMAGE = np.array(
    [
        [4, 0, -5, 0, 1, 0],
        [0, -4, -4, 1, 1, 0],
        [0, 4, -4, -1, 1, 0],
        [0, -2, -1, 2, 1, 0],
        [0, 2, -1, -2, 1, 0],
        [0, 4, 0, -5, 0, 1],
    ]
)
_KERNEL = np.array([[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 24]]) / 24
_OUTPUT = np.array(
    [[1, 1, 1, 1, 1, 0], [0, 1, -1, 2, -2, 0], [0, 1, 1, 4, 4, 0], [0, 1, -1, 8, -8, 1]]
)


@dataclasses.dataclass(frozen=True)
class _Windows:
    """Windows over an NHWC image, which is padded with zeros as far as they reach."""

    image: tuple[int, ...]
    before: np.ndarray
    index: np.ndarray
    """[down, across, window's height, window's width]: positions in the padded image."""
    padded: np.ndarray

    @classmethod
    def over(cls, image: tuple[int, ...], before: np.ndarray, *axes: np.ndarray) -> "_Windows":
        """Each of the two `axes` is [window, place in it], counted from the padding's start."""
        padded = np.maximum([axis.max() + 1 for axis in axes], before + image[1:3])
        index = axes[0][:, None, :, None] * padded[1] + axes[1][None, :, None, :]
        return cls(image, before, index.astype(np.int32), padded)

    def pad(self, image: tf.Tensor) -> tf.Tensor:
        """[batch, padded positions, channels]."""
        after = self.padded - self.before - self.image[1:3]
        image = tf.pad(image, [(0, 0), *zip(self.before, after, strict=True), (0, 0)])
        return tf.reshape(image, [self.image[0], -1, image.shape[-1]])

    def crop(self, padded: tf.Tensor) -> tf.Tensor:
        padded = tf.reshape(padded, [self.image[0], *self.padded, -1])
        return tf.slice(padded, [0, *self.before, 0], self.image)

    def overlap_add(self, values: tf.Tensor, index: np.ndarray, axis: int) -> tf.Tensor:
        """The transpose of gathering `index`, as a few gathers, since XLA scatters slowly."""
        order = np.argsort(index.ravel(), kind="stable").astype(np.int32)
        counts = np.bincount(index.ravel(), minlength=self.padded.prod())
        firsts = np.cumsum(counts) - counts
        shape = [-1] + [1] * (values.shape.rank - axis - 1)
        parts = (
            tf.gather(values, order.take(firsts + k, mode="clip"), axis=axis)
            * (counts > k).reshape(shape).astype(values.dtype.as_numpy_dtype)
            for k in range(counts.max())
        )
        return tf.add_n(list(parts))


class _Patches:
    """Any convolution, as one product with a matrix that has a row for each window."""

    def __init__(self, windows: _Windows, kernel: tuple[int, ...]) -> None:
        self.windows, self.kernel = windows, kernel
        self.output = (windows.image[0], *windows.index.shape[:2], kernel[3])
        self._matrix = (math.prod(kernel[:3]), kernel[3])

    def _rows(self, image: tf.Tensor) -> tf.Tensor:
        rows = tf.gather(self.windows.pad(image), self.windows.index.ravel(), axis=1)
        return tf.reshape(rows, [-1, self._matrix[0]])

    def forward(self, image: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
        return tf.reshape(self._rows(image) @ tf.reshape(kernel, self._matrix), self.output)

    def to_kernel(self, image: tf.Tensor, gradient: tf.Tensor) -> tf.Tensor:
        gradient = tf.reshape(gradient, [-1, self.kernel[3]])
        return tf.reshape(tf.matmul(self._rows(image), gradient, transpose_a=True), self.kernel)

    def to_image(self, kernel: tf.Tensor, gradient: tf.Tensor) -> tf.Tensor:
        gradient = tf.reshape(gradient, [-1, self.kernel[3]])
        rows = tf.matmul(gradient, tf.reshape(kernel, self._matrix), transpose_b=True)
        rows = tf.reshape(rows, [self.output[0], -1, self.kernel[2]])
        return self.windows.crop(self.windows.overlap_add(rows, self.windows.index, 1))


class _Winograd:
    """A 3x3 convolution at stride 1, on 6x6 tiles. XLA shares the transforms among the passes."""

    def __init__(self, patches: _Patches) -> None:
        self._patches = patches
        self._counts = [-(-length // 4) for length in patches.output[1:3]]
        axes = (4 * np.arange(count)[:, None] + np.arange(6) for count in self._counts)
        self._tiles = _Windows.over(patches.windows.image, patches.windows.before, *axes)
        self._index = self._tiles.index.transpose(2, 3, 0, 1).ravel()

    def _image(self, image: tf.Tensor) -> tf.Tensor:
        tiles = tf.gather(tf.transpose(self._tiles.pad(image), [1, 0, 2]), self._index)
        return tf.reshape(_transform(_IMAGE, tiles), [36, -1, image.shape[-1]])

    def _kernel(self, kernel: tf.Tensor) -> tf.Tensor:
        return tf.reshape(_transform(_KERNEL, kernel), [36, *kernel.shape[2:]])

    def _gradient(self, gradient: tf.Tensor) -> tf.Tensor:
        (down, across), (batch, height, width, channels) = self._counts, gradient.shape
        tiles = tf.pad(gradient, [(0, 0), (0, 4 * down - height), (0, 4 * across - width), (0, 0)])
        tiles = tf.reshape(tiles, [batch, down, 4, across, 4, channels])
        tiles = tf.transpose(tiles, [2, 4, 1, 3, 0, 5])
        return tf.reshape(_transform(_OUTPUT.T, tiles), [36, -1, channels])

    def forward(self, image: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
        (down, across), shape = self._counts, self._patches.output
        tiles = _transform(_OUTPUT, self._image(image) @ self._kernel(kernel))
        tiles = tf.reshape(tiles, [4, 4, down, across, shape[0], shape[3]])
        tiles = tf.transpose(tiles, [4, 2, 0, 3, 1, 5])
        output = tf.reshape(tiles, [shape[0], 4 * down, 4 * across, shape[3]])
        # A window of zeros must give exactly 0, or a ReLU would pass a gradient on rounding error.
        windows = self._patches.windows
        sizes = windows.pad(tf.reduce_sum(tf.abs(image), -1, keepdims=True))
        empty = tf.reduce_sum(tf.gather(sizes, windows.index, axis=1), [3, 4]) == 0
        return tf.where(empty, tf.zeros([], image.dtype), tf.slice(output, [0] * 4, shape))

    def to_kernel(self, image: tf.Tensor, gradient: tf.Tensor) -> tf.Tensor:
        product = tf.matmul(self._image(image), self._gradient(gradient), transpose_a=True)
        return tf.reshape(_transform(_KERNEL.T, product), self._patches.kernel)

    def to_image(self, kernel: tf.Tensor, gradient: tf.Tensor) -> tf.Tensor:
        product = tf.matmul(self._gradient(gradient), self._kernel(kernel), transpose_b=True)
        tiles = tf.reshape(_transform(_IMAGE.T, product), [len(self._index), gradient.shape[0], -1])
        padded = self._tiles.overlap_add(tiles, self._index, 0)
        return self._tiles.crop(tf.transpose(padded, [1, 0, 2]))


def _transform(matrix: np.ndarray, tiles: tf.Tensor) -> tf.Tensor:
    """Applies a matrix along both axes of square tiles, whose places are the leading axes."""
    both = tf.constant(np.kron(matrix, matrix), tiles.dtype)
    return both @ tf.reshape(tiles, [both.shape[1], -1])


def _convolution(
    op: tf.Operation, image: tf.Tensor, kernel: tf.Tensor, output: tf.Tensor
) -> _Patches | _Winograd | None:
    if not all(value.shape.is_fully_defined() for value in (image, kernel, output)):
        return None
    padding, grouped = op.get_attr("padding"), image.shape[3] != kernel.shape[2]
    if op.get_attr("data_format") != b"NHWC" or padding == b"EXPLICIT" or grouped:
        return None
    positions = math.prod(output.shape[:3])
    if positions * max(kernel.shape[2:]) > MOST_WINOGRAD_VALUES:
        return None
    strides, dilations = op.get_attr("strides")[1:3], op.get_attr("dilations")[1:3]
    axes = [
        np.arange(output.shape[i + 1])[:, None] * strides[i]
        + np.arange(kernel.shape[i]) * dilations[i]
        for i in range(2)
    ]
    lacking = np.array([axis.max() + 1 for axis in axes]) - tuple(image.shape[1:3])
    windows = _Windows.over(tuple(image.shape), np.maximum(lacking, 0) // 2, *axes)
    patches = _Patches(windows, tuple(kernel.shape))
    dense = kernel.shape[:2] == [3, 3] and strides == dilations == [1, 1]
    wide = min(kernel.shape[2:]) >= LEAST_WINOGRAD_CHANNELS and min(output.shape[1:3]) >= 7
    if dense and wide and image.dtype.size >= 4:
        return _Winograd(patches)
    return patches if positions * math.prod(kernel.shape[:3]) <= MOST_PATCH_VALUES else None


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
