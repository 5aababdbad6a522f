"""The rule for the fused LSTM, as a loop over time with one matrix product in each step."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from fedbeam.core.lifting.arithmetic import activate, clip
from fedbeam.core.lifting.control import loop
from fedbeam.core.lifting.graph import GraphBuilder, Value
from fedbeam.core.lifting.layers import add_bias, matmul
from fedbeam.core.lifting.layout import reshape, size_of, transpose, vector
from fedbeam.core.lifting.rules import Call, Rule, UnsupportedError


@dataclasses.dataclass(frozen=True)
class _Weights:
    """What a step reads. The gates are joined in the order input, forget, cell, output."""

    recurrent: Value
    projection: Value | None
    projection_bias: Value | None


def _join(graph: GraphBuilder, parts: Sequence[Any]) -> Value:
    return graph.op("ConcatV2", parts, 0)


def _step(
    graph: GraphBuilder, options: Any, weights: _Weights, driven: Value, output: Value, cell: Value
) -> tuple[Value, Value]:
    """The next output and cell state. `driven` is the input's part of the gates, with the bias."""
    op, activation = graph.op, options.fusedActivationFunction
    gates = op("AddV2", driven, matmul(graph, output, weights.recurrent, flip_y=True))
    admit, keep, candidate, emit = graph.ops("Split", 1, gates, num_split=4)
    admitted = op("Mul", op("Sigmoid", admit), activate(graph, candidate, activation))
    cell = op("AddV2", op("Mul", op("Sigmoid", keep), cell), admitted)
    if options.cellClip > 0:
        cell = clip(graph, cell, -options.cellClip, options.cellClip)
    output = op("Mul", op("Sigmoid", emit), activate(graph, cell, activation))
    if weights.projection:
        output = matmul(graph, output, weights.projection, flip_y=True)
        output = add_bias(graph, output, weights.projection_bias)
        if options.projClip > 0:
            output = clip(graph, output, -options.projClip, options.projClip)
    return output, cell


def _scan(call: Call, weights: _Weights, driven: Value, output: Value, cell: Value) -> Value:
    """Every step's output, time first."""
    graph = call.graph
    steps = size_of(graph, driven, 0)
    element_shape = graph.op("Shape", output)
    outputs = graph.op("TensorListReserve", element_shape, steps, element_dtype=output.dtype)
    given = {name: value for name, value in vars(weights).items() if value}
    start = [graph.constant(0, tf.int32), output, cell, outputs, steps, driven, *given.values()]

    def arguments(function: GraphBuilder) -> list[Value]:
        return [function.argument(f"arg_{i}", v.dtype, v.shape) for i, v in enumerate(start)]

    test = GraphBuilder()
    time, _, _, _, end, *_ = arguments(test)
    goes_on = call.library.define("lstm_test", test, [test.op("Less", time, end)])

    body = GraphBuilder()
    time, output, cell, outputs, end, inputs, *fixed = arguments(body)
    inner = dataclasses.replace(weights, **dict(zip(given, fixed, strict=True)))
    now = body.op("GatherV2", inputs, time, 0)
    output, cell = _step(body, call.options, inner, now, output, cell)
    outputs = body.op("TensorListSetItem", outputs, time, output)
    results = [body.op("AddV2", time, 1), output, cell, outputs, end, inputs, *fixed]
    step = call.library.define("lstm_step", body, results)

    outputs = loop(graph, goes_on, step, start, [value.shape for value in start])[3]
    return graph.op("TensorListStack", outputs, element_shape, element_dtype=output.dtype)


def _lstm(call: Call, x: Value, *inputs: Any) -> Value:
    graph, options = call.graph, call.options
    kernels, recurrent, peepholes, biases = inputs[:4], inputs[4:8], inputs[8:11], inputs[11:15]
    weights_of_output, states, norms = inputs[15:17], inputs[17:19], inputs[19:]
    if not kernels[0] or any(peepholes) or any(norms) or options.diagonalRecurrentTensors:
        raise UnsupportedError("with coupled gates, peepholes, layer norm or diagonal weights")
    x = x if options.timeMajor else transpose(graph, x, [1, 0, 2])
    steps, batch, width = (size_of(graph, x, axis) for axis in range(3))
    rows = reshape(graph, x, vector(graph, -1, width))
    driven = matmul(graph, rows, _join(graph, kernels), flip_y=True)
    driven = graph.op("BiasAdd", driven, _join(graph, biases))
    driven = reshape(graph, driven, vector(graph, steps, batch, -1))
    output, cell = (
        graph.op("BroadcastTo", state, vector(graph, batch, size_of(graph, recurrent[0], axis)))
        for state, axis in zip(states, (1, 0), strict=True)
    )
    weights = _Weights(_join(graph, recurrent), *weights_of_output)
    outputs = _scan(call, weights, driven.shaped((x.dim(0), x.dim(1), -1)), output, cell)
    return outputs if options.timeMajor else transpose(graph, outputs, [1, 0, 2])


RULES: dict[str, Rule] = {"UNIDIRECTIONAL_SEQUENCE_LSTM": _lstm}
