"""The loss of one of a model's outputs, with Keras's masks, weights and reductions."""

import dataclasses
from typing import NamedTuple

import keras
import numpy as np
import tensorflow as tf

from fedbeam.core.errors import InputError, summarize
from fedbeam.core.internals import keras_api
from fedbeam.core.models.features.encoder import Encoder
from fedbeam.core.models.losses import output_losses
from fedbeam.protos.task_model_pb2 import Model


class Labelled(NamedTuple):
    """One output of the model on a batch, and what it is scored against."""

    labels: tf.Tensor
    outputs: tf.Tensor
    masks: list[tf.Tensor | None]
    """The batch's own: 0 for the rows and the steps that are padding."""
    sample_weights: tf.Tensor | None


class LabelLosses(NamedTuple):
    values: tf.Tensor
    """One for each label; or one for the whole batch, from a loss such as Dice."""
    unmasked: tf.Tensor | None
    """Like `values`: 0 for a label that is masked, and else 1. None if there is no mask."""


@dataclasses.dataclass(frozen=True)
class LossTerm:
    """A Keras loss on one output."""

    name: str
    """The output's."""
    output: int
    loss: keras.Loss
    weight: float
    """From the compiled `loss_weights`."""

    def by_label(self, given: Labelled) -> LabelLosses:
        loss, labels, outputs = self.loss, given.labels, given.outputs
        try:
            values = loss.call(tf.cast(labels, loss.dtype), _cast(outputs, loss.dtype))
            masks = [*given.masks, keras_api.get_mask(outputs), keras_api.get_mask(values)]
            if not values.shape.rank or all(mask is None for mask in masks):
                return LabelLosses(values, None)
            unmasked = tf.ones_like(values)
            for mask in masks:
                if mask is not None:
                    unmasked *= spread(mask, values)
        except Exception as error:
            raise InputError(
                f"model.loss does not fit labels of shape {labels.shape[1:]} and outputs of shape "
                f"{outputs.shape[1:]}: {summarize(error)}"
            ) from error
        return LabelLosses(values, unmasked)

    def is_mean(self, given: Labelled, losses: LabelLosses) -> bool:
        """Whether the loss is a mean over labels, so that it does not matter how they are split."""
        means = ["sum_over_batch_size", "mean"]
        if given.sample_weights is None:
            means.append("mean_with_sample_weight")
        return bool(losses.values.shape.rank) and self.loss.reduction in means

    def reduce(
        self, given: Labelled, losses: LabelLosses, examples: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """The batch's loss, and its weight among batches: its labels for a mean, else examples."""
        values, unmasked = losses
        if not values.shape.rank:
            loss = self.loss(given.labels, given.outputs, given.sample_weights)
            return loss, tf.cast(examples, loss.dtype)
        weights = unmasked = tf.ones_like(values) if unmasked is None else unmasked
        if given.sample_weights is not None:
            weights = unmasked * spread(given.sample_weights, values)
        total = tf.reduce_sum(values * weights)
        if self.is_mean(given, losses):
            count = tf.reduce_sum(unmasked)
            return total * tf.math.divide_no_nan(tf.ones_like(count), count), count
        if self.loss.reduction == "mean_with_sample_weight":
            total = tf.math.divide_no_nan(total, tf.reduce_sum(weights))
        return total, tf.cast(examples, total.dtype)


def find_terms(config: Model, model: keras.Model, encoder: Encoder) -> list[LossTerm]:
    """One for each output that has a label and a loss."""
    names = [target.name.removeprefix("y/") for target in encoder.targets]
    weights = _loss_weights(model, names)
    return [
        LossTerm(names[index], index, _as_object(loss), weights[index])
        for index, loss in enumerate(output_losses(config, model, encoder))
        if loss is not None
    ]


def spread(weights: tf.Tensor, values: tf.Tensor) -> tf.Tensor:
    """Weights for rows or steps, in a shape and type that can multiply `values`."""
    weights = tf.cast(weights, values.dtype)
    if weights.shape.rank > values.shape.rank and weights.shape[-1] == 1:
        return weights[..., 0]
    return weights[(..., *[None] * (values.shape.rank - weights.shape.rank))]


def _as_object(loss: keras.Loss) -> keras.Loss:
    return loss if isinstance(loss, keras.Loss) else keras_api.loss_from_function(loss)


def _cast(outputs: tf.Tensor, dtype: str) -> tf.Tensor:
    """Leaves a tensor of the right type alone, since Keras may have attached its logits to it."""
    return outputs if outputs.dtype == dtype else tf.cast(outputs, dtype)


def _loss_weights(model: keras.Model, outputs: list[str]) -> list[float]:
    given = keras_api.compile_arguments(model).get("loss_weights")
    if isinstance(given, dict):
        return [float(given.get(name, 1)) for name in outputs]
    return np.broadcast_to(np.array(1 if given is None else given, float), len(outputs)).tolist()
