"""A Keras model, its losses and its metrics, as one pure function of weights and a batch."""

import dataclasses
import math
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from fedbeam.core.errors import FedbeamError, InputError, summarize
from fedbeam.core.internals import keras_api
from fedbeam.core.models.features.encoder import Encoder
from fedbeam.core.models.losses import output_losses
from fedbeam.core.programs.program import ROW_MASK, Values
from fedbeam.core.stages.attacks import flip_labels
from fedbeam.core.training import normalization
from fedbeam.core.training import weights as weight_names
from fedbeam.core.training.metrics import find_metrics
from fedbeam.protos.task_model_pb2 import Model


@dataclasses.dataclass(frozen=True)
class Pass:
    """What one batch gave."""

    loss: tf.Tensor
    weight: tf.Tensor
    """How many labels the loss is the mean of: examples, or steps that are not padding."""
    assigned: Values
    """The weights that layers changed on the way, such as BatchNorm's statistics."""
    tally: tf.Tensor
    """A float64 vector. The tallies of batches and of clients add up."""


class Objective:
    """The loss is Keras's: each output's mean over its unmasked labels, plus the regularisers."""

    def __init__(
        self,
        config: Model,
        model: keras.Model,
        encoder: Encoder,
        divisors: dict[str, float] | None = None,
    ) -> None:
        """`divisors` are for the inputs that a batch holds as bytes."""
        for method in ("train_step", "compute_loss"):
            if getattr(type(model), method) is not getattr(keras.Model, method):
                raise InputError(
                    f"model.keras: the model's own {method} would not run; give extra terms with "
                    "add_loss, and your own update as training.client_step"
                )
        self.model, self.encoder, self._divisors = model, encoder, divisors or {}
        self._outputs = [target.name.removeprefix("y/") for target in encoder.targets]
        self._losses = [
            loss if isinstance(loss, keras.Loss) else keras_api.loss_from_function(loss)
            for loss in output_losses(config, model, self._outputs)
        ]
        self._loss_weights = _loss_weights(model, self._outputs)
        self._metrics = find_metrics(config, model, self._outputs)
        self._variables = {weight_names.key(i): v for i, v in enumerate(model.weights)}
        known = {id(variable) for variable in model.weights}
        self._generators = [variable for variable in model.variables if id(variable) not in known]
        self._trackers = [v for metric in model.metrics for v in metric.variables]
        self._blank: list[tuple[keras.Variable, np.ndarray]] | None = None

    @property
    def tally_size(self) -> int:
        """Known once a pass has been traced."""
        return 2 * len(self._outputs) + 2 + sum(value.size for _, value in self._blank or [])

    def __call__(
        self,
        weights: Values,
        batch: Values,
        seed: tf.Tensor,
        training: bool,
        attacker: tf.Tensor | None = None,
    ) -> Pass:
        """`seed` is an int64[2] for this step alone. An `attacker` flips its labels."""
        with tf.init_scope():
            generators = [*self._generators, keras_api.global_seed_state()]
        state = [(self._variables[name], value) for name, value in weights.items()]
        state += [
            (v, tf.add(seed, [7919 * i, 0])) for i, v in enumerate(generators) if v.shape == (2,)
        ]
        state += [(v, tf.zeros(v.shape, v.dtype)) for v in self._trackers]
        batch = batch | {n: tf.cast(batch[n], tf.float32) / by for n, by in self._divisors.items()}
        try:
            scope = keras.StatelessScope(state, collect_losses=True)
            with scope, normalization.counting(batch.get(ROW_MASK)):
                before = {name: scope.get_current_value(self._variables[name]) for name in weights}
                outputs = self.model(self.encoder.model_inputs(batch), training=training)
                penalties = [tf.reduce_sum(tf.cast(term, tf.float32)) for term in self.model.losses]
        except FedbeamError:
            raise
        except Exception as error:
            raise InputError(
                f"model.keras: the model fails on a batch: {summarize(error)}"
            ) from error
        after = {name: scope.get_current_value(self._variables[name]) for name in weights}
        assigned = {name: value for name, value in after.items() if value is not before[name]}

        scored = self.score(keras.tree.flatten(outputs), batch, penalties, attacker)
        return dataclasses.replace(scored, assigned=assigned)

    def score(
        self, outputs: list[Any], batch: Values, penalties: list[Any], attacker: Any = None
    ) -> Pass:
        """The loss and the tally of the model's flat outputs, whatever made them."""
        labels = [batch[target.name] for target in self.encoder.targets]
        if attacker is not None:
            labels = [flip_labels(*pair, attacker) for pair in zip(labels, outputs, strict=True)]
        masks = self.encoder.label_masks(batch)
        losses, counts, masks = zip(
            *(
                self._loss(i, labels[i], outputs[i], [batch.get(ROW_MASK), masks[i]])
                for i in range(len(outputs))
            ),
            strict=True,
        )
        loss = tf.add_n([w * part for w, part in zip(self._loss_weights, losses, strict=True)])
        penalty = tf.cast(sum(penalties), loss.dtype)
        examples = tf.reduce_sum(batch[ROW_MASK]) if ROW_MASK in batch else tf.shape(labels[0])[0]
        counts = [*counts, tf.cast(examples, loss.dtype)]
        sums = [part * count for part, count in zip([*losses, penalty], counts, strict=True)]
        parts = [tf.stack(sums + counts), *self._measure(labels, outputs, masks)]
        tally = tf.concat([tf.cast(tf.reshape(part, [-1]), tf.float64) for part in parts], 0)
        return Pass(loss + penalty, counts[0], {}, tf.stop_gradient(tally))

    def _loss(
        self, index: int, labels: tf.Tensor, outputs: tf.Tensor, masks: list[Any]
    ) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor | None]:
        """One output's loss, how many labels count in it, and the weight of each, if any differ."""
        loss = self._losses[index]
        masks = [*masks, keras_api.get_mask(outputs)]
        try:
            values = loss.call(tf.cast(labels, loss.dtype), _cast(outputs, loss.dtype))
            masks = [mask for mask in (*masks, keras_api.get_mask(values)) if mask is not None]
            weights = tf.ones_like(values)
            for mask in masks if values.shape.rank else []:
                extra = [None] * (values.shape.rank - mask.shape.rank)
                weights *= tf.cast(mask, values.dtype)[(..., *extra)]
        except Exception as error:
            raise InputError(
                f"model.loss does not fit labels of shape {labels.shape[1:]} and outputs of shape "
                f"{outputs.shape[1:]}: {summarize(error)}"
            ) from error
        total, count = tf.reduce_sum(values * weights), tf.reduce_sum(weights)
        if loss.reduction not in ("sum", "none", None):
            total *= tf.math.divide_no_nan(tf.ones_like(count), count)
        return total, count, weights if masks and values.shape.rank else None

    def _measure(self, labels: list[Any], outputs: list[Any], masks: Any) -> list[tf.Tensor]:
        """What the batch adds to each variable of the metrics."""
        if self._blank is None:
            with tf.init_scope():
                for metric in self._metrics:
                    pair = (labels[metric.output], outputs[metric.output])
                    metric.build(*(tf.TensorSpec(value.shape, value.dtype) for value in pair))
                self._blank = [(v, v.numpy()) for m in self._metrics for v in m.metric.variables]
        with keras.StatelessScope(self._blank) as scope:
            for metric in self._metrics:
                metric.update(labels[metric.output], outputs[metric.output], masks[metric.output])
        return [scope.get_current_value(variable) - blank for variable, blank in self._blank]

    def report(self, tally: tf.Tensor) -> Values:
        """The loss and the metrics of a tally, as float64. A loss of no labels is NaN."""
        terms, state = len(self._outputs) + 1, []
        means = tf.unstack(tally[:terms] / tally[terms : 2 * terms])
        weighted = zip([*self._loss_weights, 1.0], means, strict=True)
        columns = {"loss": tf.add_n([weight * mean for weight, mean in weighted])}
        if len(self._outputs) > 1:
            columns |= {f"{name}_loss": means[i] for i, name in enumerate(self._outputs)}
        start = 2 * terms
        for variable, blank in self._blank or []:
            added = tf.reshape(tally[start : start + math.prod(blank.shape)], blank.shape)
            state.append((variable, tf.cast(added, variable.dtype) + blank))
            start += math.prod(blank.shape)
        with keras.StatelessScope(state):
            for metric in self._metrics:
                columns |= metric.results()
        return {name: tf.cast(value, tf.float64) for name, value in columns.items()}


def _cast(outputs: tf.Tensor, dtype: str) -> tf.Tensor:
    """Leaves a tensor of the right type alone, as Keras has noted its logits on it."""
    return outputs if outputs.dtype == dtype else tf.cast(outputs, dtype)


def _loss_weights(model: keras.Model, outputs: list[str]) -> list[float]:
    given = keras_api.compile_arguments(model).get("loss_weights")
    if isinstance(given, dict):
        return [float(given.get(name, 1)) for name in outputs]
    return np.broadcast_to(np.array(1 if given is None else given, float), len(outputs)).tolist()
