"""What earlier releases wrote must open whole, and resume. Never write these folders again.

Each holds `tiny.write_task` of CLIENTS with SECTIONS, and in run/ its first two rounds.
"""

import pathlib
import shutil

import numpy as np
import pytest

from fedbeam.core.results.run import Run
from fedbeam.pipelines import report, simulate
from tests import tiny

CLIENTS = tiny.population([5, 9, 1, 4])
SECTIONS = {
    "training": {
        "algorithm": "scaffold",
        "clients_per_round": 2,
        "server_optimizer": {"name": "adam"},
    },
    "evaluation": {"every": 1, "held_out_clients": 0.25},
}


@pytest.fixture(params=["0.1.0"])
def folder(request, tmp_path):
    return shutil.copytree(pathlib.Path(__file__).with_name(request.param), tmp_path / "old")


def test_its_store_and_tables_open_whole(folder):
    run = Run(folder / "run")
    store = run.store()
    assert store.ids.to_pylist() == list(CLIENTS)
    rows = store.read(np.arange(len(CLIENTS)), ["x", "y"]).table
    for column, parts in zip("xy", zip(*CLIENTS.values(), strict=True), strict=True):
        assert rows[column].to_pylist() == np.concatenate(parts).tolist()
    assert [table.num_rows for table in (run.rounds, run.clients, run.evaluation)] == [2, 4, 2]
    saved = np.concatenate([weight.ravel() for weight in run.model.get_weights()])
    assert saved.tolist() == tiny.weights(run).tolist()
    assert "eval_loss" in pathlib.Path(report(folder / "run")).read_text()


def test_it_resumes_to_what_an_unbroken_run_gives(folder, tmp_path):
    task = tiny.write_task(tmp_path, CLIENTS, **SECTIONS)
    given = {"data.files": str(folder / "train.parquet"), "training.rounds": 4}
    given["model.keras"] = str(folder / "linear.keras")
    seconds = Run(folder / "run").rounds["seconds"].to_pylist()
    resumed, unbroken = (simulate(task, out, given) for out in (folder / "run", tmp_path / "new"))
    assert resumed.rounds["seconds"].to_pylist()[:2] == seconds
    assert resumed.clients["client_id"] == unbroken.clients["client_id"]
    np.testing.assert_allclose(tiny.weights(resumed), tiny.weights(unbroken), rtol=1e-5)
