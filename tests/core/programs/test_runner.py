import numpy as np
import pytest
import tensorflow as tf

from fedbeam.core.programs.batches import Batching
from fedbeam.core.programs.block_runner import BlockInputs, BlockRunner


class SumOfMeans:
    """Adds up each batch's mean, so a padded or misplaced row shows."""

    traces = 0

    def start(self, inputs):
        self.traces += 1
        return {"sum": inputs.download["first"] + inputs.per_client["bonus"]}

    def step(self, inputs, state, batch):
        return {"sum": state["sum"] + tf.reduce_mean(tf.strings.to_number(batch["x"]))}

    def finish(self, inputs, state):
        return state["sum"], {"sum": state["sum"], "read": tf.size(inputs.examples["x"])}

    def zero(self, download):
        return tf.zeros([])

    def fold(self, total, upload):
        return total + upload


def work(*clients):
    counts = np.array([len(client) for client in clients])
    return BlockInputs(
        {"first": np.float32(100)},
        {"x": np.array([value for client in clients for value in client], object)},
        Batching(2).batches(np.cumsum(counts) - counts, counts),
        {"bonus": np.arange(len(clients), dtype=np.float32) * 1000},
    )


@pytest.fixture(scope="module")
def program():
    return SumOfMeans()


@pytest.fixture(scope="module")
def runner(program):
    return BlockRunner(program, xla_batch=2)


def test_partial_batches_are_smaller_and_an_empty_client_still_finishes(runner):
    done = runner.run(work([b"1", b"3", b"7"], [], [b"5"]))
    assert done.rows["sum"].tolist() == [109, 1100, 2105]
    assert done.rows["read"].tolist() == [3, 0, 1]
    assert (done.total, done.errors) == (3314, {})


def test_a_failing_client_fails_alone(runner):
    done = runner.run(work([b"1"], [b"2", b"oops"], [b"3"], [b"\xff"]))
    assert done.rows["sum"].tolist() == [101, 0, 2103, 0]
    assert done.total == 2204
    assert list(done.errors) == [1, 3]
    assert done.errors[1] == "StringToNumberOp could not correctly convert string: oops"


def test_every_client_may_fail(runner):
    done = runner.run(work([b"a"], [b"b"]))
    assert (done.total, done.rows, list(done.errors)) == (0, {}, [0, 1])


def test_cohorts_of_any_shape_share_one_trace(runner, program):
    for size in range(1, 6):
        runner.run(work(*[[b"1"] * count for count in range(1, size + 1)]))
    assert program.traces == 1
