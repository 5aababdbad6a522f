"""Decides whether a metric's variables are sums, which clients can add up."""

from collections.abc import Callable

import keras
import tensorflow as tf

from fedbeam.core.programs import graphs
from fedbeam.core.programs.calling import TRACING


def is_kerass_own(metric: keras.Metric) -> bool:
    """Whether Keras wrote its `update_state`. All those keep sums, and honour `sample_weight`."""
    return type(metric).update_state.__module__.startswith("keras.")


def keeps_sums(metric: keras.Metric, update: Callable[[], None]) -> bool:
    """Whether `update` only adds to the variables, and adds amounts that do not depend on them."""
    if is_kerass_own(metric):
        return True
    variables = metric.variables

    def updated(*before: tf.Tensor) -> list[tf.Tensor]:
        with keras.StatelessScope(list(zip(variables, before, strict=True))) as scope:
            update()
        return [scope.get_current_value(variable) for variable in variables]

    if not variables:  # Its state is in Python.
        return False
    specs = [tf.TensorSpec(variable.shape, variable.dtype) for variable in variables]
    try:
        with TRACING:
            traced = tf.function(updated, autograph=False).get_concrete_function(*specs)
    except Exception:  # It may need its arguments' values.
        return False
    state, ops = traced.inputs[: len(variables)], traced.graph.get_operations()
    if any(op.type.startswith("Assign") for op in ops):  # It has variables that Keras cannot see.
        return False
    state_ops = {value.op for value in state}

    def is_free(value: tf.Tensor) -> bool:
        return state_ops.isdisjoint(graphs.live_ops(ops, [value]))

    def adds_to(before: tf.Tensor, after: tf.Tensor) -> bool:
        kind, inputs = after.op.type, list(after.op.inputs)
        if kind == "Identity":
            return adds_to(before, inputs[0])
        if kind in ("AddV2", "Sub") and is_free(inputs[1]):
            return adds_to(before, inputs[0])
        if kind == "AddV2" and is_free(inputs[0]):
            return adds_to(before, inputs[1])
        return after is before

    return all(map(adds_to, state, traced.outputs))
