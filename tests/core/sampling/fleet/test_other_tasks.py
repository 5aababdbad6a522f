"""The fleet and the ledger around a real plan and an analytics query."""

import dp_accounting as dp
import pytest

from fedbeam.pipelines import simulate

SLOW = {"examples_per_second": {"median": 1}, "deadline_seconds": 8}


def test_a_real_plan_runs_on_the_fleet_and_reports_its_own_epsilon(shared, tmp_path):
    """The clients hold 2, 6 and 10 examples."""
    case = shared / "fcp" / "cases" / "keras_train"
    overrides = {"numerator_state/stddev": 0.2, "numerator_state/l2_norm_clip": 0.1}
    task = {
        "data": {"files": case / "clients", "partition": {"by_file": True}},
        "plan": {
            "file": case / "plan.pb",
            "checkpoint": case / "initial.ckp.gz",
            "overrides": overrides,
        },
        "training": {"rounds": 3},
        "fleet": SLOW | {"min_separation": 1},
    }
    run = simulate(task, tmp_path)
    assert run.clients["retry_token"].to_pylist() == [
        *("1:reported", "1:reported", "1:late", "2:late"),
        *("3:reported", "3:reported", "3:late"),
    ]
    once, twice = (dp.get_epsilon_gaussian(2 / count**0.5, 1e-5) for count in (1, 2))
    assert run.rounds["epsilon"].to_pylist() == pytest.approx([once, once, twice])
    assert run.rounds["simulated_seconds"].to_pylist() == [8, 16, 24]


def test_a_query_counts_only_the_clients_who_report_in_time(tmp_path):
    (tmp_path / "visits.csv").write_text("user,page\n" + "a,home\n" * 3 + "b,home\n" * 9)
    task = {
        "data": {"files": tmp_path / "visits.csv", "partition": {"column": "user"}},
        "analytics": {
            "client_sql": "SELECT page, COUNT(*) AS visits FROM examples GROUP BY page",
            "group_by": ["page"],
            "sum": ["visits"],
        },
        "fleet": SLOW,
    }
    assert simulate(task, tmp_path / "run").result.to_pylist() == [{"page": "home", "visits": 3}]
