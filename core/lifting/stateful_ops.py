"""Rules for variables, hash tables and random numbers."""

import functools

import tensorflow as tf

from fedbeam.core.lifting.flatbuffer import DTYPES
from fedbeam.core.lifting.graph import Value, tensor_shape
from fedbeam.core.lifting.layout import scalar
from fedbeam.core.lifting.rules import Call, Rule, direct


def _var_handle(call: Call) -> Value:
    """TFLite's handle has no dtype or shape, so they come from the tensors read and assigned."""
    name = call.options.sharedName or b""
    accessed = call.library.variables.get(name, [])
    shapes = [tensor_shape(tensor.shape) for tensor in accessed] or [tensor_shape(None)]
    return call.graph.op(
        "VarHandleOp",
        shared_name=name + b"_" + call.library.digest.encode(),
        dtype=tf.as_dtype(accessed[0].dtype if accessed else "float32"),
        shape=functools.reduce(tf.TensorShape.most_specific_compatible_shape, shapes),
    )


def _hashtable(call: Call) -> Value:
    return call.graph.op(
        "HashTableV2",
        shared_name=f"table_{call.options.tableId}_{call.library.digest}",
        key_dtype=tf.as_dtype(DTYPES[call.options.keyDtype]),
        value_dtype=tf.as_dtype(DTYPES[call.options.valueDtype]),
    )


def _find(call: Call, table: Value, keys: Value, default: Value) -> Value:
    return call.graph.op("LookupTableFindV2", table, keys, scalar(call.graph, default))


RULES: dict[str, Rule] = {
    "ASSIGN_VARIABLE": direct("AssignVariableOp"),
    "CALL_ONCE": lambda call: [],  # `lift` runs its subgraph before the main one.
    "HASHTABLE": _hashtable,
    "HASHTABLE_FIND": _find,
    "HASHTABLE_IMPORT": direct("LookupTableImportV2"),
    "HASHTABLE_SIZE": direct("LookupTableSizeV2"),
    "MULTINOMIAL": direct("Multinomial", dtype="output_dtype", seed="seed", seed2="seed2"),
    "RANDOM_STANDARD_NORMAL": direct(
        "RandomStandardNormal", dtype="dtype", seed="seed", seed2="seed2"
    ),
    "RANDOM_UNIFORM": direct("RandomUniform", dtype="dtype", seed="seed", seed2="seed2"),
    "READ_VARIABLE": direct("ReadVariableOp", dtype="dtype"),
    "VAR_HANDLE": _var_handle,
}
