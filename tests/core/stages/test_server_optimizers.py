import math

import keras
import numpy as np
import pytest
from numpy.testing import assert_allclose

from fedbeam.core.errors import InputError
from fedbeam.core.stages.server_optimizers import ServerOptimizer
from fedbeam.core.task.optimizer_settings import check_optimizers, with_defaults
from fedbeam.core.task.schedules import learning_rate
from fedbeam.core.training.stragglers import local_epochs
from fedbeam.protos.task_optimizer_pb2 import Optimizer
from fedbeam.protos.task_pb2 import Task
from fedbeam.protos.task_training_pb2 import Training

HALVES = {"beta_1": 0.5, "beta_2": 0.5, "epsilon": 1}
root = math.sqrt


def steps(updates, start=0.0, rounds=(1, 2, 3), **config):
    """How far the weights move in each round."""
    check_optimizers(Training(server_optimizer=config))
    optimizer = ServerOptimizer(with_defaults(Optimizer(**config), "server"))
    weights = np.full(np.size(updates[0]), start)
    state, moves = optimizer.initial_state(len(weights), np.float64), []
    for round, update in zip(rounds, updates, strict=True):
        update = np.array(update, np.float64, ndmin=1)
        for array in (weights, update, *state.values()):
            array.flags.writeable = False
        before, (weights, state) = weights, optimizer.apply(weights, update, state, round)
        moves.append(weights - before)
    return np.squeeze(moves)


# The updates are 2, -4 and 1, so with beta_1 = 0.5 the first moments are 1, -1.5 and -0.25.
@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({}, [2, -4, 1]),
        ({"momentum": 0.5}, [2, -3, -0.5]),
        ({"momentum": 0.5, "nesterov": True}, [3, -5.5, 0.75]),
        ({"weight_decay": 0.5}, [2, -5, 2.5]),
        ({"schedule": {"name": "exponential", "decay_rate": 0.5}}, [2, -2, 0.25]),
        (
            {"name": "adam", **HALVES},  # Second moments 2, 9, 5.
            [root(2) / (root(2) + 1), -1.5 / root(0.75) / 4, -0.25 / root(0.875) / (root(5) + 1)],
        ),
        (
            {"name": "adam", "form": "fedopt", **HALVES},  # From 1: 2.5, 9.25, 5.125.
            [1 / (root(2.5) + 1), -1.5 / (root(9.25) + 1), -0.25 / (root(5.125) + 1)],
        ),
        (
            {"name": "yogi", "form": "fedopt", **HALVES},  # From 1: 3, 11, 10.5.
            [1 / (root(3) + 1), -1.5 / (root(11) + 1), -0.25 / (root(10.5) + 1)],
        ),
        (
            {"name": "yogi", "initial_accumulator_value": 6, **HALVES},  # 4, 12, 11.5.
            [
                root(2) / 3,
                -1.5 / root(0.75) / (root(12) + 1),
                -0.25 / root(0.875) / (root(11.5) + 1),
            ],
        ),
        ({"name": "adagrad", "epsilon": 1}, [2 / root(5.1), -4 / root(21.1), 1 / root(22.1)]),
        (
            {"name": "adagrad", "form": "fedopt", "epsilon": 1},
            [2 / (root(5) + 1), -4 / (root(21) + 1), 1 / (root(22) + 1)],
        ),
    ],
)
def test_three_rounds_by_hand(config, expected):
    assert_allclose(steps([2, -4, 1], learning_rate=1, **config), expected)


@pytest.mark.parametrize(
    "config",
    [
        {"name": "sgd", "learning_rate": 0.3, "momentum": 0.9, "nesterov": True},
        {"name": "sgd", "learning_rate": 0.3, "momentum": 0.9, "weight_decay": 0.1},
        {"name": "adam"},
        {"name": "adam", "amsgrad": True, "beta_2": 0.5},
        {"name": "adamw"},
        {"name": "adagrad"},
    ],
)
def test_matches_keras_and_its_defaults(config):
    updates = np.random.default_rng(0).standard_normal((3, 40_000))
    optimizer = keras.optimizers.get({"class_name": config["name"], "config": dict(config)})
    variable = keras.Variable(np.ones(40_000), dtype="float64")
    for update in updates:
        optimizer.apply([keras.ops.convert_to_tensor(-update)], [variable])
    assert_allclose(1 + steps(updates, start=1.0, **config).sum(0), variable.numpy(), atol=3e-7)


def test_bias_correction_counts_steps_and_not_rounds():
    assert_allclose(
        steps([2, -4, 1], rounds=(3, 7, 8), name="adam"), steps([2, -4, 1], name="adam")
    )


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [
        ({}, [1, 1, 1, 1, 1]),
        ({"warmup_rounds": 4}, [0.25, 0.5, 0.75, 1, 1]),
        ({"name": "linear", "decay_rounds": 2, "warmup_rounds": 2}, [0.5, 1, 1, 0.5, 0]),
        ({"name": "cosine", "decay_rounds": 3, "alpha": 0.2}, [1, 0.8, 0.4, 0.2, 0.2]),
        (
            {"name": "exponential", "decay_rate": 0.5, "decay_rounds": 2, "staircase": True},
            [1, 1, 0.5, 0.5, 0.25],
        ),
        ({"name": "inverse_time", "decay_rate": 1}, [1, 1 / 2, 1 / 3, 1 / 4, 1 / 5]),
        ({"name": "inverse_sqrt"}, [1 / root(t) for t in range(1, 6)]),
        ({"name": "piecewise", "boundaries": [1, 4], "decay_rate": 0.1}, [1, 0.1, 0.1, 0.1, 0.01]),
    ],
)
def test_schedules(schedule, expected):
    config = with_defaults(Optimizer(learning_rate=2, schedule=schedule), "client")
    assert_allclose([learning_rate(config, t) / 2 for t in range(1, 6)], expected, atol=1e-12)


@pytest.mark.parametrize(
    ("side", "config", "message"),
    [
        ("server", {"name": "adam", "momentum": 0.9}, "server_optimizer.momentum has no effect"),
        ("server", {"beta_1": 0.9}, "beta_1 has no effect on the server's sgd"),
        ("server", {"l2": 0.1}, "l2 has no effect"),
        ("server", {"nesterov": True}, "without momentum"),
        ("client", {"name": "adam", "form": "fedopt"}, "form has no effect"),
        ("client", {"schedule": {"name": "cosine"}}, "decay_rounds is needed"),
        ("client", {"schedule": {"decay_rate": 0.5}}, "no effect on the constant schedule"),
        ("client", {"schedule": {"name": "exponential", "decay_rate": 2}}, "at most 1"),
    ],
)
def test_keys_that_make_no_sense_are_refused(side, config, message):
    with pytest.raises(InputError, match=message):
        check_optimizers(Training(**{f"{side}_optimizer": config}))


def test_stragglers_do_any_number_of_epochs_short_of_all():
    task = Task(training={"epochs": 4, "straggler_share": 0.6})
    keys = np.arange(20_000, dtype=np.uint64)
    epochs = local_epochs(task, keys, 1)
    assert_allclose(np.bincount(epochs) / len(keys), [0, 0.2, 0.2, 0.2, 0.4], atol=0.015)
    assert (local_epochs(task, keys[5:50], 1) == epochs[5:50]).all()
    assert (local_epochs(task, keys, 2) != epochs).any()
