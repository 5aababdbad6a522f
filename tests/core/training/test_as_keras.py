"""What the fast paths take, against `fit`; and the check that sends a model on to the next path."""

import dataclasses

import keras
import numpy as np
import pytest
from keras import layers, ops

from fedbeam.core.errors import InputError
from fedbeam.core.programs.rewrites import xla
from fedbeam.core.training import optimizers
from fedbeam.core.training.path_check import PathCheck
from tests.core.training.oracle import assert_as_keras, numbers, rig_for
from tests.core.training.rig import (
    HELD_OUT,
    ON_KERAS,
    PLAIN,
    Rig,
    assert_close,
    classified,
    seeded,
    sequential,
    table,
)

FEDSGD = {"algorithm": "fedsgd"}


def compiled(*stack, loss="mse", optimizer=None, shape=(3,), **more):
    model = sequential(shape, *stack)
    model.compile(optimizer or keras.optimizers.SGD(0.1), loss, **more)
    return model


class Hinge(layers.Layer):
    """Its loss is 0 on small made-up values, and not on the data."""

    def call(self, x):
        self.add_loss(ops.sum(ops.relu(ops.abs(x) - 1.5)))
        return x


class Centered(layers.Layer):
    def call(self, x):
        return x - ops.mean(x, 0)


class Rows(keras.Metric):
    """Ignores `sample_weight`."""

    def __init__(self, name="rows", **kwargs):
        super().__init__(name=name, **kwargs)
        self.seen = self.add_variable((), "zeros")

    def update_state(self, y_true, y_pred, sample_weight=None):
        self.seen.assign_add(ops.sum(ops.ones_like(y_pred)))

    def result(self):
        return self.seen


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: compiled(layers.Dense(4), Hinge(), layers.Dense(1)), "`add_loss` depends"),
        (lambda: compiled(layers.Dense(1), Centered()), "depend on the others (through Mean)"),
        (lambda: compiled(layers.Dense(1), metrics=[Rows()]), "the metric rows"),
        (lambda: compiled(layers.Dense(1, "sigmoid"), loss="dice"), "depend on the others"),
    ],
    ids=["add_loss", "layer", "metric", "dice"],
)
def test_a_batch_is_not_padded_where_the_padding_would_count(tmp_path, make, reason):
    clients = [(x, np.abs(y)) for x, y in numbers([7, 2])]
    rig = assert_as_keras(tmp_path, make(), clients, "compiled_step")
    assert reason in rig.computation.notes["training"]["reason"]


def test_a_summed_loss_is_reported_as_in_keras_also_in_evaluation(tmp_path):
    model = compiled(layers.Dense(1), loss=keras.losses.MeanSquaredError("sum"))
    assert_as_keras(tmp_path, model, numbers([9, 2]), "compiled_block", evaluation=HELD_OUT)


@pytest.mark.parametrize(
    "make",
    [
        lambda: compiled(layers.Dense(1), loss=keras.losses.MeanSquaredError("sum")),
        lambda: compiled(layers.BatchNormalization(), layers.Dense(1)),
        lambda: compiled(layers.Dense(4), Hinge(), layers.Dense(1)),
    ],
    ids=["sum", "batch_norm", "add_loss"],
)
def test_fedsgd_is_one_step_of_keras_on_all_the_examples(tmp_path, make):
    assert_as_keras(tmp_path, make(), numbers([9, 6]), "plain", training=FEDSGD, options=PLAIN)


@pytest.mark.parametrize("path", ["compiled_block", "keras"])
@pytest.mark.parametrize("reduction", ["sum_over_batch_size", "mean_with_sample_weight"])
def test_sample_weights_reach_the_loss_and_the_weighted_metrics(tmp_path, path, reduction):
    loss = keras.losses.MeanSquaredError(reduction)
    model = compiled(layers.Dense(1), loss=loss, metrics=["mae"], weighted_metrics=["mae"])
    clients = [(x, y, np.abs(x[:, 0])) for x, y in numbers([7, 2])]
    more = {"model_": {"sample_weight": "w"}, "notes": ON_KERAS if path == "keras" else {}}
    assert_as_keras(tmp_path, model, clients, path, evaluation=HELD_OUT, **more)


def test_class_weights_count_in_training_only(tmp_path):
    model = compiled(layers.Dense(3, "softmax"), loss="sparse_categorical_crossentropy")
    weights, clients = {0: 1.0, 1: 5.0, 2: 0.5}, classified([7, 2], (3,))
    more = {"model_": {"class_weight": weights}, "evaluation": HELD_OUT}
    assert_as_keras(tmp_path, model, clients, "compiled_block", weights, **more)


class Reconstruction(layers.Layer):
    def call(self, pair):
        self.add_loss(ops.mean(ops.square(pair[0] - pair[1])))
        return pair[1]


