"""Builds a GraphDef or a FunctionDef as data. Unlike tracing, this cannot run a kernel."""

import dataclasses
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from fedbeam.core.contracts.tensors import Shape
from fedbeam.core.internals.tensorflow_api import FunctionDef, OpDef, attr_value, registered_op

MAX_OUTPUTS = 1 << 20
"""An op that claims more outputs than this is taken to be corrupt."""

_STRING, _VARIANT = tf.string.as_datatype_enum, tf.variant.as_datatype_enum
_EXTERNAL_DATASET = OpDef(
    name="ExternalDataset",
    input_arg=[{"name": name, "type": _STRING} for name in ("token", "selector")],
    output_arg=[{"name": "handle", "type": _VARIANT}],
    is_stateful=True,
)


def op_def(op: str) -> OpDef | None:
    return _EXTERNAL_DATASET if op == _EXTERNAL_DATASET.name else registered_op(op)


def identifier(text: str) -> str:
    """A name that TensorFlow accepts for a node or a function."""
    return re.sub(r"\W", "_", text, flags=re.ASCII).lstrip("_") or "unnamed"


@dataclasses.dataclass(eq=False)
class Node:
    name: str
    op: str
    inputs: Sequence["Value"]
    attrs: dict[str, tf.compat.v1.AttrValue]
    after: "Node | None" = None
    """The stateful node before this one, if this one is stateful."""


@dataclasses.dataclass(frozen=True, eq=False)
class Value:
    """One output of a node, and what is known of it."""

    node: Node
    index: int
    port: str
    """How a function body names the output, such as "values:0"."""
    dtype: tf.DType
    shape: Shape = None
    constant: np.ndarray | None = None

    @property
    def rank(self) -> int | None:
        return None if self.shape is None else len(self.shape)

    @property
    def static_shape(self) -> tuple[int, ...] | None:
        return None if self.shape is None or -1 in self.shape else self.shape

    @property
    def name(self) -> str:
        return f"{self.node.name}:{self.index}"

    def dim(self, axis: int) -> int:
        """The size of an axis, or -1 if it is unknown."""
        return -1 if self.shape is None else self.shape[axis]

    def shaped(self, shape: Shape) -> "Value":
        """The same output with this static shape. None leaves the shape as it is."""
        return self if shape is None else dataclasses.replace(self, shape=shape)


def tensor_shape(shape: Shape) -> tf.TensorShape:
    return tf.TensorShape(None if shape is None else [None if n < 0 else n for n in shape])


