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
    """What every time step reads. The gates are in the order input, forget, cell, output."""

    recurrent: Value
    projection: Value | None
    projection_bias: Value | None


def _join(graph: GraphBuilder, parts: Sequence[Any]) -> Value:
    return graph.op("ConcatV2", parts, 0)


def _step(
    graph: GraphBuilder,
    options: Any,
    weights: _Weights,
    projected_input: Value,
    output: Value,
    cell: Value,
) -> tuple[Value, Value]:
    """Computes the next output and cell state.

    `projected_input` is the step's input times the input weights, plus the bias.
    """
    op, activation = graph.op, options.fusedActivationFunction
    gates = op("AddV2", projected_input, matmul(graph, output, weights.recurrent, transpose_y=True))
    input_gate, forget_gate, candidate, output_gate = graph.ops("Split", 1, gates, num_split=4)
    cell_input = op("Mul", op("Sigmoid", input_gate), activate(graph, candidate, activation))
    cell = op("AddV2", op("Mul", op("Sigmoid", forget_gate), cell), cell_input)
    if options.cellClip > 0:
        cell = clip(graph, cell, -options.cellClip, options.cellClip)
    output = op("Mul", op("Sigmoid", output_gate), activate(graph, cell, activation))
    if weights.projection:
        output = matmul(graph, output, weights.projection, transpose_y=True)
        output = add_bias(graph, output, weights.projection_bias)
        if options.projClip > 0:
            output = clip(graph, output, -options.projClip, options.projClip)
    return output, cell


def _scan(
    call: Call, weights: _Weights, projected_input: Value, output: Value, cell: Value
) -> Value:
    """Runs the LSTM over time, and returns every step's output, with time as the first axis."""
    graph = call.graph
    steps = size_of(graph, projected_input, 0)
    element_shape = graph.op("Shape", output)
    outputs = graph.op("TensorListReserve", element_shape, steps, element_dtype=output.dtype)
    present = {name: value for name, value in vars(weights).items() if value}
    initial = [
        graph.constant(0, tf.int32),
        output,
        cell,
        outputs,
        steps,
        projected_input,
        *present.values(),
    ]

    def arguments(function: GraphBuilder) -> list[Value]:
        return [function.argument(f"arg_{i}", v.dtype, v.shape) for i, v in enumerate(initial)]

    condition_graph = GraphBuilder()
    time, _, _, _, end, *_ = arguments(condition_graph)
    condition = call.library.define(
        "lstm_test", condition_graph, [condition_graph.op("Less", time, end)]
    )

    body = GraphBuilder()
    time, output, cell, outputs, end, inputs, *invariants = arguments(body)
    step_weights = dataclasses.replace(weights, **dict(zip(present, invariants, strict=True)))
    step_input = body.op("GatherV2", inputs, time, 0)
    output, cell = _step(body, call.options, step_weights, step_input, output, cell)
    outputs = body.op("TensorListSetItem", outputs, time, output)
    results = [body.op("AddV2", time, 1), output, cell, outputs, end, inputs, *invariants]
    step = call.library.define("lstm_step", body, results)

    outputs = loop(graph, condition, step, initial, [value.shape for value in initial])[3]
    return graph.op("TensorListStack", outputs, element_shape, element_dtype=output.dtype)


def _lstm(call: Call, x: Value, *inputs: Any) -> Value:
    graph, options = call.graph, call.options
    kernels, recurrent, peepholes, biases = inputs[:4], inputs[4:8], inputs[8:11], inputs[11:15]
    projection, states, layer_norms = inputs[15:17], inputs[17:19], inputs[19:]
    if not kernels[0] or any(peepholes) or any(layer_norms) or options.diagonalRecurrentTensors:
        raise UnsupportedError("with coupled gates, peepholes, layer norm or diagonal weights")
    x = x if options.timeMajor else transpose(graph, x, [1, 0, 2])
    steps, batch, width = (size_of(graph, x, axis) for axis in range(3))
    rows = reshape(graph, x, vector(graph, -1, width))
    projected_input = matmul(graph, rows, _join(graph, kernels), transpose_y=True)
    projected_input = graph.op("BiasAdd", projected_input, _join(graph, biases))
    projected_input = reshape(graph, projected_input, vector(graph, steps, batch, -1))
    output, cell = (
        graph.op("BroadcastTo", state, vector(graph, batch, size_of(graph, recurrent[0], axis)))
        for state, axis in zip(states, (1, 0), strict=True)
    )
    weights = _Weights(_join(graph, recurrent), *projection)
    outputs = _scan(call, weights, projected_input.shaped((x.dim(0), x.dim(1), -1)), output, cell)
    return outputs if options.timeMajor else transpose(graph, outputs, [1, 0, 2])


RULES: dict[str, Rule] = {"UNIDIRECTIONAL_SEQUENCE_LSTM": _lstm}
