"""The clients' optimizers, with Keras's arithmetic. Each client starts one afresh."""

from typing import Any

import keras
import tensorflow as tf

from fedbeam.core.internals import keras_api
from fedbeam.core.programs.program import Values
from fedbeam.core.task.optimizer_settings import CLIPPING
from fedbeam.core.training.client_optimizer import keras_optimizer
from fedbeam.protos.task_optimizer_pb2 import Optimizer


def slots(config: Optimizer, weight: tf.Tensor) -> list[tf.Tensor]:
    """What the optimizer keeps for one weight: nothing, a momentum, or Adam's two moments."""
    if config.name != "sgd":
        return [tf.zeros_like(weight), tf.zeros_like(weight)]
    return [tf.zeros_like(weight)] if config.momentum else []


def clipper(config: Optimizer) -> keras.Optimizer | None:
    """Keras's optimizer, to do the clipping if there is any. It cannot be made inside a graph."""
    return keras_optimizer(config) if any(getattr(config, key) for key in CLIPPING) else None


def prepare(
    config: Optimizer, clipper: keras.Optimizer | None, weights: Values, gradients: dict[str, Any]
) -> dict[str, Any]:
    """Adds `l2` to the gradients, and then clips them."""
    if config.l2:
        gradients = {
            name: tf.convert_to_tensor(gradient) + config.l2 * weights[name]
            for name, gradient in gradients.items()
        }
    if clipper is None:
        return gradients
    clipped = keras_api.clip_gradients(clipper, list(gradients.values()))
    return dict(zip(gradients, clipped, strict=True))


def apply(
    config: Optimizer,
    weight: tf.Tensor,
    gradient: tf.Tensor | tf.IndexedSlices,
    old_slots: list[tf.Tensor],
    rate: tf.Tensor,
    step: tf.Tensor,
) -> tuple[tf.Tensor, list[tf.Tensor]]:
    """The next weight and slots. `config` has its defaults filled in, and `step` counts from 0."""
    rate = tf.cast(rate, weight.dtype)
    gradient = tf.convert_to_tensor(gradient)
    if config.weight_decay:
        weight -= weight * (config.weight_decay * rate)
    if config.name == "sgd":
        if not config.momentum:
            return weight - gradient * rate, []
        momentum = old_slots[0] * config.momentum - gradient * rate
        move = momentum * config.momentum - gradient * rate if config.nesterov else momentum
        return weight + move, [momentum]
    # Adam, and AdamW.
    iteration = tf.cast(step + 1, weight.dtype)
    rate *= tf.sqrt(1 - config.beta_2**iteration) / (1 - config.beta_1**iteration)
    first_moment = old_slots[0] + (gradient - old_slots[0]) * (1 - config.beta_1)
    second_moment = old_slots[1] + (tf.square(gradient) - old_slots[1]) * (1 - config.beta_2)
    return weight - first_moment * rate / (tf.sqrt(second_moment) + config.epsilon), [
        first_moment,
        second_moment,
    ]
