"""A task's quantiles: exact and private, over all clients and by group."""

import math

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from fedbeam.core.aggregation import number_lists, quantile_scan
from fedbeam.core.aggregation.group_by import QuantileColumn
from fedbeam.core.aggregation.quantile_scan import QuantileScan, scan_noise
from tests.core.analytics.harness import Clients, rows, run

SCHEMA = {"k": pa.string(), "v": pa.float64()}
NORMAL = np.random.default_rng(0).normal(size=1500)


def task(*quantiles, privacy=None, **keys):
    listed = [{"column": "v"} | (q if isinstance(q, dict) else {"quantile": q}) for q in quantiles]
    sql = "SELECT k, v FROM examples"
    return {"client_sql": sql, "quantiles": listed, "privacy": privacy} | keys


def one_each(numbers, key="a"):
    return [[(key, number)] for number in numbers]


@given(
    st.lists(
        st.lists(st.tuples(st.sampled_from(["a", "b", None]), st.none() | st.floats(-9, 9))),
        min_size=2,
        max_size=5,
    )
)
@settings(max_examples=30)
def test_exact_quantiles_by_group(clients):
    expected = []
    for key in "a", "b", None:
        values = [v for each in clients for k, v in each if k == key]
        numbers = sorted(v for v in values if v is not None) or [None]
        if values:
            expected.append((key, numbers[len(numbers) // 4], numbers[len(numbers) // 2]))
    assert (
        rows(run(Clients(SCHEMA, clients), task(0.25, 0.5, group_by="k"), [1]).result) == expected
    )


def test_a_minimum_of_clients_hides_a_groups_quantile():
    clients = [[("a", 1), ("b", 2), ("b", 3)], [("a", 5)]]
    found = run(Clients(SCHEMA, clients), task(0.5, group_by="k", min_clients=2))
    assert rows(found.result) == [("a", 5)]


@pytest.mark.parametrize(("mean", "spread"), [(-70, 5), (3e-4, 1e-4), (0, 1e-9), (-4e12, 1e12)])
def test_private_quantiles_of_any_sign_and_size(mean, spread):
    numbers, quantiles = mean + spread * NORMAL, (0.05, 0.5, 0.95)
    found = run(Clients(SCHEMA, one_each(numbers)), task(*quantiles, privacy={"epsilon": 6}))
    assert rows(found.result)[0] == pytest.approx(np.quantile(numbers, quantiles), abs=spread / 8)


def test_a_range_clamps_and_gives_finer_steps():
    limits = {"min": 1_700_000_000, "max": 1_700_001_000}
    keys = task(limits, limits | {"quantile": 0.99}, privacy={"epsilon": 8})
    found = run(Clients(SCHEMA, one_each(1_700_000_900 + 100 * NORMAL)), keys)
    assert rows(found.result) == [(pytest.approx(1_700_000_900, abs=8), 1_700_001_000)]


def test_private_quantiles_by_group_stand_beside_a_sum():
    clients = one_each(NORMAL - 20, "cold") + one_each(NORMAL + 30, "hot") + [[("secret", 1)]]
    privacy = {"epsilon": 4, "delta": 1e-7, "max_groups": 1, "bounds": {"v": {"linf": 40}}}
    keys = task(0.5, group_by="k", sum="v", privacy=privacy)
    found = run(Clients(SCHEMA, clients), keys, [700, 2000])
    assert rows(found.result) == [
        ("cold", pytest.approx(-30_000, rel=0.02), pytest.approx(-20, abs=0.2)),
        ("hot", pytest.approx(45_000, rel=0.02), pytest.approx(30, abs=0.2)),
    ]
    # Half of epsilon chooses the groups, and each column has a quarter.
    assert found.errors["noise_stddev"].to_pylist()[:2] == pytest.approx([80 * 2**0.5, 2 * 2**0.5])


def test_a_group_of_too_few_clients_has_null_and_a_warning(caplog):
    clients = [[("many", 7), ("outside", 1)]] * 500 + one_each([1, 2, 3], "few")
    privacy = {"epsilon": 1, "max_groups": 1, "domain": {"k": ["many", "few", "none"]}}
    found = run(Clients(SCHEMA, clients), task(0.5, group_by="k", privacy=privacy))
    assert rows(found.result) == [("many", 7), ("few", None), ("none", None)]
    assert "v_p50 is null in 2 of 3 groups" in caplog.text


def test_a_client_gives_each_group_one_of_its_numbers_at_random():
    examples = [(key, v) for key in "ab" for v in (1, 2, 3, 4, None)]
    privacy = {"epsilon": 1e20, "delta": 1e-6, "max_groups": 2}
    keys = task(0.2, 0.3, 0.7, 0.8, group_by="k", privacy=privacy)
    clients = [examples] * 800 + [[("a", 99)] * 5000]
    assert rows(run(Clients(SCHEMA, clients), keys).result) == [(key, 1, 2, 3, 4) for key in "ab"]


GRID = np.arange(4.0)


def chances(numbers, quantile, scale):
    """Of null and of each point of GRID, by integrating a plain scan over its target's noise."""
    noise = np.linspace(-40, 40, 8001) * scale
    counts = [sum(x <= p if quantile >= 0.5 else x >= 3 - p for x in numbers) for p in GRID]
    counts = np.array([scale * math.log(len(GRID) / 4e-3), *counts])
    targets = max(quantile, 1 - quantile) * len(numbers) + noise
    passes = stats.laplace.sf(targets[:, None] - counts, scale=scale)
    passes[:, -1] = 1
    reached = np.cumprod(np.insert(1 - passes[:, :-1], 0, 1, axis=1), axis=1)
    found = np.average(reached * passes, 0, stats.laplace.pdf(noise, scale=scale))
    return found if quantile >= 0.5 else found[[0, 4, 3, 2, 1]]


@pytest.mark.parametrize("quantile", [0.3, 0.5, 0.9])
def test_the_scan_that_skips_has_the_distribution_of_a_plain_one(quantile, monkeypatch):
    monkeypatch.setattr(quantile_scan, "grid", lambda *_: GRID)
    numbers, size = [0.0] * 14 + [2.0] * 12 + [3.0] * 4, 40_000
    lists = number_lists.collect(np.tile(numbers, size), np.repeat(np.arange(size), 30), size)
    scan = QuantileScan(QuantileColumn("v", "v", quantile), pa.chunked_array([lists]))
    drawn = scan.draw(scan_noise(quantile, 1.0, None), np.random.default_rng(0))
    shares = np.bincount(np.nan_to_num(drawn + 1).astype(int), minlength=5) / size
    assert shares == pytest.approx(chances(numbers, quantile, 2.0), abs=0.008)


@pytest.mark.parametrize("quantile", [0.1, 0.5, 0.75])
def test_replacing_a_client_costs_epsilon_at_most(quantile):
    rng, losses = np.random.default_rng(0), {"joins": [], "changes": []}
    scale = scan_noise(quantile, 1.0, 1).stddev / math.sqrt(2)
    for _ in range(40):
        others = list(rng.choice(GRID, rng.integers(120), p=rng.dirichlet([0.3] * 4)))
        without = np.log(chances(others, quantile, scale))
        with_one = np.log([chances([*others, point], quantile, scale) for point in GRID])
        losses["joins"].append(with_one - without)
        losses["changes"].append(np.ptp(with_one, axis=0))
    assert np.max(losses["changes"]) <= 1.001
    # It joins one group and leaves another.
    assert 0.5 < np.max(losses["joins"]) - np.min(losses["joins"]) <= 1.001


@pytest.mark.parametrize("clients", [20, 50, 65, 80, 200])
def test_a_scan_seldom_stops_before_the_data(clients):
    size = 20_000
    groups = np.repeat(np.arange(size), clients)
    lists = number_lists.collect(np.full(len(groups), 5.0), groups, size)
    scan = QuantileScan(QuantileColumn("v", "v", 0.5), pa.chunked_array([lists]))
    drawn = scan.draw(scan_noise(0.5, 1.0, None), np.random.default_rng(0))
    assert np.mean(drawn < 5) < 0.0016
    assert clients < 200 or np.all(drawn == 5)
