"""Early stopping delivers the best round's model, and reports that model's metrics."""

import keras
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import fedbeam

# From 0, each round takes the one weight a fifth of the way to 2. The test set wants it at 1.
WEIGHTS = 2 * (1 - 0.8 ** np.arange(1, 20))
BEST = 3


@pytest.fixture(scope="module")
def task(tmp_path_factory):
    folder = tmp_path_factory.mktemp("task")
    for name, y in ("train", 2.0), ("test", 1.0):
        pq.write_table(pa.table({"user": ["a"], "x": [1.0], "y": [y]}), folder / f"{name}.parquet")
    dense = keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")
    keras.Sequential([keras.Input((1,)), dense]).save(folder / "model.keras")
    return {
        "seed": 0,
        "data": {"files": folder / "train.parquet", "partition": {"column": "user"}},
        "model": {"keras": folder / "model.keras", "features": "x", "label": "y", "loss": "mse"},
        "training": {
            "rounds": 15,
            "client_optimizer": {"learning_rate": 0.1},
            "early_stopping": {"patience": 3},
        },
        "evaluation": {"every": 1, "files": folder / "test.parquet"},
        "thresholds": [{"metric": "eval_loss", "max": 0.01}],
        "options": {"optimization_options": {"apply_default_optimizations": False}},
    }


def assert_delivers(run, round):
    weight = WEIGHTS[round - 1]
    assert run.record["model_round"] == round
    assert run.model.get_weights()[0].item() == pytest.approx(weight, abs=1e-5)
    assert run.metrics["eval_loss"] == pytest.approx((weight - 1) ** 2, abs=1e-5)
    assert run.metrics["round"] == run.rounds.num_rows


@pytest.mark.parametrize(
    "change",
    [
        {},
        {"execution.checkpoint_seconds": 1e-9},
        {"execution.placement": "fan_out", "execution.rounds_per_job": 4},
    ],
)
def test_the_best_model_is_kept_however_the_run_commits(task, tmp_path, change):
    run = fedbeam.simulate(task, tmp_path, change)
    assert_delivers(run, BEST)
    assert run.record["checkpoints"] == [BEST, BEST + 3]
    assert sorted(path.name for path in tmp_path.glob("tensors/*")) == [
        "round-00000003.parquet",
        "round-00000006.parquet",
    ]
    assert run.record["thresholds"][0]["met"] and "round 3, the best" in run.record["message"]


def test_an_extended_run_an_export_and_the_report_know_the_best_round(task, tmp_path):
    assert_delivers(fedbeam.simulate(task, tmp_path, {"training.rounds": 4}), BEST)
    run = fedbeam.simulate(task, tmp_path)
    assert_delivers(run, BEST)
    assert fedbeam.export(run, tmp_path / "device")["round"].to_pylist() == [BEST]
    with open(fedbeam.report(run)) as page:
        assert "0.000576" in page.read()  # (0.976 - 1) squared.


def test_a_gain_below_min_delta_stops_the_run_and_is_still_delivered(task, tmp_path):
    run = fedbeam.simulate(task, tmp_path, {"training.early_stopping.min_delta": 100})
    assert run.rounds.num_rows == 4
    assert_delivers(run, BEST)


def test_the_extra_evaluation_after_the_last_round_can_win(task, tmp_path):
    assert_delivers(
        fedbeam.simulate(task, tmp_path, {"training.rounds": 3, "evaluation.every": 2}), 3
    )
