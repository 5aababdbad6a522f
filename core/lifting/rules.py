"""What a rule is: a function from one TFLite operator and its inputs to TensorFlow nodes."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import tensorflow as tf

from fedbeam.core.lifting.flatbuffer import Subgraph, Tensor
from fedbeam.core.lifting.graph import GraphBuilder, Value


class UnsupportedError(Exception):
    """A rule cannot lift this use of its op. The text, if any, names the unsupported feature."""


@dataclasses.dataclass(frozen=True)
class Function:
    name: str
    is_stateful: bool


class Library(Protocol):
    """The functions of the graph that is being made."""

    subgraphs: list[Subgraph]
    variables: dict[bytes, list[Tensor]]
    """For each variable's name, the tensors that are read from it or assigned to it."""
    digest: str
    """A hash of the model, which keeps its variables and tables apart from other models'."""

    def function(self, index: int, predicate: bool = False) -> Function:
        """Lifts a subgraph to a function. With `predicate`, its result is reshaped to a scalar."""

    def define(self, name: str, graph: GraphBuilder, results: Sequence[Value]) -> Function:
        """Adds a graph to the library as a function, whose unique name is derived from `name`."""


@dataclasses.dataclass(frozen=True)
class Call:
    """One operator, as its rule sees it."""

    graph: GraphBuilder
    library: Library
    options: Any
    inputs: list[Tensor | None]
    outputs: list[Tensor]

    @property
    def dtype(self) -> tf.DType:
        """The dtype of the first output."""
        return tf.as_dtype(self.outputs[0].dtype)


Rule = Callable[..., Value | Sequence[Value]]
"""Takes a Call and then the operator's inputs, with None for an omitted one."""


def direct(op: str, dtype: str = "", **attrs: str) -> Rule:
    """The rule for a builtin that takes the same inputs as a TensorFlow op.

    `attrs` gives the option that holds each attr, and `dtype` the attr for the output's type.
    """

    def rule(call: Call, *inputs: Value) -> list[Value]:
        values = {attr: getattr(call.options, option) for attr, option in attrs.items()}
        if dtype:
            values[dtype] = call.dtype
        return call.graph.ops(op, *inputs, **values)

    return rule
