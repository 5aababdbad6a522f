"""The clients' optimizers, with Keras's arithmetic. Each client starts one afresh."""

import tensorflow as tf

from fedbeam.protos.task_optimizer_pb2 import Optimizer


def slots(config: Optimizer, weight: tf.Tensor) -> list[tf.Tensor]:
    """What the optimizer keeps for one weight: nothing, a momentum, or Adam's two moments."""
    count = 2 if config.name != "sgd" else 1 if config.momentum else 0
    return [tf.zeros_like(weight) for _ in range(count)]


def apply(
    config: Optimizer,
    weight: tf.Tensor,
    gradient: tf.Tensor | tf.IndexedSlices,
    kept: list[tf.Tensor],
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
        momentum = kept[0] * config.momentum - gradient * rate
        move = momentum * config.momentum - gradient * rate if config.nesterov else momentum
        return weight + move, [momentum]
    taken = tf.cast(step + 1, weight.dtype)
    rate *= tf.sqrt(1 - config.beta_2**taken) / (1 - config.beta_1**taken)
    first = kept[0] + (gradient - kept[0]) * (1 - config.beta_1)
    second = kept[1] + (tf.square(gradient) - kept[1]) * (1 - config.beta_2)
    return weight - first * rate / (tf.sqrt(second) + config.epsilon), [first, second]
