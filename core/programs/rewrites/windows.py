"""The windows of a convolution over an image."""

import numpy as np
import tensorflow as tf

from fedbeam.core.programs.graphs import kept


class Windows:
    """Windows over an NHWC image, which is padded with zeros as far as they reach."""

    def __init__(self, image: tuple[int, ...], before: np.ndarray, *axes: np.ndarray) -> None:
        """Each of the two `axes` is [window, place in it], counted from the padding's start."""
        self.image, self.before, self._axes = image, before, axes
        self.counts = [len(axis) for axis in axes]
        self._padded = np.maximum([axis.max() + 1 for axis in axes], before + image[1:3])
        index = axes[0][:, None, :, None] * self._padded[1] + axes[1][None, :, None, :]
        self._index = index.astype(np.int32)
        """[down, across, window's height, window's width]: positions in the padded image."""

    def pad(self, image: tf.Tensor) -> tf.Tensor:
        after = self._padded - self.before - self.image[1:3]
        return kept(tf.pad(image, [(0, 0), *zip(self.before, after, strict=True), (0, 0)]))

    def along(self, axis: int) -> list[slice]:
        """For each place along one axis of a window: where the padded image has it in them all."""
        starts = self._axes[axis][:, 0]
        stride = int(starts[1]) if len(starts) > 1 else 1
        return [slice(int(each[0]), int(each[-1]) + 1, stride) for each in self._axes[axis].T]

    def places(self, image: tf.Tensor) -> list[tf.Tensor]:
        """For each place in a window, row by row: what every window has there."""
        padded = self.pad(image)
        return [padded[:, down, across] for down in self.along(0) for across in self.along(1)]

    def gather(self, image: tf.Tensor) -> tf.Tensor:
        """[batch, places of every window, channels]."""
        flat = tf.reshape(self.pad(image), [self.image[0], -1, image.shape[-1]])
        return tf.gather(flat, self._index.ravel(), axis=1)

    def overlap_add(self, values: tf.Tensor, axes: tuple[int, ...] = (0, 1, 2, 3)) -> tf.Tensor:
        """The transpose of `gather`, as a few gathers, since XLA scatters slowly.

        `axes` is the order in which `values` has the windows' four axes.
        """
        index = self._index.transpose(axes).ravel()
        values = tf.reshape(values, [self.image[0], len(index), -1])
        order = np.argsort(index, kind="stable").astype(np.int32)
        counts = np.bincount(index, minlength=self._padded.prod())
        firsts = np.cumsum(counts) - counts
        parts = [
            tf.gather(values, order.take(firsts + k, mode="clip"), axis=1)
            * (counts > k)[:, None].astype(values.dtype.as_numpy_dtype)
            for k in range(counts.max())
        ]
        padded = tf.reshape(tf.add_n(parts), [self.image[0], *self._padded, -1])
        return tf.slice(padded, [0, *self.before, 0], self.image)
