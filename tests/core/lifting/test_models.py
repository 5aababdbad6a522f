"""Keras models that the converter turns into flatbuffers, trained and evaluated once lifted."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

from fedbeam.core.lifting.flatbuffer import custom_ops
from tests.core.lifting.support import (
    assert_close,
    convert,
    floats,
    lifted_ops,
    run_compiled,
    run_lifted,
    run_litert,
)

TOKENS = np.array([[3, 1, 4, 1, 5, 0], [2, 6, 5, 3, 0, 0], [5, 8, 7, 1, 2, 3]], np.int32)


def stack(*parts):
    return keras.Sequential(list(parts))


def dense():
    activations = ("relu", "tanh", "elu", "selu", "swish", "softplus", "relu6", "softmax")
    return stack(*(layers.Dense(4, name) for name in activations), layers.PReLU()), floats(3, 2, 5)


def convolutional():
    return stack(
        layers.Conv2D(4, (2, 3), strides=(1, 2), padding="same", activation="relu"),
        layers.BatchNormalization(),
        layers.MaxPool2D(),
        layers.DepthwiseConv2D(2, depth_multiplier=2, use_bias=False),
        layers.Conv2DTranspose(3, (3, 2), strides=2, padding="same", activation="relu"),
        layers.AveragePooling2D(2, 1, "same"),
        layers.Flatten(),
        layers.Dense(2),
    ), floats(3, 8, 12, 2)


def one_and_three_dimensions():
    return stack(
        layers.Conv1D(4, 3, padding="causal", dilation_rate=2),
        layers.GroupNormalization(2),
        layers.Reshape((2, 2, 4, 2)),
        layers.Conv3DTranspose(2, 2, 2),
        layers.Conv3D(3, 2, activation="relu"),
        layers.GlobalAveragePooling3D(),
    ), floats(3, 8, 2)


def recurrent():
    return stack(
        layers.Embedding(9, 4), layers.GRU(3, return_sequences=True), layers.LSTM(2)
    ), TOKENS


def attention():
    tokens = keras.Input((6,), dtype="int32")
    x = layers.Embedding(9, 4)(tokens)
    attended = layers.MultiHeadAttention(2, 3)(x, x, use_causal_mask=True)
    return keras.Model(tokens, layers.LayerNormalization()(x + attended)), TOKENS


MODELS = [dense, convolutional, one_and_three_dimensions, recurrent, attention]


def functions(make):
    """The model's inference and its gradients, with the weights as arguments, as in a plan."""
    keras.utils.set_random_seed(1)
    model, x = make()
    model(x)
    fixed = [variable.numpy() for variable in model.non_trainable_variables]

    def predict(x, *weights, training=False):
        return model.stateless_call(weights, fixed, x, training=training)[0]

    def gradients(x, *weights):
        with tf.GradientTape() as tape:
            tape.watch(weights)
            loss = tf.reduce_mean(tf.square(predict(x, *weights, training=True) - 0.3))
        return loss, [tf.convert_to_tensor(each) for each in tape.gradient(loss, weights)]

    weights = [w.numpy() + 0.1 * floats(*w.shape) for w in model.trainable_variables]
    return predict, gradients, [x, *weights]


@pytest.mark.parametrize("make", MODELS)
def test_evaluation_matches_litert_and_the_source(make):
    predict, _, arguments = functions(make)
    flatbuffer, expected = convert(predict, arguments)
    assert custom_ops(flatbuffer) == []
    actual = run_lifted(flatbuffer, arguments)
    assert_close(actual, run_litert(flatbuffer, arguments))
    assert_close(actual, expected)


@pytest.mark.parametrize("make", MODELS)
def test_training_with_an_open_batch_matches_the_source(make):
    _, gradients, arguments = functions(make)
    flatbuffer, expected = convert(gradients, arguments, open_batch=1)
    assert custom_ops(flatbuffer)
    assert_close(run_lifted(flatbuffer, arguments), expected)


def test_tflites_filter_layouts_cost_nothing_and_xla_compiles_the_rest():
    predict, _, arguments = functions(convolutional)
    flatbuffer, expected = convert(predict, arguments, open_batch=1)
    ops = lifted_ops(flatbuffer)
    assert "Transpose" not in ops
    assert ops.count("Reshape") == 1  # That of Flatten.
    assert_close(run_compiled(flatbuffer, arguments), expected)


def test_losses_and_metrics():
    def score(logits, labels):
        hot, losses = tf.one_hot(labels, 4), keras.losses
        with tf.GradientTape() as tape:
            tape.watch(logits)
            chances = tf.nn.softmax(logits)
            values = [
                losses.SparseCategoricalCrossentropy(from_logits=True)(labels, logits),
                losses.CategoricalCrossentropy(label_smoothing=0.1)(hot, chances),
                losses.BinaryCrossentropy(from_logits=True)(hot, logits),
                losses.Huber()(hot, logits),
                losses.CosineSimilarity()(hot, logits),
                losses.KLDivergence()(hot, chances),
            ]
            total = tf.add_n(values)
        accuracy = keras.metrics.sparse_categorical_accuracy(labels, logits)
        return values, tape.gradient(total, logits), accuracy

    arguments = [floats(5, 4), np.array([0, 3, 1, 1, 2], np.int32)]
    flatbuffer, expected = convert(score, arguments, open_batch=2)
    assert_close(run_lifted(flatbuffer, arguments), expected)


def test_optimizers_keep_the_order_of_reads_and_writes_of_their_variables():
    root = tf.Module()
    root.weights = [tf.Variable(floats(3) + i) for i in range(3)]
    optimizers = [
        keras.optimizers.SGD(0.1, momentum=0.9, nesterov=True),
        keras.optimizers.Adam(0.1, clipnorm=1.0),
        keras.optimizers.RMSprop(0.1),
    ]
    for optimizer, weight in zip(optimizers, root.weights, strict=True):
        optimizer.build([weight])
    root.slots = [variable.value for each in optimizers for variable in each.variables]

    def two_steps(scale):
        for _ in range(2):
            for optimizer, weight in zip(optimizers, root.weights, strict=True):
                optimizer.apply([scale * weight])
        return [weight + 0 for weight in root.weights]

    flatbuffer, expected = convert(two_steps, [floats(3)], root=root)
    assert "AssignVariableOp" in lifted_ops(flatbuffer)
    assert_close(run_lifted(flatbuffer, [floats(3)]), expected)
