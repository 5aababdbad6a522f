"""A run that release 0.2.0 began goes on with its mechanisms and its noise."""

import pyarrow as pa
import pytest

from tests.core.analytics.harness import Clients, computation, rows, run

POPULATION = Clients(
    {"k": pa.string(), "v": pa.float64()},
    [[("a", 2.0), ("b", -1.0), ("zero", 0.0)]] * 200,
)
STORED = {"key_columns": ["k"], "sqlite": "3.55.0"}
BOUNDS = {"epsilon": 8, "bounds": {"v": {"linf": 2}}}
PRIVACY = BOUNDS | {"delta": 1e-4, "max_groups": 2}
BY_K = {"client_sql": "SELECT k, v FROM examples", "group_by": "k", "sum": "v", "privacy": PRIVACY}
TASKS = {
    "sums": BY_K,
    "minimum": BY_K | {"min_clients": 3},
    "domain": BY_K | {"privacy": PRIVACY | {"domain": {"k": ["a"]}}},
    "quantile": BY_K | {"group_by": None, "quantiles": {"column": "v"}, "privacy": BOUNDS},
    "bare column": BY_K | {"client_sql": "SELECT k, SUM(v) AS v FROM examples"},
}
RELEASED = {
    "sums": ["a", 254.037424, "b", -144.425228],
    "minimum": ["a", 254.759995, "b", -143.295069, "zero", -1.894915],
    "domain": ["a", 254.037424],
    "quantile": [200.037424, 0.1],
    "bare column": ["a", 200.037424],
}
"""The cells of the answers that the release itself gave."""


@pytest.mark.parametrize("name", TASKS)
def test_a_stored_run_gives_what_its_release_gave(name):
    found = run(POPULATION, TASKS[name], notes=STORED).result
    assert [cell for row in rows(found) for cell in row] == pytest.approx(RELEASED[name])


@pytest.mark.parametrize("notes", [{}, STORED])
def test_workers_build_the_mechanisms_that_the_launcher_did(notes):
    passed_on = computation(POPULATION, BY_K, notes=notes).notes
    found = run(POPULATION, BY_K, notes=passed_on).result
    assert ("zero" in found["k"].to_pylist()) == (notes != STORED)
