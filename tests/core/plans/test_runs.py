"""Whole runs of plans that are built here."""

import subprocess
import sys

import numpy as np
import pytest

from examples.plan import tiny_plan
from fedbeam import pipelines
from fedbeam.core.errors import RunError
from fedbeam.core.plans.describe import describe_plan
from fedbeam.core.results.run import Run
from fedbeam.core.stores.writing import write_store
from fedbeam.protos.plan_pb2 import Dataset
from tests.core.plans import private_plans
from tests.core.plans.building import CLIENTS, PLAIN, WHOLE, make_plan, server_v2, with_tflite


def test_the_example_learns_its_weights(tmp_path):
    np.testing.assert_allclose(tiny_plan.main(tmp_path), [2, -1], atol=1e-2)
    run = Run(tmp_path / "run")
    assert run.record["notes"]["plan"]["path"] == "lowered"
    assert run.rounds["example_count"].to_pylist() == [50] * 20
    assert run.rounds["train/loss"][-1].as_py() < 1e-3


def data(bench, clients):
    dataset = Dataset(client_data=[{"client_id": c, "example": e} for c, e in clients.items()])
    return {"files": bench.file(dataset), "format": "dataset"}


@pytest.mark.parametrize("server", [tiny_plan.server, server_v2])
def test_clients_that_all_have_no_examples_leave_the_model_as_it_was(bench, server):
    source = bench.source(make_plan(server=server()), overrides={"weights": 3})
    write_store(bench.folder / "store", {"a": [], "b": []})
    task = {"data": {"store": bench.folder / "store"}, "plan": source, "options": PLAIN}
    run = pipelines.simulate(task | {"evaluation": {"plan": source}}, bench.folder / "out")
    assert run.state()["server/weights"].tolist() == [3, 3]
    (row,) = run.rounds.select(["succeeded", "loss", "eval_loss"]).to_pylist()
    assert row == {"succeeded": 2, "loss": None, "eval_loss": None}


def test_a_plan_that_diverges_names_the_round_and_the_entry(bench):
    source = bench.source(make_plan(), overrides={"learning_rate": 1e30})
    task = {"data": data(bench, CLIENTS), "plan": source, "training": {"rounds": 9}}
    with pytest.raises(RunError, match="round 2: server/weights is no longer finite"):
        pipelines.simulate(task | {"options": WHOLE}, bench.folder / "out")


def test_a_private_plan_gives_one_answer_in_both_placements_and_after_a_resume(bench):
    task = {
        "seed": 3,
        "data": data(bench, CLIENTS),
        "plan": bench.source(private_plans.private_plan(), private_plans.STATE),
        "training": {"rounds": 2, "clients_per_round": 2, "sampling": "poisson"},
        "privacy": {"delta": 1e-3},
        "options": PLAIN,
    }
    straight = pipelines.simulate(task, bench.folder / "straight", ["execution.placement=fan_out"])
    pipelines.simulate(task, bench.folder / "resumed", ["training.rounds=1"])
    resumed = pipelines.simulate(task, bench.folder / "resumed")
    saved = [(bench.folder / name / "server.ckp").read_bytes() for name in ("straight", "resumed")]
    assert saved[0] == saved[1]
    assert 0 < straight.rounds["epsilon"][0].as_py() < resumed.rounds["epsilon"][1].as_py() < 5


@pytest.mark.parametrize("convert", [lambda plan: plan, with_tflite], ids=["graphdef", "tflite"])
def test_a_plan_is_described_without_tensorflow(bench, convert):
    path = bench.file(convert(make_plan()))
    described = describe_plan(path)
    assert described["features"] == {"x": "float32[2]", "y": "float32[]"}
    assert described["download"] == {"weights": "float32[2]"}
    assert (described["batch_size"], described["upload_bytes"]) == (3, 16)
    assert described["metrics"] == ["train/loss"]
    assert described["ops"]["ExternalDataset"] == 1
    code = (
        "import sys; from fedbeam.core.plans.describe import describe_plan;"
        "describe_plan(sys.argv[1]); sys.exit('tensorflow' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code, path], check=True)
