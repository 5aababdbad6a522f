"""The table and text examples train, from their files as they are."""

import pathlib
import runpy
import shutil

import keras
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from fedbeam.pipelines import report, simulate
from tests import ROOT
from tests.core.models.features.helpers import SPARSE
from tests.core.report.folders import Page

EXAMPLES = ROOT / "examples"


def inputs(name, folder):
    shutil.copytree(EXAMPLES / name, folder / name)
    runpy.run_path(str(folder / name / "make_inputs.py"), run_name="__main__")
    return folder / name


def test_the_table_trains_predicts_and_reports(tmp_path):
    folder = inputs("table", tmp_path)
    run = simulate(folder / "task.yaml", tmp_path / "run")
    assert run.record["thresholds"][0]["met"] and not run.metrics["failure_rate"]
    predict = runpy.run_path(str(folder / "predict.py"))["predict"]
    assert predict(f"{run.folder}/model.keras") == ["walk", "car"]
    page = Page(pathlib.Path(report(run)).read_text())
    assert ["eval_accuracy", f"{run.metrics['eval_accuracy']:.4g}"] in page.rows
    assert "Held-out clients, scored with the model of round 60." in page.text
    assert "bicycle" in page.text and "eval_accuracy" in run._repr_html_()


@pytest.mark.parametrize(("task", "least"), [("topics", 0.8), ("next_character", 0.3)])
def test_text_trains(tmp_path, task, least):
    run = simulate(
        inputs("text", tmp_path) / f"{task}.yaml", tmp_path / "run", ["training.rounds=15"]
    )
    assert run.metrics["eval_accuracy"] > least


class Doubled(keras.layers.Dense):
    def call(self, x):
        return 2 * super().call(x)


def test_each_bad_client_is_a_row_with_its_cause(tmp_path):
    rows = [("good", [1.0, 2], 0)] * 9 + [("null", None, 0), ("short", [1.0], 0)]
    rows += [("label", [1.0, 2], 0), ("label", [1.0, 2], 3)]
    table = pa.table(dict(zip(("user", "x", "y"), zip(*rows, strict=True), strict=True)))
    pq.write_table(table, tmp_path / "rows.parquet")
    task = {
        "data": {"files": str(tmp_path / "rows.parquet"), "partition": {"column": "user"}},
        "model": {"keras": keras.Sequential([Doubled(3, "softmax")]), "label": "y", "loss": SPARSE},
    }
    run = simulate(task, tmp_path / "run")
    assert {row["client_id"]: row["error_message"] for row in run.clients.to_pylist()} == {
        "good": None,
        "label": "example 2: column 'y' holds 3, outside the model's range of 0 to 2",
        "null": "example 1: column 'x' has a missing value; `fill` would replace it",
        "short": "example 1: column 'x' has 1 values, not 2; `length` would pad or cut it",
    }
    assert run.rounds["tensorflow_error"].to_pylist() == [3]
    assert isinstance(run.model.layers[0], Doubled)
