"""Reads and prunes a GraphDef and its functions, without TensorFlow."""

import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from google.protobuf.message import DecodeError

from fedbeam.core.contracts import tensors
from fedbeam.core.errors import InputError
from fedbeam.protos.graph_pb2 import GraphDef, NodeDef

MAIN = ""
"""The scope of the graph's own nodes. Any other scope is a function's name."""

CALLS = ("PartitionedCall", "StatefulPartitionedCall")


class GraphError(Exception):
    """A graph failed to load or to run."""


class Output(NamedTuple):
    """Output `port` of a node or, where `node` is None, that argument of the function."""

    scope: str
    node: NodeDef | None
    port: int

    @property
    def op(self) -> str:
        return self.node.op if self.node else ""


def node_name(reference: str) -> str:
    return reference.lstrip("^").partition(":")[0]


def data_inputs(node: NodeDef) -> list[str]:
    return [reference for reference in node.input if not reference.startswith("^")]


def parse(serialized: bytes, what: str) -> "Graph":
    """Parses a GraphDef. `what` names the graph in the error."""
    try:
        return Graph(GraphDef.FromString(serialized))
    except DecodeError as error:
        raise InputError(f"the plan's {what} is corrupt: it is not a GraphDef") from error


class Graph:
    """An index of a GraphDef's nodes and functions. Adding or removing any makes it stale."""

    def __init__(self, proto: GraphDef) -> None:
        self.proto = proto
        self.functions = {function.signature.name: function for function in proto.library.function}
        self.nodes = {MAIN: {node.name: node for node in proto.node}} | {
            name: {node.name: node for node in function.node_def}
            for name, function in self.functions.items()
            if name != MAIN
        }

    def __iter__(self) -> Iterator[tuple[str, NodeDef]]:
        """Every node, with its scope."""
        return ((scope, node) for scope, nodes in self.nodes.items() for node in nodes.values())

    def copy(self) -> "Graph":
        return Graph(GraphDef.FromString(self.proto.SerializeToString()))

    def named_functions(self, node: NodeDef) -> list[str]:
        """The functions that a node may call."""
        names, attrs = [node.op], list(node.attr.values())
        for attr in attrs:  # The list grows: a function's attrs can name further functions.
            functions = [attr.func] if attr.HasField("func") else attr.list.func
            for function in functions:
                names.append(function.name)
                attrs.extend(function.attr.values())
        return [name for name in names if name in self.functions]

    def needed(self, roots: Iterable[str]) -> dict[str, NodeDef]:
        """The graph's nodes that the roots depend on. An empty name is skipped."""
        found: dict[str, NodeDef] = {}
        pending = [node_name(root) for root in roots if root]
        while pending:
            if (name := pending.pop()) not in found:
                if name not in self.nodes[MAIN]:
                    raise InputError(f"the plan names {name!r}, which its graph lacks")
                found[name] = self.nodes[MAIN][name]
                pending.extend(map(node_name, found[name].input))
        return found

    def pruned(self, roots: Iterable[str]) -> "Graph":
        """A copy with only the nodes and functions that the roots need, on no named device."""
        kept = self.needed(roots)
        called: set[str] = set()
        pending = list(kept.values())
        while pending:
            for name in set(self.named_functions(pending.pop())) - called:
                called.add(name)
                pending.extend(self.nodes[name].values())
        proto = GraphDef.FromString(self.proto.SerializeToString())
        del proto.node[:], proto.library.function[:]
        proto.node.extend(node for node in self.proto.node if node.name in kept)
        proto.library.function.extend(self.functions[name] for name in sorted(called))
        graph = Graph(proto)
        for _, node in graph:
            node.device = ""
            node.attr.pop("_class", None)
        return graph

    @functools.cached_property
    def _calls(self) -> dict[str, list[tuple[str, NodeDef]]]:
        """For each function, the nodes that call it, with their scopes."""
        calls: dict[str, list[tuple[str, NodeDef]]] = {}
        for scope, node in self:
            if node.op in CALLS or node.op in self.functions:
                for name in self.named_functions(node):
                    calls.setdefault(name, []).append((scope, node))
        return calls

    def source(self, scope: str, reference: str) -> Output:
        """Finds the node that produces a tensor.

        It looks through Identity nodes, and through the arguments of a function that is called from
        one place only.
        """
        seen = set()
        while (scope, reference) not in seen:
            seen.add((scope, reference))
            name, _, rest = reference.partition(":")
            if node := self.nodes[scope].get(name):
                if node.op != "Identity" or not node.input:
                    last = rest.rpartition(":")[2]
                    return Output(scope, node, int(last) if last.isdigit() else 0)
                reference = node.input[0]
                continue
            arguments = [a.name for a in self.functions[scope].signature.input_arg] if scope else []
            if name not in arguments:
                break
            position, calls = arguments.index(name), self._calls.get(scope, [])
            if len(calls) != 1 or position >= len(calls[0][1].input):
                return Output(scope, None, position)
            scope, reference = calls[0][0], calls[0][1].input[position]
        return Output(scope, None, -1)

    def constant(self, scope: str, reference: str) -> np.ndarray | None:
        """A tensor's value, if a Const node gives it."""
        node = self.source(scope, reference).node
        return (
            tensors.from_proto(node.attr["value"].tensor) if node and node.op == "Const" else None
        )

    def find(self, ops: Sequence[str]) -> list[tuple[str, NodeDef]]:
        return [(scope, node) for scope, node in self if node.op in ops]


def make_constant(node: NodeDef, value: np.ndarray) -> None:
    """Turns a node into a Const, in place."""
    node.op = "Const"
    del node.input[:]
    node.attr.clear()
    node.attr["value"].tensor.CopyFrom(tensors.to_proto(value))
    node.attr["dtype"].type = node.attr["value"].tensor.dtype
