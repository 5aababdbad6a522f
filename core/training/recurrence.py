"""LSTM, GRU and SimpleRNN with the least work inside the loop over time.

Keras's loop has six small matrix products at each step, forward and back. Only two depend on the
step before. Here the other four are each one large product over all the steps, outside the loop.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import keras
import tensorflow as tf

from fedbeam.core.internals import keras_api
from fedbeam.core.programs import graphs

States = list[tf.Tensor]
Activate = Callable[[Callable[..., Any], tf.Tensor], tf.Tensor]
"""Applies one of the cell's activations."""
Gates = Callable[[Activate, tf.Tensor, tf.Tensor, States], States]
"""From the input's and the last output's products with their kernels, and the states, to the
next states. The first state is the output."""


def _lstm(cell: Any, act: Activate, given: tf.Tensor, recalled: tf.Tensor, old: States) -> States:
    parts = tf.split(given + recalled, 4, -1)
    enter, keep, leave = (act(cell.recurrent_activation, parts[i]) for i in (0, 1, 3))
    memory = keep * old[1] + enter * act(cell.activation, parts[2])
    return [leave * act(cell.activation, memory), memory]


def _gru(cell: Any, act: Activate, given: tf.Tensor, recalled: tf.Tensor, old: States) -> States:
    now, past = tf.split(given, 3, -1), tf.split(recalled, 3, -1)
    keep, reset = (act(cell.recurrent_activation, now[i] + past[i]) for i in range(2))
    return [keep * old[0] + (1 - keep) * act(cell.activation, now[2] + reset * past[2])]


def _simple(cell: Any, act: Activate, given: tf.Tensor, recalled: tf.Tensor, old: States) -> States:
    return [act(cell.activation, given + recalled)]


_GATES = {keras.layers.LSTM: _lstm, keras.layers.GRU: _gru, keras.layers.SimpleRNN: _simple}

# Each activation's slope, from its output, so that the way back need not work that out again.
_SLOPES: dict[Callable[..., Any], Callable[[tf.Tensor], tf.Tensor]] = {
    keras.activations.sigmoid: lambda y: y * (1 - y),
    keras.activations.tanh: lambda y: 1 - y * y,
    keras.activations.relu: tf.sign,
}


def hoist_products(model: keras.Model) -> None:
    """Changes the loop of each recurrent layer that allows it. For a private copy of a model."""
    for layer in keras_api.all_layers(model):
        if type(layer) not in _GATES or layer.unroll or layer.stateful:
            continue
        cell = layer.cell
        activations = (cell.activation, getattr(cell, "recurrent_activation", cell.activation))
        usual = getattr(cell, "reset_after", True) and all(a in _SLOPES for a in activations)
        exact = layer.compute_dtype == layer.variable_dtype
        if usual and exact and not (cell.dropout or cell.recurrent_dropout):
            layer.inner_loop = functools.partial(_inner_loop, layer)


def _inner_loop(
    layer: Any, sequences: tf.Tensor, initial_state: Any, mask: Any, training: bool = False
) -> tuple[tf.Tensor, tf.Tensor, States]:
    """What `keras.layers.RNN.inner_loop` gives: the last output, all outputs and the states."""
    cell = layer.cell
    kernel, recurrent = map(tf.convert_to_tensor, (cell.kernel, cell.recurrent_kernel))
    zero = tf.zeros(kernel.shape[1], kernel.dtype)
    biases = tf.unstack(tf.reshape(cell.bias, [-1, kernel.shape[1]])) if cell.use_bias else [zero]

    def by_time(values: tf.Tensor) -> tf.Tensor:
        values = tf.transpose(values, [1, 0, 2])
        return tf.reverse(values, [0]) if layer.go_backwards else values

    gates = functools.partial(_GATES[type(layer)], cell)
    given = tf.tensordot(by_time(tf.cast(sequences, kernel.dtype)), kernel, 1) + biases[0]
    mask = keras.tree.flatten(mask)[0]
    real = None if mask is None else by_time(tf.cast(mask, tf.bool)[..., None])
    run = tf.custom_gradient(lambda *values: _recur(gates, real, *values))
    outputs, *states = run(given, recurrent, [*biases, zero][1], *tf.nest.flatten(initial_state))
    if real is not None:
        # A masked step repeats the output before it, which is 0 until there is one.
        begun = tf.cumsum(tf.cast(real, tf.float32)) > 0
        outputs *= tf.cast(real if layer.zero_output_for_mask else begun, outputs.dtype)
    return outputs[-1], tf.transpose(outputs, [1, 0, 2]), states


