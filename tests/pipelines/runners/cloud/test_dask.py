import json
import pathlib
import shutil
import subprocess
import sys

import pytest

from fedbeam.core.results.run import Run
from fedbeam.pipelines import simulate
from tests import tiny

ISOLATED = ["unshare", "--net", "--map-root-user"]


def test_both_workers_of_a_dask_cluster_run_blocks_and_give_the_local_bits(tmp_path):
    if not shutil.which("unshare") or subprocess.run([*ISOLATED, "true"]).returncode:
        pytest.skip("needs a network namespace, to keep Dask on loopback")
    task = tiny.write_task(
        tmp_path,
        tiny.population([3] * 1500),
        training={"rounds": 2, "epochs": 100},  # Work enough for many blocks.
        evaluation={"every": 2, "held_out_clients": 0.1},
        execution={"placement": "fan_out"},
    )
    (path := tmp_path / "task.yaml").write_text(json.dumps(task))
    script = pathlib.Path(__file__).with_name("dask_cluster.py")
    command = [*ISOLATED, sys.executable, script, "run", path, "--output", tmp_path / "dask"]
    blocks = json.loads(subprocess.check_output(command, timeout=300).splitlines()[-1])
    assert len(blocks) == 2 and min(blocks) > 0 and sum(blocks) >= 16
    tiny.assert_same_run(Run(tmp_path / "dask"), simulate(task, tmp_path / "local"))
