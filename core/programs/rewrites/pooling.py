"""Pooling over windows that do not overlap, as element-wise operations that XLA fuses.

Each function gives a tensor that can stand for the operation's output, or None.
"""

import numpy as np
import tensorflow as tf

from fedbeam.core.programs.graphs import kept

MOST_WINDOW = 16


def _split(op: tf.Operation, image: tf.Tensor) -> list[int] | None:
    """The shape [batch, down, window's height, across, window's width, channels]."""
    size = op.get_attr("ksize")
    if not image.shape.is_fully_defined() or op.get_attr("data_format") != b"NHWC":
        return None
    batch, height, width, channels = image.shape
    whole = op.get_attr("padding") == b"VALID" or not (height % size[1] or width % size[2])
    if size != op.get_attr("strides") or not whole or size[1] * size[2] > MOST_WINDOW:
        return None
    return [batch, height // size[1], size[1], width // size[2], size[2], channels]


def _places(image: tf.Tensor, split: list[int]) -> list[tf.Tensor]:
    """For each place in a window, row by row: what every window has there."""
    windows = tf.reshape(image[:, : split[1] * split[2], : split[3] * split[4]], split)
    return [windows[:, :, i : i + 1, :, j : j + 1] for i, j in np.ndindex(split[2], split[4])]


def _join(windows: tf.Tensor, split: list[int], shape: tf.TensorShape) -> tf.Tensor:
    height, width = split[1] * split[2], split[3] * split[4]
    image = tf.reshape(tf.broadcast_to(windows, split), [shape[0], height, width, shape[3]])
    return tf.pad(image, [(0, 0), (0, shape[1] - height), (0, shape[2] - width), (0, 0)])


def _peak(places: list[tf.Tensor]) -> tuple[tf.Tensor, tf.Tensor]:
    """The greatest value, and the first place that has it."""
    peak, winner = places[0], tf.zeros_like(places[0])
    for place, values in enumerate(places[1:], 1):
        winner = tf.where(values > peak, tf.cast(place, peak.dtype), winner)
        peak = tf.maximum(peak, values)
    return peak, winner


def pool(op: tf.Operation) -> tf.Tensor | None:
    if not (split := _split(op, op.inputs[0])):
        return None
    places = _places(op.inputs[0], split)
    pooled = _peak(places)[0] if op.type == "MaxPool" else tf.add_n(places) / len(places)
    return tf.reshape(kept(pooled), op.outputs[0].shape)


def max_gradient(op: tf.Operation) -> tf.Tensor | None:
    image, _, gradient = op.inputs
    if not (split := _split(op, image)):
        return None
    _, winner = _peak(_places(image, split))
    places = np.arange(split[2] * split[4]).reshape(split[2], 1, split[4], 1)
    won = kept(winner) == tf.constant(places, winner.dtype)
    routed = tf.where(won, tf.reshape(kept(gradient), winner.shape), tf.zeros([], image.dtype))
    return _join(routed, split, image.shape)


def average_gradient(op: tf.Operation) -> tf.Tensor | None:
    if not (split := _split(op, op.outputs[0])):
        return None
    shares = op.inputs[1][:, :, None, :, None] / (split[2] * split[4])
    return _join(shares, split, op.outputs[0].shape)