def _recur(
    gates: Gates,
    real: tf.Tensor | None,
    given: tf.Tensor,
    kernel: tf.Tensor,
    bias: tf.Tensor,
    *initial: tf.Tensor,
) -> tuple[States, Callable[..., States]]:
    """The output at each step and the last states; and backpropagation through time."""
    masks = [] if real is None else [real]

    def advance(act: Activate, products: States, states: States, mask: States) -> States:
        after = gates(act, products[0], products[1], states)
        if not mask:
            return after
        return [tf.where(mask[0], *pair) for pair in zip(after, states, strict=True)]

    def forth(states: States, now: States) -> tuple[States, States]:
        records = [states[0] @ kernel + bias, *states]

        def act(activation: Callable[..., Any], value: tf.Tensor) -> tf.Tensor:
            records.append(activation(value))
            return records[-1]

        return advance(act, [now[0], records[0]], states, now[1:]), records

    start = [tf.ensure_shape(state, [given.shape[1], kernel.shape[0]]) for state in initial]
    last, records = _scan(forth, start, [given, *masks])
    before = records[1:]

    def gradient(of_outputs: tf.Tensor, *of_last: tf.Tensor) -> States:
        transposed = tf.transpose(kernel)

        def back(carried: States, now: States) -> tuple[States, States]:
            inputs = [tf.identity(value) for value in now[1 : 3 + len(start)]]
            activated = iter(now[3 + len(start) :])

            def act(activation: Callable[..., Any], value: tf.Tensor) -> tf.Tensor:
                known = next(activated)
                slope = _SLOPES[activation](known)
                return tf.custom_gradient(lambda _: (tf.identity(known), lambda g: g * slope))(
                    value
                )

            after = advance(act, inputs[:2], inputs[2:], now[2 + len(records) :])
            slopes = [carried[0] + now[0], *carried[1:]]
            found = tf.gradients(after, inputs, slopes, unconnected_gradients="zero")
            # Only a GRU tells its two products apart.
            return [found[2] + found[1] @ transposed, *found[3:]], found[: 1 + apart]

        apart = kernel.shape[1] == 3 * kernel.shape[0]
        ends = [tf.ensure_shape(g, state.shape) for g, state in zip(of_last, start, strict=True)]
        steps = [of_outputs, given, *records, *masks]
        of_initial, of_products = _scan(back, ends, steps, reverse=True)
        rows = [tf.reshape(v, [-1, v.shape[-1]]) for v in (before[0], of_products[-1])]
        of_kernel = tf.matmul(*rows, transpose_a=True)
        return [of_products[0], of_kernel, tf.reduce_sum(rows[1], 0), *of_initial]

    return [tf.concat([before[0][1:], last[0][None]], 0), *last], gradient


def _scan(
    step: Callable[[States, States], tuple[States, States]],
    carried: States,
    sequences: Sequence[tf.Tensor],
    reverse: bool = False,
) -> tuple[States, States]:
    """Like `tf.scan`, with records of each step beside what it carries."""
    length = sequences[0].shape[0] or tf.shape(sequences[0])[0]
    readers = [tf.TensorArray(values.dtype, length).unstack(values) for values in sequences]
    now = [tf.TensorSpec(values.shape[1:], values.dtype) for values in sequences]
    traced = tf.function(step, autograph=False).get_concrete_function(graphs.specs(carried), now)
    writers = [
        tf.TensorArray(record.dtype, length, element_shape=record.shape)
        for record in traced.structured_outputs[1]
    ]

    def body(index: tf.Tensor, both: tuple[States, list[Any]]) -> tuple[States, list[Any]]:
        time = length - 1 - index if reverse else index
        after, records = traced(both[0], [reader.read(time) for reader in readers])
        return after, [w.write(time, record) for w, record in zip(both[1], records, strict=True)]

    carried, writers = graphs.loop(tf.constant(0), length, (carried, writers), body)
    return carried, [writer.stack() for writer in writers]
