"""Tasks in which one client's number of examples could change who else reports."""

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from fedbeam.core.privacy.budgeting import open_accounts
from fedbeam.core.stores.writing import write_store
from fedbeam.core.task.reading import load_task
from fedbeam.pipelines import simulate
from tests.core.sampling.harness import play, scheduler

SPEED = {"examples_per_second": {"median": 1, "sigma": 0.3}}
RACE = SPEED | {"deadline_seconds": 12}
SMALL = {"min_examples": 5}
DRAWN = {"rounds": 12, "clients_per_round": 4}
TREE = {"noise_multiplier": 1, "mechanism": "tree"}


def assumptions(fleet, training):
    task = load_task({"training": training, "fleet": fleet, "privacy": TREE})
    return open_accounts(task, np.arange(8)).ledger.assumptions


@pytest.mark.parametrize(
    ("fleet", "training"),
    [
        (SMALL | {"min_reports": 2}, {}),
        (RACE | {"min_separation": 1}, DRAWN),
        (SPEED | {"report_goal": 3}, DRAWN),
        (SPEED | {"availability": {"hours": 8}}, DRAWN),
        (None, DRAWN | {"sampler": len}),
    ],
)
def test_the_numbers_are_then_stated_to_be_public(fleet, training):
    assert "so are the numbers of examples" in assumptions(fleet, training)


@pytest.mark.parametrize(
    ("fleet", "training"),
    [
        (RACE | SMALL | {"dropout": 0.1, "report_goal": 4}, DRAWN),
        (SPEED | {"min_reports": 2, "min_separation": 1}, DRAWN),
        (RACE | {"min_separation": 1}, {"rounds": 12}),
        (RACE | {"availability": {"hours": 8}}, {"rounds": 1}),
    ],
)
def test_numbers_that_reach_nobody_else_stay_within_epsilon(fleet, training):
    assert "numbers of examples" not in assumptions(fleet, training)


def others_used(size, fleet, training):
    """Whose reports each round uses, but for the first client, which holds `size` examples."""
    built = scheduler([size] + [10] * 7, training=training, fleet=fleet, privacy=TREE)
    played = play(built, training["rounds"])
    return [set() if each.abandoned else set(each.participants) - {0} for each in played]


def test_one_client_s_size_can_bring_in_all_the_others():
    fleet, training = SMALL | {"min_reports": 8}, {"rounds": 1}
    assert [len(others_used(size, fleet, training)[0]) for size in (4, 5)] == [0, 7]


PARTS = [
    *(SPEED, RACE, SMALL, {"dropout": 0.2}, {"report_goal": 4}, {"min_reports": 4}),
    *({"min_separation": 1}, {"max_participations": 3}, {"retry": {"after_success_seconds": 15}}),
    {"availability": {"hours": 12}, "pause_seconds": 3000},
]


@settings(max_examples=200)
@given(
    st.lists(st.sampled_from(PARTS), max_size=4),
    st.sampled_from([1, 12]),
    st.sampled_from([4, None]),
)
def test_where_they_are_not_a_size_changes_nothing_for_the_others(parts, rounds, drawn):
    fleet = {key: value for part in parts for key, value in part.items()}
    training = {"rounds": rounds, "clients_per_round": drawn}
    assume("numbers of examples" not in assumptions(fleet, training))
    assert others_used(1, fleet, training) == others_used(9999, fleet, training)


def test_a_private_query_states_it_once_it_has_several_rounds(tmp_path):
    write_store(tmp_path / "store", {name: pa.table({"v": [1] * 6}) for name in "abc"})
    privacy = {"epsilon": 1, "bounds": {"v": {"linf": 2}}}
    task = {
        "data": {"store": tmp_path / "store"},
        "analytics": {"client_sql": "SELECT v FROM examples", "sum": "v", "privacy": privacy},
        "fleet": SMALL | {"report_goal": 2},
    }
    for rounds in 1, 2:
        run = simulate(task, tmp_path / "out", {"training.rounds": rounds})
        assert ("numbers of examples" in run.record["privacy"]["assumptions"]) == (rounds == 2)
