"""FedAvg against Keras's own training loop, run on each client in turn."""

import keras
import numpy as np
import pytest
from keras import layers

from tests.core.training.rig import (
    PLAIN,
    STEPWISE,
    Rig,
    assert_close,
    classified,
    seeded,
    sequential,
    table,
)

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


@pytest.mark.parametrize(
    "optimizer",
    [
        {"name": "sgd", "learning_rate": 0.1, "momentum": 0.9, "weight_decay": 0.1},
        {"name": "sgd", "learning_rate": 0.1, "momentum": 0.5, "nesterov": True},
        {"name": "adamw", "learning_rate": 0.01, "beta_1": 0.8, "epsilon": 1e-4},
    ],
    ids=["momentum", "nesterov", "adamw"],
)
def test_client_optimizers_are_kerass_and_start_afresh(tmp_path, optimizer):
    clients, arguments = classified([10, 7]), dict(optimizer)
    theirs = keras.optimizers.get({"class_name": arguments.pop("name"), "config": arguments})
    training = {"client_optimizer": optimizer}
    rig = Rig.of(tmp_path, perceptron(), clients, training=training, options=PLAIN)
    rig.train()
    assert_close(rig.weights, keras_round(perceptron(), clients, theirs), 1e-5)


def test_batch_norm_is_averaged_outside_the_server_optimizer_and_frozen_stays(tmp_path):
    def network():
        frozen = layers.Dense(5, trainable=False)
        return sequential((20,), frozen, layers.BatchNormalization(), layers.Dense(3, "softmax"))

    clients = [(x + 100, y) for x, y in classified([6, 4])]
    training = {"server_optimizer": {"learning_rate": 0.5}}
    rig = Rig.of(tmp_path, network(), clients, training=training)
    before = rig.weights
    rig.train()
    mean = keras_round(network(), clients, keras.optimizers.SGD())
    halfway = [(old + new) / 2 for old, new in zip(before, mean, strict=True)]
    assert rig.path == "compiled_block"
    assert rig.weights[0] is before[0] and rig.weights[1] is before[1]
    assert_close(rig.weights[2:], [*halfway[2:4], *mean[4:6], *halfway[6:]], 1e-4)


def test_masked_steps_count_for_nothing(tmp_path):
    def tagger():
        embedding = layers.Embedding(9, 4, mask_zero=True)
        recurrent = layers.GRU(4, return_sequences=True)
        return sequential((5,), embedding, recurrent, layers.Dense(3, "softmax"), dtype="int32")

    rng = np.random.default_rng(0)
    tokens = rng.integers(1, 9, (6, 5)) * (np.arange(5) < rng.integers(1, 6, (6, 1)))
    clients = [(tokens, rng.integers(3, size=(6, 5)))]
    rig = Rig.of(tmp_path, tagger(), clients, training={"client_optimizer": {"learning_rate": 1}})
    rig.train()
    assert rig.path == "compiled_block"
    assert_close(rig.weights, keras_round(tagger(), clients, keras.optimizers.SGD(1.0)))


def test_several_inputs_and_outputs_with_the_compiled_losses_and_their_weights(tmp_path):
    a, b = keras.Input((2,), name="a"), keras.Input((3,), name="b")
    hidden = layers.Dense(4, "tanh", activity_regularizer="l2")(layers.concatenate([a, b]))
    outputs = [layers.Dense(1, name="size")(hidden), layers.Dense(1, name="kind")(hidden)]
    model = seeded(keras.Model({"a": a, "b": b}, outputs))
    losses = ["mse", keras.losses.BinaryCrossentropy(from_logits=True)]
    model.compile(keras.optimizers.SGD(), losses, [2.0, 0.5], [["mae"], []], run_eagerly=True)
    rng = np.random.default_rng(0)
    x = {"a": rng.normal(size=(3, 2)), "b": rng.normal(size=(3, 3))}
    y = [rng.normal(size=3), np.array([0, 1, 1])]
    mapping = {"features": {"a": "a", "b": "b"}, "label": ["s", "k"]}
    rig = Rig.of(tmp_path, model, [table(**x, s=y[0], k=y[1])], model_=mapping)
    metrics = rig.train()
    assert rig.path == "compiled_step"  # The activity regulariser would see the padding.

    logits = model(x)[1].numpy()[:, 0]
    theirs = model.train_on_batch(x, y, return_dict=True)
    assert_close(rig.weights, model.get_weights())
    for name in ("loss", "size_loss", "kind_loss"):
        assert metrics[name] == pytest.approx(theirs[name], rel=1e-5)
    assert metrics["size_mae"] == pytest.approx(theirs["size_mae"], rel=1e-5)
    assert metrics["kind_accuracy"] == pytest.approx(np.mean((logits > 0) == y[1]))
