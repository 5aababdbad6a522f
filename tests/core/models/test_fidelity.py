"""A copy of a model, and each form of file, is the model that stock Keras has."""

import json
import zipfile

import keras
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import fedbeam
from fedbeam.core.errors import InputError
from fedbeam.core.models.loading import load_model
from fedbeam.core.models.task_metrics import copy_metric
from fedbeam.core.task.bundling import bundle_code
from tests.core.models.features.helpers import make_task

L = keras.layers
X = np.random.default_rng(0).integers(0, 4, (6, 4)).astype(np.float32)
Y = X.sum(1, keepdims=True) / 4


class Own(keras.Model):
    def __init__(self, **arguments):
        super().__init__(**arguments)
        self.head, self.temperature = L.Dense(1), 1.0

    def call(self, x):
        return self.head(x) / self.temperature


def own():
    (model := Own())(X)
    return model


def around(*layers):
    y = x = keras.Input((4,))
    for layer in layers:
        y = layer(y, y) if isinstance(layer, L.MultiHeadAttention) else layer(y)
    return keras.Model(x, L.Dense(1)(L.Flatten()(y)))


ADAPTED = {
    "dense": lambda: keras.Sequential([keras.Input((4,)), L.Dense(1)]),
    "embedding": lambda: around(L.Embedding(4, 2)),
    "convolution": lambda: around(L.Reshape((4, 1)), L.Conv1D(2, 2)),
    "attention": lambda: around(L.Reshape((2, 2)), L.MultiHeadAttention(1, 2)),
    "subclass": own,
}


def adapted(kind):
    keras.utils.set_random_seed(0)
    model = ADAPTED[kind]()
    for layer in model._flatten_layers():
        if hasattr(layer, "enable_lora"):
            layer.enable_lora(2, lora_alpha=3, b_initializer="random_normal")
    return model


def fitted(model):
    model.compile(keras.optimizers.SGD(0.01), "mse", run_eagerly=True)
    model.fit(X, Y, batch_size=6, verbose=0, shuffle=False)
    return model


def assert_trains_alike(copy, model):
    for found, right in zip(fitted(copy).weights, fitted(model).weights, strict=True):
        assert_allclose(found, right, atol=1e-6)


@pytest.mark.parametrize("kind", ADAPTED)
def test_a_copy_keeps_its_adapters(kind):
    model = adapted(kind)
    assert_trains_alike(load_model(make_task(model).model), model)


@pytest.mark.parametrize("kind", ["dense", "embedding", "convolution"])
def test_a_file_s_adapters_are_drawn_from_the_seed(tmp_path, kind):
    (model := adapted(kind)).save(path := str(tmp_path / "m.keras"))
    copy, again, other = (load_model(make_task(path).model, seed=seed) for seed in (1, 1, 2))
    assert_allclose(copy(X), model(X), atol=1e-5)
    assert [w.trainable for w in copy.weights] == [w.trainable for w in model.weights]
    for same, weights in ((True, again.get_weights()), (False, other.get_weights())):
        assert all(map(np.array_equal, copy.get_weights(), weights)) is same
    assert all(np.any(w.numpy()) for w in fitted(copy).weights if w.name.startswith("lora"))


def simulate(folder, model, **keys):
    pq.write_table(pa.table({"user": [0] * 6, "x": list(X), "y": Y[:, 0]}), folder / "t.parquet")
    task = {
        "seed": 0,
        "data": {"files": folder / "t.parquet", "partition": {"column": "user"}},
        "model": {"keras": model, "label": "y", "loss": "mse"} | keys,
        "training": {"batch_size": 6, "client_optimizer": {"learning_rate": 0.01}},
    }
    return fedbeam.simulate(task, folder / "out")


@pytest.mark.parametrize("kind", ["attention", "subclass"])
def test_the_run_s_model_and_its_export_hold_the_trained_adapters(tmp_path, kind):
    run = simulate(tmp_path, model := adapted(kind))
    right = fitted(model)(X)
    stock = keras.saving.load_model(tmp_path / "out/model.keras", {"Own": Own})
    assert_allclose(stock(X), right, atol=1e-5)
    [row] = fedbeam.export(run, tmp_path / "phone").to_pylist()
    assert row["tflite_loss"] == pytest.approx(np.mean((right - Y) ** 2), rel=1e-4)


