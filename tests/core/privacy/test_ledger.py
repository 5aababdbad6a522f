import json
import math
import pickle
import subprocess
import sys

import dp_accounting as dp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedbeam.core.errors import InputError
from fedbeam.core.privacy.ledger import build_ledger
from fedbeam.core.task.reading import load_task
from tests.core.privacy.test_tree import squares

POISSON = {"clients_per_round": 100, "sampling": "poisson"}
FIXED = {"clients_per_round": 100}
SPEED = {"examples_per_second": {"median": 1, "sigma": 1}}


def ledger(training=None, fleet=None, clients=10_000, **privacy):
    privacy = {"noise_multiplier": 1, "delta": 1e-5} | privacy
    task = load_task({"training": training, "fleet": fleet, "privacy": privacy})
    return build_ledger(task, np.arange(clients))


def library(event, count, delta=1e-5):
    return dp.rdp.RdpAccountant().compose(event, count).get_epsilon(delta)


def unamplified(count, noise=1.0):
    return library(dp.GaussianDpEvent(noise), count) if count else 0


@pytest.mark.parametrize(
    ("size", "noise", "rounds", "delta", "published", "renyi"),
    [
        (150, 1.3, 6000, 1e-5, 0.7242234, 0.7242),
        (60, 1.0, 30_000, 1e-7, 1.4154988, 1.4155),
        (256, 1.3, 3516, 1e-5, 1.19, 0.9546),
        (256, 1.1, 14_063, 1e-5, 3.01, 2.5967),
        (256, 0.7, 10_547, 1e-5, 7.10, 6.3197),
    ],
)
def test_published_poisson_epsilons(size, noise, rounds, delta, published, renyi):
    """From TensorFlow Privacy. Its last three use an older, looser conversion to epsilon."""
    training = POISSON | {"clients_per_round": size}
    spent = ledger(training, None, 60_000, noise_multiplier=noise, delta=delta).epsilon(rounds)
    assert spent == pytest.approx(renyi, abs=1e-4)
    assert spent <= published + 1e-6


@pytest.mark.parametrize(
    ("most", "separation", "noise", "rounds", "delta", "expected"),
    [
        (1, 0, 1.13, 1600, 1e-6, 18.710),
        (1, 0, 8.83, 1600, 1e-6, 1.773),
        (6, 313, 7, 2000, 1e-10, 8.899),
        (1, 0, (2 * 0.81) ** -0.5, 1, 1e-10, 8.922),  # rho = 0.81
    ],
)
def test_published_tree_epsilons(most, separation, noise, rounds, delta, expected):
    """Stack Overflow, from TensorFlow Privacy, and Gboard's Spanish model."""
    fleet = {"max_participations": most, "min_separation": separation}
    spent = ledger(FIXED, fleet, mechanism="tree", noise_multiplier=noise, delta=delta)
    assert spent.epsilon(rounds) == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize(
    ("training", "expected", "words"),
    [
        (POISSON, 2.10, "Poisson sampling of 100 in 10000"),
        (FIXED, 20.99, "twice the clip norm"),
        (None, 654.9, "no amplification"),
    ],
)
def test_the_sampler_changes_epsilon(training, expected, words):
    spent = ledger(training)
    assert spent.epsilon(1000) == pytest.approx(expected, rel=2e-3)
    assert words in spent.assumptions


def test_every_round_agrees_with_the_library():
    event = dp.PoissonSampledDpEvent(0.01, dp.GaussianDpEvent(1.0))
    accountant = dp.rdp.RdpAccountant().compose(event)
    spent = pickle.loads(pickle.dumps(ledger(POISSON)))
    assert spent.epsilon(0) == 0
    for round in (*range(1, 30), 1000, 10**6):
        expected, _ = dp.rdp.compute_epsilon(accountant.orders, accountant.rdp * round, 1e-5)
        assert spent.epsilon(round) == pytest.approx(expected, rel=1e-9)


def test_a_single_participation_agrees_with_the_library_at_every_length():
    spent = ledger(FIXED, {"max_participations": 1}, mechanism="tree")
    for rounds in range(1, 20):
        accountant = dp.rdp.RdpAccountant(None, dp.NeighboringRelation.REPLACE_SPECIAL)
        accountant.compose(dp.SingleEpochTreeAggregationDpEvent(1.0, rounds))
        assert spent.epsilon(rounds) == pytest.approx(accountant.get_epsilon(1e-5))


def test_a_large_fixed_cohort_costs_no_more_than_everyone():
    assert ledger(FIXED, clients=110).epsilon(10) == pytest.approx(unamplified(10))


@pytest.mark.parametrize(
    "fleet",
    [
        {"dropout": 0.5, "min_examples": 3, "deadline_seconds": 9, "jitter": 1},
        {"min_reports": 1},
        {"retry": {"after_success_seconds": 0}},
    ],
)
def test_what_only_removes_a_client_s_own_update_keeps_amplification(fleet):
    assert ledger(POISSON, SPEED | fleet).epsilon(50) == ledger(POISSON).epsilon(50)


