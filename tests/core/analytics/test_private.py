import datetime
import math

import numpy as np
import pyarrow as pa
import pytest
from dp_accounting import get_sigma_gaussian
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from fedbeam.core.errors import InputError
from tests.core.aggregation.test_group_selection import recurrence
from tests.core.analytics.harness import Clients, computation, rows, run

SCHEMA = {"k": pa.string(), "v": pa.float64()}
NOISELESS = 1e20
SIGMA = get_sigma_gaussian(0.5, 0.25e-6)


def task(epsilon=NOISELESS, bounds=None, max_groups=1, domain=None, delta=1e-6, by=None, **keys):
    privacy = {"epsilon": epsilon, "delta": delta, "max_groups": max_groups, "choose_groups_by": by}
    privacy |= {"bounds": {"v": bounds or {"linf": 1}}, "domain": domain and {"k": domain}}
    sql = "SELECT k, v FROM examples"
    return {"client_sql": sql, "group_by": "k", "sum": "v", "privacy": privacy} | keys


@pytest.mark.parametrize(
    ("bounds", "expected"),
    [
        ({"linf": 5}, [5, -5]),
        ({"linf": 5, "non_negative": True}, [5, 0]),
        ({"l1": 7}, [3, -4]),
        ({"l2": 2.5}, [1.5, -2]),
        ({"linf": 6, "l1": 6}, [3, -3]),
        ({"linf": 9, "l1": 15, "l2": 11}, [6, -8]),
    ],
)
def test_bounds_by_hand(bounds, expected):
    population = Clients(SCHEMA, [[("a", 2), ("b", -8), ("a", 4)]])
    found = run(population, task(bounds=bounds, max_groups=2, domain=["a", "b"]))
    assert found.result["v"].to_pylist() == expected


@given(
    st.lists(
        st.lists(st.tuples(st.sampled_from("abcde"), st.floats() | st.floats(-3, 3)), max_size=7),
        min_size=2,
        max_size=5,
    ),
    st.dictionaries(st.sampled_from(["linf", "l1", "l2"]), st.floats(0.5, 4), min_size=1),
    st.integers(1, 4),
)
@settings(max_examples=30)
def test_removing_a_client_moves_the_bounded_sums_by_its_bounds_at_most(clients, bounds, most):
    def bounded(clients):
        keys = task(bounds=bounds, max_groups=most, domain=list("abcde"), errors={"draws": 1})
        return run(Clients(SCHEMA, clients), keys, [2]).result["v"].to_numpy()

    everyone = bounded(clients)
    for gone in range(len(clients)):
        change = everyone - bounded([*clients[:gone], [], *clients[gone + 1 :]])
        assert np.count_nonzero(abs(change) > 1e-9) <= most
        for name, order in ("linf", np.inf), ("l1", 1), ("l2", 2):
            assert np.linalg.norm(change, order) <= bounds.get(name, np.inf) + 1e-9


def test_one_nan_and_one_infinite_value_among_ten_clients():
    clients = [[("a", 1.0)]] * 8 + [[("a", np.nan)], [("a", np.inf)]]
    assert rows(run(Clients(SCHEMA, clients), task(bounds={"linf": 3})).result) == [("a", 11)]


def test_a_client_chooses_its_groups_uniformly():
    population = Clients(SCHEMA, [[(key, 1) for key in "abcd"]] * 1000)
    counts = run(population, task(max_groups=2)).result["v"].to_numpy()
    assert counts.sum() == 2000
    assert stats.chisquare(counts).pvalue > 0.01


def test_a_group_that_nobody_chose_is_never_shown():
    found = run(Clients(SCHEMA, [[("a", 1), ("b", 1), ("c", 1)]]), task())
    assert (found.result.num_rows, found.exact.num_rows) == (1, 3)


@pytest.mark.parametrize(
    ("max_groups", "name", "distribution"),
    [
        (1, "laplace", stats.laplace(scale=2)),
        # Google's differential privacy library gives 4.2266 for each unit of L2 sensitivity.
        (100, "gaussian", stats.norm(scale=20 * 4.2266)),
    ],
)
def test_the_noise_has_the_smaller_of_two_distributions(max_groups, name, distribution):
    keys = task(1.0, max_groups=max_groups, domain=[f"k{index}" for index in range(4000)])
    found = run(Clients(SCHEMA, [[("outside", 1)]]), keys)
    assert found.result.num_rows == 4000
    assert stats.kstest(found.result["v"].to_numpy(), distribution.cdf).pvalue > 0.01
    assert found.errors["mechanism"][0].as_py() == name
    assert found.errors["noise_stddev"][0].as_py() == pytest.approx(distribution.std(), rel=1e-3)


