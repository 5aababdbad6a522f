"""LSTM, GRU and SimpleRNN with the least work inside the loop over time.

Keras's loop has six small matrix products at each step, forward and back. Only two depend on the
step before. Here the other four are each one large product over all the steps, outside the loop.
"""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import keras
import tensorflow as tf

from fedbeam.core.programs import graphs

States = list[tf.Tensor]
Gates = Callable[[tf.Tensor, tf.Tensor, States], States]
"""From the input's and the last output's products with their kernels, and the states, to the
next states. The first state is the output."""


def _lstm(cell: Any, given: tf.Tensor, recalled: tf.Tensor, states: States) -> States:
    # All four quarters go through the gate: XLA does not vectorise a loop with several of them.
    enter, keep, _, leave = tf.split(cell.recurrent_activation(given + recalled), 4, -1)
    memory = keep * states[1] + enter * cell.activation(tf.split(given + recalled, 4, -1)[2])
    return [leave * cell.activation(memory), memory]


def _gru(cell: Any, given: tf.Tensor, recalled: tf.Tensor, states: States) -> States:
    new, old = tf.split(given, 3, -1), tf.split(recalled, 3, -1)
    keep, reset = (cell.recurrent_activation(new[i] + old[i]) for i in range(2))
    return [keep * states[0] + (1 - keep) * cell.activation(new[2] + reset * old[2])]


def _simple(cell: Any, given: tf.Tensor, recalled: tf.Tensor, states: States) -> States:
    return [cell.activation(given + recalled)]


_GATES = {keras.layers.LSTM: _lstm, keras.layers.GRU: _gru, keras.layers.SimpleRNN: _simple}


def hoist_products(model: keras.Model) -> None:
    """Changes the loop of each recurrent layer that allows it. For a private copy of a model."""
    for layer in model._flatten_layers():
        if type(layer) not in _GATES or layer.unroll or layer.stateful:
            continue
        cell = layer.cell
        activations = (cell.activation, getattr(cell, "recurrent_activation", cell.activation))
        usual = getattr(cell, "reset_after", True) and all(map(inspect.isfunction, activations))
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

    def advance(given: tf.Tensor, recalled: tf.Tensor, states: States, mask: States) -> States:
        after = gates(given, recalled, states)
        return (
            [tf.where(mask[0], *pair) for pair in zip(after, states, strict=True)]
            if mask
            else after
        )

    def forth(states: States, now: States) -> tuple[States, States]:
        recalled = states[0] @ kernel + bias
        return advance(now[0], recalled, states, now[1:]), [recalled, *states]

    start = [tf.ensure_shape(state, [given.shape[1], kernel.shape[0]]) for state in initial]
    last, (recalled, *before) = _scan(forth, start, [given, *masks], [given[0], *start])

    def gradient(of_outputs: tf.Tensor, *of_last: tf.Tensor) -> States:
        transposed = tf.transpose(kernel)

        def back(carried: States, now: States) -> tuple[States, States]:
            inputs = [tf.identity(value) for value in now[1 : 3 + len(start)]]
            after = advance(inputs[0], inputs[1], inputs[2:], now[3 + len(start) :])
            slopes = [carried[0] + now[0], *carried[1:]]
            found = tf.gradients(after, inputs, slopes, unconnected_gradients="zero")
            # Only a GRU tells its two products apart.
            return [found[2] + found[1] @ transposed, *found[3:]], found[: 1 + apart]

        apart = kernel.shape[1] == 3 * kernel.shape[0]
        ends = [tf.ensure_shape(g, state.shape) for g, state in zip(of_last, start, strict=True)]
        steps = [of_outputs, given, recalled, *before, *masks]
        of_initial, of_products = _scan(back, ends, steps, [given[0]] * (1 + apart), reverse=True)
        rows = [tf.reshape(v, [-1, v.shape[-1]]) for v in (before[0], of_products[-1])]
        of_kernel = tf.matmul(*rows, transpose_a=True)
        return [of_products[0], of_kernel, tf.reduce_sum(rows[1], 0), *of_initial]

    return [tf.concat([before[0][1:], last[0][None]], 0), *last], gradient


def _scan(
    step: Callable[[States, States], tuple[States, States]],
    carried: States,
    sequences: Sequence[tf.Tensor],
    like: States,
    reverse: bool = False,
) -> tuple[States, States]:
    """Like `tf.scan`, with records of each step beside what it carries, shaped `like` those."""
    length = sequences[0].shape[0] or tf.shape(sequences[0])[0]
    readers = [tf.TensorArray(values.dtype, length).unstack(values) for values in sequences]
    writers = [tf.TensorArray(value.dtype, length, element_shape=value.shape) for value in like]

    def body(index: tf.Tensor, both: tuple[States, list[Any]]) -> tuple[States, list[Any]]:
        time = length - 1 - index if reverse else index
        after, records = step(both[0], [reader.read(time) for reader in readers])
        return after, [w.write(time, record) for w, record in zip(both[1], records, strict=True)]

    carried, writers = graphs.loop(tf.constant(0), length, (carried, writers), body)
    return carried, [writer.stack() for writer in writers]
