"""The stages, the server optimizers and per-client state in whole runs of a linear model."""

import json
import math

import keras
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from fedbeam.core.errors import InputError, RunError
from fedbeam.core.stages.stage import Stage
from fedbeam.pipelines import simulate

RATE = 0.1
USERS = np.repeat(np.arange(10), np.arange(2, 12))
X = np.random.default_rng(0).standard_normal((len(USERS), 3)).astype(np.float32)
Y = X.sum(1) + (USERS - 4.5) / 3


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    folder = tmp_path_factory.mktemp("linear")
    pq.write_table(pa.table({"user": USERS, "x": X.tolist(), "y": Y}), folder / "data.parquet")
    dense = keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")
    keras.Sequential([keras.Input([3]), dense]).save(folder / "model.keras")
    return folder


@pytest.fixture
def run(home, tmp_path):
    def run(training=None, name="run", model=None, data=None, **sections):
        store = {"files": home / "data.parquet", "store": home / "store"}
        columns = {"features": "x", "label": "y"}
        task = {
            "seed": 0,
            "data": {**(data or store), "partition": {"column": "user"}},
            "model": {"keras": home / "model.keras", "loss": "mse", **columns, **(model or {})},
            "training": {"rounds": 3, "client_optimizer": {"learning_rate": RATE}},
            **sections,
        }
        task["training"] |= training or {}
        return simulate(task, tmp_path / name)

    return run


def weights(run, round=None):
    return next(v for k, v in run.state(round).items() if k.startswith("model/")).ravel()


def column(run, name):
    return run.rounds[name].to_pylist()


def gradient(w, user):
    x, y = X[user == USERS], Y[user == USERS]
    return 2 * x.T @ (x @ w - y) / len(y)


def by_hand(combine):
    """Three rounds in which every client takes one step."""
    w = np.zeros(3)
    for _ in range(3):
        w = w + combine(np.array([-RATE * gradient(w, user) for user in range(10)]))
    return w


def weighted(updates):
    return np.average(updates, 0, np.bincount(USERS))


def clipped(updates, bound):
    return updates * np.minimum(1, bound / np.linalg.norm(updates, axis=1, keepdims=True))


def second_largest(updates, weights):
    return np.sort(updates, 0)[-2] * weights.sum() / len(USERS)


class Doubling(Stage):
    def client(self, update, sender, state):
        return 2 * update, {"held": sender.examples}


@pytest.mark.parametrize(
    ("aggregation", "combine"),
    [
        ({"clip_norm": 0.3}, lambda u: weighted(clipped(u, 0.3))),
        ({"zero_norm": 0.4}, lambda u: weighted(u * (np.linalg.norm(u, axis=1) <= 0.4)[:, None])),
        ({"method": "median"}, lambda u: np.median(u, 0)),
        ({"top_k_share": 0.3}, lambda u: weighted(u * (abs(u) == abs(u).max(1, keepdims=True)))),
        ({"secure_sum": {"range": 0.3, "bits": 3}}, lambda u: weighted(u.clip(-0.3, 0.3).round(1))),
        ({"aggregator": second_largest, "stages": Doubling}, lambda u: 2 * np.sort(u, 0)[-2]),
        ({"attack": {"share": 1, "scale": -1}}, lambda u: -weighted(u)),
    ],
    ids=["clip", "zero", "median", "top_k", "secure_sum", "own", "attack"],
)
def test_three_rounds_match_numpy(run, aggregation, combine):
    assert_allclose(weights(run(aggregation=aggregation)), by_hand(combine), atol=1e-5)


def test_quantised_uploads_are_near_and_their_bytes_counted(run):
    result = run(aggregation={"quantize_bits": 8})
    assert 1e-5 < abs(weights(result) - by_hand(weighted)).max() < 5e-3
    assert column(result, "upload_bytes") == [10 * (3 + 4)] * 3


def test_only_attackers_flip_their_labels(run):
    result = run({"rounds": 1}, aggregation={"attack": {"share": 0.3, "flip_labels": True}})
    bad = [int(row["client_id"]) for row in result.clients.to_pylist() if row["attacking"]]
    assert len(bad) == 3 and column(result, "attacking") == [3]
    labels = np.where(np.isin(USERS, bad), 1 - Y, Y)
    assert_allclose(weights(result), RATE * 2 * X.T @ labels / len(Y), atol=1e-6)


@pytest.mark.parametrize("adaptive", [None, {}])
def test_a_client_rate_of_zero_can_be_clipped(run, adaptive):
    training = {"client_optimizer": {"learning_rate": 0}}
    result = run(training, aggregation={"clip_norm": 1, "adaptive_clip": adaptive})
    assert_array_equal(weights(result), 0)
    assert column(result, "clipped") == [0, 0, 0]
    factor = 1 if adaptive is None else math.exp(-0.1)
    assert_allclose(column(result, "clip_norm"), [1, factor, factor**2])


def test_too_little_noise_on_the_count_is_refused(run):
    with pytest.raises(InputError, match="count_stddev"):
        run(
            privacy={
                "clip_norm": 1,
                "noise_multiplier": 1.1,
                "adaptive_clip": {"count_stddev": 0.1},
            }
        )


