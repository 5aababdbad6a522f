"""Rebuilds parts of a flattened graph inside a tf.function, with the shapes that it has there."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from fedbeam.core.plans.graph import seeding
from fedbeam.core.plans.graph.graph_defs import Graph
from fedbeam.core.plans.lowered import inlining
from fedbeam.core.plans.lowered.inlining import Body, NotLoweredError, Op, OpOutput

CHECKS = ("Assert", "CheckNumerics", "CheckNumericsV2", "If", "While")
"""Ops that run although nothing reads them: they, or ops within them, may fail the client."""


@dataclasses.dataclass
class Draws:
    """The random streams of one client. See `seeding`."""

    seed: tf.Tensor
    drawn: dict[int, tf.Tensor]
    """By `seeding.lane`. Drawing updates it."""


@dataclasses.dataclass
class Next:
    """Stands for an iterator, and for the optional that it gives. No element means its end."""

    element: list[tf.Tensor] | None
    reads: int = 0


class Replayer:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.tables: dict[Op, tf.Tensor] = {}
        """The handles that stand for the graph's lookup tables. See `lookups`."""
        self._bodies: dict[str, Body] = {}

    def body(self, function: str) -> Body:
        if function not in self._bodies:
            self._bodies[function] = inlining.of_function(self.graph, function)
        return self._bodies[function]

    def call(self, function: str, arguments: Sequence[Any], draws: Draws | None = None) -> list:
        body = self.body(function)
        return self.complete(body, dict(zip(body.arguments, arguments, strict=True)), draws)

    def complete(self, body: Body, known: dict[OpOutput, Any], draws: Draws | None = None) -> list:
        """The body's results, with its checks."""
        return self.evaluate(
            body, body.results, known, draws, [o for o in body.ops if o.type in CHECKS]
        )

    def evaluate(
        self,
        body: Body,
        wanted: Sequence[OpOutput],
        known: dict[OpOutput, Any],
        draws: Draws | None = None,
        checks: Sequence[Op] = (),
    ) -> list:
        values = dict(known)
        for op in body.needed([*wanted, *map(OpOutput, checks)], known):
            if op.type in inlining.PLACEHOLDERS and not op.inputs:
                raise NotLoweredError(f"it computes with {op.node.name or 'an argument'}")
            results = self._emit(op, [values[value] for value in op.inputs], draws)
            values.update((OpOutput(op, port), result) for port, result in enumerate(results))
        return [values[value] for value in wanted]

    def _emit(self, op: Op, inputs: list, draws: Draws | None) -> Sequence[Any]:
        if op.type in ("If", "StatelessIf"):
            return self._branch(op, inputs[0], inputs[1:], draws)
        if inputs and isinstance(inputs[0], Next):
            return _read(op, inputs[0])
        if any(isinstance(each, Next) for each in inputs):
            raise NotLoweredError(f"its iterator goes to {op.type}")
        if op.type in ("While", "StatelessWhile"):
            return self._loop(op, inputs)
        if op.type in seeding.TWINS:
            return [_draw(op, inputs, draws)]
        if op in self.tables:
            return [tf.identity(self.tables[op])]
        if op.type == "LookupTableFindV2":  # TensorFlow does not infer its shape.
            table, keys, default = inputs
            found = tf.raw_ops.LookupTableFindV2(
                table_handle=table, keys=keys, default_value=default
            )
            return [tf.ensure_shape(found, keys.shape)]
        if op.type == "PlaceholderWithDefault":
            return inputs
        if self.graph.named_functions(op.node) or "Dataset" in op.type or "Restore" in op.type:
            raise NotLoweredError(f"it has {op.type} inside its computation")
        attrs = {
            name: tf.compat.v1.AttrValue.FromString(value.SerializeToString())
            for name, value in op.node.attr.items()
            if not name.startswith("_")
        }
        return tf.compat.v1.get_default_graph().create_op(op.type, inputs, attrs=attrs).outputs

    def _branch(self, op: Op, test: tf.Tensor, arguments: list, draws: Draws | None) -> list:
        then, otherwise = op.function("then_branch"), op.function("else_branch")
        if test.dtype != tf.bool or test.shape.rank:
            raise NotLoweredError("it branches on a tensor that is not one boolean")
        if (decided := tf.get_static_value(test)) is not None:
            return self.call(then if decided else otherwise, arguments, draws)
        if any(isinstance(each, Next) for each in arguments):
            raise NotLoweredError("whether it reads a batch depends on the data")
        return tf.nest.flatten(
            tf.cond(
                test, lambda: self.call(then, arguments), lambda: self.call(otherwise, arguments)
            )
        )

    def _loop(self, op: Op, start: list[tf.Tensor]) -> list:
        """What the body only hands on stays outside the loop, and so keeps its shape."""
        changing = changed(self.body(op.function("body")))

        def whole(values: Sequence[tf.Tensor]) -> list[tf.Tensor]:
            return replaced(start, changing, values)

        def once(*values: tf.Tensor) -> list[tf.Tensor]:
            results = self.call(op.function("body"), whole(values))
            return [results[index] for index in changing]

        end = tf.while_loop(
            lambda *values: self.call(op.function("cond"), whole(values))[0],
            once,
            [start[index] for index in changing],
            shape_invariants=[tf.TensorShape(None)] * len(changing),
        )
        return whole(tf.nest.flatten(end))


def changed(body: Body) -> list[int]:
    """The positions at which a loop's body gives back something other than its argument."""
    pairs = zip(body.arguments, body.results, strict=False)
    return [index for index, (argument, result) in enumerate(pairs) if argument != result]


def replaced(values: Sequence[Any], positions: Sequence[int], others: Sequence[Any]) -> list:
    others_at = dict(zip(positions, others, strict=True))
    return [others_at.get(index, value) for index, value in enumerate(values)]


def _read(op: Op, following: Next) -> Sequence[Any]:
    if op.type == "IteratorGetNextAsOptional":
        following.reads += 1
        return [following]
    if op.type == "OptionalHasValue":
        return [tf.constant(following.element is not None)]
    if op.type == "OptionalGetValue" and following.element is not None:
        return following.element
    raise NotLoweredError(f"its iterator goes to {op.type}")


def _draw(op: Op, inputs: list[tf.Tensor], draws: Draws | None) -> tf.Tensor:
    if draws is None:
        raise NotLoweredError(f"it has {op.type} inside a map, a branch or an inner loop")
    lane, stream = seeding.lane(op.scope, op.node), seeding.stream(op.scope, op.node)
    shape, *bounds = inputs
    drawn = draws.drawn.get(lane, tf.constant(0, tf.int64))
    draws.drawn[lane] = drawn + tf.reduce_prod(tf.cast(shape, tf.int64)) * seeding.COUNTS_PER_VALUE
    key = draws.seed if stream.key is None else tf.constant(stream.key, tf.int64)
    arguments = {
        "shape": shape,
        "key": tf.bitcast(tf.stack([key]), tf.uint64),
        "counter": tf.bitcast(tf.stack([drawn, np.int64(stream.lane)]), tf.uint64),
        "alg": seeding.PHILOX,
    }
    if bounds:
        arguments |= {"minval": bounds[0], "maxval": bounds[1]}
    else:
        arguments["dtype"] = tf.as_dtype(op.node.attr["dtype"].type)
    return getattr(tf.raw_ops, seeding.TWINS[op.type])(**arguments)
