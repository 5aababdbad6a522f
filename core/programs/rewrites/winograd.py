"""Winograd's convolution (Lavin and Gray, 2016), for a stride of 1 and kernels of up to 5 by 5.

On tiles of 6 by 6 it takes 36 products in place of 144 for a 3x3 kernel, and of 100 for a 5x5 one.
"""

import numpy as np
import tensorflow as tf

from fedbeam.core.programs.graphs import kept
from fedbeam.core.programs.rewrites.windows import Windows

LONGEST_KERNEL = 5

# Where the polynomials are evaluated, beside infinity. The usual 0, ±1 and ±2 round twice as much.
_POINTS = np.array([0, 2 / 3, -2 / 3, 3 / 2, -3 / 2])


class _Axis:
    """Toom and Cook's transforms along one axis. A kernel of length 1 needs none."""

    def __init__(self, kernel: int, outputs: int) -> None:
        points = _POINTS if kernel > 1 else _POINTS[:0]

        def evaluation(terms: int) -> np.ndarray:
            return np.vstack([np.vander(points, terms, increasing=True), np.eye(terms)[-1]])

        self.tile = len(points) + 1
        self.step = self.tile - kernel + 1
        self.count = -(-outputs // self.step)
        self.image = np.linalg.inv(evaluation(self.tile)).T
        self.kernel, self.output = evaluation(kernel), evaluation(self.step)

    def tiles(self, length: int) -> np.ndarray:
        """[tile, place in it], for tiles of some length."""
        return self.step * np.arange(self.count)[:, None] + np.arange(length)


class Winograd:
    """XLA shares the transforms among the three passes.

    Transformed tiles are [place in the tile, tile, channel], for one matrix product at each place.
    """

    def __init__(self, windows: Windows, kernel: tuple[int, ...]) -> None:
        self._windows, self._shape = windows, kernel
        axes = self._down, self._across = [_Axis(kernel[i], windows.counts[i]) for i in (0, 1)]
        self._tiles = Windows(windows.image, windows.before, *(a.tiles(a.tile) for a in axes))
        output = (windows.image[0], *windows.counts, kernel[3])
        self._output_tiles = Windows(output, np.zeros(2, int), *(a.tiles(a.step) for a in axes))
        self._covered = np.array([axis.step * axis.count for axis in axes])
        self._of_kernel = np.kron(self._down.kernel, self._across.kernel)

    def forward(self, image: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
        product = self._image(image) @ self._kernel(kernel)
        tiles = _out_of(self._down.output.T, self._across.output.T, self._tiles, product)
        height, width = self._windows.counts
        output = tf.reshape(tiles, [image.shape[0], *self._covered, -1])[:, :height, :width]
        # A window of zeros must give exactly 0, or a ReLU would pass a gradient on rounding error.
        seen = self._windows.places(tf.reduce_sum(tf.abs(image), -1, keepdims=True))
        return tf.where(kept(tf.add_n(seen)) == 0, tf.zeros([], image.dtype), output)

    def to_kernel(self, image: tf.Tensor, gradient: tf.Tensor) -> tf.Tensor:
        product = tf.matmul(self._image(image), self._gradient(gradient), transpose_a=True)
        matrix = tf.constant(self._of_kernel.T, product.dtype)
        return tf.reshape(matrix @ tf.reshape(product, [product.shape[0], -1]), self._shape)

    def to_image(self, kernel: tf.Tensor, gradient: tf.Tensor) -> tf.Tensor:
        product = tf.matmul(self._gradient(gradient), self._kernel(kernel), transpose_b=True)
        tiles = _out_of(self._down.image.T, self._across.image.T, self._tiles, product)
        return self._tiles.overlap_add(tiles, (0, 2, 1, 3))

    def _kernel(self, kernel: tf.Tensor) -> tf.Tensor:
        matrix = tf.constant(self._of_kernel, kernel.dtype)
        return tf.reshape(
            matrix @ tf.reshape(kernel, [matrix.shape[1], -1]), [-1, *self._shape[2:]]
        )

    def _image(self, image: tf.Tensor) -> tf.Tensor:
        return _into(self._down.image, self._across.image, self._tiles, image)

    def _gradient(self, gradient: tf.Tensor) -> tf.Tensor:
        return _into(self._down.output, self._across.output, self._output_tiles, gradient)


def _into(down: np.ndarray, across: np.ndarray, tiles: Windows, image: tf.Tensor) -> tf.Tensor:
    """Cuts an image into tiles, and applies a matrix along each of their axes."""
    padded = tiles.pad(image)
    rows = tf.transpose(
        _mix(down, [padded[:, each] for each in tiles.along(0)], 2), [2, 0, 1, 3, 4]
    )
    both = _mix(across, [rows[:, :, :, each] for each in tiles.along(1)], 1)
    return tf.reshape(both, [len(down) * len(across), -1, image.shape[-1]])


def _out_of(down: np.ndarray, across: np.ndarray, tiles: Windows, product: tf.Tensor) -> tf.Tensor:
    """The reverse, as far as [batch, tile down, place, tile across, place, channel]."""
    shape = [down.shape[1], across.shape[1], -1, *tiles.counts, product.shape[-1]]
    rows = _mix(down, tf.unstack(tf.transpose(tf.reshape(product, shape), [0, 2, 3, 1, 4, 5])), 3)
    return _mix(across, tf.unstack(rows, axis=2), 4)


def _mix(matrix: np.ndarray, parts: list[tf.Tensor], axis: int) -> tf.Tensor:
    """The matrix times the vector of `parts`, whose rows become a new `axis`.

    Element by element, which XLA fuses into one pass that needs no copy of the tiles.
    """
    shape = [-1] + [1] * (parts[0].shape.rank - axis)
    terms = [
        tf.constant(column.reshape(shape), part.dtype) * tf.expand_dims(part, axis)
        for column, part in zip(matrix.T, parts, strict=True)
    ]
    return kept(tf.add_n(terms))
