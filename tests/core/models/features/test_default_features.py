import logging
import pathlib

import keras
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import fedbeam
from fedbeam.core.errors import InputError
from fedbeam.core.models.features import selection
from fedbeam.core.models.loading import load_model
from tests.core.models.features.helpers import embedding, encode, fit, make_task

RNG = np.random.default_rng(0)
ROWS = 200
TABLE = {"a": RNG.normal(size=ROWS), "y": np.arange(ROWS) % 3}


def features(folder, table, **keys):
    encoder = fit(folder, table, keras.Sequential([keras.layers.Dense(3)]), clients=4, **keys)
    return [field.column for field in encoder.inputs[0].fields]


@pytest.mark.parametrize(
    ("name", "values"),
    [
        *((name, [1] * ROWS) for name in ("id", "PassengerId", "item_ID", "Unnamed: 0", "index")),
        ("n", RNG.permutation(ROWS)),
        ("n", np.arange(ROWS) * 100_000),
    ],
)
def test_an_id_stops_the_default_until_it_is_excluded_or_named(tmp_path, name, values):
    table = TABLE | {name: values}
    with pytest.raises(InputError, match=f"'{name}' looks like an id.*exclude.*name it"):
        features(tmp_path / "1", table)
    assert features(tmp_path / "2", table, exclude=name) == ["a"]
    assert features(tmp_path / "3", table, features=[name, "*"]) == [name, "a"]


def test_ordinary_columns_are_no_ids(tmp_path):
    table = TABLE | dict.fromkeys(["paid", "PAID", "body_mass_index", "年齢"], [1] * ROWS)
    table |= {"price": RNG.choice(10**6, ROWS, replace=False), "token_id": [[1, 2]] * ROWS}
    assert len(features(tmp_path, table)) == len(table) - 1


def test_the_partition_s_label_is_never_matched_and_the_features_are_named(tmp_path, caplog):
    table = pa.table(TABLE | {"kind": TABLE["y"]})
    pq.write_table(table, tmp_path / "t.parquet")
    partition = {"labels": {"clients": 3, "label": "kind"}}
    data = {"files": tmp_path / "t.parquet", "partition": partition, "store": tmp_path / "store"}
    model = {"keras": keras.Sequential([keras.layers.Dense(1)]), "label": "y", "loss": "mse"}
    with caplog.at_level(logging.INFO, "fedbeam"):
        run = fedbeam.simulate({"seed": 0, "data": data, "model": model}, tmp_path / "out")
    assert "Features: a" in caplog.messages
    assert "features: a" in pathlib.Path(fedbeam.report(run)).read_text()
    stored = make_task(model["keras"], {"data": {"store": tmp_path / "store"}})
    assert selection.select(stored, table.schema).features == {None: ["a"]}


@pytest.mark.parametrize(
    ("lengths", "fitted"),
    [([10] * 9 + [9000], 10), ([2] * 50 + [100], 100), ([100] * 50 + [400, 401], 400)],
)
def test_a_few_long_rows_do_not_set_the_length(tmp_path, lengths, fitted):
    table = {"x": ["w " * length for length in lengths], "y": [0] * len(lengths)}
    rules = [{"columns": "x", "method": "words"}]
    x, _, causes = encode(fit(tmp_path, table, embedding(None, 3), clients=3, encode=rules), table)
    assert (x.shape[1], causes) == (fitted, {})


class Headed(keras.Model):
    def __init__(self, first="buckets", **arguments):
        super().__init__(**arguments)
        self.first, self.head = first, keras.layers.Dense(3)

    def get_config(self):
        return super().get_config() | {"first": self.first}

    def call(self, x):
        if self.first == "buckets":
            return self.head(keras.ops.cast(keras.ops.cast(x, "int64") % 101, "float32"))
        return self.head(x * (0.5 if self.first == "fails" else keras.ops.cast(0.5, x.dtype)))


@pytest.mark.parametrize("built", [False, True])
def test_ids_reach_a_subclass_unrounded(tmp_path, built):
    ids, model = np.array([[2**53 + 1, 2**24 + 1]]), Headed()
    if built:
        model(ids)
    table = {"p": ids[:, 0], "q": ids[:, 1], "y": [0]}
    encoder = fit(tmp_path, table, model)
    x, _, _ = encode(encoder, table)
    assert x.tolist() == ids.tolist()
    copy = load_model(make_task(model).model, encoder)
    np.testing.assert_allclose(copy(x), ids % 101 @ copy.get_weights()[0], rtol=1e-5)


@pytest.mark.parametrize("first", ["fails", "truncates"])
def test_a_subclass_that_was_written_for_floats_gets_them(tmp_path, first):
    assert fit(tmp_path, {"p": [3], "y": [0]}, Headed(first)).inputs[0].dtype == "float32"
