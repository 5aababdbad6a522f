"""Tries a model on made-up batches, once, to learn how it can be run."""

import dataclasses

import keras
import numpy as np
import tensorflow as tf

from fedbeam.core import randomness
from fedbeam.core.contracts.computation import Tensors
from fedbeam.core.errors import InputError
from fedbeam.core.internals import keras_api
from fedbeam.core.programs import graphs
from fedbeam.core.programs.block_runner import CLIENT_ERRORS
from fedbeam.core.programs.calling import Traced
from fedbeam.core.programs.program import ROW_MASK, Nest, Values
from fedbeam.core.training.objective import Objective
from fedbeam.core.training.weights import key

_ROWS = 4


@dataclasses.dataclass(frozen=True)
class ModelFacts:
    assigned: list[str]
    """The weights that a pass changes."""
    flops: float
    """Of one example's forward pass."""
    pads: bool
    """Rows that only fill a batch up change nothing. Not so under an activity regulariser."""
    tables: dict[str, keras.layers.Embedding]
    """By key: the weights that are used only by their Embedding, at ids that the inputs fix."""
    columns: list[str]
    """The loss and the metrics."""


def probe_model(objective: Objective, training: bool) -> ModelFacts:
    """A model that does not fit its labels, loss or metrics is an InputError."""
    weights = {key(i): _nonzero_value(v) for i, v in enumerate(objective.model.weights)}
    facts: dict[str, Nest] = {}

    def probe(fixed: Nest, _: Nest) -> Nest:
        given, batch = fixed
        result = objective(given, batch, tf.zeros([2], tf.int64), training)
        facts.update(assigned=list(result.assigned), weights=given)
        facts.update(columns=list(objective.report(result.tally)))
        return result.loss, result.tally, result.assigned

    traced = Traced(probe, optimize=False)
    graph = traced.trace((weights, _batch(objective, 0)), ()).graph
    _refuse_unseeded(graph)
    try:
        first, second = (traced((weights, _batch(objective, fill)), ()) for fill in (0, 1))
        pads = all(map(np.array_equal, tf.nest.flatten(first), tf.nest.flatten(second)))
    except CLIENT_ERRORS:  # Made-up values need not be valid.
        pads = False
    flops = graphs.flops(graph) / _ROWS + sum(
        map(_recurrent_flops, keras_api.all_layers(objective.model))
    )
    tables = _tables(objective.model, facts["weights"])
    return ModelFacts(facts["assigned"], flops, pads, tables, facts["columns"])


def _nonzero_value(variable: keras.Variable) -> np.ndarray:
    """A weight of all zeros would hide whatever passes through it."""
    value = np.asarray(variable.numpy())
    if value.dtype.kind != "f" or value.any():
        return value
    return np.asarray(randomness.stream(0, "survey").random(value.shape) / 10, value.dtype)


def _batch(objective: Objective, fill: int) -> Tensors:
    """Two real rows, which are always the same, and two of padding, which follow `fill`."""
    real = (np.arange(_ROWS) < 2).astype(np.float32)
    batch = {ROW_MASK: real}
    for name, (shape, dtype) in objective.encoder.specs.items():
        values = randomness.stream(0, "survey", name).random((_ROWS, *shape))
        values[2:] = (values[2:] + fill) / 2
        values = values if dtype.kind == "f" else values.round().astype(int)
        batch[name] = (values.astype(bytes) if dtype.hasobject else values).astype(dtype)
    return batch


def _refuse_unseeded(graph: tf.Graph) -> None:
    for op in graph.get_operations():
        if op.type.startswith(("Random", "Truncated", "Multinomial")) and op.op_def.is_stateful:
            raise InputError(
                f"model.keras: {op.name} draws from tf.random, so the seed would not fix the "
                "answer: use keras.random"
            )


def _recurrent_flops(layer: keras.Layer) -> float:
    """The work inside a recurrent layer's loop. A sequence of unknown length counts as 50."""
    if not isinstance(layer, keras.layers.RNN) or layer.unroll:
        return 0
    shape = (layer.get_build_config() or {}).get("shapes_dict", {}).get("sequences_shape")
    shape = shape or (layer.get_build_config() or {}).get("input_shape") or (None, None)
    return 2 * layer.count_params() * (shape[1] or 50)


def _tables(model: keras.Model, weights: Values) -> dict[str, keras.layers.Embedding]:
    names = {id(variable): key(i) for i, variable in enumerate(model.weights)}
    placeholders = {value.op for value in weights.values()}
    tables = {}
    for layer in keras_api.all_layers(model):
        if type(layer) is not keras.layers.Embedding or len(layer.weights) != 1:
            continue
        name = names[id(layer.weights[0])]
        uses = [op for op in weights[name].consumers() if op.type != "Shape"]
        own = [op.type == "GatherV2" and layer.name in op.name for op in uses]
        if not (uses and all(own) and layer.weights[0].trainable):
            continue
        before = graphs.live_ops(uses[0].graph.get_operations(), [op.inputs[1] for op in uses])
        if placeholders.isdisjoint(before) and not any("Random" in op.type for op in before):
            tables[name] = layer
    return tables
