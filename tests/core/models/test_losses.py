import keras
import numpy as np
import pytest

from fedbeam.core.models.losses import output_losses
from tests.core.models.features.helpers import dense, fit, make_task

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
def test_a_named_cross_entropy_takes_a_bare_dense_layer_as_logits(activation, loss, probability):
    x = keras.Input((2,))
    model = keras.Model(x, keras.layers.Dense(1, activation)(x))
    model.compile(loss=keras.losses.BinaryCrossentropy())
    [found] = output_losses(make_task(model, loss=loss).model, model, ["output"])
    value = found(np.ones((1, 1)), np.full((1, 1), 0.25))
    assert float(value) == pytest.approx(-np.log(probability), abs=1e-5)


def test_a_binary_logit_is_decoded_at_zero(tmp_path):
    encoder = fit(tmp_path, {"x": [1.0, 2.0], "y": ["no", "yes"]}, dense((1,), 1), loss=BINARY)
    assert encoder.decode(np.array([[-0.1], [0.1]])).tolist() == ["no", "yes"]
