import keras
import numpy as np
import pytest

from fedbeam.core.errors import InputError
from fedbeam.core.models.loading import load_model
from fedbeam.core.models.losses import output_losses
from tests.core.models.features.helpers import dense, fit, make_task

L = keras.layers
BINARY = "binary_crossentropy"


@pytest.mark.parametrize(
    ("activation", "loss", "probability"),
    [
        (None, BINARY, 1 / (1 + np.exp(-0.25))),
        ("sigmoid", BINARY, 0.25),
        (None, {"name": BINARY, "from_logits": False}, 0.25),
        (None, None, 0.25),
    ],
)
def test_a_named_cross_entropy_takes_a_bare_dense_layer_as_logits(
    tmp_path, activation, loss, probability
):
    x = keras.Input((2,))
    model = keras.Model(x, keras.layers.Dense(1, activation)(x))
    model.compile(loss=keras.losses.BinaryCrossentropy())
    encoder = fit(tmp_path, {"x": [[1.0, 2.0]], "y": [1]}, model, loss=loss)
    [found] = output_losses(make_task(model, loss=loss).model, model, encoder)
    value = found(np.ones((1, 1)), np.full((1, 1), 0.25))
    assert float(value) == pytest.approx(-np.log(probability), abs=1e-5)


def test_a_binary_logit_is_decoded_at_zero(tmp_path):
    encoder = fit(tmp_path, {"x": [1.0, 2.0], "y": ["no", "yes"]}, dense((1,), 1), loss=BINARY)
    assert encoder.decode(np.array([[-0.1], [0.1]])).tolist() == ["no", "yes"]


class Penalty(keras.Layer):
    def call(self, x):
        self.add_loss(keras.ops.mean(x**2))
        return x


def test_a_model_with_its_own_loss_needs_no_label_and_no_loss(tmp_path):
    model = keras.Sequential([keras.Input((1,)), L.Dense(1), Penalty()])
    config = make_task(model, loss=None).model
    unlabelled = fit(tmp_path / "a", {"x": [1.0]}, model, label=None, loss=None)
    assert list(unlabelled.specs) == [unlabelled.inputs[0].name]
    assert output_losses(config, model, unlabelled) == []
    labelled = fit(tmp_path / "b", {"x": [1.0], "y": [1.0]}, model, loss=None)
    assert output_losses(config, model, labelled) == [None]


class PartsOnly(keras.Model):
    def __init__(self, **arguments):
        super().__init__(**arguments)
        self.part = keras.Sequential([keras.Input((1,)), L.Dense(1)])

    def train_step(self, x):
        return {"loss": keras.ops.mean(self.part(x))}


def test_a_model_with_its_own_step_needs_no_call(tmp_path):
    encoder = fit(tmp_path, {"x": [1.0]}, model := PartsOnly(), label=None, loss=None)
    copy = load_model(make_task(model).model, encoder)
    assert copy.part.get_weights()[0] == model.part.get_weights()[0]


def test_a_regulariser_does_not_hide_a_forgotten_label(tmp_path):
    model = keras.Sequential([keras.Input((1,)), L.Dense(1, kernel_regularizer="l2")])
    with pytest.raises(InputError, match="needs either `label`"):
        fit(tmp_path, {"x": [1.0]}, model, label=None, loss=None)


class Wrapped(keras.Model):
    def __init__(self, finish="linear", **arguments):
        super().__init__(**arguments)
        self.finish, self.head = finish, L.Dense(1, kernel_initializer="zeros")

    def get_config(self):
        return super().get_config() | {"finish": self.finish}

    def call(self, x):
        y = self.head(x)
        return {"linear": y / 2, "flipped": 1 - keras.ops.sigmoid(y)}[self.finish]


def stack(*layers):
    return keras.Sequential([keras.Input((2,)), *layers])


@pytest.mark.parametrize(
    ("make", "logits"),
    [
        (Wrapped, True),
        (lambda: Wrapped("flipped"), False),
        (lambda: stack(keras.Sequential([L.Dense(1)])), True),
        (lambda: stack(keras.Sequential([L.Dense(1, "sigmoid")])), False),
        (lambda: stack(L.Dense(1), L.Activation("linear"), L.Dropout(0.5)), True),
        (lambda: stack(L.Dense(1, "relu"), L.BatchNormalization()), True),
        (lambda: stack(L.Dense(1, "hard_sigmoid")), False),
        (lambda: stack(L.Reshape((2, 1)), L.Conv1D(1, 1), L.GlobalMaxPooling1D()), True),
        (lambda: stack(L.Reshape((2, 1)), L.Dense(1, "sigmoid"), L.GlobalMaxPooling1D()), False),
    ],
)
def test_logits_are_told_by_what_the_model_computes(tmp_path, make, logits):
    encoder = fit(tmp_path, {"x": [[1.0, 2.0]], "y": [1]}, model := make(), loss=BINARY)
    config = make_task(model, loss=BINARY).model
    [found] = output_losses(config, load_model(config, encoder), encoder)
    assert found.get_config()["from_logits"] is logits
    assert encoder.targets[0].threshold == (0 if logits else 0.5)
