"""Whole runs, through `simulate`."""

import importlib.util
import json
import shutil

import dp_accounting as dp
import keras
import numpy as np
import pyarrow as pa
import pytest

from fedbeam.core.errors import InputError
from fedbeam.core.stores.writing import write_store
from fedbeam.pipelines import simulate
from tests import ROOT

EXAMPLES = ROOT / "examples" / "fleet"
FLEET = {
    "examples_per_second": {"median": 0.01, "sigma": 0.5},
    "availability": {"hours": 16},
    "dropout": 0.35,
    "deadline_seconds": 1500,
    "report_goal": 4,
    "min_reports": 4,
    "min_separation": 1,
    "retry": {"after_failure_seconds": 600},
}


@pytest.fixture(scope="module")
def task(tmp_path_factory):
    """Client n has n + 1 examples, all labelled n. One step of the model's bias reaches that."""
    folder = tmp_path_factory.mktemp("inputs")
    clients = {
        str(n): pa.table({"x": [0.0] * (n + 1), "y": [float(n)] * (n + 1)}) for n in range(20)
    }
    write_store(folder / "store", clients)
    layer = keras.layers.Dense(1, kernel_initializer="zeros")
    keras.Sequential([keras.Input((1,)), layer]).save(folder / "model.keras")
    return {
        "seed": 1,
        "data": {"store": folder / "store"},
        "model": {"keras": folder / "model.keras", "features": "x", "label": "y", "loss": "mse"},
        "training": {"client_optimizer": {"name": "sgd", "learning_rate": 0.5}},
    }


def weights(run):
    return np.concatenate([w.ravel() for w in run.model.get_weights()])


def test_only_reports_in_time_reach_the_model_and_an_abandoned_round_leaves_it(task, tmp_path):
    (tmp_path / "cohorts.json").write_text(json.dumps([["0", "1", "2", "9"], ["3", "8"]]))
    fleet = {"examples_per_second": {"median": 1}, "deadline_seconds": 5}
    changes = {
        "training.rounds": 2,
        "training.cohorts": tmp_path / "cohorts.json",
        "fleet": fleet | {"min_examples": 2, "min_reports": 2},
    }
    run = simulate(task, tmp_path / "run", changes)
    assert weights(run) == pytest.approx([0, (2 * 1 + 3 * 2) / 5])
    rounds = run.rounds.to_pydict()
    assert rounds["simulated_seconds"] == [5, 10]
    assert rounds["abandoned"] == [0, 1]
    assert (rounds["not_eligible"], rounds["interrupted"]) == ([1, 0], [1, 1])
    assert (rounds["download_bytes"], rounds["upload_bytes"]) == ([24, 16], [16, 8])
    assert run.clients["retry_token"].to_pylist() == [
        *("1:ineligible", "1:reported", "1:reported", "1:late"),
        *("2:abandoned", "2:late"),
    ]


def test_empty_poisson_rounds_cost_budget_until_it_is_spent(task, tmp_path):
    event = dp.PoissonSampledDpEvent(1 / 20, dp.GaussianDpEvent(1.0))
    accountant = dp.pld.PLDAccountant(value_discretization_interval=1e-3)
    expected = [accountant.compose(event).get_epsilon(1e-5) for _ in range(8)]
    changes = {
        "training.rounds": 50,
        "training.clients_per_round": 1,
        "training.sampling": "poisson",
        "privacy": {"clip_norm": 1, "noise_multiplier": 1, "max_epsilon": expected[-1] * 1.005},
    }
    rounds = simulate(task, tmp_path, changes).rounds.to_pydict()
    assert 0 in rounds["selected"]
    assert rounds["epsilon"] == pytest.approx(expected, rel=3e-3)
    assert set(rounds["delta"]) == {1e-5}
    assert all("Poisson sampling of 1 in 20" in text for text in rounds["privacy_assumptions"])


def test_a_private_fleet_gives_one_answer_when_resumed_and_fanned_out(task, tmp_path):
    changes = {
        "training.clients_per_round": 6,
        "privacy": {"clip_norm": 1, "noise_multiplier": 2, "mechanism": "tree"},
        "fleet": FLEET,
    }
    whole = simulate(task, tmp_path / "whole", changes | {"training.rounds": 8})
    simulate(task, tmp_path / "parts", changes | {"training.rounds": 5})
    rest = {"training.rounds": 8, "execution.placement": "fan_out"}
    parts = simulate(task, tmp_path / "parts", changes | rest)
    assert set(whole.rounds["abandoned"].to_pylist()) == {0, 1}
    assert parts.rounds.drop_columns("seconds") == whole.rounds.drop_columns("seconds")
    assert parts.clients == whole.clients
    assert (weights(parts) == weights(whole)).all()


def test_a_run_that_spent_its_target_epsilon_cannot_be_extended(task, tmp_path):
    changes = {"privacy": {"clip_norm": 1, "target_epsilon": 3}}
    run = simulate(task, tmp_path, changes | {"training.rounds": 2})
    assert 2.99 < run.rounds["epsilon"][-1].as_py() <= 3
    with pytest.raises(InputError, match="rounds"):
        simulate(task, tmp_path, changes | {"training.rounds": 4})


def test_a_sampler_can_be_a_python_function(task, tmp_path):
    changes = {"training.rounds": 2, "training.sampler": lambda found: [found.round * 3]}
    run = simulate(task, tmp_path, changes)
    assert run.clients["client_id"].to_pylist() == ["3", "6"]
    assert weights(run) == pytest.approx([0, 6])


@pytest.fixture(scope="module")
def examples(tmp_path_factory):
    folder = shutil.copytree(EXAMPLES, tmp_path_factory.mktemp("examples") / "fleet")
    spec = importlib.util.spec_from_file_location("make_inputs", folder / "make_inputs.py")
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    module.main(folder)
    return folder


@pytest.mark.parametrize("name", ["private", "own_sampler"])
def test_the_examples_learn(examples, tmp_path, name):
    run = simulate(examples / f"{name}.yaml", tmp_path, {"data.store": examples / "store"})
    rounds = run.rounds.to_pydict()
    assert rounds["eval_accuracy"][-1] > 0.8
    assert min(rounds["interrupted"]) > 0
