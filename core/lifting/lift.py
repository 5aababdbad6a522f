"""Lifts a TFLite model to a GraphDef that stock TensorFlow runs, ExternalDataset apart."""

import collections
import dataclasses
import hashlib
from collections.abc import Sequence

import numpy as np
import tensorflow as tf
from google.protobuf.message import DecodeError

from fedbeam.core.errors import InputError
from fedbeam.core.lifting import arithmetic, array_ops, control, layers, recurrent, stateful_ops
from fedbeam.core.lifting.flatbuffer import (
    DAMAGE,
    Operator,
    Subgraph,
    Tensor,
    damaged,
    read_subgraphs,
)
from fedbeam.core.lifting.graph import GraphBuilder, Value, identifier
from fedbeam.core.lifting.layout import scalar
from fedbeam.core.lifting.rules import Call, Function, Rule, UnsupportedError

BUILTINS: dict[str, Rule] = (
    arithmetic.RULES
    | array_ops.RULES
    | control.RULES
    | layers.RULES
    | recurrent.RULES
    | stateful_ops.RULES
)
MAX_NESTING = 64
"""How deep branches, loops and dataset functions may nest."""

_PACKED_DTYPES = ("int2", "int4", "uint4", "float8_e4m3fn", "float8_e5m2")


@dataclasses.dataclass(frozen=True)
class Lifted:
    """A TFLite model as a TensorFlow graph."""

    graph_def: tf.compat.v1.GraphDef
    """With its function library. Control edges keep the stateful ops in the model's order."""
    inputs: dict[str, str]
    """From each TFLite input's name to its placeholder's tensor, in the model's order."""
    outputs: list[str]
    """The output tensors, by position."""
    targets: list[str]
    """The nodes to run for the model's effects."""


def lift(flatbuffer: bytes) -> Lifted:
    """Converts a TFLite model, Flex ops included, to a TensorFlow graph. It runs no op.

    Args:
        flatbuffer: The content of a .tflite file.

    Returns:
        The GraphDef, with the names of its input tensors, output tensors and target nodes.

    Raises:
        InputError: If the model is corrupt, or has ops that cannot be lifted. One error names all
            such ops.
    """
    lifter = _Lifter(read_subgraphs(flatbuffer), hashlib.sha256(flatbuffer).hexdigest()[:16])
    try:
        lifted = lifter.lift_main()
    except InputError:
        raise
    except (*DAMAGE, DecodeError) as error:
        raise damaged(f"in {lifter.location}") from error
    if lifter.unsupported:
        names = ", ".join(sorted(lifter.unsupported))
        raise InputError(f"the TFLite model has ops that cannot be lifted to TensorFlow: {names}")
    return lifted


