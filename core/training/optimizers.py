"""The clients' optimizers, with Keras's arithmetic. Each client starts one afresh."""

import tensorflow as tf

from fedbeam.protos.task_optimizer_pb2 import Optimizer


def slots(config: Optimizer, weight: tf.Tensor) -> list[tf.Tensor]:
    """What the optimizer keeps for one weight: nothing, a momentum, or Adam's two moments."""
    if config.name != "sgd":
        return [tf.zeros_like(weight), tf.zeros_like(weight)]
    return [tf.zeros_like(weight)] if config.momentum else []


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
    if config.l2:
        gradient += config.l2 * weight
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
