"""Adds an algorithm's terms to the gradients that a `train_step` hands to its optimizer."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import keras
import tensorflow as tf

from fedbeam.protos.task_training_pb2 import Training


class GradientHook:
    """Stands in front of the optimizer's `apply`, behind any loss scaling.

    Attributes:
        calls: For each call of `apply` that Python has run: the positions of the weights in it.
        initial: The downloaded weights, under FedProx or a client step. The caller sets them.
        corrections: SCAFFOLD's, which the caller sets.
        sums: Under SCAFFOLD, the sum of each weight's gradients.
        count: The steps in those sums.
    """

    def __init__(
        self, optimizer: keras.Optimizer, weights: list[keras.Variable], config: Training
    ) -> None:
        def variables(needed: object) -> list[tf.Variable]:
            return [tf.Variable(tf.zeros(w.shape, w.dtype), False) for w in weights if needed]

        self.calls: list[set[int]] = []
        self.initial = variables(config.mu or config.client_step)
        self.corrections = variables(config.algorithm == "scaffold")
        self.sums = variables(config.algorithm == "scaffold")
        self.count = tf.Variable(0.0, False)
        self.adds_to_sums = True
        self._weights, self._mu, self._l2 = weights, config.mu, config.client_optimizer.l2
        # A step may name a weight by Keras's variable or by TensorFlow's.
        self._positions = {id(v): i for i, w in enumerate(weights) for v in (w, w.value)}
        self._held: list[tf.Tensor] | None = None
        self._optimizer = getattr(optimizer, "inner_optimizer", optimizer)
        self._apply, self._optimizer.apply = self._optimizer.apply, self._on_apply

    @contextlib.contextmanager
    def holding(self) -> Iterator[list[tf.Tensor]]:
        """Within this, gradients go into the list, in the weights' order, and are not applied."""
        self._held = [tf.zeros_like(weight) for weight in self._weights]
        try:
            yield self._held
        finally:
            self._held = None

    def apply(self, gradients: Sequence[Any], weights: Sequence[Any]) -> None:
        """The optimizer's step, with the task's `l2`."""
        if self._l2:
            gradients = [
                None if gradient is None else tf.convert_to_tensor(gradient) + self._l2 * weight
                for gradient, weight in zip(gradients, weights, strict=True)
            ]
        self._apply(gradients, weights)

    def _on_apply(self, grads: Sequence[Any], trainable_variables: Any = None) -> None:
        """Has the arguments of `keras.Optimizer.apply`."""
        weights = list(self._weights if trainable_variables is None else trainable_variables)
        positions = [self._positions[id(weight)] for weight in weights]
        self.calls.append(set(positions))
        gradients = list(map(self._with_terms, grads, positions))
        if self.sums and self.adds_to_sums:
            self.count.assign_add(1)
        if self._held is None:
            self.apply(gradients, weights)
            return
        for position, gradient in zip(positions, gradients, strict=True):
            if gradient is not None:
                self._held[position] = tf.convert_to_tensor(gradient)

    def _with_terms(self, gradient: Any, position: int) -> Any:
        if gradient is None or not (self._mu or self.sums):
            return gradient
        gradient = tf.convert_to_tensor(gradient)
        scale = self._optimizer.loss_scale_factor or 1  # The optimizer will divide by it.
        if self._mu:
            return gradient + scale * self._mu * (self._weights[position] - self.initial[position])
        if self.adds_to_sums:
            self.sums[position].assign_add(gradient / scale)
        return gradient + scale * self.corrections[position]