def test_what_was_set_after_building_is_copied():
    model = own()
    model.head.kernel.constraint = keras.constraints.MaxNorm(0.1)
    model.head.bias.regularizer = keras.regularizers.L1(1.0)
    model.head.activity_regularizer = keras.regularizers.L2(0.5)
    assert_trains_alike(load_model(make_task(model).model), model)
    model.head.dtype_policy = "mixed_bfloat16"
    assert load_model(make_task(model).model).head.compute_dtype == "bfloat16"


class Power(keras.Loss):
    def __init__(self, power=2, **arguments):
        super().__init__(**arguments)
        self.power = power

    def call(self, y, scores):
        return keras.ops.mean(keras.ops.abs(y - scores) ** self.power, -1)


class Cubic(Power):
    def __init__(self):
        super().__init__(3)


@pytest.mark.parametrize("loss", [Power(3), Cubic()])
def test_a_compiled_loss_with_no_config_keeps_its_settings(tmp_path, loss):
    (model := own()).compile(keras.optimizers.Adam(0.5), loss)
    assert float(load_model(make_task(model).model).optimizer.learning_rate) == 0.5
    run = simulate(tmp_path, model, loss=None)
    assert run.metrics["loss"] == pytest.approx(np.mean(np.abs(model(X) - Y) ** 3), rel=1e-4)
    [row] = fedbeam.export(run, tmp_path / "phone").to_pylist()
    assert row["tflite_loss"] == pytest.approx(np.mean(np.abs(run.model(X) - Y) ** 3), rel=1e-4)


def test_a_copy_of_a_metric_scores_as_it_does():
    classes = {"num_classes": 2}
    arguments = {"IoU": classes | {"target_class_ids": [0]}, "MeanIoU": classes}
    for name in ("AUC", "Precision", "F1Score", "R2Score", "IoU", "MeanIoU", "BinaryAccuracy"):
        metric = getattr(keras.metrics, name)(**arguments.get(name, {}))
        labels, scores = np.float32(X[:, :2] > 1), np.float32(X[:, 2:] > 1)
        assert_array_equal(copy_metric(metric)(labels, scores), metric(labels, scores))


class Scaled(keras.Layer):
    def __init__(self, factor, **arguments):
        super().__init__(**arguments)

        def scale(x):
            return factor * self.kernel * x

        self.scale = scale

    def build(self, shape):
        self.kernel = self.add_weight(shape[1:], "ones")

    def call(self, x):
        return self.scale(x)


def test_layers_that_hold_functions_of_themselves_are_copied(tmp_path):
    task = make_task(model := around(Scaled(2), Scaled(3)))
    with bundle_code([task], str(tmp_path)).installed():
        assert_trains_alike(load_model(task.model), model)


def test_what_no_file_could_keep_is_refused():
    (model := own()).temperature = 2.0
    with pytest.raises(InputError, match=r"loses Own\(temperature=2"):
        load_model(make_task(model).model)

    def times(factor):
        def scale(x):
            return factor * x

        return L.Activation(scale)

    with pytest.raises(InputError, match="two different things named 'scale'"):
        load_model(make_task(around(times(2), times(3))).model)


@pytest.mark.parametrize("name", ["m.h5", "folder"])
def test_each_form_of_file_trains(tmp_path, name):
    (model := around(L.Dense(2))).compile("sgd", "mse", metrics=["mean_absolute_error"])
    model.save(tmp_path / name, **({"zipped": False} if name == "folder" else {}))
    run = simulate(tmp_path, tmp_path / name, loss=None)
    assert run.metrics["mean_absolute_error"] == pytest.approx(
        np.abs(model(X) - Y).mean(), rel=1e-5
    )
    assert_allclose(run.model(X), fitted(model)(X), atol=1e-5)


