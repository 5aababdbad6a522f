"""A sweep's metric against epsilon, and the deployment's epsilon in the tables."""

import json
import pathlib
import runpy
import shutil

import numpy as np
import pytest

from fedbeam.core.report import charts, tradeoff
from fedbeam.pipelines import report, sweep
from tests import tiny
from tests.core.report.folders import Page

COHORT, TARGET = "privacy.deployment.clients_per_round", "privacy.target_epsilon"


@pytest.fixture
def drawn(monkeypatch):
    """The lines of each chart, by its title."""
    found, draw = {}, charts.lines

    def lines(title, series, *arguments, **keys):
        found[title] = series
        return draw(title, series, *arguments, **keys)

    monkeypatch.setattr(charts, "lines", lines)
    return found


def test_a_line_for_each_cohort_against_the_deployments_epsilon(tmp_path, drawn):
    deployment = {"population": 10**6, "clients_per_round": 100}
    privacy = {"mechanism": "blt", "clip_norm": 1, "deployment": deployment}
    grid = {COHORT: [1000, 200], TARGET: [4, 1]}
    task = tiny.write_task(tmp_path, tiny.population([3] * 4), privacy=privacy)
    runs = sweep(task | {"sweep": {"grid": grid}}, tmp_path / "out").runs
    page = Page(pathlib.Path(report(tmp_path / "out")).read_text())

    lines = drawn["loss by deployment_epsilon"]
    assert [line.label for line in lines] == ["clients_per_round=200", "clients_per_round=1000"]
    for line, (loose, tight) in zip(lines, (runs[2:], runs[:2]), strict=True):
        np.testing.assert_allclose(line.x, [1, 4], rtol=0.02)
        assert line.y.tolist() == [tight.metrics["loss"], loose.metrics["loss"]]
    header = ["clients_per_round", "target_epsilon", "loss", "deployment_epsilon", "epsilon"]
    assert [*header, "trials", "failed"] in page.rows
    assert page.rows[1][0] == "its deployment_epsilon"

    metrics, own = runs[0].metrics, Page(pathlib.Path(report(runs[0])).read_text())
    assert ["deployment_epsilon", f"{metrics['deployment_epsilon']:.4g}"] in own.rows[:3]
    assert metrics["deployment_assumptions"] in own.text


def test_without_a_deployment_and_without_noise(drawn):
    keys = ["training.clients_per_round", "privacy.noise_multiplier"]
    names = [*keys, "epsilon_mean", "accuracy_mean"]
    values = [(10, 1, 3.0, 0.7), (10, 2, 1.0, 0.6), (10, 0, np.inf, 0.9), (5, 1, 2.0, 0.5)]
    rows = [dict(zip(names, each, strict=True)) for each in [*values, (5, 2, None, None)]]
    tradeoff.by_epsilon(rows, keys, "accuracy", lambda row, of: json.dumps([row[k] for k in of]))
    small, large, level = drawn["accuracy by epsilon"]
    assert (small.label, small.x.tolist(), small.y.tolist()) == ("[5]", [2], [0.5])
    assert (large.x[:2].tolist(), large.y[:2].tolist()) == ([1, 3], [0.6, 0.7])
    assert (level.label, level.x.tolist(), level.y.tolist()) == (
        "[10], no noise",
        [1, 3],
        [0.9] * 2,
    )
    assert level.dotted and level.color == large.color


def test_the_example_shows_what_a_larger_cohort_buys(tmp_path, drawn):
    example = pathlib.Path(__file__).parents[3] / "examples" / "fleet"
    runpy.run_path(str(example / "make_inputs.py"))["main"](tmp_path)
    task = shutil.copy(example / "tradeoff.yaml", tmp_path)
    grid = {COHORT: [50, 1000], TARGET: [0.03, 1]}
    sweep(task, tmp_path / "out", {"sweep.grid": grid, "sweep.repeats": 1})
    report(tmp_path / "out")
    small, large = drawn["eval_accuracy by deployment_epsilon"]
    assert small.y[0] < 0.6 and min(small.y[1], *large.y) > 0.8
