"""At one example a second, a client's turn takes as many seconds as it has examples."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from fedbeam.core.errors import InputError
from fedbeam.protos.fl_runner_pb2 import FLRunnerResult
from tests.core.sampling.harness import cohorts, play, scheduler

STEADY = {"examples_per_second": {"median": 1}}
HOUR = 3600


def clock(played):
    return [round.row["simulated_seconds"] for round in played]


def turn_seconds(fleet, clients=3000, rounds=1):
    played = play(scheduler(clients, fleet=fleet), rounds)
    return np.array([[*round.clients["simulated_seconds"].values()] for round in played])


def test_a_turn_is_download_training_and_upload_and_the_slowest_ends_the_round():
    fleet = {
        "examples_per_second": {"median": 10},
        "download_mbps": {"median": 4},
        "upload_mbps": {"median": 1},
        "pause_seconds": 100,
    }
    played = play(scheduler([10, 50], fleet=fleet), 3)
    assert played[0].clients["simulated_seconds"] == {0: 2 + 1 + 4, 1: 2 + 5 + 4}
    assert clock(played) == [11, 122, 233]


def test_late_and_small_clients_are_counted_rows():
    retry = {"after_success_seconds": 1, "after_failure_seconds": 2, "after_ineligible_seconds": 3}
    fleet = STEADY | {"deadline_seconds": 20, "min_examples": 5, "retry": retry}
    (round,) = play(scheduler([4, 5, 20, 21], fleet=fleet), 1)
    assert round.participants == [1, 2]
    assert round.clients == {
        "retry_token": {0: "1:ineligible", 1: "1:reported", 2: "1:reported", 3: "1:late"},
        "retry_delay_seconds": {0: 3, 1: 1, 2: 1, 3: 2},
        "simulated_seconds": {0: 0, 1: 5, 2: 20, 3: 20},
    }
    assert round.row == {
        "simulated_seconds": 20,
        "download_bytes": 3_000_000,
        "upload_bytes": 1_000_000,
        "abandoned": 0,
    }
    small, late = round.outcomes.result(0), round.outcomes.result(1)
    assert small.contribution_result == late.contribution_result == FLRunnerResult.FAIL
    assert (small.error_status, late.error_status) == (FLRunnerResult.NOT_ELIGIBLE, 0)
    assert "deadline" in late.error_message


def test_the_report_goal_takes_the_fastest_and_closes_the_round():
    fleet = STEADY | {"report_goal": 2, "deadline_seconds": 35}
    (round,) = play(scheduler([30, 10, 40, 20], fleet=fleet), 1)
    assert (round.participants, clock([round])) == ([1, 3], [20])
    assert round.clients["retry_token"][0] == round.clients["retry_token"][2] == "1:surplus"


def test_ties_for_the_last_places_are_drawn_by_lot():
    drawn = cohorts(play(scheduler([1, 5, 5, 5], fleet=STEADY | {"report_goal": 2}), 30))
    assert set(map(tuple, drawn)) == {(0, 1), (0, 2), (0, 3)}


def test_dropouts_happen_at_their_rate_and_are_waited_for():
    fleet = STEADY | {"dropout": 0.3, "deadline_seconds": 60}
    played = play(scheduler(2000, fleet=fleet), 2)
    first, second = map(set, cohorts(played))
    assert stats.binomtest(len(first), 2000, 0.7).pvalue > 0.001
    assert stats.binomtest(len(first & second), 2000, 0.49).pvalue > 0.001
    assert clock(played) == [60, 120]


@pytest.mark.parametrize(("failing", "abandoned"), [((), False), ([0], True)])
def test_a_round_with_too_few_reports_is_abandoned(failing, abandoned):
    fleet = STEADY | {"deadline_seconds": 9, "min_reports": 2}
    (round,) = play(scheduler([1, 2, 10], fleet=fleet), 1, failing)
    assert round.abandoned == round.row["abandoned"] == abandoned
    assert round.clients["retry_token"][1] == ("1:abandoned" if abandoned else "1:reported")


def test_under_privacy_a_failure_in_training_changes_nothing_for_anyone_else():
    fleet = STEADY | {"min_reports": 3, "min_separation": 1, "retry": {"after_failure_seconds": 99}}
    sections = {"training": {"clients_per_round": 3}, "fleet": fleet}

    def schedule(failing, **privacy):
        played = play(scheduler(8, **sections, **privacy), 12, failing)
        return cohorts(played), clock(played), [round.abandoned for round in played]

    privacy = {"noise_multiplier": 1}
    assert schedule([0], privacy=privacy) == schedule([], privacy=privacy)
    assert schedule([0]) != schedule([])


def test_the_server_waits_out_a_retry_delay_when_nobody_else_is_free():
    played = play(scheduler(2, fleet=STEADY | {"retry": {"after_success_seconds": 100}}), 3)
    assert (cohorts(played), clock(played)) == ([[0, 1]] * 3, [10, 120, 230])


def test_the_server_waits_for_the_daily_window():
    availability = {"start_hour": 23, "hours": 2, "spread_hours": 0}
    played = play(scheduler(2, fleet={"availability": availability, "pause_seconds": HOUR}), 5)
    assert cohorts(played) == [[0, 1]] * 5
    assert clock(played) == [hour * HOUR for hour in (0, 23, 24, 47, 48)]


def test_windows_spread_over_the_day():
    fleet = {"availability": {"hours": 6}, "pause_seconds": 6 * HOUR}
    *day, next_midnight = cohorts(play(scheduler(2000, fleet=fleet), 5))
    assert sorted(np.concatenate(day)) == list(range(2000))
    assert stats.chisquare([len(cohort) for cohort in day]).pvalue > 0.001
    assert next_midnight == day[0]


@pytest.mark.parametrize(
    ("distribution", "expected"),
    [
        ({"median": 3, "sigma": 0.5}, stats.lognorm(0.5, scale=3)),
        ({"min": 2, "max": 6}, stats.uniform(2, 4)),
    ],
)
def test_a_device_draws_its_speed_once_from_the_distribution(distribution, expected):
    first, second = turn_seconds({"examples_per_second": distribution}, rounds=2)
    assert stats.kstest(10 / first, expected.cdf).pvalue > 0.001
    assert (first == second).all()


def test_bounds_clip_a_log_normal_speed():
    seconds = turn_seconds({"examples_per_second": {"median": 2, "sigma": 2, "min": 1, "max": 5}})
    assert (seconds.min(), seconds.max()) == (2, 10)


def test_jitter_is_drawn_anew_each_round():
    first, second = np.log(turn_seconds(STEADY | {"jitter": 0.3}, rounds=2) / 10)
    assert stats.kstest(first - second, stats.norm(0, 0.3 * 2**0.5).cdf).pvalue > 0.001


def test_a_device_belongs_to_its_id_whoever_else_is_there():
    fleet = {"upload_mbps": {"median": 1, "sigma": 1}, "jitter": 0.5, "dropout": 0.5}
    (few,) = play(scheduler(2, ids=["b", "d"], fleet=fleet), 1)
    (many,) = play(scheduler(4, ids=list("abcd"), fleet=fleet), 1)
    for name, column in few.clients.items():
        assert column == {0: many.clients[name][1], 1: many.clients[name][3]}


@given(seed=st.integers(0, 2**32), sampling=st.sampled_from(["fixed", "poisson"]))
def test_a_whole_fleet_keeps_its_promises_and_resumes_from_its_state(seed, sampling):
    fleet = {
        "examples_per_second": {"median": 0.01, "sigma": 1},
        "availability": {"hours": 5},
        "dropout": 0.2,
        "deadline_seconds": 2000,
        "report_goal": 4,
        "min_reports": 3,
        "retry": {"after_success_seconds": 50_000, "after_failure_seconds": 5000},
    }
    task = {
        "seed": seed,
        "fleet": fleet,
        "training": {"clients_per_round": 6, "sampling": sampling},
    }
    played = play(scheduler(30, **task), 16)
    not_before, previous_end = {}, 0
    for round in played:
        end = round.row["simulated_seconds"]
        latest_start = end - max(round.clients["simulated_seconds"].values(), default=0)
        assert latest_start + 1e-6 >= previous_end
        assert len(round.participants) <= 4
        assert round.abandoned == (len(round.participants) < 3)
        for client, delay in round.clients["retry_delay_seconds"].items():
            assert latest_start + 1e-6 >= not_before.get(client, 0)
            not_before[client] = end + delay
        previous_end = end
    resumed = play(scheduler(30, **task), 8, state=played[7].state, first=9)
    assert [(r.row, r.clients) for r in resumed] == [(r.row, r.clients) for r in played[8:]]


@pytest.mark.parametrize(
    ("fleet", "message"),
    [
        ({"deadline_seconds": 5}, "deadline_seconds has no effect"),
        ({"jitter": 1}, "jitter has no effect"),
        ({"availability": {"hours": 1}}, "needs a clock that moves"),
        ({"upload_mbps": {"sigma": 1}}, "upload_mbps needs either median"),
        ({"upload_mbps": {"min": 2, "max": 1}}, r"min \(2\) is above max"),
        ({"report_goal": 6}, "report_goal is 6, but a round selects at most 5"),
        ({"report_goal": 2, "min_reports": 3}, "every round would be abandoned"),
        ({"min_examples": 11}, "no client has more than 10"),
    ],
)
def test_a_fleet_that_cannot_work_is_refused(fleet, message):
    with pytest.raises(InputError, match=message):
        scheduler(5, fleet=fleet)
