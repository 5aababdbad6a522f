"""What a new process does while its libraries load."""

import json
import pickle
import subprocess
import sys

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from fedbeam.core.results.run import Run
from fedbeam.pipelines import open_job, simulate
from tests import tiny

COMMAND = "from fedbeam.pipelines.cli import console; print(console(), *sys.modules)"


@pytest.fixture(scope="module")
def task(tmp_path_factory):
    folder = tmp_path_factory.mktemp("task")
    (folder / "task.yaml").write_text(json.dumps(tiny.write_task(folder, tiny.population([4, 6]))))
    return folder / "task.yaml"


def python(code, *arguments):
    """The words of the last line printed, and the log."""
    command = [sys.executable, "-c", f"import sys\n{code}", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    return done.stdout.splitlines()[-1].split(), done.stderr


def test_the_command_imports_no_extras(task, tmp_path):
    (status, *loaded), _ = python(COMMAND, "run", task, "-o", tmp_path / "command")
    assert status == "0"
    assert not {"pandas", "matplotlib", "scipy.signal", "google.cloud.bigquery"} & set(loaded)
    tiny.assert_same_run(Run(tmp_path / "command"), simulate(task, tmp_path / "python"))


@pytest.mark.parametrize("key", ["model.label", "data.partition.column"])
def test_a_wrong_column_is_found_without_tensorflow(task, tmp_path, key):
    arguments = "run", task, "--output", tmp_path / "out", "--set", f"{key}=z"
    (status, *loaded), log = python(COMMAND, *arguments)
    assert status == "2" and f"{key}: " in log and "no column 'z'" in log
    assert "tensorflow" not in loaded
    assert not (tmp_path / "out").exists()


def test_a_job_carries_no_vocabulary(task, tmp_path):
    (tmp_path / "words.txt").write_text("c000\nsome-rare-word\nc001")
    rule = {"columns": "user", "method": "one_hot", "vocabulary_file": str(tmp_path / "words.txt")}
    with open_job(
        task, tmp_path / "run", {"model.features": "user", "model.encode": [rule]}
    ) as job:
        assert b"some-rare-word" in (tmp_path / "run" / "encoder.json").read_bytes()
        assert b"some-rare-word" not in pickle.dumps(job)


def test_workers_find_the_module_that_preprocesses_a_test_set(task, tmp_path):
    (task.parent / "beside_the_task.py").write_text("def same(table):\n    return table\n")
    (task.parent / "test.parquet").write_bytes((task.parent / "train.parquet").read_bytes())
    changes = ["model.preprocess=beside_the_task:same", "evaluation.files=test.parquet"]
    flags = ["--direct_running_mode=multi_processing"]
    with open_job(task, tmp_path, changes, flags) as job:
        assert job.test_store


def test_the_command_needs_no_pandas_for_times_in_nanoseconds(tmp_path):
    times = pa.array([10**9 + 7], pa.timestamp("ns"))
    visits = pa.ListArray.from_arrays([0, 1], pa.StructArray.from_arrays([times], ["at"]))
    pq.write_table(pa.table({"user": ["a"], "t": times, "visits": visits}), tmp_path / "d.parquet")
    sql = "SELECT t, visits ->> '$[0].at' AS at, 1 AS n FROM examples"
    task = {
        "data": {"files": "d.parquet", "partition": {"column": "user"}},
        "analytics": {"client_sql": sql, "group_by": ["t", "at"], "sum": "n", "min_clients": 1},
    }
    (tmp_path / "task.yaml").write_text(json.dumps(task))
    code = f"{COMMAND}; import fedbeam.pipelines as p; p.report([sys.argv[-1]])"
    (status, *loaded), _ = python(code, "run", tmp_path / "task.yaml", "-o", tmp_path / "out")
    assert status == "0" and "pandas" not in loaded
    assert (tmp_path / "out" / "report.html").read_text().count("00:00:01.000000007") == 2


def test_keras_still_finds_a_callers_scikit_learn(tmp_path):
    (tmp_path / "sklearn").mkdir()
    (tmp_path / "sklearn" / "__init__.py").write_text("import scipy.sparse")
    code = """
sys.path.append(sys.argv[1])
from fedbeam.core.processes import owned
from fedbeam.core.programs import runtime
owned.take_over()
runtime.load_tensorflow(runtime.Options())
print("sklearn" in sys.modules)
"""
    assert python(code, tmp_path)[0] == ["True"]
