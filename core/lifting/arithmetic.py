"""Rules for elementwise arithmetic, activations and reductions."""

import math

import numpy as np
import tensorflow as tf

from fedbeam.core.lifting.flatbuffer import ACTIVATIONS
from fedbeam.core.lifting.graph import GraphBuilder, Value
from fedbeam.core.lifting.layout import scalar
from fedbeam.core.lifting.rules import Call, Rule, UnsupportedError, direct

# The builtins that take the same inputs as a TensorFlow op, and have no options.
_SAME_INPUTS = {
    "ABS": "Abs",
    "ATAN2": "Atan2",
    "BITWISE_XOR": "BitwiseXor",
    "CEIL": "Ceil",
    "COS": "Cos",
    "ELU": "Elu",
    "EQUAL": "Equal",
    "EXP": "Exp",
    "FLOOR": "Floor",
    "FLOOR_DIV": "FloorDiv",
    "FLOOR_MOD": "FloorMod",
    "GREATER": "Greater",
    "GREATER_EQUAL": "GreaterEqual",
    "LESS": "Less",
    "LESS_EQUAL": "LessEqual",
    "LOG": "Log",
    "LOGICAL_AND": "LogicalAnd",
    "LOGICAL_NOT": "LogicalNot",
    "LOGICAL_OR": "LogicalOr",
    "LOGISTIC": "Sigmoid",
    "LOG_SOFTMAX": "LogSoftmax",
    "MAXIMUM": "Maximum",
    "MINIMUM": "Minimum",
    "NEG": "Neg",
    "NOT_EQUAL": "NotEqual",
    "POW": "Pow",
    "RELU": "Relu",
    "RELU6": "Relu6",
    "RIGHT_SHIFT": "RightShift",
    "ROUND": "Round",
    "RSQRT": "Rsqrt",
    "SEGMENT_SUM": "SegmentSum",
    "SELECT": "Select",
    "SELECT_V2": "SelectV2",
    "SIGN": "Sign",
    "SIN": "Sin",
    "SQRT": "Sqrt",
    "SQUARE": "Square",
    "SQUARED_DIFFERENCE": "SquaredDifference",
    "TANH": "Tanh",
}
_REDUCTIONS = {
    "MEAN": "Mean",
    "REDUCE_ALL": "All",
    "REDUCE_ANY": "Any",
    "REDUCE_MAX": "Max",
    "REDUCE_MIN": "Min",
    "REDUCE_PROD": "Prod",
    "SUM": "Sum",
}


def clip(graph: GraphBuilder, x: Value, low: float, high: float) -> Value:
    return graph.op("Maximum", graph.op("Minimum", x, high), low)


def activate(graph: GraphBuilder, x: Value, activation: int) -> Value:
    """Applies an ActivationFunctionType."""
    match name := ACTIVATIONS[activation]:
        case "NONE":
            return x
        case "RELU" | "RELU6" | "TANH":
            return graph.op(_SAME_INPUTS[name], x)
        case "RELU_N1_TO_1":
            return clip(graph, x, -1, 1)
    raise UnsupportedError(f"fused {name}")


def fused(rule: Rule) -> Rule:
    """Wraps a rule that has one output, to apply the operator's fused activation to it."""

    def with_activation(call: Call, *inputs: Value | None) -> Value:
        result = rule(call, *inputs)
        result = result if isinstance(result, Value) else result[0]
        return activate(call.graph, result, getattr(call.options, "fusedActivationFunction", 0))

    return with_activation


def _divide(call: Call, x: Value, y: Value) -> Value:
    return call.graph.op("Div" if x.dtype.is_integer else "RealDiv", x, y)


def _cast(call: Call, x: Value) -> Value:
    return x if x.dtype == call.dtype else call.graph.op("Cast", x, DstT=call.dtype)


def _dequantize(call: Call, x: Value) -> Value:
    """Widens float16, or restores a quantised constant."""
    quantization = call.inputs[0] and call.inputs[0].quantization
    if x.constant is None:
        if quantization:
            raise UnsupportedError("quantised")
        return _cast(call, x)
    values = x.constant.astype(np.float32)
    if quantization:
        channel_shape = [
            -1 if a == quantization.quantizedDimension else 1 for a in range(values.ndim)
        ]
        zero_point = quantization.zeroPoint.reshape(channel_shape)
        values = (values - zero_point) * quantization.scale.reshape(channel_shape)
    return call.graph.constant(values, call.dtype)