class _Lifter:
    """Lifts the subgraphs of one model. It is the Library that rules are given."""

    def __init__(self, subgraphs: list[Subgraph], digest: str) -> None:
        self.subgraphs, self.digest = subgraphs, digest
        self.variables: dict[bytes, list[Tensor]] = collections.defaultdict(list)
        self.unsupported: set[str] = set()
        self.location = "its inputs"
        self._graph_def = tf.compat.v1.GraphDef(versions={"producer": tf.version.GRAPH_DEF_VERSION})
        self._functions: dict[tuple[int, bool], Function] = {}
        self._depth = 0

    def lift_main(self) -> Lifted:
        graph, main = GraphBuilder(), self.subgraphs[0]
        tensors = [main.tensors[index] for index in main.inputs]
        names = [identifier(tensor.name.removesuffix(":0")) for tensor in tensors]
        arguments = _arguments(graph, names, tensors)
        for subgraph in self.subgraphs:
            self._record_variables(subgraph)
        # A device makes an interpreter for each run, so CALL_ONCE runs at the start of each.
        operators = (operator for each in self.subgraphs for operator in each.operators)
        initializers = [op.options.initSubgraphIndex for op in operators if op.name == "CALL_ONCE"]
        for index in dict.fromkeys(initializers):
            self._inline(graph, self.subgraphs[index], [])
        results = self._inline(graph, main, arguments)
        graph.write_graph(self._graph_def, results)
        return Lifted(
            self._graph_def,
            {tensor.name: value.name for tensor, value in zip(tensors, arguments, strict=True)},
            [value.name for value in results],
            [graph.last_stateful.name] if graph.last_stateful else [],
        )

    def function(self, index: int, predicate: bool = False) -> Function:
        if (index, predicate) not in self._functions:
            if self._depth == MAX_NESTING:
                raise InputError(f"the TFLite model nests subgraphs over {MAX_NESTING} deep")
            graph, subgraph = GraphBuilder(), self.subgraphs[index]
            tensors = [subgraph.tensors[each] for each in subgraph.inputs]
            arguments = _arguments(graph, [f"arg_{i}" for i in range(len(tensors))], tensors)
            self._depth += 1
            results = self._inline(graph, subgraph, arguments)
            self._depth -= 1
            results = [scalar(graph, value) for value in results] if predicate else results
            self._functions[index, predicate] = self.define(subgraph.name, graph, results)
        return self._functions[index, predicate]

    def define(self, name: str, graph: GraphBuilder, results: Sequence[Value]) -> Function:
        functions = self._graph_def.library.function
        # Functions are known by name in a whole process, so two models must not share one.
        name = f"lifted_{identifier(name)}_{len(functions)}_{self.digest}"
        graph.write_function(functions.add(signature={"name": name}), results)
        return Function(name, graph.last_stateful is not None)

    def _record_variables(self, subgraph: Subgraph) -> None:
        names = {}
        for operator in subgraph.operators:
            if operator.name == "VAR_HANDLE":
                names[operator.outputs[0]] = operator.options.sharedName or b""
            elif operator.name in ("READ_VARIABLE", "ASSIGN_VARIABLE"):
                handle, accessed = (*operator.inputs, *operator.outputs)
                if handle in names:
                    self.variables[names[handle]].append(subgraph.tensors[accessed])

    def _inline(
        self, graph: GraphBuilder, subgraph: Subgraph, arguments: list[Value]
    ) -> list[Value]:
        """Adds a subgraph's operators to `graph`, and returns the subgraph's outputs."""
        values = dict(zip(subgraph.inputs, arguments, strict=True))

        def read(index: int) -> Value:
            if index not in values:
                values[index] = _constant(graph, subgraph.tensors[index])
            return values[index]

        for number, operator in enumerate(subgraph.operators):
            self.location = f"operator {number}, {operator.name}, of subgraph {subgraph.name!r}"
            inputs = [None if index < 0 else subgraph.tensors[index] for index in operator.inputs]
            outputs = [subgraph.tensors[index] for index in operator.outputs]
            call = Call(graph, self, operator.options, inputs, outputs)
            try:
                rule = _find_rule(operator, call)
                results = rule(call, *(None if i < 0 else read(i) for i in operator.inputs))
            except UnsupportedError as error:
                self.unsupported.add(operator.name + (f" ({error})" if error.args else ""))
                # Stand-ins let the search for other unsupported ops go on.
                results = [graph.op("Placeholder", dtype=tf.float32) for _ in outputs]
            results = [results] if isinstance(results, Value) else results
            for index, tensor, value in zip(operator.outputs, outputs, results, strict=True):
                values[index] = value if value.constant is not None else value.shaped(tensor.shape)
        return [read(index) for index in subgraph.outputs]


def _arguments(graph: GraphBuilder, names: list[str], tensors: list[Tensor]) -> list[Value]:
    return [
        graph.argument(name, tf.as_dtype(tensor.dtype), tensor.shape)
        for name, tensor in zip(names, tensors, strict=True)
    ]


def _find_rule(operator: Operator, call: Call) -> Rule:
    if not operator.is_builtin and operator.name.startswith("Flex"):
        return control.flex
    if not operator.is_builtin or operator.name not in BUILTINS:
        raise UnsupportedError
    for tensor in filter(None, (*call.inputs, *call.outputs)):
        if tensor.dtype in _PACKED_DTYPES or (
            tensor.quantization and operator.name != "DEQUANTIZE"
        ):
            raise UnsupportedError("quantised")
        if tensor.is_sparse:
            raise UnsupportedError("sparse")
    return BUILTINS[operator.name]


def _constant(graph: GraphBuilder, tensor: Tensor) -> Value:
    """The value of a tensor that no operator writes. An LSTM's state defaults to a scalar 0."""
    value = tensor.constant()
    if value is None and tensor.is_variable:
        value = np.zeros(())
    if value is None:
        raise ValueError(f"nothing writes {tensor.name!r}")
    return graph.constant(value, tf.as_dtype(tensor.dtype))