@pytest.mark.parametrize("training", [POISSON, FIXED])
@pytest.mark.parametrize(
    ("fleet", "releases", "cause"),
    [
        ({"availability": {"hours": 8}}, 50, "daily availability"),
        ({"retry": {"after_failure_seconds": 1}}, 50, "retry delays"),
        ({"min_reports": 2}, 50, "abandoned rounds"),
        ({"min_separation": 6}, 8, "minimum separation"),
        ({"max_participations": 3}, 3, "the participation limit"),
        ({"max_participations": 9, "min_separation": 9}, 5, "minimum separation, the part"),
    ],
)
def test_what_ties_rounds_or_clients_together_loses_it(training, fleet, releases, cause):
    spent = ledger(training, fleet)
    assert spent.epsilon(50) == pytest.approx(unamplified(releases))
    assert f"No amplification by sampling is claimed, because of {cause}" in spent.assumptions


def test_a_trace_loses_it_only_if_it_has_daily_windows(tmp_path):
    (trace := tmp_path / "speeds.csv").write_text("upload_mbps,dropout\n1,0.5\n")
    assert ledger(POISSON, {"trace": trace}).epsilon(50) == ledger(POISSON).epsilon(50)
    (trace := tmp_path / "windows.csv").write_text("start_hour,hours\n1,2\n")
    assert ledger(POISSON, {"trace": trace}).epsilon(50) == pytest.approx(unamplified(50))


def test_a_user_s_sampler_is_not_trusted():
    training = FIXED | {"sampler": len}
    assert ledger(training).epsilon(50) == pytest.approx(unamplified(50))


def test_tree_noise_with_no_limits_assumes_every_round():
    # Four leaves of 1, two nodes of 2 and a root of 4.
    assert ledger(POISSON, mechanism="tree").epsilon(4) == pytest.approx(unamplified(4 + 8 + 16))


def test_a_report_goal_that_turns_clients_away_doubles_the_sensitivity():
    event = dp.PoissonSampledDpEvent(0.01, dp.GaussianDpEvent(0.5))
    assert ledger(POISSON, {"report_goal": 100}).epsilon(50) == pytest.approx(library(event, 50))
    assert ledger(None, {"report_goal": 9}).epsilon(50) == pytest.approx(unamplified(50, 0.5))
    assert ledger(None, {"report_goal": 10_000}).epsilon(50) == pytest.approx(unamplified(50))


@given(
    st.lists(st.sets(st.sampled_from("abcd")), min_size=1, max_size=18).filter(any), st.booleans()
)
def test_replayed_cohorts_cost_what_their_busiest_client_pays(tmp_path_factory, cohorts, tree):
    path = tmp_path_factory.mktemp("replay") / "cohorts.json"
    path.write_text(json.dumps([sorted(cohort) for cohort in cohorts]))
    spent = ledger({"cohorts": path}, mechanism="tree" if tree else "gaussian")
    for rounds in range(len(cohorts) + 1):
        turns = [[r for r in range(rounds) if client in cohorts[r]] for client in "abcd"]
        worst = max(squares(each, rounds) if tree else len(each) for each in turns)
        assert spent.epsilon(rounds) == pytest.approx(unamplified(worst))


@pytest.mark.parametrize(
    ("fleet", "mechanism", "target"),
    [(None, "gaussian", 2), (None, "gaussian", 50), ({"min_separation": 30}, "tree", 0.5)],
)
def test_the_solved_noise_is_the_least_that_meets_the_target(fleet, mechanism, target):
    training = POISSON | {"rounds": 200}
    common = {"training": training, "fleet": fleet, "mechanism": mechanism}
    solved = ledger(**common, noise_multiplier=None, target_epsilon=target)
    less = ledger(**common, noise_multiplier=solved.noise_multiplier * 0.998)
    assert solved.epsilon(200) <= target < less.epsilon(200)


@pytest.mark.parametrize(("clients", "delta"), [(10, 1e-5), (10_000, 1e-5), (1_000_000, 1e-7)])
def test_the_default_delta_is_well_below_one_client_s_share(clients, delta):
    assert ledger(clients=clients, delta=None).delta == pytest.approx(delta)


def test_a_careless_delta_is_pointed_out():
    assert "Delta is not below 1/100," in ledger(clients=100, delta=0.01).assumptions


@pytest.mark.parametrize("training", [None, POISSON, FIXED])
@pytest.mark.parametrize("noise", [0, 1e-200])
def test_without_noise_epsilon_is_infinite(training, noise):
    assert ledger(training, noise_multiplier=noise).epsilon(1) == math.inf


def test_a_plan_s_own_noise_is_accounted_like_a_model_s():
    task = load_task({"training": POISSON})
    assert build_ledger(task, np.arange(10_000)) is None
    spent = build_ledger(task, np.arange(10_000), plan_noise_multiplier=1.0)
    assert spent.epsilon(1000) == pytest.approx(2.10, abs=0.005)
    assert "the plan's own" in spent.assumptions


def test_a_target_that_no_noise_reaches_is_refused():
    task = load_task({"privacy": {"target_epsilon": 1e-9, "delta": 1e-30}})
    with pytest.raises(InputError, match="no noise multiplier"):
        build_ledger(task, np.arange(100))


def test_a_run_without_privacy_does_not_import_the_accountant():
    code = (
        "import sys; from fedbeam.core.privacy.ledger import Task, build_ledger;"
        "build_ledger(Task(), []); print({'dp_accounting', 'scipy', 'tensorflow'} & {*sys.modules})"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
