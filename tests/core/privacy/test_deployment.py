import pytest
import scipy.stats

from fedbeam.core.errors import InputError
from tests.core.privacy.test_ledger import POISSON, accounts, ledger

REAL = {"population": 10_000, "clients_per_round": 100}
SMALL = {"clients_per_round": 5, "rounds": 1000}


def test_the_deployment_is_accounted_as_if_it_were_run():
    both = accounts(SMALL, clients=50, deployment=REAL)
    columns = both.columns(1000, 1000)
    assert columns["deployment_epsilon"] == ledger(POISSON).epsilon(1000)
    assert columns["epsilon"] == ledger(SMALL, clients=50, noise_multiplier=0.05).epsilon(1000)
    assert "the simulated model does not have this" in columns["deployment_assumptions"]


def test_budgets_are_the_deployments():
    keys = {"clients": 50, "deployment": REAL}
    solved = accounts(SMALL, noise_multiplier=None, target_epsilon=1.8294, **keys)
    assert solved.deployment.noise_multiplier == pytest.approx(1, abs=2e-3)
    assert solved.ledger.noise_multiplier == pytest.approx(0.05, abs=1e-4)
    budget = ledger(POISSON).epsilon(400)
    assert accounts(SMALL, max_epsilon=budget, **keys).last_round() == 400


def test_delta_the_report_goal_and_the_limits_follow_the_deployment():
    real = {"population": 10**7, "clients_per_round": 8000, "min_separation": 99}
    keys = {"mechanism": "blt", "delta": None}
    both = accounts(SMALL, {"report_goal": 4}, 50, deployment=real, **keys)
    assert both.noise_scale == 4 / 6400
    assert (both.ledger.delta, both.deployment.delta) == pytest.approx((1e-5, 1e-8))
    fleet = {"report_goal": 6400, "min_separation": 99}
    alone = accounts(SMALL | {"clients_per_round": 8000}, fleet, 10**7, **keys)
    assert both.choices.blt == alone.choices.blt
    assert both.deployment.epsilon(1000) == alone.ledger.epsilon(1000)


@pytest.mark.parametrize(
    ("population", "cohort", "goal"), [(3 * 10**9, 1000, 11), (2 * 10**9, 10**7, 10)]
)
def test_the_chance_of_a_full_round_holds_among_billions(population, cohort, goal):
    real = {"population": population, "clients_per_round": cohort}
    training = POISSON | {"clients_per_round": 10}
    deployed = accounts(training, {"report_goal": goal}, 50, deployment=real, delta=None).deployment
    chance = scipy.stats.poisson.sf(goal * cohort // 10 - 1, cohort)  # The binomial's limit.
    assert deployed.exposure.displacement_chance == pytest.approx(chance, rel=1e-4)
    assert 0 < deployed.epsilon(1) < 100


@pytest.mark.parametrize("limit", [{"min_separation": 100}, {"max_participations": 9}])
def test_limits_that_the_population_cannot_meet_are_refused(limit):
    with pytest.raises(InputError, match=f"with a {next(iter(limit))} of .* population is 10000"):
        accounts(SMALL, clients=50, deployment=REAL | limit)