def test_a_folder_keeps_its_assets(tmp_path):
    lookup = L.IntegerLookup()
    lookup.adapt([3, 3, 1])
    model = keras.Sequential([keras.Input((1,), dtype="int64"), lookup])
    model.save(tmp_path / "m", zipped=False)
    assert_array_equal(
        load_model(make_task(tmp_path / "m").model)(np.array([[1], [3]])), [[2], [1]]
    )


def test_files_that_cannot_be_trained_are_named(tmp_path):
    def refused(name, message):
        with pytest.raises(InputError, match=message):
            load_model(make_task(tmp_path / name).model)

    around(L.Lambda(lambda x: x + 1)).save(tmp_path / "lambda.h5")
    refused("lambda.h5", "code in a file is never run")
    around().save_weights(tmp_path / "m.weights.h5")
    refused("m.weights.h5", "at most weights")
    refused("", "no config.json")
    (tmp_path / "saved_model.pb").touch()
    refused("", "SavedModel")
    with zipfile.ZipFile(tmp_path / "old.keras", "w") as archive:
        config = {"module": "keras.src.engine.functional", "class_name": "Functional", "config": {}}
        archive.writestr("config.json", json.dumps(config))
        archive.writestr("metadata.json", json.dumps({"keras_version": "2.15.0"}))
    refused("old.keras", r"Keras 2 wrote it \(2.15.0\)")


class Within(keras.Metric):
    def __init__(self, margin, name="within"):
        super().__init__(name=name)
        self.margin, self.hits = margin, self.add_variable((), "zeros")

    def update_state(self, y, scores, sample_weight=None):
        near = keras.ops.cast(keras.ops.abs(y - scores) < self.margin, "float32")
        self.hits.assign_add(keras.ops.sum(near))

    def result(self):
        return self.hits


def cubed(y, scores):
    return keras.ops.mean(keras.ops.abs(y - scores) ** 3, -1)


@pytest.mark.parametrize("loss", [Power(3), cubed, [Power(3)], {"output_0": cubed}])
def test_loss_and_metric_objects_in_a_task(tmp_path, loss):
    model, mae = own(), keras.metrics.MeanAbsoluteError(name="gap")
    mae.update_state([9.0], [0.0])
    metrics = [Within(1.5), {"name": Within(99), "column": "all"}, {"output_0": [mae, cubed]}]
    found = simulate(tmp_path, model, loss=loss, metrics=metrics).metrics
    gaps = np.abs(model(X) - Y)
    right = {"loss": (gaps**3).mean(), "cubed": (gaps**3).mean(), "gap": gaps.mean()}
    right |= {"within": (gaps < 1.5).sum(), "all": 6}
    assert {name: found[name] for name in right} == pytest.approx(right, rel=1e-4)


class Gated(L.Layer):
    factor = 1.0

    def __init__(self, gates=(1, 1, 1, 1), **arguments):
        super().__init__(**arguments)
        self.gates = gates

    def call(self, x):
        return x * np.float32(self.gates) * self.factor

    def get_config(self):
        return super().get_config() | {"gates": [1, 1, 1, 1]}


@pytest.mark.parametrize(
    ("name", "value"), [("gates", [0, 1, 1, 1]), ("gates", np.zeros(4)), ("factor", 2.0)]
)
def test_a_list_an_array_or_a_class_s_default_that_was_replaced_is_refused(name, value):
    model = around(layer := Gated(np.ones(4)))
    assert_allclose(load_model(make_task(model).model)(X), model(X))
    setattr(layer, name, value)
    with pytest.raises(InputError, match=rf"loses Gated\(.*{name}="):
        load_model(make_task(model).model)


def test_a_method_that_was_set_on_the_object_is_refused():
    (model := around()).compute_loss = lambda **_: 0.0
    with pytest.raises(InputError, match="`compute_loss` was replaced"):
        load_model(make_task(model).model)


class Boosted(keras.optimizers.SGD):
    def __init__(self, boost=1.0, **arguments):
        super().__init__(**arguments)
        self.boost = boost


def test_an_optimizer_s_argument_that_its_config_lacks_is_refused():
    (model := around()).compile(Boosted(3.0), "mse")
    with pytest.raises(InputError, match=r"loses Boosted\(boost=3"):
        load_model(make_task(model).model)
