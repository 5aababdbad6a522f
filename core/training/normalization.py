"""BatchNormalization that is blind to the rows which pad a batch, so that it can be compiled."""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator
from typing import Any

import keras
import tensorflow as tf

from fedbeam.core.internals import keras_api

_real: contextvars.ContextVar[tf.Tensor | None] = contextvars.ContextVar("real", default=None)


def allow_padding(model: keras.Model) -> None:
    """Changes each layer that allows it. For a private copy of a model."""
    for layer in keras_api.all_layers(model):
        usual = type(layer) is keras.layers.BatchNormalization and not layer.renorm
        if usual and layer.axis == -1 and layer.compute_dtype == layer.variable_dtype == "float32":
            layer.call = functools.partial(_call, layer)


@contextlib.contextmanager
def counting(real: tf.Tensor | None) -> Iterator[None]:
    """Within this, a changed layer takes its moments over the rows where `real` is 1."""
    token = _real.set(real)
    try:
        yield
    finally:
        _real.reset(token)


def _call(layer: Any, inputs: tf.Tensor, training: bool | None = None, mask: Any = None) -> Any:
    real = _real.get()
    padded = real is not None and inputs.shape[0] == real.shape[0]
    if not (padded and training and layer.trainable) or mask is not None:
        return type(layer).call(layer, inputs, training, mask)
    ones = tf.ones(inputs.shape[-1])
    scale = tf.convert_to_tensor(layer.gamma) if layer.scale else ones
    offset = tf.convert_to_tensor(layer.beta) if layer.center else 0 * ones
    weights = tf.reshape(real, [-1] + [1] * (inputs.shape.rank - 1))
    run = tf.custom_gradient(lambda *values: _normalize(weights, layer.epsilon, *values))
    outputs, mean, variance = run(inputs, scale, offset)
    for moving, value in (layer.moving_mean, mean), (layer.moving_variance, variance):
        moving.assign(moving * layer.momentum + value * (1 - layer.momentum))
    return outputs


def _normalize(
    weights: tf.Tensor, epsilon: float, inputs: tf.Tensor, scale: tf.Tensor, offset: tf.Tensor
) -> tuple[list[tf.Tensor], Callable[..., list[tf.Tensor]]]:
    """The outputs and the moments. No gradient flows back from the moments."""

    def total(values: tf.Tensor) -> tf.Tensor:
        return tf.reduce_sum(values, list(range(inputs.shape.rank - 1)))

    shares = weights / (tf.reduce_sum(weights) * tf.cast(tf.size(inputs[0, ..., 0]), tf.float32))
    mean = total(inputs * shares)
    centered = inputs - mean
    variance = total(tf.square(centered) * shares)
    inverse = tf.math.rsqrt(variance + epsilon)

    def gradient(of_outputs: tf.Tensor, *_: tf.Tensor) -> list[tf.Tensor]:
        of_offset, of_scale = total(of_outputs), total(of_outputs * centered) * inverse
        through_moments = shares * (of_offset + centered * (of_scale * inverse))
        return [(of_outputs - through_moments) * (scale * inverse), of_scale, of_offset]

    return [centered * (scale * inverse) + offset, mean, variance], gradient
