"""Decides from a model's structure whether a batch may be padded, or split."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from fedbeam.core.contracts.computation import Tensors
from fedbeam.core.internals import keras_api
from fedbeam.core.programs.calling import Traced
from fedbeam.core.programs.program import Values
from fedbeam.core.programs.row_tracking import (
    ONE_ROW_EACH,
    Dependence,
    Independent,
    Mixed,
    follow_rows,
)
from fedbeam.core.training import normalization
from fedbeam.core.training.objective import Objective

_LAYERS = keras.layers
_RECURRENT = (_LAYERS.RNN, _LAYERS.SimpleRNN, _LAYERS.GRU, _LAYERS.LSTM)
_CELLS = (_LAYERS.SimpleRNNCell, _LAYERS.GRUCell, _LAYERS.LSTMCell)


@dataclasses.dataclass
class RowFacts:
    """How the rows of a batch bear on its loss and metrics."""

    why_not_pad: str | None = None
    """None if it is proven that rows of no weight change nothing."""
    is_mean: bool = True
    """Whether the loss is a mean over labels, plus terms that depend on the weights alone."""
    is_masked: bool = False
    """Whether some labels may not count."""


def examine_rows(objective: Objective, weights: Tensors, training: bool) -> RowFacts:
    """Traces the model, its losses and its metrics for any batch size, and follows the rows."""
    facts = RowFacts()
    claims: list[tuple[str, Dependence]] = []  # For each traced result: what it is, and must be.

    def results(weights: Values, batch: Values) -> list[tf.Tensor]:
        tensors = []

        def claim(what: str, tensor: tf.Tensor, needed: Dependence) -> None:
            claims.append((what, needed))
            tensors.append(tensor)

        with _standing_in(objective.model, next(iter(batch.values())), training):
            forward = objective.forward(weights, batch, tf.zeros([2], tf.int64), training)
        for penalty in forward.penalties:
            claim(_PENALTY, penalty, Independent.CONSTANT)
        for value in forward.assigned.values():
            claim("a weight that a layer sets depends on the batch", value, Independent.CONSTANT)
        labelled = objective.labelled(forward.outputs, batch, training)
        for term in objective.terms:
            losses = term.by_label(labelled[term.output])
            facts.is_mean &= term.is_mean(labelled[term.output], losses)
            facts.is_masked |= losses.unmasked is not None
            for tensor in losses:
                if tensor is not None:
                    claim("an example's loss may depend on the others", tensor, ONE_ROW_EACH)
        for metric in objective.metrics:
            what = f"the metric {metric.column} may count the padding"
            for tensor in metric.by_row(labelled[metric.output]):
                claim(what, tensor, ONE_ROW_EACH)
        return tensors

    specs = objective.encoder.specs
    batch = {name: np.zeros((0, *spec.shape), spec.dtype) for name, spec in specs.items()}
    found = follow_rows(Traced(results).trace(weights, batch))
    for (what, needed), dependence in zip(claims, found, strict=True):
        if dependence != needed:
            through = f" (through {dependence.operation})" if isinstance(dependence, Mixed) else ""
            facts.why_not_pad = facts.why_not_pad or what + through
            facts.is_mean &= what != _PENALTY
    return facts


_PENALTY = "a regulariser or `add_loss` depends on the batch"


@contextlib.contextmanager
def _standing_in(model: keras.Model, rows: tf.Tensor, training: bool) -> Iterator[None]:
    """Within this, layers that are known to ignore padding give way to simple stand-ins.

    Their own graphs cannot be followed: a recurrent layer has a loop, and the BatchNormalization
    of `normalization.py` mixes only real rows. `rows` is any array of the batch.
    """
    layers = keras_api.all_layers(model)
    known = [layer for layer in layers if _is_plain_recurrent(layer)]
    if training:
        known += [x for x in layers if normalization.ignores_padding(x) and x.trainable]
    own_calls = [vars(layer).get("call") for layer in known]
    for layer in known:
        layer.call = functools.partial(_stand_in, layer, layer.call, rows)
    try:
        yield
    finally:
        for layer, call in zip(known, own_calls, strict=True):
            del layer.call
            if call:
                layer.call = call


def _is_plain_recurrent(layer: Any) -> bool:
    if type(layer) not in _RECURRENT:
        return False
    cell = layer.cell
    cells = cell.cells if type(cell) is _LAYERS.StackedRNNCells else [cell]
    return all(
        type(cell) in _CELLS
        and cell.activation.__module__.startswith("keras.")
        and getattr(cell, "recurrent_activation", cell.activation).__module__.startswith("keras.")
        for cell in cells
    )


def _stand_in(layer: Any, call: Any, rows: tf.Tensor, *args: Any, **kwargs: Any) -> Any:
    """Has the layer's shapes, and each row of its outputs depends on that row of all its inputs."""
    inputs = [value for value in tf.nest.flatten((args, kwargs)) if tf.is_tensor(value)]
    by_row = 0.0
    if isinstance(layer, _LAYERS.BatchNormalization):
        if len(inputs) > 1:  # With a mask, it runs Keras's own code.
            return call(*args, **kwargs)
        by_row = tf.zeros(tf.shape(rows)[:1])  # It needs one row for each example.
    for value in inputs:
        by_row += tf.reduce_sum(tf.cast(value, tf.float32), list(range(1, value.shape.rank)))

    def output(shape: tuple[int | None, ...]) -> tf.Tensor:
        one_row = tf.zeros([length or 1 for length in shape[1:]])
        column = tf.reshape(by_row, [-1] + [1] * one_row.shape.rank)
        return tf.cast(column + one_row, layer.compute_dtype)

    shapes = layer.compute_output_shape(tuple(inputs[0].shape))
    return keras.tree.map_shape_structure(output, shapes)
