"""Compiles a model with its task's losses and metrics, for its own steps to use."""

from typing import Any

import keras
import tensorflow as tf

from fedbeam.core.internals import keras_api
from fedbeam.core.programs.program import Values
from fedbeam.core.training.loss_terms import Labelled, LossTerm
from fedbeam.core.training.metrics import Metric
from fedbeam.core.training.objective import Objective


class CompiledTask:
    """Stock Keras knows nothing of the padding in a label, so `data` passes that on at the side.

    Attributes:
        metrics: Everything that the model's steps may update, in the order of the columns.
    """

    def __init__(self, objective: Objective, optimizer: keras.Optimizer) -> None:
        self._objective = objective
        self._label_masks: list[Any] = []
        model, encoder, terms = objective.model, objective.encoder, objective.terms
        losses: dict[str, Any] = dict.fromkeys(target.name for target in encoder.targets)
        weights: dict[str, Any] = dict.fromkeys(losses, 1.0)
        output_losses = []
        for term in terms:
            target = encoder.targets[term.output]
            losses[target.name], weights[target.name] = term.loss, term.weight
            if target.mask_shape or len(terms) > 1:
                losses[target.name] = loss = _OutputLoss(term, self._label_masks)
                output_losses.append(Metric(f"{term.name}_loss", term.output, loss.tracker))
        # A subclass's own `compile` may take other arguments, and has done its work at loading.
        keras.Model.compile(
            model,
            optimizer,
            encoder.labels(losses) if terms else None,
            encoder.labels(weights) if terms else None,
            jit_compile=False,
            auto_scale_loss=False,
        )
        loss_tracker, *own = [Metric(metric.name, 0, metric) for metric in model.metrics]
        taken = {metric.column for metric in objective.metrics}
        self.metrics = [loss_tracker, *(output_losses if len(terms) > 1 else [])]
        self.metrics += [*objective.metrics, *(each for each in own if each.column not in taken)]
        if objective.metrics:
            keras_api.set_compiled_metrics(model, _TaskMetrics(objective, self._label_masks))

    def data(self, batch: Values, training: bool) -> Any:
        """The batch as `fit` and `evaluate` hand it to a step."""
        encoder = self._objective.encoder
        self._label_masks[:] = encoder.label_masks(batch)
        weights, sample_weight = encoder.sample_weights(batch, training), None
        if any(each is not None for each in weights):
            names = [target.name for target in encoder.targets]
            sample_weight = encoder.labels(dict(zip(names, weights, strict=True)))
        inputs = self._objective.model_inputs(batch)
        if not encoder.targets:
            return inputs
        return keras.utils.pack_x_y_sample_weight(inputs, encoder.labels(batch), sample_weight)


class _OutputLoss(keras.Loss):
    """Calls an output's loss with the label's padding as Keras's mask, and tracks its mean."""

    def __init__(self, term: LossTerm, label_masks: list[Any]) -> None:
        super().__init__(name=term.loss.name)
        self._term, self._label_masks = term, label_masks
        self.tracker = keras.metrics.Mean()

    def __call__(self, y_true: Any, y_pred: Any, sample_weight: Any = None) -> tf.Tensor:
        own_mask, label_mask = keras_api.get_mask(y_pred), self._label_masks[self._term.output]
        if label_mask is not None:
            is_label = label_mask > 0
            keras_api.set_mask(y_pred, is_label if own_mask is None else is_label & own_mask)
        loss = self._term.loss(y_true, y_pred, sample_weight)
        keras_api.set_mask(y_pred, own_mask)
        self.tracker.update_state(loss, sample_weight=tf.shape(y_pred)[0])
        return loss


class _TaskMetrics(keras.Metric):
    """Takes the place of the compiled metrics. Their results are read once for each client."""

    def __init__(self, objective: Objective, label_masks: list[Any]) -> None:
        super().__init__(name="compile_metrics")
        self._given = lambda: (objective, label_masks)  # Keras would copy a list that is set here.

    def update_state(self, y_true: Any, y_pred: Any, sample_weight: Any = None) -> None:
        objective, label_masks = self._given()
        labels, outputs = keras.tree.flatten(y_true), keras.tree.flatten(y_pred)
        weights = keras.tree.flatten(sample_weight)
        if len(weights) < len(labels):
            weights = weights * len(labels)
        labelled = [
            Labelled(labels[i], outputs[i], [mask], weights[i])
            for i, mask in enumerate(label_masks)
        ]
        unmasked = list(label_masks)
        for term in objective.terms:
            unmasked[term.output] = term.by_label(labelled[term.output]).unmasked
        for metric in objective.metrics:
            metric.update(labelled[metric.output], unmasked[metric.output])

    def result(self) -> dict[str, tf.Tensor]:
        return {}
