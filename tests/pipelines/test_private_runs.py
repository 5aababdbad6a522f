"""Where a private run's noise comes from, and that a resume keeps it."""

import shutil

import numpy as np
import pytest

from fedbeam import simulate
from tests import tiny

CLIENTS = tiny.population([5, 9, 1, 4, 3, 6])
LOUD = {"clip_norm": 1e-3, "noise_multiplier": 1e4}
"""The model's movement is then all noise."""


@pytest.fixture
def task(tmp_path):
    return tiny.write_task(tmp_path, CLIENTS, privacy=LOUD)


def draws(run):
    return (tiny.weights(run) - np.append(tiny.WEIGHTS, 0)) / run.metrics["noise_stddev"]


def test_the_noise_follows_the_seed_the_task_and_the_content_of_the_data(task, tmp_path):
    first = simulate(task, tmp_path / "first")
    moved = shutil.copy(task["data"]["files"], tmp_path / "renamed.parquet")
    tiny.assert_same_run(first, simulate(task, tmp_path / "moved", {"data.files": str(moved)}))
    tiny.write_table(moved, dict(list(CLIENTS.items())[1:]))
    changes = {"data.files": str(moved)}, {"privacy.noise_multiplier": 2e4}, {"seed": 1}
    for index, change in enumerate(changes):
        other = simulate(task, tmp_path / str(index), change)
        assert np.abs(draws(first) - draws(other)).max() > 0.3, change


def test_an_extended_blt_run_keeps_its_fit_and_its_buffers(task, tmp_path):
    changes = {"privacy.mechanism": "blt", "fleet.max_participations": 1, "training.rounds": 6}
    changes |= {"training.clients_per_round": 1, "execution.checkpoint_every": 2}
    whole = simulate(task, tmp_path / "whole", changes)
    assert whole.state()["aggregator/noise_buffers"].shape == (3, 5)

    broken = shutil.copytree(tmp_path / "whole", tmp_path / "broken")
    (broken / "tensors/round-00000006.parquet").unlink()
    tiny.assert_same_run(whole, simulate(task, broken, changes))
    longer = simulate(task, broken, changes | {"training.rounds": 9})
    assert longer.record["privacy_choices"] == whole.record["privacy_choices"]
    assert longer.metrics["epsilon"] > whole.metrics["epsilon"]


def test_a_simulation_has_its_deployments_noise_on_the_mean(task, tmp_path):
    real = {"population": 10_000, "clients_per_round": 100}
    privacy = {"clip_norm": 0.5, "target_epsilon": 2, "deployment": real, "adaptive_clip": {}}
    judged = [{"metric": "deployment_epsilon", "max": 2}]
    run = simulate(task | {"privacy": privacy, "thresholds": judged}, tmp_path / "run")
    deployed = run.record["privacy"]["deployment"]["noise_multiplier"]
    first_stddev = run.rounds["noise_stddev"][0].as_py()
    assert first_stddev == pytest.approx(deployed * 0.5 / 100, rel=0.01)
    assert 1.99 < run.metrics["deployment_epsilon"] <= 2 < run.metrics["epsilon"]
    assert run.record["thresholds"][0]["met"]
