"""A plan that is set for a large cohort, simulated on a small one."""

import dp_accounting
import numpy as np
import pytest

from fedbeam import pipelines
from fedbeam.core.errors import InputError
from fedbeam.core.plans import checkpoints
from tests.core.plans.building import WHOLE, record
from tests.core.plans.private_plans import CLIP, DENOMINATOR, STATE, STDDEV, adam, private_plan
from tests.core.plans.test_privacy_probes import ADAPTIVE, COUNT_STDDEV, adaptive_plan

DEPLOYED = {DENOMINATOR: np.array(700, np.float32)}


def simulate(bench, plan, state=STATE, clients=3, deployed=700, name="run"):
    """Each client's update is 0.05 in the bias, and 0.0005 throughout the kernel."""
    task = {
        "seed": 0,
        "data": {
            "store": bench.store({str(n): [record([0, 0], 0.05)] for n in range(clients)}).path
        },
        "plan": bench.source(plan, state | DEPLOYED),
        "training": {"rounds": 2},
        "privacy": {"deployment": {"population": deployed, "clients_per_round": deployed}},
        "options": WHOLE,
    }
    return pipelines.simulate(task, bench.folder / name)


def test_the_step_and_the_noise_are_as_deployed_and_the_checkpoint_keeps_its_values(bench):
    run = simulate(bench, private_plan())
    delivered, noise = checkpoints.read_checkpoint(f"{run.folder}/server.ckp"), 0.2 / 700 * 2**0.5
    assert delivered["bias"] == pytest.approx(0.5 - 2 * 0.05, abs=4 * noise)
    assert delivered["kernel"].mean() == pytest.approx(0.5 - 2 * 0.0005, abs=4 * noise / 20)
    assert delivered["kernel"].std() == pytest.approx(noise, rel=0.12)
    for name in CLIP, STDDEV, DENOMINATOR:
        assert delivered[name] == (STATE | DEPLOYED)[name]
    for column, multiplier in ("deployment_epsilon", 2), ("epsilon", 2 * 3 / 700):
        exact = dp_accounting.get_epsilon_gaussian(multiplier / 2**0.5, 1e-5)
        assert run.metrics[column] == pytest.approx(exact, rel=1e-5)


def test_an_adaptive_clip_moves_as_deployed_and_keeps_the_deployed_multiplier(bench):
    state = simulate(bench, adaptive_plan(), ADAPTIVE).state()
    assert state[CLIP] == pytest.approx(0.1 * np.exp(-0.2 * 0.5 * 2), rel=0.005)
    assert state[STDDEV] / state[CLIP] == pytest.approx(2, rel=1e-5)
    assert state[COUNT_STDDEV] == 3


def test_a_server_with_adam_scales_too(bench):
    state = simulate(bench, private_plan(optimizer=adam)).state()
    assert state["m/bias"] == pytest.approx(0.19 * 0.05, rel=0.02)


def test_a_plan_that_cannot_be_scaled_or_is_set_for_another_cohort_is_refused(bench):
    with pytest.raises(InputError, match="cannot be scaled to the simulated cohort"):
        simulate(bench, private_plan(divisor=lambda state, sums: 700.0))
    with pytest.raises(
        InputError, match=r"cohort of 7000 .* privacy\.deployment\.clients_per_round"
    ):
        simulate(bench, private_plan(), deployed=7000, name="larger")


def test_androids_plan_takes_the_step_of_its_own_cohort_with_the_deployed_noise(shared, tmp_path):
    case, weights = shared / "fcp/cases/keras_train", "server/global_model_weights/trainable/0"

    def run(name, overrides, **sections):
        plan = {"file": case / "plan.pb", "checkpoint": case / "initial.ckp.gz"}
        task = {"seed": 0, "data": {"files": case / "clients", "partition": {"by_file": True}}}
        task |= {"plan": plan | {"overrides": overrides}, "options": WHOLE}
        return pipelines.simulate(task | sections, tmp_path / name).state()

    deployment = {"population": 3_000_000, "clients_per_round": 5000}
    deployed = run("a", {"denominator": 5000, "stddev": 0.1}, privacy={"deployment": deployment})
    difference = deployed[weights] - run("b", {"denominator": 3})[weights]
    assert difference.std() == pytest.approx(0.1 / 5000, rel=0.01)
    assert deployed["server/aggregator/query_state/denominator"] == 5000
