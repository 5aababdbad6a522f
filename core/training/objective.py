"""A Keras model, its losses and its metrics, as one pure function of weights and a batch."""

import dataclasses
from typing import NamedTuple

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
class BatchResult:
    """What a forward pass over one batch gave."""

    loss: tf.Tensor
    label_count: tf.Tensor
    """How many labels the loss is the mean of: examples, or steps that are not padding."""
    assigned: Values
    """The weights that layers changed on the way, such as BatchNorm's statistics."""
    tally: tf.Tensor
    """The sums behind the loss and the metrics, in a float64 vector that adds up over batches.

    First come each output's loss and the regularisers' penalty, each times its count; then those
    counts; and then what the batch adds to each variable of the metrics.
    """


class _OutputLoss(NamedTuple):
    loss: tf.Tensor
    label_count: tf.Tensor
    label_weights: tf.Tensor | None
    """0 for each label that is masked and 1 for the others; None if there is no mask."""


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
            for loss in output_losses(config, model, encoder)
            if loss is not None
        ]
        self._loss_weights = _loss_weights(model, self._outputs)
        self._metrics = find_metrics(config, model, encoder)
        self._variables = {weight_names.key(i): v for i, v in enumerate(model.weights)}
        weight_ids = {id(variable) for variable in model.weights}
        self._seed_states = [v for v in model.variables if id(v) not in weight_ids]
        self._layer_metric_variables = [v for metric in model.metrics for v in metric.variables]
        self._metric_zeros: list[tuple[keras.Variable, np.ndarray]] | None = None
        """Each variable of the metrics, with its value before any batch. Set at the first trace."""

    @property
    def tally_size(self) -> int:
        """Known once a forward pass has been traced."""
        terms = len(self._outputs) + 1
        return 2 * terms + sum(zero.size for _, zero in self._metric_zeros or [])

    def __call__(
        self,
        weights: Values,
        batch: Values,
        seed: tf.Tensor,
        training: bool,
        attacker: tf.Tensor | None = None,
    ) -> BatchResult:
        """Traces a forward pass, and changes no variable.

        Args:
            weights: Every weight by its key, in Keras's form.
            batch: The encoder's arrays, and ROW_MASK if the batch is padded.
            seed: An int64[2] for this step alone.
            training: As Keras's layers take it.
            attacker: A bool tensor. Where it is true, the labels are flipped.
        """
        with tf.init_scope():
            seed_states = [*self._seed_states, keras_api.global_seed_state()]
        state = [(self._variables[name], value) for name, value in weights.items()]
        for index, variable in enumerate(seed_states):
            if variable.shape == (2,):  # Each SeedGenerator gets a stream of its own.
                state.append((variable, tf.add(seed, [7919 * index, 0])))
        state += [(v, tf.zeros(v.shape, v.dtype)) for v in self._layer_metric_variables]
        batch = dict(batch)
        for name, divisor in self._divisors.items():
            batch[name] = tf.cast(batch[name], tf.float32) / divisor
        try:
            scope = keras.StatelessScope(state, collect_losses=True)
            with scope, normalization.ignoring_padding(batch.get(ROW_MASK)):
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
        self,
        outputs: list[tf.Tensor],
        batch: Values,
        penalties: list[tf.Tensor],
        attacker: tf.Tensor | None = None,
    ) -> BatchResult:
        """The loss and the tally of the model's flat outputs, whatever made them."""
        labels = [batch[target.name] for target in self.encoder.targets]
        if attacker is not None:
            labels = [flip_labels(*pair, attacker) for pair in zip(labels, outputs, strict=True)]
        masks = self.encoder.label_masks(batch)
        by_output = [
            self._output_loss(i, labels[i], outputs[i], [batch.get(ROW_MASK), masks[i]])
            for i in range(len(outputs))
        ]
        losses = [each.loss for each in by_output]
        label_weights = [each.label_weights for each in by_output]
        loss = tf.add_n([w * part for w, part in zip(self._loss_weights, losses, strict=True)])
        penalty = tf.cast(sum(penalties), loss.dtype)
        examples = tf.reduce_sum(batch[ROW_MASK]) if ROW_MASK in batch else tf.shape(labels[0])[0]
        counts = [*(each.label_count for each in by_output), tf.cast(examples, loss.dtype)]
        sums = [part * count for part, count in zip([*losses, penalty], counts, strict=True)]
        parts = [tf.stack(sums + counts), *self._metric_increments(labels, outputs, label_weights)]
        tally = tf.concat([tf.cast(tf.reshape(part, [-1]), tf.float64) for part in parts], 0)
        return BatchResult(loss + penalty, counts[0], {}, tf.stop_gradient(tally))

    def _output_loss(
        self, index: int, labels: tf.Tensor, outputs: tf.Tensor, masks: list[tf.Tensor | None]
    ) -> _OutputLoss:
        loss = self._losses[index]
        masks = [*masks, keras_api.get_mask(outputs)]
        try:
            values = loss.call(tf.cast(labels, loss.dtype), _cast(outputs, loss.dtype))
            applied = [mask for mask in (*masks, keras_api.get_mask(values)) if mask is not None]
            if not values.shape.rank:  # The loss gave one number for the whole batch.
                applied = []
            weights = tf.ones_like(values)
            for mask in applied:
                new_axes = [None] * (values.shape.rank - mask.shape.rank)
                weights *= tf.cast(mask, values.dtype)[(..., *new_axes)]
        except Exception as error:
            raise InputError(
                f"model.loss does not fit labels of shape {labels.shape[1:]} and outputs of shape "
                f"{outputs.shape[1:]}: {summarize(error)}"
            ) from error
        total, count = tf.reduce_sum(values * weights), tf.reduce_sum(weights)
        if loss.reduction not in ("sum", "none", None):
            total *= tf.math.divide_no_nan(tf.ones_like(count), count)
        return _OutputLoss(total, count, weights if applied else None)

    def _metric_increments(
        self, labels: list[tf.Tensor], outputs: list[tf.Tensor], weights: list[tf.Tensor | None]
    ) -> list[tf.Tensor]:
        """What the batch adds to each variable of the metrics."""
        if self._metric_zeros is None:
            with tf.init_scope():
                for metric in self._metrics:
                    pair = (labels[metric.output], outputs[metric.output])
                    metric.build(*(tf.TensorSpec(value.shape, value.dtype) for value in pair))
                variables = [v for metric in self._metrics for v in metric.metric.variables]
                self._metric_zeros = [(variable, variable.numpy()) for variable in variables]
        with keras.StatelessScope(self._metric_zeros) as scope:
            for metric in self._metrics:
                metric.update(labels[metric.output], outputs[metric.output], weights[metric.output])
        return [scope.get_current_value(variable) - zero for variable, zero in self._metric_zeros]

    def report(self, tally: tf.Tensor) -> Values:
        """The loss and the metrics of a tally, as float64. A loss of no labels is NaN."""
        terms = len(self._outputs) + 1  # The last is the regularisers' penalty.
        means = tf.unstack(tally[:terms] / tally[terms : 2 * terms])
        weighted = zip([*self._loss_weights, 1.0], means, strict=True)
        columns = {"loss": tf.add_n([weight * mean for weight, mean in weighted])}
        if len(self._outputs) > 1:
            columns |= {f"{name}_loss": means[i] for i, name in enumerate(self._outputs)}
        state, start = [], 2 * terms
        for variable, zero in self._metric_zeros or []:
            added = tf.reshape(tally[start : start + zero.size], zero.shape)
            state.append((variable, tf.cast(added, variable.dtype) + zero))
            start += zero.size
        with keras.StatelessScope(state):
            for metric in self._metrics:
                columns |= metric.results()
        return {name: tf.cast(value, tf.float64) for name, value in columns.items()}


def _cast(outputs: tf.Tensor, dtype: str) -> tf.Tensor:
    """Leaves a tensor of the right type alone, since Keras may have attached its logits to it."""
    return outputs if outputs.dtype == dtype else tf.cast(outputs, dtype)


def _loss_weights(model: keras.Model, outputs: list[str]) -> list[float]:
    given = keras_api.compile_arguments(model).get("loss_weights")
    if isinstance(given, dict):
        return [float(given.get(name, 1)) for name in outputs]
    return np.broadcast_to(np.array(1 if given is None else given, float), len(outputs)).tolist()
