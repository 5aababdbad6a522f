import keras
import numpy as np
import pyarrow as pa
import pytest
from keras.src.trainers.data_adapters.data_adapter_utils import class_weight_to_sample_weights

from fedbeam.core.errors import InputError
from tests.core.models.features.helpers import dense, embedding, encode, fit

X = [1.0, 2.0, 3.0]


def weights(encoder, table, training=True):
    encode(encoder, table)
    arrays, causes = encoder.encode(pa.table(table))
    found = encoder.sample_weights(arrays, training)
    return [None if each is None else each.tolist() for each in found], causes


def two_outputs():
    x = keras.Input((1,))
    return keras.Model(x, [keras.layers.Dense(3, name=name)(x) for name in "ab"])


def test_a_column_weighs_rows_and_is_no_feature(tmp_path):
    table = {"x": X, "w": [0, 2, 3], "y": [0, 1, 2]}
    encoder = fit(tmp_path, table, dense((1,)), sample_weight="w")
    assert weights(encoder, table) == weights(encoder, table, False) == ([[0, 2, 3]], {})
    assert encoder.transform({"x": X}).shape == (3, 1)
    _, causes = weights(encoder, table | {"w": [-1, None, np.inf]})
    for row, word in enumerate(["negative", "missing", "finite"]):
        assert "'w'" in causes[row] and word in causes[row]


@pytest.mark.parametrize(
    ("loss", "units", "labels", "given"),
    [
        ("sparse_categorical_crossentropy", 3, [0, 1, 2], {0: 0.5, 1: 20}),
        ("categorical_crossentropy", 3, [0, 1, 2], {0: 0.5, 1: 20}),
        ("categorical_crossentropy", 3, (np.eye(3) * 0.7 + 0.1).tolist(), {0: 0.5, 1: 20}),
        ("sparse_categorical_crossentropy", 3, ["b", "c", "a"], {"a": 0.5, "b": 20}),
        ("sparse_categorical_crossentropy", 3, ["b", "c", "a"], {0: 0.5, 1: 20}),
        ("binary_crossentropy", 1, [True, False, True], {False: 0.5, True: 20}),
        ("mse", 1, [0.2, 0.9, 2.0], {0: 0.5, 1: 20}),
    ],
)
def test_class_weights_are_keras_s_and_only_for_training(tmp_path, loss, units, labels, given):
    table = {"x": X, "y": labels}
    encoder = fit(tmp_path, table, dense((1,), units), loss=loss, class_weight=given)
    right = class_weight_to_sample_weights(encode(encoder, table)[1], {0: 0.5, 1: 20})
    assert weights(encoder, table) == ([right.tolist()], {})
    assert weights(encoder, table, training=False) == ([None], {})


def test_a_sequence_is_weighed_by_step_by_row_or_by_class(tmp_path):
    table = {"x": [[1, 2, 1], [2]], "y": [[0, 1, 2], [1]], "s": [[1, 2, 3], [4]], "r": [5, 6]}

    def fitted(name, **keys):
        return fit(tmp_path / name, table, embedding(None, 3, sequence=True), features="x", **keys)

    by_step = fitted("s", sample_weight="s")
    assert weights(by_step, table) == ([[[1, 2, 3], [4, 0, 0]]], {})
    assert list(weights(by_step, table | {"s": [[1, 2], [4]]})[1]) == [0]
    assert weights(fitted("r", sample_weight="r"), table) == ([[[5], [6]]], {})
    assert weights(fitted("c", class_weight={1: 9}), table) == ([[[1, 9, 1], [9, 1, 1]]], {})
    tokens = fitted("n", label=None, next_token="x", sample_weight="s")
    assert weights(tokens, table) == ([[[2, 3], [0, 0]]], {})


def test_each_output_has_its_own_weights(tmp_path):
    table = {"x": X, "a": [0, 1, 2], "b": [2, 1, 0], "w": X}
    keys = {"label": ["a", "b"], "features": "x"}
    shared = fit(tmp_path / "1", table, two_outputs(), sample_weight="w", **keys)
    assert weights(shared, table)[0] == [X, X]
    keys |= {"sample_weight": {"a": "w"}, "class_weight": {"b": {0: 7}}}
    assert weights(fit(tmp_path / "2", table, two_outputs(), **keys), table)[0] == [X, [1, 1, 7]]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"class_weight": {3: 1}}, "no class '3'; its classes are 0 to 2"),
        ({"class_weight": {0: -1}}, "at least 0"),
        ({"class_weight": [1, 2]}, "must map classes"),
        ({"class_weight": {"other": {0: 1}}}, "no output 'other'"),
        ({"class_weight": {0: 1}, "sample_weight": "x"}, "give one of them"),
        ({"sample_weight": "pair"}, "2 values a row"),
        ({"sample_weight": "text"}, "holds text"),
        ({"sample_weight": "x", "label": None, "loss": None}, "sample_weight needs either `label`"),
    ],
)
def test_refusals(tmp_path, keys, message):
    table = {"x": X, "y": [0, 1, 2], "pair": [[1, 2]] * 3, "text": list("abc")}
    with pytest.raises(InputError, match=message):
        fit(tmp_path, table, dense((1,)), features="x", **keys)