def test_sums_and_quantiles_share_epsilon_and_not_noise():
    privacy = {"epsilon": 0.9, "bounds": {"v": {"linf": 1}, "w": {"linf": 1}}}
    keys = {"client_sql": "SELECT v, v AS w FROM examples", "sum": ["v", "w"], "privacy": privacy}
    found = run(Clients(SCHEMA, [[("a", 1)]]), keys | {"quantiles": {"column": "v"}})
    assert found.errors["noise_stddev"].to_numpy() == pytest.approx(math.sqrt(2) * 2 / 0.3)
    assert found.result["v"] != found.result["w"]
    assert (found.metrics["epsilon"], found.metrics["delta"]) == (0.9, 0)


@pytest.mark.parametrize("keys", [{}, {"by": "sums"}])
def test_a_lone_clients_key_is_shown_with_probability_delta_at_most(keys):
    population = Clients(SCHEMA, [[(f"k{index}", 1)] for index in range(2000)])
    shown = run(population, task(1.0, delta=0.02, **keys)).errors["groups_released"].to_numpy()
    assert 0.002 < shown.mean() / 2000 < 0.02


def test_a_minimum_of_clients_chooses_keys_whatever_their_sums():
    clients = [[("zero", 0)]] * 500 + [[("rare", 1)]] * 299
    found = run(Clients(SCHEMA, clients), task(2.0, min_clients=300))
    assert found.result["k"].to_pylist() == ["zero"]
    assert run(Clients(SCHEMA, clients), task(2.0)).result["k"].to_pylist() == ["rare", "zero"]
    assert run(Clients(SCHEMA, clients), task(2.0, by="sums")).result["k"].to_pylist() == ["rare"]


@pytest.mark.parametrize(
    ("max_groups", "clients", "chance"),
    [
        (1, 52, recurrence(52, 0.5 / 2, 0.5e-6 / 2)[-1]),
        # Gaussian noise for an L2 sensitivity of 4, with half of the selection's delta for the
        # threshold, which each of 16 groups may pass.
        (8, 180, stats.norm.sf(stats.norm.isf(0.25e-6 / 16) - 179 / (4 * SIGMA))),
    ],
)
def test_groups_are_chosen_with_half_the_budget_for_replacing_a_client(max_groups, clients, chance):
    population = Clients(SCHEMA, [[(f"k{n % 20}", 0)] for n in range(20 * clients)])
    found = run(population, task(1.0, max_groups=max_groups, errors={"draws": 200}))
    assert 0.1 < chance < 0.9
    assert found.errors["groups_released"].to_numpy().mean() / 20 == pytest.approx(chance, abs=0.03)
    # Laplace noise of scale 2 max_groups / (epsilon / 2) has that mean magnitude.
    noise = found.errors["noise_error"].to_numpy().sum()
    assert noise / found.errors["groups_released"].to_numpy().sum() == pytest.approx(
        4 * max_groups, rel=0.1
    )


def test_groups_outside_the_domain_use_up_no_bound():
    population = Clients(SCHEMA, [[(key, 4) for key in ("a", "b", "x", "y", None)]] * 50)
    found = run(population, task(bounds={"l1": 8}, max_groups=2, domain=["a", "b", "c"]), [20])
    assert rows(found.result) == [("a", 200), ("b", 200), ("c", 0)]
    assert rows(found.errors.select(["bounding_error", "dropped_error"]))[0] == (0, 600)


def test_a_domain_and_a_minimum_both_leave_groups_out():
    clients = [[("in", 1), ("out", 1)]] * 300 + [[("rare", 1)]] * 99
    found = run(Clients(SCHEMA, clients), task(9.0, domain=["in", "rare", "none"], min_clients=100))
    assert rows(found.result) == [("in", pytest.approx(300, abs=5))]


@pytest.mark.parametrize(("least", "expected"), [(50, 1), (101, 0)])
def test_a_minimum_can_hide_the_one_group_of_a_task_with_no_keys(least, expected):
    keys = task(4.0, max_groups=None, group_by=None, min_clients=least)
    assert run(Clients(SCHEMA, [[("a", 1)]] * 100), keys).result.num_rows == expected