@pytest.mark.parametrize("notes", [{}, ON_KERAS], ids=["fast", "keras"])
def test_a_model_with_only_add_loss(tmp_path, notes):
    inputs, ((x, _),) = keras.Input((3,)), numbers([7])
    model = seeded(keras.Model(inputs, Reconstruction()([inputs, layers.Dense(3)(inputs)])))
    model.compile(keras.optimizers.SGD(), run_eagerly=True)
    rig = Rig.of(tmp_path, model, [table(x=x)], notes=notes, model_={"label": None})
    history = model.fit(x, batch_size=4, shuffle=False, verbose=0).history
    assert rig.train()["loss"] == pytest.approx(history["loss"][0])
    assert rig.path == ("keras" if notes else "compiled_step")
    assert_close(rig.weights, model.get_weights())


@pytest.mark.parametrize("key", ["clipnorm", "global_clipnorm", "clipvalue"])
def test_clipping_also_of_an_embedding_whose_ids_repeat(tmp_path, key):
    stack = [layers.Embedding(3, 2), layers.Flatten(), layers.Dense(1)]
    model = compiled(*stack, optimizer=keras.optimizers.SGD(0.5, **{key: 0.1}))
    clients = [(np.int32(np.abs(x) % 3), y) for x, y in numbers([7])]
    training = {"client_optimizer": {"learning_rate": 0.5, key: 0.1}}
    assert_as_keras(tmp_path, model, clients, "compiled_block", training=training)


def test_only_one_kind_of_clipping(tmp_path):
    training = {"client_optimizer": {"clipnorm": 1, "clipvalue": 1}}
    with pytest.raises(InputError, match="clipnorm and clipvalue: keep only one"):
        rig_for(tmp_path, compiled(layers.Dense(1)), numbers([2]), training=training)


class Spare(layers.Layer):
    def build(self, _):
        self.spare = self.add_weight((2,), "ones")

    def call(self, x):
        return x


def test_a_compiled_adamw_stays_fast_and_spares_a_weight_with_no_gradient(tmp_path):
    model = compiled(Spare(), layers.Dense(1), optimizer=keras.optimizers.AdamW(0.1, 0.5))
    rig = assert_as_keras(tmp_path, model, numbers([7, 2]), "compiled_block")
    assert rig.computation.notes["client_optimizer"] == "the compiled AdamW"


def test_a_run_that_began_without_the_compiled_optimizer_goes_on_without(tmp_path):
    model, clients = compiled(layers.Dense(1), optimizer="adagrad"), numbers([7])
    resumed = rig_for(tmp_path, model, clients, notes={"training": {"path": "plain"}})
    resumed.train()
    model.compile(keras.optimizers.SGD(), "mse", run_eagerly=True)
    model.fit(*clients[0], batch_size=4, shuffle=False, verbose=0)
    assert_close(resumed.weights, model.get_weights())


def test_the_servers_own_step_is_followed_by_the_constraints(tmp_path):
    model = compiled(layers.Dense(1, kernel_constraint="non_neg"))
    model.set_weights([np.full((3, 1), 0.1), np.zeros(1)])
    clients = [(x, x @ np.float32([[1], [-2], [1]])) for x, _ in numbers([8])]
    training = {"server_optimizer": {"learning_rate": 3}}
    rig = rig_for(tmp_path, model, clients, training=training, options=PLAIN)
    rig.train()
    model.fit(*clients[0], batch_size=4, shuffle=False, verbose=0)
    unconstrained = 0.1 + 3 * (model.get_weights()[0] - 0.1)
    assert unconstrained.min() < 0
    assert_close(rig.weights[:1], [np.maximum(unconstrained, 0)])


def test_a_path_that_differs_from_keras_gives_way_to_the_next(tmp_path, monkeypatch):
    monkeypatch.setitem(xla._REWRITES, "Tanh", lambda op: op.inputs[0] / 2)
    model = compiled(layers.Dense(1, "tanh"))
    rig = assert_as_keras(tmp_path, model, numbers([7, 2]), "plain")
    reason = rig.computation.notes["training"]["reason"]
    assert reason.startswith("on the path compiled_step, the update differs from Keras's")


def test_if_all_differ_keras_runs_and_the_notes_spare_a_second_check(tmp_path, monkeypatch):
    monkeypatch.setattr(optimizers, "apply", lambda _, w, g, slots, *__: (w - g, slots))
    rig = assert_as_keras(tmp_path, compiled(layers.Dense(1)), numbers([7]), "keras", options=PLAIN)
    monkeypatch.setattr(PathCheck, "difference", None)
    worker = Rig(dataclasses.replace(rig.context, notes=rig.computation.notes))
    worker.train()
    assert worker.computation.notes == rig.computation.notes
    assert_close(worker.weights, rig.weights, 0)


def test_rounding_that_adam_magnifies_is_no_difference(tmp_path):
    """The bias before BatchNorm has a gradient of 0 but for rounding."""
    stack = [layers.Dense(16), layers.BatchNormalization(), layers.Dense(1)]
    model = compiled(*stack, optimizer=keras.optimizers.Adam(0.01))
    clients = [(x, 100 * y) for x, y in numbers([7])]
    assert rig_for(tmp_path, model, clients).path == "compiled_block"


def test_a_model_that_mixes_rows_is_evaluated_in_the_task_s_batches(tmp_path):
    model = compiled(layers.Dense(1), Centered())
    assert_as_keras(tmp_path, model, numbers([9, 9]), "compiled_step", evaluation=HELD_OUT)