@pytest.mark.parametrize("aggregation", [None, {"secure_sum": {"range": 1, "bits": 24}}])
def test_nan_and_infinite_clients_are_left_out_of_a_private_update(run, tmp_path, aggregation):
    x = X.copy()
    x[0, 0], x[2, 0] = np.nan, np.inf
    pq.write_table(pa.table({"user": USERS, "x": x.tolist(), "y": Y}), tmp_path / "bad.parquet")
    privacy = {"clip_norm": 0.3, "noise_multiplier": 1e-6}
    result = run(data={"files": tmp_path / "bad.parquet"}, privacy=privacy, aggregation=aggregation)
    assert column(result, "failed") == [2, 2, 2]
    assert_allclose(weights(result), by_hand(lambda u: clipped(u[2:], 0.3).sum(0) / 10), atol=1e-5)


def test_empty_poisson_rounds_get_noise_and_cost_budget(run):
    result = run(
        {"rounds": 20, "clients_per_round": 2, "sampling": "poisson"},
        privacy={"clip_norm": 1, "noise_multiplier": 1},
        execution={"checkpoint_every": 1},
    )
    empty = column(result, "succeeded").index(0, 1) + 1
    assert (weights(result, empty) != weights(result, empty - 1)).all()
    assert column(result, "noise_stddev") == [0.5] * 20
    assert (np.diff(column(result, "epsilon")) > 0).all()


def test_noise_reaches_batch_norm_statistics_but_not_seed_state(run):
    layers = [keras.layers.BatchNormalization(), keras.layers.Dropout(0.5), keras.layers.Dense(1)]
    model = keras.Sequential([keras.Input([3]), *layers])
    privacy = {"clip_norm": 1e-6, "noise_multiplier": 1e5}
    result = run({"rounds": 1}, model={"keras": model}, privacy=privacy)
    moves = [a - b for a, b in zip(result.model.get_weights(), model.get_weights(), strict=True)]
    scale, offset, mean, variance, kernel, bias = (abs(move).max() for move in moves)
    assert all(1e-5 < move < 0.05 for move in (scale, offset, kernel, bias))
    assert 0 < mean < 1e-3 and variance < 1e-3  # The server averages out so much noise.


def test_a_huge_server_rate_stops_at_a_named_round(run):
    layers = [keras.layers.Dense(4), keras.layers.BatchNormalization(), keras.layers.Dense(1)]
    model = keras.Sequential([keras.Input([3]), *layers])
    with pytest.raises(RunError, match=r"round \d"):
        run(
            {"rounds": 9, "server_optimizer": {"name": "adam", "learning_rate": 1e30}},
            model={"keras": model},
        )


def test_ten_rounds_equal_five_and_five(run):
    adaptive = {"count_stddev": 1}
    privacy = {
        "clip_norm": 1,
        "noise_multiplier": 1,
        "mechanism": "tree",
        "adaptive_clip": adaptive,
    }
    training = {"clients_per_round": 4, "server_optimizer": {"name": "adam", "learning_rate": 0.1}}
    whole = run(training | {"rounds": 10}, "whole", privacy=privacy)
    run(training | {"rounds": 5}, privacy=privacy)
    parts = run(training | {"rounds": 10}, privacy=privacy, execution={"placement": "fan_out"})
    np.testing.assert_equal(parts.state(), whole.state())
    assert column(parts, "clip_norm") == column(whole, "clip_norm")
    assert len(set(column(whole, "clip_norm"))) == 10


@pytest.mark.parametrize("placement", ["in_worker", "fan_out"])
def test_scaffold_remembers_a_client_that_returns_after_a_resume(run, tmp_path, placement):
    # Client 7 trains in round 1, is in round 3, which is abandoned, and trains again in round 7.
    cohorts = [[7, 1], [1, 2], [7], [2, 3], [1, 3], [2, 4], [7, 4]]
    (tmp_path / "cohorts.json").write_text(json.dumps([list(map(str, c)) for c in cohorts]))
    training = {"algorithm": "scaffold", "epochs": 2, "cohorts": tmp_path / "cohorts.json"}
    training["weighting"] = "uniform"
    sections = {"fleet": {"min_reports": 2}, "execution": {"placement": placement}}
    run(training | {"rounds": 4}, **sections)
    result = run(training | {"rounds": 7}, **sections)

    w, controls = np.zeros(3), np.zeros((10, 3))
    for cohort in [cohort for cohort in cohorts if len(cohort) == 2]:
        server, ends = controls.mean(0), []
        for user in cohort:
            y = w
            for _ in range(2):
                y = y - RATE * (gradient(y, user) - controls[user] + server)
            controls[user] += (w - y) / (2 * RATE) - server
            ends.append(y)
        w = np.mean(ends, 0)
    assert_allclose(weights(result), w, atol=1e-5)
    kept = {path.name.split("-")[0] for path in (tmp_path / "run/state").rglob("*.bin")}
    assert kept == {"5", "7"}  # Round 6's one current row was repacked.
