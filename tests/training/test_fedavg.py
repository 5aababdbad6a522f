"""FedAvg against Keras's own training loop, run on each client in turn."""

import keras
import numpy as np
import pytest
from keras import layers

from tests.training.rig import PLAIN, STEPWISE, Rig, assert_close, classified, sequential

LOSS = "sparse_categorical_crossentropy"


def keras_round(model, clients, optimizer, loss=LOSS, epochs=1):
    """The example-weighted mean of what each client makes of the model."""
    copy, results = keras.models.clone_model(model), []
    copy.compile(optimizer, loss, run_eagerly=True)
    optimizer.build(copy.trainable_weights)
    fresh = [variable.numpy() for variable in optimizer.variables]
    for x, y in clients:
        copy.set_weights(model.get_weights())
        optimizer.set_weights(fresh)
        for start in [*range(0, len(y), 4)] * epochs:
            copy.train_on_batch(x[start : start + 4], y[start : start + 4])
        results.append(copy.get_weights())
    sizes = [len(y) for _, y in clients]
    return [np.average(values, 0, sizes) for values in zip(*results, strict=True)]


def perceptron():
    hidden = layers.Dense(16, "tanh", kernel_regularizer=keras.regularizers.L2(0.01))
    return sequential((20,), hidden, layers.Dense(3, "softmax"))


@pytest.fixture(scope="module")
def expected():
    clients = classified([9, 1, 4])
    return clients, keras_round(perceptron(), clients, keras.optimizers.SGD(0.1), epochs=2)


@pytest.mark.parametrize(
    ("options", "path"), [({}, "compiled_block"), (STEPWISE, "compiled_step"), (PLAIN, "plain")]
)
def test_every_path_matches_keras(tmp_path, expected, options, path):
    training = {"epochs": 2, "client_optimizer": {"learning_rate": 0.1}}
    rig = Rig.of(tmp_path, perceptron(), expected[0], training=training, options=options)
    rig.train()
    assert rig.path == path
    assert_close(rig.weights, expected[1])
    assert rig.outcomes.example_count.tolist() == [18, 2, 8]
