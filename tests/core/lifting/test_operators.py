"""Builtins beyond those of the test models, against LiteRT."""

import numpy as np
import pytest
import tensorflow as tf
from ai_edge_litert import schema_py_generated as schema
from hypothesis import given, settings
from hypothesis import strategies as st

from fedbeam.core.lifting.flatbuffer import read_subgraphs
from tests.core.lifting.support import (
    Model,
    assert_close,
    convert,
    floats,
    lifted_ops,
    run_compiled,
    run_lifted,
    run_litert,
)

ROWS = [floats(5, 4), np.array([1, 0, 3, 1, 2], np.int32)]
Activation = schema.ActivationFunctionType


def builtins_of(flatbuffer):
    return {op.name for subgraph in read_subgraphs(flatbuffer) for op in subgraph.operators}


def assert_as_litert(flatbuffer, *arguments):
    assert_close(run_lifted(flatbuffer, arguments), run_litert(flatbuffer, arguments))


def assorted(x, i):
    """Each result under the name of the builtin that it is there for."""
    image, deep, count = tf.reshape(x, [-1, 2, 2, 1]), x[:, None, None], tf.shape(x)[0]
    spectrum = tf.signal.rfft(x)
    return {
        "ARG_MIN": tf.argmin(x, 1),
        "ATAN2": tf.atan2(x, x[::-1]),
        "BITCAST": tf.bitcast(i, tf.uint32),
        "BITWISE_XOR": tf.bitwise.bitwise_xor(i, 3),
        "BROADCAST_ARGS": tf.broadcast_dynamic_shape(tf.shape(x), [2, 1, 1]),
        "BUCKETIZE": tf.raw_ops.Bucketize(input=x, boundaries=[-1.0, 0.0, 0.5]),
        "COMPLEX_ABS": tf.abs(spectrum),
        "COS": tf.cos(tf.sin(x)),
        "CUMSUM": tf.cumsum(x, 1, exclusive=True, reverse=True),
        "DEPTH_TO_SPACE": tf.nn.depth_to_space(deep, 2),
        "DIV": tf.truncatediv(i - 3, 2) + tf.cast(tf.math.ceil(1 / x[:, 0]), tf.int32),
        "FLOOR_DIV": (i - 2) // 2,
        "FLOOR_MOD": (i - 2) % 3,
        "GATHER": tf.gather(x, i, batch_dims=1),
        "GATHER_ND": tf.gather_nd(x, tf.stack([i, i], 1)),
        "GELU": (tf.nn.gelu(x), tf.nn.gelu(3 * x, approximate=True)),
        "HARD_SWISH": x * tf.nn.relu6(x + 3) * (1 / 6),
        "IMAG": tf.math.imag(spectrum) - 2 * tf.math.real(spectrum),
        "L2_NORMALIZATION": x * tf.math.rsqrt(tf.reduce_sum(tf.square(x), 1, keepdims=True)),
        "LEAKY_RELU": tf.nn.leaky_relu(x, 0.3),
        "LOCAL_RESPONSE_NORMALIZATION": tf.nn.lrn(deep, 1, 2.0, 0.5, 0.75),
        "LOG_SOFTMAX": tf.nn.log_softmax(x),
        "MATRIX_DIAG": tf.raw_ops.MatrixDiag(diagonal=x),
        "MATRIX_SET_DIAG": tf.raw_ops.MatrixSetDiag(input=image[..., 0], diagonal=x[:, :2]),
        "MIRROR_PAD": [tf.pad(x, [[1, 1], [2, 0]], mode) for mode in ("REFLECT", "SYMMETRIC")],
        "PADV2": tf.pad(x, [[1, 0], [0, 1]], constant_values=2.0),
        "POW": tf.abs(x) ** x,
        "REDUCE_ANY": tf.reduce_any(x > 1, 0),
        "REDUCE_MIN": tf.reduce_min(x, 0, keepdims=True),
        "RELU_N1_TO_1": tf.clip_by_value(x, -1, 1),
        "RESIZE_BILINEAR": tf.image.resize(image, [3, 5]),
        "RESIZE_NEAREST_NEIGHBOR": tf.image.resize(image, [3, 5], "nearest"),
        "REVERSE_SEQUENCE": tf.reverse_sequence(x, i, 1),
        "RIGHT_SHIFT": tf.bitwise.right_shift(i, 1),
        "ROUND": tf.round(tf.cast(i, tf.float32) + 0.5),
        "SCATTER_ND": tf.scatter_nd(i[:, None], x, [6, 4]),
        "SEGMENT_SUM": tf.math.segment_sum(x, tf.range(count) // 2),
        "SPACE_TO_DEPTH": tf.nn.space_to_depth(image, 2),
        "SPARSE_TO_DENSE": tf.raw_ops.SparseToDense(
            sparse_indices=tf.stack([tf.range(count), i], 1),
            output_shape=[5, 4],
            sparse_values=x[:, 0],
            default_value=9.0,
        ),
        "SPLIT_V": tf.split(x, [1, 3], 1),
        "TOPK_V2": tuple(tf.math.top_k(x, 2)),
        "UNIQUE": tuple(tf.unique(i)),
        "UNSORTED_SEGMENT_MAX": tf.math.unsorted_segment_max(x, i % 2, 2),
        "UNSORTED_SEGMENT_MIN": tf.math.unsorted_segment_min(x, i % 2, 2),
        "UNSORTED_SEGMENT_PROD": tf.math.unsorted_segment_prod(x, i, 4),
        "WHERE": tf.where(x > 0),
    }


def test_assorted_builtins_match_the_source():
    flatbuffer, expected = convert(assorted, ROWS, open_batch=2)
    assert set(assorted(*map(tf.constant, ROWS))) - builtins_of(flatbuffer) == set()
    assert_close(run_lifted(flatbuffer, ROWS), expected)


@pytest.mark.parametrize("sign", [1, -1])
def test_a_branch_within_a_loop_whose_state_grows(sign):
    def grow(x):
        def body(count, rows):
            last = rows[-1:]
            more = tf.cond(last[0, 0] > 0, lambda: last - 1, lambda: last * -2)
            return count + 1, tf.concat([rows, more], 0)

        shapes = (tf.TensorShape([]), tf.TensorShape([None, 4]))
        return tf.while_loop(lambda count, _: count < 3, body, (0, x), shape_invariants=shapes)

    flatbuffer, expected = convert(grow, [sign * ROWS[0]], open_batch=1)
    assert {"StatelessIf", "StatelessWhile"} <= set(lifted_ops(flatbuffer))
    assert_close(run_lifted(flatbuffer, [sign * ROWS[0]]), expected)


def test_a_write_inside_a_loop_happens_though_nothing_uses_the_loops_results():
    root = tf.Module()
    root.total = tf.Variable(10.0)

    def add_up(x):
        def body(step):
            root.total.assign_add(x[step])
            return (step + 1,)

        tf.while_loop(lambda step: step < 3, body, (0,))
        return root.total + 0

    x = np.array([1, 2, 4], np.float32)
    assert run_lifted(convert(add_up, [x], root=root)[0], [x]) == [17]


def test_a_hash_table_is_filled_before_it_is_read():
    root = tf.Module()
    entries = tf.lookup.KeyValueTensorInitializer(["", "b\0"], tf.constant([3, 4], tf.int64))
    root.table = tf.lookup.StaticHashTable(entries, -1)
    words = np.array([b"b\0", b"b", b""], object)
    flatbuffer, _ = convert(lambda x: (root.table[x], root.table.size()), [words], root=root)
    assert {"CALL_ONCE", "HASHTABLE_FIND"} <= builtins_of(flatbuffer)
    found, size = run_lifted(flatbuffer, [words])
    assert (found.tolist(), size) == ([4, -1, 3], 2)


def test_random_ops_draw_from_their_distributions():
    def draw(logits):
        return (
            tf.random.uniform([4000], seed=1),
            tf.random.normal([4000], seed=2),
            tf.random.categorical(logits, 4000, seed=3),
        )

    logits = np.log(np.array([[0.25, 0.75]], np.float32))
    flatbuffer, _ = convert(draw, [logits])
    assert {"RANDOM_UNIFORM", "RANDOM_STANDARD_NORMAL", "MULTINOMIAL"} <= builtins_of(flatbuffer)
    uniform, normal, classes = run_lifted(flatbuffer, [logits])
    moments = [uniform.mean(), uniform.var(), normal.mean(), normal.var(), classes.mean()]
    assert moments == pytest.approx([0.5, 1 / 12, 0, 1, 0.75], abs=0.06)


def test_the_finiteness_guard_survives_optimisation():
    x = np.array([1, np.inf, np.nan], np.float32)
    flatbuffer, _ = convert(tf.math.is_finite, [x])
    for run in (run_lifted, run_compiled):
        assert run(flatbuffer, [x])[0].tolist() == [True, False, False]


@pytest.mark.parametrize("name", ["ADD", "SUB", "MUL", "DIV"])
def test_fused_activations(name):
    model = Model()
    x, y = model.input((5, 4)), model.input((4,))
    for activation in (Activation.RELU, Activation.RELU6, Activation.RELU_N1_TO_1):
        options = getattr(schema, f"{name.title()}OptionsT")(activation)
        model.op(name, [x, y], [model.output((5, 4))], options)
    assert_as_litert(model.pack(), 5 * floats(5, 4), floats(4))


@pytest.mark.parametrize("keep", [False, True])
@pytest.mark.parametrize("shapes", [((3, 2, 4), (5, 4)), ((-1, 2, 4), (5, 4)), (None, None)])
def test_fully_connected_flattens_inputs_of_any_rank(shapes, keep):
    model = Model()
    x, weights = (model.input(shape or ()) for shape in shapes)
    result = model.output(())
    for index in (result,) if shapes[0] else (x, weights, result):
        model.main.tensors[index].hasRank = False
    options = schema.FullyConnectedOptionsT(keepNumDims=keep)
    model.op("FULLY_CONNECTED", [x, weights, model.constant(floats(5))], [result], options)
    expected = floats(3, 2, 4) @ floats(5, 4).T + floats(5)
    actual = run_lifted(model.pack(), [floats(3, 2, 4), floats(5, 4)])
    assert_close(actual, [expected if keep else expected.reshape(6, 5)])


@settings(max_examples=15)
@given(
    size=st.tuples(st.integers(7, 10), st.integers(7, 10)),
    window=st.tuples(st.integers(1, 3), st.integers(1, 3)),
    rates=st.tuples(st.integers(1, 3), st.integers(1, 3)),
    padding=st.sampled_from([schema.Padding.SAME, schema.Padding.VALID]),
    groups=st.integers(1, 2),
)
def test_dilated_grouped_and_depthwise_convolutions(size, window, rates, padding, groups):
    model = Model()
    x, bias = model.input((-1, *size, 4)), model.constant(floats(8))
    shared = {"padding": padding, "strideH": 1, "strideW": 1}
    shared |= {"dilationHFactor": rates[0], "dilationWFactor": rates[1]}
    for name, shape, options in (
        ("CONV_2D", (8, *window, 4 // groups), schema.Conv2DOptionsT(**shared)),
        ("DEPTHWISE_CONV_2D", (1, *window, 8), schema.DepthwiseConv2DOptionsT(**shared)),
    ):
        result = model.output((-1, -1, -1, 8))
        model.op(name, [x, model.constant(floats(*shape)), bias], [result], options)
    assert_as_litert(model.pack(), floats(2, *size, 4))


@pytest.mark.parametrize("declared", [(2, 2, 3), (-1, 2, 3)])
@pytest.mark.parametrize("start", [[1, 1, 0], [9, -1, 2]])
def test_dynamic_update_slice_clamps_its_start(declared, start):
    model = Model()
    inputs = [model.input((5, 4, 3)), model.input(declared), model.input((3,), "int32")]
    model.op("DYNAMIC_UPDATE_SLICE", inputs, [model.output((5, 4, 3))])
    assert_as_litert(model.pack(), floats(5, 4, 3), floats(2, 2, 3), np.array(start, np.int32))


def test_compressed_constants_are_restored():
    model = Model()
    ids = model.input((3,), "int32")
    for stored in (
        model.constant(np.arange(-4, 4, dtype=np.int8).reshape(4, 2), scale=0.5, zero_point=1),
        model.constant(floats(4, 2).astype(np.float16)),
    ):
        table = model.tensor((4, 2))
        model.op("DEQUANTIZE", [stored], [table])
        model.op("EMBEDDING_LOOKUP", [ids, table], [model.output((3, 2))])
    assert_as_litert(model.pack(), np.array([3, 0, 3], np.int32))


@pytest.mark.parametrize(("time_major", "projected"), [(False, False), (True, True)])
def test_fused_lstm(time_major, projected):
    model, rng = Model(), np.random.default_rng(0)
    steps, batch, width, cells, outputs = 5, 2, 3, 4, 2 if projected else 4
    leading = (steps, batch) if time_major else (batch, steps)

    def weights(count, *shape):
        return [model.constant(rng.normal(size=shape).astype(np.float32)) for _ in range(count)]

    inputs = [
        model.input((*leading, width)),
        *weights(4, cells, width),
        *weights(4, cells, outputs),
        *[-1] * 3,
        *weights(4, cells),
        *(weights(1, outputs, cells) + weights(1, outputs) if projected else [-1, -1]),
        *(model.tensor((batch, size), isVariable=True) for size in (outputs, cells)),
        *[-1] * 4,
    ]
    options = schema.UnidirectionalSequenceLSTMOptionsT(Activation.TANH, 0.8, 0.9, time_major)
    model.op("UNIDIRECTIONAL_SEQUENCE_LSTM", inputs, [model.output((*leading, outputs))], options)
    x = floats(*leading, width)
    assert_as_litert(model.pack(), x)
    assert_close(run_compiled(model.pack(), [x]), run_litert(model.pack(), [x]))
