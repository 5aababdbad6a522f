"""Rules for branches, loops and Flex ops: all that can call a function."""

from collections.abc import Sequence

import tensorflow as tf
from flatbuffers import flexbuffers

from fedbeam.core.contracts.tensors import Shape
from fedbeam.core.lifting.graph import GraphBuilder, Value, op_def, tensor_shape
from fedbeam.core.lifting.layout import scalar
from fedbeam.core.lifting.rules import Call, Function, Rule, UnsupportedError


def _if(call: Call, condition: Value, *arguments: Value) -> list[Value]:
    then = call.library.function(call.options.thenSubgraphIndex)
    otherwise = call.library.function(call.options.elseSubgraphIndex)
    return call.graph.ops(
        "If" if then.is_stateful or otherwise.is_stateful else "StatelessIf",
        scalar(call.graph, condition),
        arguments,
        Tout=[tf.as_dtype(tensor.dtype) for tensor in call.outputs],
        then_branch=then.name,
        else_branch=otherwise.name,
        output_shapes=[tensor_shape(tensor.shape) for tensor in call.outputs],
    )


def loop(
    graph: GraphBuilder,
    condition: Function,
    body: Function,
    initial: Sequence[Value],
    shapes: Sequence[Shape],
) -> list[Value]:
    """Adds a While node, and returns the final values of its loop variables."""
    return graph.ops(
        "While" if condition.is_stateful or body.is_stateful else "StatelessWhile",
        initial,
        cond=condition.name,
        body=body.name,
        output_shapes=[tensor_shape(shape) for shape in shapes],
    )


def _while(call: Call, *initial: Value) -> list[Value]:
    condition = call.library.function(call.options.condSubgraphIndex, predicate=True)
    body = call.library.function(call.options.bodySubgraphIndex)
    return loop(call.graph, condition, body, initial, [tensor.shape for tensor in call.outputs])


def flex(call: Call, *inputs: Value) -> list[Value]:
    """The rule for a Flex op: a TensorFlow NodeDef, whose function attrs name subgraphs."""
    op, serialized = flexbuffers.GetRoot(call.options).AsVector
    carried_attrs = tf.compat.v1.NodeDef.FromString(bytes(serialized.AsStringBytes)).attr
    stateful = False
    for attr in carried_attrs.values():
        references = [attr.func] if attr.HasField("func") else attr.list.func
        for func in references:
            names = [subgraph.name for subgraph in call.library.subgraphs]
            if func.name not in names:
                raise ValueError(f"no subgraph is named {func.name!r}")
            function = call.library.function(names.index(func.name))
            func.name, stateful = function.name, stateful or function.is_stateful
    if (definition := op_def(op.AsString)) is None:
        raise UnsupportedError
    attrs = {
        attr.name: carried_attrs[attr.name]
        for attr in definition.attr
        if attr.name in carried_attrs
    }
    return call.graph.add(definition, inputs, attrs, stateful=stateful)


RULES: dict[str, Rule] = {"IF": _if, "WHILE": _while}
