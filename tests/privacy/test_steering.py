"""Tasks in which one client's number of examples could change who else reports."""

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from fedbeam.core.errors import InputError
from fedbeam.core.privacy.ledger import build_ledger
from fedbeam.core.stores.writing import write_store
from fedbeam.core.task.loading import load_task
from fedbeam.pipelines import simulate
from tests.sampling.harness import play, scheduler

SPEED = {"examples_per_second": {"median": 1, "sigma": 0.3}}
RACE = SPEED | {"deadline_seconds": 12}
SMALL = {"min_examples": 5}
DRAWN = {"rounds": 12, "clients_per_round": 4}
TREE = {"noise_multiplier": 1, "mechanism": "tree"}


def assumptions(fleet, training=DRAWN, privacy=TREE):
    task = load_task({"training": training, "fleet": fleet, "privacy": privacy})
    return build_ledger(task, np.arange(8)).assumptions


@pytest.mark.parametrize(
    ("fleet", "training", "cause"),
    [
        (SMALL | {"min_reports": 2}, {}, "min_examples.*fleet.min_reports"),
        (RACE | {"min_separation": 1}, DRAWN, "examples_per_second.*fleet.min_separation"),
        (SPEED | {"report_goal": 3}, DRAWN, "fleet.report_goal"),
        (SPEED | {"availability": {"hours": 8}}, DRAWN, "moves the clock.*daily availability"),
        (None, DRAWN | {"sampler": len}, "training.sampler is shown it"),
    ],
)
def test_it_is_refused_unless_the_numbers_are_public(fleet, training, cause):
    with pytest.raises(InputError, match=f"{cause}.*training.public_counts"):
        assumptions(fleet, training)
    declared = assumptions(fleet, training | {"public_counts": True})
    assert "so are the numbers of examples" in declared
    assert "no guarantee" in assumptions(fleet, training, {"noise_multiplier": 0})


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
def test_in_a_task_that_is_accepted_it_changes_nothing_for_the_others(parts, rounds, drawn):
    fleet = {key: value for part in parts for key, value in part.items()}
    training = {"rounds": rounds, "clients_per_round": drawn}
    try:
        assumptions(fleet, training)
    except InputError as error:
        assert "public_counts" in str(error)
        assume(False)
    assert others_used(1, fleet, training) == others_used(9999, fleet, training)


def test_a_private_query_is_refused_too_and_may_declare_them_on_a_resume(tmp_path):
    write_store(tmp_path / "store", {name: pa.table({"v": [1] * 6}) for name in "abc"})
    privacy = {"epsilon": 1, "bounds": {"v": {"linf": 2}}}
    task = {
        "data": {"store": tmp_path / "store"},
        "analytics": {"client_sql": "SELECT v FROM examples", "sum": "v", "privacy": privacy},
        "fleet": SMALL | {"report_goal": 2},
    }
    simulate(task, tmp_path / "out")
    with pytest.raises(InputError, match=r"matters to fleet\.report_goal"):
        simulate(task, tmp_path / "out", {"training.rounds": 2})
    run = simulate(task, tmp_path / "out", {"training.rounds": 2, "training.public_counts": True})
    assert run.rounds.num_rows == 2
    assert "so are the numbers of examples" in run.record["privacy"]["assumptions"]
