"""Flattens a graph or a function into one list of ops, with calls and identities resolved."""

import dataclasses
import graphlib
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from fedbeam.core.internals.tensorflow_api import registered_op
from fedbeam.core.plans.graph.graph_defs import CALLS, MAIN, Graph, data_inputs, node_name
from fedbeam.protos.graph_pb2 import NodeDef

PLACEHOLDERS = ("Placeholder", "PlaceholderWithDefault")
MAX_OPS = 200_000
MAX_DEPTH = 64


class NotLoweredError(Exception):
    """The graph cannot be lowered to a client program, and must run whole. The text says why."""


class OpOutput(NamedTuple):
    op: "Op"
    port: int = 0


@dataclasses.dataclass(eq=False)
class Op:
    """A node with its inputs resolved. `scope` is MAIN, or the function that the node is from."""

    scope: str
    node: NodeDef
    inputs: list[OpOutput]

    @property
    def type(self) -> str:
        return self.node.op

    def function(self, attr: str) -> str:
        """The name of the function that an attr holds."""
        return self.node.attr[attr].func.name


@dataclasses.dataclass(frozen=True)
class Body:
    """A graph or a function, flattened."""

    ops: list[Op]
    """In topological order. It includes the ops that only a control edge depends on."""
    arguments: list[OpOutput]
    results: list[OpOutput]

    def ops_needed(self, values: Iterable[OpOutput], known: Iterable[OpOutput] = ()) -> list[Op]:
        """The ops that compute `values` from those that are `known`, in order."""
        available = set(known)
        wanted = {value.op for value in values if value not in available}
        for op in reversed(self.ops):
            if op in wanted:
                wanted.update(value.op for value in op.inputs if value not in available)
        return [op for op in self.ops if op in wanted]


def of_graph(graph: Graph, targets: Sequence[str], fetches: Sequence[str] = ()) -> Body:
    """Flattens the part of a graph that the targets and fetches need."""
    ops: list[Op] = []
    nodes = graph.needed([*targets, *fetches])
    return Body(ops, [], _inline(graph, MAIN, nodes, {}, fetches, ops, 0))


def of_function(graph: Graph, name: str) -> Body:
    ops: list[Op] = []
    count = len(graph.functions[name].signature.input_arg) if name in graph.functions else 0
    arguments = [OpOutput(Op(name, NodeDef(op="Placeholder"), [])) for _ in range(count)]
    return Body(ops, arguments, _call(graph, name, arguments, ops, 0))


def _call(
    graph: Graph, name: str, arguments: list[OpOutput], ops: list[Op], depth: int
) -> list[OpOutput]:
    """Appends the ops of one call of a function to `ops`, and returns the call's results."""
    if name not in graph.functions:
        raise NotLoweredError(f"the graph lacks the function {name!r}")
    if depth > MAX_DEPTH or len(ops) > MAX_OPS:
        raise NotLoweredError("its functions nest too deeply, or expand to too many ops")
    function = graph.functions[name]
    bound = zip(function.signature.input_arg, arguments, strict=True)
    results = [function.ret[arg.name] for arg in function.signature.output_arg]
    values = {arg.name: [value] for arg, value in bound}
    return _inline(graph, name, graph.nodes[name], values, results, ops, depth + 1)


def _inline(
    graph: Graph,
    scope: str,
    nodes: dict[str, NodeDef],
    forwarded: dict[str, list[OpOutput]],
    results: Sequence[str],
    ops: list[Op],
    depth: int,
) -> list[OpOutput]:
    """Appends the ops of `nodes` to `ops`, and returns the tensors that `results` name.

    `forwarded` maps each name that has no op of its own (an argument, an Identity or a call) to the
    tensors that it stands for.
    """
    created: dict[str, Op] = {}

    def resolve(reference: str) -> OpOutput:
        name, *rest = reference.split(":")
        port = int(rest[-1]) if rest else 0
        if len(rest) == 2:
            port += _first_port(graph, nodes[name], rest[0])
        return forwarded[name][port] if name in forwarded else OpOutput(created[name], port)

    edges = {name: [node_name(each) for each in node.input] for name, node in nodes.items()}
    try:
        order = list(graphlib.TopologicalSorter(edges).static_order())
    except graphlib.CycleError:
        raise NotLoweredError("it has a loop of TensorFlow 1's kind") from None
    for node in (nodes[name] for name in order if name in nodes):
        inputs = list(map(resolve, data_inputs(node)))
        if node.op in ("Identity", "IdentityN"):
            forwarded[node.name] = inputs
        elif node.op in CALLS or node.op in graph.functions:
            function = node.attr["f"].func.name if node.op in CALLS else node.op
            forwarded[node.name] = _call(graph, function, inputs, ops, depth)
        else:
            created[node.name] = Op(scope, node, inputs)
            ops.append(created[node.name])
    return list(map(resolve, results))


def _first_port(graph: Graph, node: NodeDef, output: str) -> int:
    """The flat position of an op's output argument, which may follow lists of tensors."""
    if node.op in graph.functions:
        return [arg.name for arg in graph.functions[node.op].signature.output_arg].index(output)
    definition = registered_op(node.op)
    if definition is None:
        return 0
    port = 0
    for arg in definition.output_arg:
        if arg.name == output:
            break
        if arg.type_list_attr:
            port += len(node.attr[arg.type_list_attr].list.type)
        else:
            port += node.attr[arg.number_attr].i if arg.number_attr else 1
    return port
