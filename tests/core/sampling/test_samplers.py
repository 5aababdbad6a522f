import collections
import unittest.mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from fedbeam.core.errors import InputError
from fedbeam.core.sampling.scheduling import cohort_size
from fedbeam.core.task.reading import load_task
from tests.core.sampling.harness import cohorts, play, scheduler


def test_with_no_size_every_training_client_is_in_every_round():
    assert cohorts(play(scheduler(5, clients=[4, 0, 3]), 2)) == [[0, 3, 4], [0, 3, 4]]


def test_fixed_sampling_makes_every_subset_equally_likely():
    drawn = cohorts(play(scheduler(6, [0, 1, 2, 4, 5], training={"clients_per_round": 2}), 1000))
    counts = collections.Counter(map(tuple, drawn))
    assert len(counts) == 10
    assert all(first < second and 3 not in (first, second) for first, second in counts)
    assert stats.chisquare(list(counts.values())).pvalue > 0.001


def test_poisson_sampling_takes_each_client_independently():
    training = {"clients_per_round": 1, "sampling": "poisson"}
    counts = collections.Counter(map(tuple, cohorts(play(scheduler(3, training=training), 1500))))
    expected = [1500 * (1 / 3) ** len(cohort) * (2 / 3) ** (3 - len(cohort)) for cohort in counts]
    assert len(counts) == 8
    assert stats.chisquare(list(counts.values()), expected).pvalue > 0.001


def test_the_seed_decides_the_cohorts():
    def drawn(seed):
        return cohorts(play(scheduler(1000, seed=seed, training={"clients_per_round": 5}), 3))

    assert drawn(1) == drawn(1) != drawn(2)


def test_without_a_fleet_every_client_still_gets_retry_info():
    _, second = play(scheduler(3), 2, failing=[1])
    assert second.clients == {
        "retry_token": {0: "2:reported", 1: "2:failed", 2: "2:reported"},
        "retry_delay_seconds": {0: 0, 1: 0, 2: 0},
    }
    assert second.row == {"download_bytes": 3_000_000, "upload_bytes": 1_000_000}


@given(
    clients=st.integers(1, 30) | st.integers(200, 400),
    size=st.integers(1, 6),
    separation=st.integers(0, 4),
    most=st.none() | st.integers(1, 3),
    short=st.sampled_from([0, 10_000]),
)
def test_limits_are_kept_and_cohorts_are_as_full_as_they_allow(
    clients, size, separation, most, short
):
    size = min(size, clients)
    fleet = {"min_separation": separation, "max_participations": most}
    with unittest.mock.patch("fedbeam.core.sampling.history._MIN_ROWS_TO_SPLIT", short):
        played = play(scheduler(clients, training={"clients_per_round": size}, fleet=fleet), 25)
    turns = collections.defaultdict(list)
    for round, cohort in enumerate(cohorts(played)):
        free = {
            client
            for client in range(clients)
            if len(turns[client]) < (most or 99)
            and all(round - turn > separation for turn in turns[client])
        }
        assert set(cohort) <= free
        assert len(cohort) == min(size, len(free))
        for client in cohort:
            turns[client].append(round)


def test_a_draw_among_few_free_clients_is_uniform():
    fleet = {"availability": {"hours": 6}, "pause_seconds": 86400}  # Always midnight.
    free = play(scheduler(2000, fleet=fleet), 1)[0].participants
    drawn = cohorts(play(scheduler(2000, fleet=fleet, training={"clients_per_round": 20}), 250))
    counts = np.bincount(np.concatenate(drawn), minlength=2000)
    assert counts[free].sum() == 5000
    assert stats.chisquare(counts[free]).pvalue > 0.001


def test_a_client_that_fails_may_return_at_once_and_has_not_used_a_turn():
    fleet = {"min_separation": 1, "max_participations": 2}
    played = play(scheduler(2, fleet=fleet), 5, failing=[1])
    assert cohorts(played) == [[0, 1], [1], [0, 1], [1], [1]]


def test_state_follows_the_cohort_and_not_the_population_or_the_rounds():
    fleet = {"min_separation": 3, "pause_seconds": 1, "retry": {"after_success_seconds": 2}}
    played = play(scheduler(50_000, training={"clients_per_round": 10}, fleet=fleet), 100)
    assert max(value.size for round in played for value in round.state.values()) == 30


def test_a_long_history_is_seldom_copied():
    training, fleet = {"clients_per_round": 500}, {"max_participations": 1}
    played = play(scheduler(60_000, training=training, fleet=fleet), 120)
    assert sorted(np.concatenate(cohorts(played))) == list(range(60_000))
    assert len({id(round.state["settled/clients"]) for round in played[60:]}) <= 6


def test_limits_that_cannot_fill_the_rounds_are_warned_of(caplog):
    fleet = {"max_participations": 1}
    scheduler(10, training={"rounds": 2, "clients_per_round": 5}, fleet=fleet)
    assert not caplog.text
    scheduler(10, training={"rounds": 3, "clients_per_round": 5}, fleet=fleet)
    assert "allow 10 reports" in caplog.text


@pytest.mark.parametrize(
    ("sections", "size"),
    [
        ({}, 20),
        ({"training": {"clients_per_round": 4, "sampling": "poisson"}}, 4),
        ({"training": {"clients_per_round": 13}, "fleet": {"report_goal": 10}}, 10),
    ],
)
def test_cohort_size_is_what_a_round_aims_for(sections, size):
    assert cohort_size(load_task(sections), 20) == size


@pytest.mark.parametrize(
    ("training", "message"),
    [
        ({"clients_per_round": 11}, "is 11, but there are only 10"),
        ({"sampling": "poisson"}, "needs training.clients_per_round"),
        ({"sampling": "fixed", "sampler": len}, "takes the place of training.sampling"),
        ({"sampler": "math:pi"}, "must be a function"),
    ],
)
def test_contradictions_are_refused(training, message):
    with pytest.raises(InputError, match=message):
        scheduler(10, training=training)
