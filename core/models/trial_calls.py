"""What calling a model on made-up rows shows: which outputs are logits, and if it adds a loss."""

import math
import weakref
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from fedbeam.core import randomness
from fedbeam.core.contracts.computation import Tensors
from fedbeam.core.errors import InputError, summarize
from fedbeam.core.internals import keras_api
from fedbeam.core.models.features.encoder import Encoder

_ROWS = 2
_DRAWS = 24
"""A logit is negative under half of all weights, so this many draws all but never miss one."""
_BELOW_ZERO = -1e-3
"""Rounding may leave a probability a little below 0, though not this far."""

_logits: weakref.WeakKeyDictionary[keras.Model, list[bool]] = weakref.WeakKeyDictionary()


def gives_logits(model: keras.Model, encoder: Encoder) -> list[bool]:
    """For each flat output: whether it is a logit, and not a probability.

    An output that can be negative is no probability. The model is called with its own weights and
    then, while an output is undecided, with random ones in place of those that training moves. So
    the answer does not depend on how the model is written, or on how far it has been trained.
    """
    if model not in _logits:
        _logits[model] = _read_off_last_layers(model) or _find_logits(model, encoder)
    return _logits[model]


def _read_off_last_layers(model: keras.Model) -> list[bool]:
    """Spares the calls where each output is that of a plain Dense layer. Otherwise it is empty."""
    activations = keras.activations
    is_logit = {activations.linear: True, activations.softmax: False, activations.sigmoid: False}
    graph = keras_api.functional_model(model)
    if type(model).call not in (keras.Sequential.call, keras_api.FUNCTIONAL_CALL):
        return []
    layers = [keras_api.producer(y) for y in getattr(graph, "outputs", None) or ()]
    if all(type(layer) is keras.layers.Dense and layer.activation in is_logit for layer in layers):
        return [is_logit[layer.activation] for layer in layers]
    return []


def _find_logits(model: keras.Model, encoder: Encoder) -> list[bool]:
    rng = randomness.stream(0, "logits")
    verdicts: dict[int, bool] = {}
    for draw in range(1 + _DRAWS):
        weights = [(v, _random_value(v, rng)) for v in model.trainable_weights] if draw else []
        try:
            outputs, _ = call(model, encoder, _made_up(model, encoder, rng), False, weights)
        except Exception as error:
            if draw:
                continue
            raise InputError(
                "model.loss: give `from_logits`, since the model fails on the made-up rows that "
                f"would show whether it gives logits: {summarize(error)}"
            ) from error
        for index, output in enumerate(outputs):
            if (verdict := _is_logit(output)) is not None:
                verdicts.setdefault(index, verdict)
        if len(verdicts) == len(outputs):
            break
    return [verdicts.get(index, False) for index in range(len(outputs))]


def _is_logit(output: tf.Tensor) -> bool | None:
    """None where these values could be either."""
    if keras_api.has_noted_logits(output) or not output.dtype.is_floating:
        return False
    values = np.asarray(output, np.float64)
    if (values < _BELOW_ZERO).any():
        return True
    has_classes = values.ndim > 1 and values.shape[-1] > 1
    return False if has_classes and np.allclose(values.sum(-1), 1, atol=1e-5, rtol=0) else None


def _random_value(variable: keras.Variable, rng: np.random.Generator) -> Any:
    """Scaled by the fan-in, so that deep models do not overflow; and within any constraint."""
    fan_in = max(math.prod(variable.shape[:-1]), 1)
    value = tf.cast(rng.standard_normal(variable.shape, np.float32) / fan_in**0.5, variable.dtype)
    return variable.constraint(value) if variable.constraint else value


def has_own_step(model: keras.Model) -> bool:
    """Whether the model's class has a `train_step` or a `compute_loss` of its own."""
    methods = "train_step", "compute_loss"
    return any(getattr(type(model), name) is not getattr(keras.Model, name) for name in methods)


def adds_a_loss(model: keras.Model, encoder: Encoder) -> bool:
    """Whether a layer calls `add_loss` in training. A weight's regulariser does not count."""
    try:
        arrays = _made_up(model, encoder, randomness.stream(0, "own loss"))
        _, added = call(model, encoder, arrays, training=True)
    except Exception as error:
        raise InputError(f"model.keras: the model fails on a batch: {summarize(error)}") from error
    return bool(added)


def call(
    model: keras.Model,
    encoder: Encoder,
    arrays: Tensors,
    training: bool,
    weights: Sequence[tuple[keras.Variable, Any]] = (),
) -> tuple[list[tf.Tensor], list[tf.Tensor]]:
    """The flat outputs, and what was given to `add_loss`. A built model is left as it was."""
    with tf.init_scope(), keras.StatelessScope(weights, collect_losses=True) as scope:
        inputs = encoder.model_inputs({name: tf.constant(each) for name, each in arrays.items()})
        return keras.tree.flatten(model(inputs, training=training)), scope.losses


def ones(model: keras.Model, encoder: Encoder) -> Tensors:
    """A small batch of inputs that a model can take. 0 would be padding, which it may mask."""
    declared = getattr(model, "inputs", None)
    rows = (declared[0].shape[0] if declared else None) or _ROWS
    arrays = {}
    for feed in encoder.inputs:
        has_one = all(not field.bounds or field.bounds[1] >= 1 for field in feed.fields)
        value = b"1" if feed.dtype == "object" else has_one
        arrays[feed.name] = np.full((rows, *feed.shape), value, feed.dtype)
    return arrays


def _made_up(model: keras.Model, encoder: Encoder, rng: np.random.Generator) -> Tensors:
    """Floats are drawn from below 1, so that as ids they are 0."""
    return {
        name: rng.uniform(0.1, 0.9, x.shape).astype(x.dtype) if x.dtype.kind == "f" else x
        for name, x in ones(model, encoder).items()
    }
