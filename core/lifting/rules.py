"""What a rule is: a function from one TFLite operator and its inputs to TensorFlow nodes."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import tensorflow as tf

from fedbeam.core.lifting.flatbuffer import Subgraph, Tensor
from fedbeam.core.lifting.graph import GraphBuilder, Value


class UnsupportedError(Exception):
    """A rule cannot lift this use of its op. The text, if any, says what about it."""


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
    """Of the model, to keep its variables and tables apart from another's in the same process."""

    def function(self, index: int, predicate: bool = False) -> Function:
        """A subgraph as a function. A predicate returns a scalar."""

    def define(self, name: str, graph: GraphBuilder, results: Sequence[Value]) -> Function:
        """Any graph as a function, under a name like the one given."""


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
        """That of the first output."""
        return tf.as_dtype(self.outputs[0].dtype)


Rule = Callable[..., Value | Sequence[Value]]
"""Takes a Call and then the operator's inputs, with None for an omitted one."""


def direct(op: str, dtype: str = "", **attrs: str) -> Rule:
    """The rule for a builtin that takes the same inputs as a TensorFlow op.

    `attrs` gives the option that holds each attr, and `dtype` the attr for the output's type.
    """

    def rule(call: Call, *inputs: Value) -> list[Value]:
        values = {attr: getattr(call.options, option) for attr, option in attrs.items()}
        return call.graph.ops(op, *inputs, **values, **({dtype: call.dtype} if dtype else {}))

    return rule
