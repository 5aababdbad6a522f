"""Seeds of 128 bits: drawn, recorded, and given back."""

import json

import pytest

from fedbeam import pipelines
from fedbeam.core.contracts.seeds import listed_seeds, set_seed, whole_seed
from fedbeam.core.errors import InputError
from fedbeam.core.task import identity, sweeps, yaml_proto
from fedbeam.core.task.reading import load_task
from fedbeam.protos.task_pb2 import Task
from tests import tiny

LONG = 2**127 + 2**64 + 7


@pytest.mark.parametrize("seed", [0, 7, 2**64 - 1, 2**64, LONG, 2**128 - 1])
def test_every_source_gives_the_whole_seed(seed, tmp_path):
    (tmp_path / "task.yaml").write_text(f"seed: {seed}")
    made = Task(seed_high=3)
    set_seed(made, seed)
    for task in (
        load_task(tmp_path / "task.yaml"),
        load_task({"seed": seed}),
        load_task({"seed": LONG}, [f"seed={seed}"]),
        load_task(made),
    ):
        assert task == made
        assert (whole_seed(task), task.seed) == (seed, seed % 2**64)
        assert yaml_proto.to_mapping(task) == identity.task_identity(task) == {"seed": seed}


@pytest.mark.parametrize(
    ("task", "message"),
    [
        ({"seed": 2**128}, "seed must lie between 0 and"),
        ({"seed": float(LONG)}, "seed has been rounded"),
        ({"seed": [1]}, "seed must be a finite number"),
        ({"seed_high": 1}, "unknown key 'seed_high'"),
    ],
)
def test_a_bad_seed_is_refused(task, message):
    with pytest.raises(InputError, match=message):
        load_task(task)


def test_a_sweep_takes_long_seeds_and_keeps_them_out_of_folder_names():
    sweep = load_task({"sweep": {"seeds": [3, LONG]}}).sweep
    assert listed_seeds(sweep) == yaml_proto.to_mapping(sweep)["seeds"] == [3, LONG]
    short, long = sweeps.expand(sweep, 0)
    assert short.name.endswith("-seed-3")
    assert long.seed == LONG and len(long.name) == 30


def test_a_sweep_draws_a_long_seed_that_gives_it_again(tmp_path):
    task = tiny.write_task(tmp_path, tiny.population([3, 4, 5, 9]), sweep={"repeats": 2})
    drawn = pipelines.sweep(task, tmp_path / "a", {"seed": None})
    seed = json.loads((tmp_path / "a" / "sweep.json").read_text())["seed"]
    assert [run.record["seed"] for run in drawn.runs] == [seed, seed + 1]
    assert seed > 2**96
    again = pipelines.sweep(task, tmp_path / "b", [f"seed={seed}"])
    tiny.assert_same_run(drawn.runs[1], again.runs[1])
