"""Simulated attackers, for testing defences."""

import numpy as np
import tensorflow as tf

from fedbeam.core import randomness
from fedbeam.core.contracts.seeds import whole_seed
from fedbeam.core.stages.stage import Measurements, Scaling, Sender
from fedbeam.protos.task_pb2 import Task


def attackers(task: Task, keys: np.ndarray) -> np.ndarray:
    """Marks exactly the task's share of the clients. `keys` are those of the whole population."""
    marked = np.zeros(len(keys), bool)
    count = int(task.aggregation.attack.share * len(keys) + 0.5)
    if count:
        draws = randomness.client_bits(keys, whole_seed(task), "attack")
        marked[np.argpartition(draws, count - 1)[:count]] = True
    return marked


def flip_labels(labels: tf.Tensor, outputs: tf.Tensor, attacker: tf.Tensor) -> tf.Tensor:
    """Mirrors a batch's labels if `attacker`: of n classes, y becomes n - 1 - y.

    Only the shape of the model's `outputs` matters. One-hot labels are reversed, and for a single
    output y becomes 1 - y. A negative class, which marks padding, stays.
    """
    classes = outputs.shape[-1] if outputs.shape.rank > 1 else 1
    if labels.dtype == tf.bool:
        flipped = ~labels
    elif classes == 1:
        flipped = 1 - labels
    elif labels.shape.rank == outputs.shape.rank and labels.shape[-1] == classes:
        flipped = tf.reverse(labels, [-1])
    else:
        flipped = tf.where(labels < 0, labels, classes - 1 - labels)
    return tf.where(attacker, flipped, labels)


class Attack(Scaling):
    """Multiplies the attackers' updates, and counts them."""

    counts = ("attacking",)
    needs_norm = False

    def __init__(self, scale: float):
        self.scale = scale

    def factor(
        self, norm: tf.Tensor, sender: Sender, state: dict[str, tf.Tensor]
    ) -> tuple[tf.Tensor, Measurements]:
        return tf.where(sender.attacker, self.scale, 1.0), {"attacking": sender.attacker}
