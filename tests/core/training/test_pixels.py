"""Inputs that stay bytes in the cache, against the same numbers given as floats."""

import dataclasses

import numpy as np
import pyarrow as pa
import pytest
from keras import layers

from fedbeam.core.models.features.byte_inputs import as_bytes
from fedbeam.core.models.features.encoder import Encoder
from fedbeam.core.models.features.feeds import Feed
from fedbeam.core.models.features.fields import Field
from fedbeam.core.stores.writing import write_store
from tests.core.training.rig import HELD_OUT, Rig, assert_close, sequential, table

X = np.random.default_rng(0).integers(256, size=(9, 20), dtype=np.uint8)
Y = X[:, 0].astype(int) % 3
BYTES = pa.schema({"x": pa.list_(pa.uint8())})


def test_bytes_train_and_score_as_floats_do(tmp_path):
    model = sequential((20,), layers.Dense(3, "softmax"))
    scaled = {"encode": [{"columns": "x", "divide_by": 255}]}
    small = Rig.of(tmp_path, model, [(X, Y)], model_=scaled, evaluation=HELD_OUT)
    large = Rig.of(tmp_path, model, [(X / 255, Y)], evaluation=HELD_OUT)
    assert small.train(2) == pytest.approx(large.train(2))
    assert small.evaluate() == pytest.approx(large.evaluate())
    assert_close(small.weights, large.weights)
    held = small.computation.training._cache.get(np.array([0])).arrays
    assert [array.dtype for array in held.values() if array.shape[1:] == (20,)] == [np.uint8]


def test_a_test_set_of_fractions_is_not_cut_to_bytes(tmp_path):
    model = sequential((20,), layers.Dense(3, "softmax"))
    rig = Rig.of(tmp_path, model, [(X, Y)], evaluation=HELD_OUT)
    tests = write_store(str(tmp_path / "tests"), {"0": table(x=X / 255, y=Y)})
    scores = Rig(dataclasses.replace(rig.context, evaluation_population=tests)).evaluate()
    chances = np.asarray(model(X / 255))[np.arange(len(Y)), Y]
    assert scores["loss"] == pytest.approx(-np.log(chances).mean(), rel=1e-5)


def encoder_of(**field):
    return Encoder([Feed("x", (2,), "float32", [Field("x", width=2, **field)])], "x")


def test_bad_rows_are_bad_for_the_same_reasons():
    rows = pa.table({"x": [[1, 2], [3, None], None, [4], [255, 0]]}, BYTES)
    encoder = encoder_of(divisor=[2])
    narrow, divisors = as_bytes(encoder, [BYTES])
    (arrays, causes), (_, expected) = narrow.encode(rows), encoder.encode(rows)
    assert (causes, sorted(causes), divisors) == (expected, [1, 2, 3], {"x": 2})
    assert arrays["x"][[0, 4]].tolist() == [[1, 2], [255, 0]]


@pytest.mark.parametrize("field", [{"fill_numbers": [0.5]}, {"offset": [1], "divisor": [2]}])
def test_what_would_not_be_a_byte_stays_a_float(field):
    assert as_bytes(encoder_of(**field), [BYTES]) == (encoder_of(**field), {})
