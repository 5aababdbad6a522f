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
from fedbeam.core.training.embeddings import EmbeddingTables
from fedbeam.core.training.objective import Objective
from fedbeam.core.training.weights import key

_ROWS = 4


@dataclasses.dataclass(frozen=True)
class ModelFacts:
    assigned: list[str]
    """The keys of the weights that a forward pass changes."""
    flops: float
    """The arithmetic of one example's forward pass."""
    can_pad: bool
    """Whether a batch's padding has no effect. An activity regulariser, say, gives it one."""
    tables: EmbeddingTables
    """The embeddings whose weight nothing else uses, and whose ids follow from the inputs alone."""
    columns: list[str]
    """The names of the loss and the metrics."""


def probe_model(objective: Objective, training: bool) -> ModelFacts:
    """A model that does not fit its labels, loss or metrics is an InputError."""
    weights = {key(i): _nonzero_value(v) for i, v in enumerate(objective.model.weights)}
    # Tracing `forward` fills these in.
    weight_tensors: Values = {}
    assigned: list[str] = []
    columns: list[str] = []

    def forward(arguments: tuple[Values, Values], _: Nest) -> Nest:
        nonlocal weight_tensors, assigned, columns
        weight_tensors, batch = arguments
        result = objective(weight_tensors, batch, tf.zeros([2], tf.int64), training)
        assigned, columns = list(result.assigned), list(objective.report(result.tally))
        return result.loss, result.tally, result.assigned

    traced = Traced(forward, optimize=False)
    graph = traced.trace((weights, _batch(objective, 0)), ()).graph
    _refuse_unseeded(graph)
    try:
        first, second = (traced((weights, _batch(objective, fill)), ()) for fill in (0, 1))
        can_pad = all(map(np.array_equal, tf.nest.flatten(first), tf.nest.flatten(second)))
    except CLIENT_ERRORS:  # Made-up values need not be valid.
        can_pad = False
    in_loops = sum(_recurrent_flops(layer) for layer in keras_api.all_layers(objective.model))
    flops = graphs.flops(graph) / _ROWS + in_loops
    tables = _separable_tables(objective.model, weight_tensors)
    return ModelFacts(assigned, flops, can_pad, tables, columns)


def _nonzero_value(variable: keras.Variable) -> np.ndarray:
    """A weight of all zeros would hide whatever passes through it."""
    value = np.asarray(variable.numpy())
    if value.dtype.kind != "f" or value.any():
        return value
    return np.asarray(randomness.stream(0, "survey").random(value.shape) / 10, value.dtype)


def _batch(objective: Objective, fill: int) -> Tensors:
    """Two examples, which are always the same, and two rows of padding.

    The padding lies below one half if `fill` is 0, and above if it is 1.
    """
    batch = {ROW_MASK: (np.arange(_ROWS) < 2).astype(np.float32)}
    for name, (shape, dtype) in objective.encoder.specs.items():
        values = randomness.stream(0, "survey", name).random((_ROWS, *shape))
        values[2:] = (values[2:] + fill) / 2
        if dtype.kind != "f":
            values = values.round().astype(int)
        if dtype.hasobject:
            values = values.astype(bytes)
        batch[name] = values.astype(dtype)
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
    built_for = layer.get_build_config() or {}
    shape = built_for.get("shapes_dict", {}).get("sequences_shape") or built_for.get("input_shape")
    length = shape[1] if shape else None
    return 2 * layer.count_params() * (length or 50)


def _separable_tables(model: keras.Model, weights: Values) -> EmbeddingTables:
    """Finds `ModelFacts.tables` in a traced forward pass, whose inputs `weights` are."""
    names = {id(variable): key(i) for i, variable in enumerate(model.weights)}
    placeholders = {value.op for value in weights.values()}
    tables = {}
    for layer in keras_api.all_layers(model):
        if type(layer) is not keras.layers.Embedding or len(layer.weights) != 1:
            continue
        name = names[id(layer.weights[0])]
        uses = [op for op in weights[name].consumers() if op.type != "Shape"]
        only_looked_up = all(op.type == "GatherV2" and layer.name in op.name for op in uses)
        if not (uses and only_looked_up and layer.weights[0].trainable):
            continue
        ids = [op.inputs[1] for op in uses]
        upstream = graphs.live_ops(uses[0].graph.get_operations(), ids)
        if placeholders.isdisjoint(upstream) and not any("Random" in op.type for op in upstream):
            tables[name] = layer
    return tables
