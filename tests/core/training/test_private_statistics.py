"""BatchNormalization's moving statistics under privacy."""

import json

import keras
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from fedbeam.core.results.round_checkpoints import read_round
from fedbeam.core.training import private_statistics
from fedbeam.pipelines import simulate

MEANS = np.float32([0, 0.02, 3, -200])
DEVIATIONS = np.float32([0.05, 0.2, 1, 40])


class OwnStep(keras.Sequential):
    """Only stock Keras can train it."""

    def train_step(self, data):
        return super().train_step(data)


def write_task(folder, privacy, rounds, clients=60, kind=keras.Sequential, **training):
    """Each client has 32 rows, in two batches."""
    normal = np.random.default_rng(0).normal(size=(32 * clients, 4)).astype(np.float32)
    x = MEANS + DEVIATIONS * normal
    table = {"user": np.arange(len(x)) // 32, "x": list(x), "y": np.int64(normal[:, 0] > 0)}
    pq.write_table(pa.table(table), folder / "rows.parquet")
    keras.utils.set_random_seed(0)
    layers = [keras.layers.BatchNormalization(), keras.layers.Dense(1, "sigmoid")]
    model = kind([keras.Input((4,)), *layers])
    training = {"batch_size": 16, "client_optimizer": {"learning_rate": 0.5}} | training
    task = {
        "seed": 0,
        "data": {"files": str(folder / "rows.parquet"), "partition": {"column": "user"}},
        "model": {"keras": model, "features": "x", "label": "y", "loss": "binary_crossentropy"},
        "training": {"rounds": rounds, "shuffle": False, **training},
        "privacy": privacy,
    }
    return task, x


@pytest.mark.parametrize("clip_norm", [0.3, 0.01], ids=["some are clipped", "all are, and far"])
def test_statistics_of_any_scale_are_found_through_the_noise(tmp_path, clip_norm):
    privacy = {"clip_norm": clip_norm, "noise_multiplier": 1}
    task, x = write_task(tmp_path, privacy, 150, clients_per_round=20)
    task["training"]["server_optimizer"] = {"learning_rate": 0.3 / clip_norm}
    model = simulate(task, tmp_path / "run").model
    mean, variance = model.layers[0].get_weights()[2:]
    np.testing.assert_allclose((mean - MEANS) / DEVIATIONS, 0, atol=0.35)
    np.testing.assert_allclose(np.log((variance + 1e-3) / (DEVIATIONS**2 + 1e-3)), 0, atol=0.45)
    assert np.mean((model.predict(x, verbose=0)[:, 0] > 0.5) == (x[:, 0] > 0)) > 0.85


@pytest.mark.parametrize("kind", [keras.Sequential, OwnStep])
def test_one_client_without_noise_moves_them_as_worked_out_by_hand(tmp_path, kind):
    privacy = {"clip_norm": 100, "noise_multiplier": 0}
    task, x = write_task(tmp_path, privacy, 1, clients=1, kind=kind)
    start, spread = MEANS + 0.3 * DEVIATIONS, 1.2 * DEVIATIONS**2 + 1e-3
    task["model"]["keras"].layers[0].set_weights([np.ones(4), np.zeros(4), start, spread - 1e-3])
    run = simulate(task, tmp_path / "run")
    assert (run.record["notes"]["training"]["path"] == "keras") == (kind is OwnStep)
    batches, shares = x.reshape(2, 16, 4), np.array([0.99, 1]) / 1.99
    mean, variance = run.model.layers[0].get_weights()[2:]
    halfway = (start + shares @ batches.mean(1)) / 2
    np.testing.assert_allclose((mean - halfway) / DEVIATIONS, 0, atol=1e-3)
    gap = (shares @ batches.var(1) + 1e-3) / spread - 1
    np.testing.assert_allclose(variance + 1e-3, spread * np.exp(gap / 2), rtol=1e-3)


def test_they_are_clipped_with_the_rest_of_the_update(tmp_path):
    task, _ = write_task(tmp_path, {"clip_norm": 0.01, "noise_multiplier": 0}, 1, clients=1)
    run = simulate(task, tmp_path / "run")
    update = read_round(run.folder, 1).aggregate["update"]
    assert np.linalg.norm(update) == pytest.approx(0.01, rel=1e-4)
    assert np.linalg.norm(update[-8:]) == pytest.approx(0.01 * 0.5 / 1.25**0.5, rel=1e-3)


def test_a_run_that_began_with_plain_differences_goes_on_with_them(tmp_path, monkeypatch):
    task, x = write_task(tmp_path, {"clip_norm": 1e4, "noise_multiplier": 0}, 1, clients=1)
    with monkeypatch.context() as before:
        before.setattr(private_statistics.PrivateStatistics, "of", lambda *_: None)
        simulate(task, tmp_path / "run")
    assert "batch_norm" not in json.loads((tmp_path / "run/run.json").read_text())["notes"]
    task["training"]["rounds"] = 2
    expected = np.zeros(4)
    for batch in [*x.reshape(2, 16, 4)] * 2:
        expected = 0.99 * expected + 0.01 * batch.mean(0)
    mean = simulate(task, tmp_path / "run").model.layers[0].get_weights()[2]
    np.testing.assert_allclose(mean, expected, rtol=1e-4, atol=1e-7)