def _softmax(call: Call, x: Value) -> Value:
    beta = call.options.beta
    return call.graph.op("Softmax", x if beta == 1 else call.graph.op("Mul", x, beta))


def _gelu(call: Call, x: Value) -> Value:
    op = call.graph.op
    if call.options and call.options.approximate:
        cubic = op("Mul", x, op("AddV2", op("Mul", op("Square", x), 0.044715), 1))
        twice_cdf = op("AddV2", op("Tanh", op("Mul", cubic, math.sqrt(2 / math.pi))), 1)
    else:
        twice_cdf = op("Erfc", op("Mul", x, -math.sqrt(0.5)))
    return op("Mul", op("Mul", x, 0.5), twice_cdf)


def _hard_swish(call: Call, x: Value) -> Value:
    op = call.graph.op
    return op("Mul", op("Mul", x, 1 / 6), op("Relu6", op("AddV2", x, 3)))


def _prelu(call: Call, x: Value, alpha: Value) -> Value:
    op = call.graph.op
    return op("SelectV2", op("GreaterEqual", x, 0), x, op("Mul", x, alpha))


def _l2_normalization(call: Call, x: Value) -> Value:
    """TFLite's kernel bounds the norm below by 1e-6."""
    op = call.graph.op
    norm = op("Sqrt", op("Sum", op("Square", x), -1, keep_dims=True))
    return op("RealDiv", x, op("Maximum", norm, 1e-6))


def _arg_extreme(op: str) -> Rule:
    return lambda call, x, axis: call.graph.op(
        op, x, scalar(call.graph, axis), output_type=call.dtype
    )


def _unsorted_segments(op: str) -> Rule:
    return lambda call, x, ids, count: call.graph.op(op, x, ids, scalar(call.graph, count))


def _bucketize(call: Call, x: Value) -> Value:
    return call.graph.op("Bucketize", x, boundaries=call.options.boundaries.tolist())


def _top_k(call: Call, x: Value, k: Value) -> list[Value]:
    index_type = tf.as_dtype(call.outputs[1].dtype)
    return call.graph.ops("TopKV2", x, scalar(call.graph, k), index_type=index_type)


RULES: dict[str, Rule] = {
    **{name: direct(op) for name, op in _SAME_INPUTS.items()},
    **{name: direct(op, keep_dims="keepDims") for name, op in _REDUCTIONS.items()},
    **{
        f"UNSORTED_SEGMENT_{kind.upper()}": _unsorted_segments(f"UnsortedSegment{kind}")
        for kind in ("Max", "Min", "Prod", "Sum")
    },
    "ADD": fused(direct("AddV2")),
    "ADD_N": lambda call, *terms: call.graph.op("AddN", terms),
    "ARG_MAX": _arg_extreme("ArgMax"),
    "ARG_MIN": _arg_extreme("ArgMin"),
    "BITCAST": direct("Bitcast", dtype="type"),
    "BUCKETIZE": _bucketize,
    "CAST": _cast,
    "COMPLEX_ABS": direct("ComplexAbs", dtype="Tout"),
    "CUMSUM": direct("Cumsum", exclusive="exclusive", reverse="reverse"),
    "DEQUANTIZE": _dequantize,
    "DIV": fused(_divide),
    "GELU": _gelu,
    "HARD_SWISH": _hard_swish,
    "IMAG": direct("Imag", dtype="Tout"),
    "L2_NORMALIZATION": fused(_l2_normalization),
    "LEAKY_RELU": direct("LeakyRelu", alpha="alpha"),
    "MUL": fused(direct("Mul")),
    "PRELU": _prelu,
    "REAL": direct("Real", dtype="Tout"),
    "RELU_0_TO_1": lambda call, x: clip(call.graph, x, 0, 1),
    "RELU_N1_TO_1": lambda call, x: clip(call.graph, x, -1, 1),
    "RFFT2D": direct("RFFT2D", dtype="Tcomplex"),
    "SOFTMAX": _softmax,
    "SUB": fused(direct("Sub")),
    "TOPK_V2": _top_k,
}