class GraphBuilder:
    """Collects nodes in order. Each stateful node gets a control edge from the previous one."""

    def __init__(self) -> None:
        self._nodes: dict[str, Node] = {}
        self._constants: dict[tuple, Value] = {}
        self.arguments: list[Value] = []
        self.last_stateful: Node | None = None

    def argument(self, name: str, dtype: tf.DType, shape: Shape) -> Value:
        (value,) = self.ops("Placeholder", name=name, dtype=dtype, shape=tensor_shape(shape))
        self.arguments.append(value.shaped(shape))
        return self.arguments[-1]

    def constant(self, value: Any, dtype: tf.DType) -> Value:
        """Adds a Const node. Equal small constants share one."""
        array = np.asarray(value, dtype.as_numpy_dtype)
        is_shared = array.size <= 8 and dtype != tf.string
        key = (dtype, array.shape, array.tobytes()) if is_shared else (len(self._nodes),)
        if key not in self._constants:
            created = self.op("Const", value=tf.make_tensor_proto(array, dtype), dtype=dtype)
            self._constants[key] = dataclasses.replace(created, shape=array.shape, constant=array)
        return self._constants[key]

    def op(self, op: str, *inputs: Any, **attrs: Any) -> Value:
        """Adds a node as `ops` does, and returns its first output."""
        return self.ops(op, *inputs, **attrs)[0]

    def ops(self, op: str, *inputs: Any, name: str = "", **attrs: Any) -> list[Value]:
        """Adds a node, called as in tf.raw_ops. Inputs that are not Values become constants."""
        definition = registered_op(op)
        pairs = list(zip(definition.input_arg, inputs, strict=True))
        groups = [
            (arg, list(values) if arg.number_attr or arg.type_list_attr else [values])
            for arg, values in pairs
        ]
        for arg, values in groups:
            dtypes = [value.dtype for value in values if isinstance(value, Value)]
            if arg.type_list_attr:
                attrs[arg.type_list_attr] = dtypes
            elif arg.type_attr and dtypes:
                attrs.setdefault(arg.type_attr, dtypes[0])
            if arg.number_attr:
                attrs[arg.number_attr] = len(values)
        flat = []
        for arg, values in groups:
            dtype = tf.as_dtype(arg.type or attrs.setdefault(arg.type_attr, tf.int32))
            flat += [v if isinstance(v, Value) else self.constant(v, dtype) for v in values]
        protos = {
            attr.name: attr_value(attrs[attr.name], attr)
            for attr in definition.attr
            if attr.name in attrs
        }
        return self.add(definition, flat, protos, name=name)

    def add(
        self,
        definition: OpDef,
        inputs: Sequence[Value],
        attrs: dict[str, tf.compat.v1.AttrValue],
        name: str = "",
        stateful: bool = False,
    ) -> list[Value]:
        """Adds a node from finished attrs. `stateful` is for one that calls a stateful function."""
        defaults = {a.name: a.default_value for a in definition.attr if a.HasField("default_value")}
        while not name or name in self._nodes:
            name = f"{name or identifier(definition.name)}_{len(self._nodes)}"
        node = self._nodes[name] = Node(name, definition.name, inputs, defaults | attrs)
        if stateful or definition.is_stateful:
            node.after, self.last_stateful = self.last_stateful, node
        outputs: list[Value] = []
        for arg in definition.output_arg:
            if arg.type_list_attr:
                dtypes = list(node.attrs[arg.type_list_attr].list.type)
            else:
                count = node.attrs[arg.number_attr].i if arg.number_attr else 1
                if count > MAX_OUTPUTS:
                    raise ValueError(f"{definition.name} has {count} outputs")
                dtypes = [arg.type or node.attrs[arg.type_attr].type] * count
            for position, dtype in enumerate(dtypes):
                outputs.append(
                    Value(node, len(outputs), f"{arg.name}:{position}", tf.as_dtype(dtype))
                )
        return outputs

    def _needed(self, results: Sequence[Value]) -> list[Node]:
        """The arguments, the stateful nodes, and whatever those or the results read."""
        needed = {self.last_stateful, *(value.node for value in (*self.arguments, *results))}
        for node in reversed(self._nodes.values()):
            if node in needed:
                needed.update((node.after, *(value.node for value in node.inputs)))
        return [node for node in self._nodes.values() if node in needed]

    def write_graph(self, graph_def: tf.compat.v1.GraphDef, results: Sequence[Value]) -> None:
        for node in self._needed(results):
            inputs = [value.name if value.index else value.node.name for value in node.inputs]
            _write_node(graph_def.node.add(), node, inputs)

    def write_function(self, function: FunctionDef, results: Sequence[Value]) -> None:
        arguments = {value.node for value in self.arguments}

        def reference(value: Value) -> str:
            return value.node.name + ("" if value.node in arguments else f":{value.port}")

        signature = function.signature
        for index, value in enumerate(self.arguments):
            signature.input_arg.add(name=value.node.name, type=value.dtype.as_datatype_enum)
            shapes = function.arg_attr[index].attr["_output_shapes"].list.shape
            shapes.append(tensor_shape(value.shape).as_proto())
        # A function may not return an argument, or one tensor twice, without an Identity.
        results = [self.op("Identity", value) for value in results]
        for index, value in enumerate(results):
            signature.output_arg.add(name=f"result_{index}", type=value.dtype.as_datatype_enum)
            function.ret[f"result_{index}"] = reference(value)
        for node in self._needed(results):
            if node not in arguments:
                _write_node(function.node_def.add(), node, list(map(reference, node.inputs)))
        if self.last_stateful:
            signature.is_stateful = True
            signature.control_output.append(self.last_stateful.name)
            function.control_ret[self.last_stateful.name] = self.last_stateful.name


def _write_node(node_def: tf.compat.v1.NodeDef, node: Node, inputs: list[str]) -> None:
    node_def.name, node_def.op = node.name, node.op
    node_def.input.extend([*inputs, f"^{node.after.name}"] if node.after else inputs)
    for name, value in node.attrs.items():
        node_def.attr[name].CopyFrom(value)
