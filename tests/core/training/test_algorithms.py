"""Each algorithm on one weight, w * x with a squared error, against the arithmetic written out."""

import numpy as np
import pytest
from keras import layers

from examples.table.sam import sharpness_aware
from fedbeam.core.errors import InputError
from tests.core.training.rig import HELD_OUT, PLAIN, Rig, sequential

CLIENTS = [([1.0, 2.0, 1.0], [1.0, 3.0, 0.0]), ([0.5, 1.5], [-1.0, 2.0])]
SIZES = [3, 2]
RATE = 0.1


def line(tmp_path, options=PLAIN, evaluation=None, **training):
    model = sequential((1,), layers.Dense(1, use_bias=False))
    model.set_weights([np.array([[0.5]])])
    training = {"batch_size": 1, "client_optimizer": {"learning_rate": RATE}} | training
    more = {"evaluation": evaluation} if evaluation else {}
    return Rig.of(
        tmp_path, model, CLIENTS, model_={"loss": "mse"}, training=training, options=options, **more
    )


def slope(w, x, y):
    return 2 * (w * x - y) * x


def local(w, client, extra=lambda w: 0):
    for x, y in zip(*client, strict=True):
        w -= RATE * (slope(w, x, y) + extra(w))
    return w


def weight(rig):
    return pytest.approx(rig.weights[0].item(), rel=1e-5)


@pytest.mark.parametrize(("weighting", "sizes"), [("examples", SIZES), ("uniform", None)])
def test_fedavg(tmp_path, weighting, sizes):
    rig, w = line(tmp_path, weighting=weighting), 0.5
    for _ in range(3):
        rig.train()
        w = np.average([local(w, client) for client in CLIENTS], weights=sizes)
        assert w == weight(rig)


def test_fedsgd_is_one_step_on_the_pooled_gradient(tmp_path):
    rig, w = line(tmp_path, {}, algorithm="fedsgd", batch_size=2), 0.5
    x, y = np.concatenate(CLIENTS, axis=1)
    for _ in range(3):
        rig.train()
        w -= RATE * slope(w, x, y).mean()
        assert w == weight(rig)


@pytest.mark.parametrize("mu", [0, 2])
def test_fedprox_pulls_towards_the_download(tmp_path, mu):
    rig, w = line(tmp_path, algorithm="fedprox", mu=mu), 0.5
    for _ in range(3):
        rig.train()
        ends = [local(w, client, lambda v, start=w: mu * (v - start)) for client in CLIENTS]
        w = np.average(ends, weights=SIZES)
        assert w == weight(rig)


def test_coupled_decay_and_a_schedule(tmp_path):
    schedule = {"name": "exponential", "decay_rate": 0.5}
    optimizer = {"learning_rate": 2 * RATE, "l2": 0.3, "schedule": schedule}
    rig = line(tmp_path, client_optimizer=optimizer)
    rig.round = 1
    rig.train(clients=[0])
    assert local(0.5, CLIENTS[0], lambda w: 0.3 * w) == weight(rig)


def test_scaffold_remembers_a_client_that_sits_a_round_out(tmp_path):
    rig = line(tmp_path, {"external_state_policy": "IGNORE"}, algorithm="scaffold")
    w, server, own = 0.5, 0.0, [0.0, 0.0]
    for cohort in ([0, 1], [1], [0, 1]):
        rig.train(clients=cohort)
        ends = [local(w, CLIENTS[i], lambda _, c=server - own[i]: c) for i in cohort]
        for i, end in zip(cohort, ends, strict=True):
            own[i] += (w - end) / (SIZES[i] * RATE) - server  # The paper's option II.
        server = np.average(own, weights=SIZES)
        w = np.average(ends, weights=[SIZES[i] for i in cohort])
        assert w == weight(rig)
        assert rig.state["scaffold/control"].item() == pytest.approx(server, rel=1e-5)


def test_the_example_client_step(tmp_path):
    rig, w = line(tmp_path, {}, client_step=sharpness_aware), 0.5
    loss = rig.train(clients=[1])["loss"]
    losses = []
    for x, y in zip(*CLIENTS[1], strict=True):
        losses.append((w * x - y) ** 2)
        w -= RATE * slope(w + 0.05 * np.sign(slope(w, x, y)), x, y)
    assert w == weight(rig)
    assert loss == pytest.approx(np.mean(losses))


def test_fine_tuning_scores_the_examples_that_it_did_not_train_on(tmp_path):
    rig = line(tmp_path, evaluation=HELD_OUT | {"fine_tune_epochs": 2, "fine_tune_share": 0.6})
    loss = rig.evaluate()["loss"]
    tuned = [local(0.5, ([1, 2] * 2, [1, 3] * 2)), local(0.5, ([0.5] * 2, [-1] * 2))]
    losses = [(tuned[0] * 1 - 0) ** 2, (tuned[1] * 1.5 - 2) ** 2]
    assert rig.outcomes.metrics["loss"] == pytest.approx(losses, rel=1e-5)
    assert loss == pytest.approx(np.mean(losses), rel=1e-5)


def test_a_cap_on_steps_leaves_examples_unread(tmp_path):
    rig = line(tmp_path, batch_size=2, epochs=3, max_steps=3)
    rig.train()
    assert rig.outcomes.example_count.tolist() == [5, 6]
    sizes = rig.context.population.sizes
    assert rig.outcomes.example_size_bytes.tolist() == [sizes[0] * 5 // 3, sizes[1] * 3]


@pytest.mark.parametrize(
    ("training", "message"),
    [
        ({"mu": 1}, "training.mu has no effect"),
        ({"algorithm": "fedprox"}, "training.mu is needed"),
        ({"algorithm": "fedsgd", "epochs": 2}, "training.epochs has no effect"),
        ({"straggler_share": 0.5}, "straggler_share has no effect"),
        ({"client_step": lambda step: step.weights}, "must call `step.gradients`"),
        ({"client_step": lambda step: []}, "client_step: ValueError: it must return tensors"),
        ({"client_step": lambda step: step.wieghts}, "client_step: AttributeError"),
    ],
)
def test_mistakes_are_refused_before_any_round(tmp_path, training, message):
    with pytest.raises(InputError, match=message):
        line(tmp_path, **training)