def test_the_private_table_holds_the_answer_alone_in_key_order():
    clients = [[(key, 1)] for key in "cab" * 100] + [[("secret", 1)]]
    found = run(Clients(SCHEMA, clients), task(1.0))
    assert found.result.column_names == ["k", "v"]
    assert found.result["k"].to_pylist() == ["a", "b", "c"]
    assert 100 not in found.result["v"].to_pylist()
    assert run(Clients(SCHEMA, clients[::-1]), task(1.0), [7, 90]).result == found.result
    assert run(Clients(SCHEMA, clients), task(1.0), seed=1).result != found.result


def test_the_error_is_split_for_each_epsilon_and_draw():
    clients = [[("big", 3)]] * 1000 + [[("rare", 5)]]
    found = run(
        Clients(SCHEMA, clients),
        task(1.0, {"linf": 2}, by="sums", errors={"epsilons": 10, "draws": 200}),
    )
    errors = {name: np.array(values) for name, values in found.errors.to_pydict().items()}
    assert errors["epsilon"].tolist() == [1] * 200 + [10] * 200
    assert set(errors["magnitude"]) == {3005}
    assert set(errors["bounding_error"]) == {1003}
    assert set(errors["dropped_error"]) == {2}
    # The mean magnitude of Laplace noise is its scale, 2 * linf / epsilon.
    assert errors["noise_error"].reshape(2, -1).mean(1) == pytest.approx([4, 0.4], rel=0.2)
    ((_, private),) = rows(found.result)
    assert errors["noise_error"][0] == abs(private - 2000)
    assert errors["total_error"][0] == pytest.approx(3005 - private)
    assert found.metrics["relative_error"] == errors["relative_error"][0]


def test_a_domain_gives_every_combination_in_the_datas_types():
    schema = {"k": pa.date32(), "n": pa.int32(), "v": pa.int64()}
    day = datetime.date(2024, 1, 1)
    keys = task(client_sql="SELECT * FROM examples", group_by=["k", "n"])
    keys["privacy"]["domain"] = {"k": [day, None], "n": [7, 8]}
    found = run(Clients(schema, [[(day, 8, 1)], [(None, 7, 1)], [(day, 9, 1)]]), keys)
    assert rows(found.result) == [(day, 7, 0), (None, 7, 1), (day, 8, 1), (None, 8, 0)]


def test_a_private_quantile_is_near_the_exact_one_and_takes_one_number_a_client():
    numbers = np.random.default_rng(0).lognormal(4, 1, 2000)
    clients = [[("a", number)] for number in numbers] + [[("a", 1e9)] * 3000]
    quantiles = [{"column": "v", "quantile": quantile} for quantile in (0.5, 0.9)]
    keys = {"client_sql": "SELECT v FROM examples", "quantiles": quantiles}
    found = run(Clients(SCHEMA, clients), keys | {"privacy": {"epsilon": 4}})
    assert rows(found.result)[0] == pytest.approx(np.quantile(numbers, [0.5, 0.9]), rel=0.05)
    assert rows(found.exact) == [(1e9, 1e9)]


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        (task(delta=None), "needs a delta above 0"),
        (task(bounds={"l2": 1}, by="sums"), "needs its linf"),
        (task(bounds={"l2": 1}, delta=None, domain=["a"]), "l2 and a delta"),
        (task(max_groups=None), "max_groups is required"),
        (task(group_by=None), "max_groups has no effect"),
        (task(domain=["a", "a"]), "each once"),
        (task(domain=["1", "01"], client_sql="SELECT 1 AS k, 1 AS v"), "each once"),
        (task(domain=["a"], client_sql="SELECT 1 AS k, 1 AS v"), "domain of 'k' must be int64"),
        (task(domain=["a"], min_clients=2, delta=None), "needs a delta above 0$"),
        (task(domain=["a"], by="sums"), "choose_groups_by has no effect"),
        (task(min_clients=2, by="sums"), "no min_clients"),
        (task(sum="w", client_sql="SELECT k, v AS w FROM examples"), "bounds: unknown 'v'"),
        (task(quantiles={"column": "v", "min": 1, "max": 1}), "must be below max"),
        (task(quantiles={"column": "v", "min": 0}, privacy=None), "min needs analytics.privacy"),
        (task(privacy=None, errors={"draws": 2}), "errors needs"),
        (task(group_by="v", privacy=None), "'v' twice"),
        (task(client_sql=None), "client_sql is required"),
    ],
)
def test_a_task_that_cannot_keep_its_promise_is_refused(keys, cause):
    with pytest.raises(InputError, match=cause):
        computation(Clients(SCHEMA, [[("a", 1)]]), keys)
