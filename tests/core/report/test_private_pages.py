"""A page with a private run quotes no cell, names no client and keeps the seed to itself."""

import html
import json
import pathlib

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from fedbeam.core.report import notebook
from fedbeam.pipelines import report, simulate
from tests import tiny
from tests.core.report.folders import HOSTILE, Page, make_run, write

SEED = 2**127 + 12345
CELL = "someone@example.org"
PRIVATE = {"assumptions": "It is private."}


def source_of(*folders):
    return html.unescape(pathlib.Path(report(folders)).read_text())


def test_a_bad_cell_is_counted_by_its_column(tmp_path):
    privacy = {"clip_norm": 1, "noise_multiplier": 1}
    task = tiny.write_task(
        tmp_path,
        tiny.population([1]),
        privacy=privacy,
        model={"encode": [{"columns": "y", "method": "number"}]},
    ) | {"seed": SEED}
    labels = [CELL, "987654", *["1"] * 38]
    rows = {"user": [f"person{i}" for i in range(40)], "x": [[1.0, 0, 0]] * 40, "y": labels}
    pq.write_table(pa.table(rows), tmp_path / "train.parquet")
    run = simulate(task, tmp_path / "run", {"training.rounds": 1})
    assert CELL in run.clients["error_message"].drop_null()[0].as_py()

    source = pathlib.Path(report(run, tensorboard=tmp_path / "logs")).read_text()
    cause = ["column 'y' has a value that cannot be used", "1", "100%", "tensorflow error"]
    assert cause in Page(source).rows
    assert ["39", "0.25", "0.25", "0.25"] in Page(source).rows  # Without the loss of 987654 ** 2.
    (events,) = (tmp_path / "logs").glob("*/*")
    for shown in source, run._repr_html_(), events.read_text("latin-1"):
        assert [secret for secret in (CELL, "person", str(SEED)) if secret in shown] == []


def test_a_private_query_quotes_no_error_of_its_sql(tmp_path):
    rows = {"user": [f"person{i}" for i in range(30)], "path": [CELL, *["$.a"] * 29]}
    pq.write_table(pa.table(rows), tmp_path / "rows.parquet")
    analytics = {
        "client_sql": """SELECT json_extract('{"a": 1}', path) AS n FROM examples""",
        "sum": "n",
        "privacy": {"epsilon": 1, "bounds": {"n": {"linf": 1}}},
    }
    data = {"files": str(tmp_path / "rows.parquet"), "partition": {"column": "user"}}
    run = simulate({"data": data, "analytics": analytics}, tmp_path / "run")
    assert CELL in run.clients["error_message"].drop_null()[0].as_py()
    source = source_of(run)
    assert ["not shown", "1", "100%", "example iterator error"] in Page(source).rows
    assert [each for each in (CELL, "person", str(run.record["seed"])) if each in source] == []


@pytest.mark.parametrize("kind", ["model", "plan", "analytics"])
def test_the_messages_labels_and_file_names_of_a_failed_run_are_left_out(tmp_path, kind):
    data = {"files": ["alice.csv", "bob.csv"], "partition": {"by_file": True}}
    keys = {"model": {"keras": "m"}, "plan": {"file": "p"}, "analytics": {"client_sql": "s"}}
    task = {"seed": SEED, "data": data, kind: keys[kind]}
    failed = {"status": "failed", "message": f"it holds {CELL}", "seed": SEED, "task": task}
    secrets = [CELL, HOSTILE, "alice", "no <b>label", str(SEED)]
    plain = source_of(make_run(tmp_path / "plain", 2, **failed))
    assert all(secret in plain for secret in secrets)
    private = make_run(tmp_path / "private", 2, **failed, privacy=PRIVATE)
    for source in (
        source_of(private),
        source_of(tmp_path / "plain", private),
        notebook.html(private),
    ):
        assert [secret for secret in secrets if secret in source] == []
        assert "is in run.json" in source


def test_labels_are_not_drawn(tmp_path):
    assert ">cat<" in source_of(make_run(tmp_path / "plain", 1))
    assert ">cat<" not in source_of(make_run(tmp_path / "private", 1, privacy=PRIVATE))


def test_a_sweep_quotes_no_failure(tmp_path):
    trials = [{"name": "a", "setting": {"training.epochs": 1}}]
    (tmp_path / "sweep.json").write_text(json.dumps({"trials": trials}))
    make_run(tmp_path / "trials" / "a", 1, privacy=PRIVATE)
    table = {"setting": ["a"], "training.epochs": [1], "trials": [2], "failed": [1]}
    write(tmp_path, "comparison", table | {"failure": [CELL], "loss_mean": np.ones(1)})
    for source in source_of(tmp_path), notebook.html(tmp_path):
        assert CELL not in source and "is in run.json" in source
