import functools
import math
import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fedbeam.core.aggregation import fedsql
from fedbeam.core.aggregation.bounding import Bounds
from fedbeam.core.aggregation.intrinsics import Aggregation
from fedbeam.core.aggregation.mechanisms import Budget, calibrate
from fedbeam.core.errors import InputError, RunError
from tests.core.aggregation.configs import DOUBLE, FLOAT, INT32, INT64, STRING, column, config, spec

KEY, VALUE, TOTAL = column("k", STRING), column("v", INT32), column("total", INT64)
SUM = config(fedsql.SUM, [VALUE], [TOTAL])
GROUP_BY = config(fedsql.GROUP_BY, [KEY], [KEY], inner=[SUM])
STATE = {"epsilon": 1e20, "delta": 1e-6, "max_groups": 2, "linf": 10, "l1": -1.0, "l2": 0.0}


def upload(keys, values):
    return {"k": np.array([key.encode() for key in keys], object), "v": np.int32(values)}


def report(configs, uploads, state=None, seed=0):
    aggregation = Aggregation(configs, state, seed)
    partials = [aggregation.accumulate(each, client) for client, each in enumerate(uploads)]
    total = functools.reduce(aggregation.merge, partials) if partials else None
    return {name: values.tolist() for name, values in aggregation.report(total).items()}


def private(*parameters, value=VALUE, total=TOTAL):
    inner = config(fedsql.PRIVATE_SUM, [value], [total], ["linf", "l1", "l2"])
    names = ["epsilon", "delta", "max_groups", *parameters]
    return [config(fedsql.PRIVATE_GROUP_BY, [KEY], [KEY], names, [inner])]


@given(st.lists(st.lists(st.tuples(st.sampled_from("abcde"), st.integers(-(2**31), 2**31 - 1)))))
def test_groups_come_in_order_of_appearance_with_exact_sums(clients):
    expected = {}
    for key, value in (row for rows in clients for row in rows):
        expected[key.encode()] = expected.get(key.encode(), 0) + value
    uploads = [upload([k for k, _ in rows], [v for _, v in rows]) for rows in clients]
    assert report([GROUP_BY], uploads) == {"k": list(expected), "total": list(expected.values())}


def test_many_uploads_are_compacted_and_the_right_side_is_spared():
    aggregation = Aggregation([GROUP_BY])
    one, total = (
        aggregation.accumulate(upload("ab", [1, 2])),
        aggregation.accumulate(upload("", [])),
    )
    before = pickle.dumps(one)
    for _ in range(1000):
        total = aggregation.merge(total, one)
    assert pickle.dumps(one) == before
    assert len(total.parts[0].tables) < 300
    assert aggregation.report(total)["total"].tolist() == [1000, 2000]


def test_float_keys_compare_by_bits_and_an_unnamed_key_is_not_shown():
    by_float = config(fedsql.GROUP_BY, [column("k", FLOAT)], [column("", FLOAT)], inner=[SUM])
    one = {"k": np.float32([0.0, -0.0, np.nan, np.nan]), "v": np.int32([1, 2, 4, 8])}
    assert report([by_float], [one]) == {"total": [1, 2, 12]}


def test_a_sum_that_stands_alone_comes_last_as_one_group():
    alone = config(fedsql.SUM, [spec("v", INT32)], [spec("all", INT32)])
    found = report([alone, GROUP_BY], [upload("ab", [1, 2]), upload("a", [4])])
    assert list(found.items()) == [("k", [b"a", b"b"]), ("total", [5, 2]), ("all", [7])]
    assert report([alone], []) == {"all": []}
    with pytest.raises(RunError, match="overflows int32"):
        report([alone], [upload("a", [2**30])] * 2)


def test_columns_of_different_lengths_are_rejected():
    with pytest.raises(InputError, match="one length"):
        report([GROUP_BY], [upload("ab", [1])])


def test_the_servers_minimum_counts_rows_and_shuffles():
    name = "min_contributors_to_group"
    guarded = config(fedsql.GROUP_BY, [KEY], [KEY], [name], [SUM])
    keys = [f"{index:02}" for index in range(20)]
    found = report([guarded], [upload([*keys, *keys, "rare"], [1] * 41)], {name: 2})["k"]
    assert found != sorted(found) == [key.encode() for key in keys]


def test_a_private_sum_clamps_to_zero_scales_and_truncates():
    state = STATE | {
        "max_groups": 3,
        "l1": 8,
        "key_names": [b"k"],
        "keys": [b"z", b"a", b"b", b"c"],
    }
    state = {
        name: np.array(v, object if isinstance(v, list) else None) for name, v in state.items()
    }
    found = report(private("key_names", "keys"), [upload("aabc", [8, 9, 5, -3])], state)
    assert found == {"k": [b"z", b"a", b"b", b"c"], "total": [0, 5, 2, 0]}


@pytest.mark.parametrize(
    ("value", "expected"), [(np.nan, 9), (np.inf, 19), (-np.inf, 9), (1e308, 19)]
)
def test_a_non_finite_value_stays_within_the_bound(value, expected):
    configs = private(value=column("v", DOUBLE), total=column("total", DOUBLE))
    uploads = [upload("a", 0) | {"v": np.array([each])} for each in [1.0] * 9 + [value]]
    assert report(configs, uploads, STATE)["total"] == [expected]


def test_noise_follows_the_seed_and_no_upload_shows_no_group():
    uploads, state = [upload("a", [10])] * 200, STATE | {"epsilon": 1.0}
    answers = [report(private(), uploads, state, seed)["total"] for seed in (0, 0, 1)]
    assert answers[0] == answers[1] != answers[2]
    assert answers[0] == pytest.approx([2000], abs=400)
    assert report(private(), [], state) == {"k": [], "total": []}


def listed(*values):
    return np.array([value.encode() for value in values], object)


DOMAIN = {"key_names": listed("k"), "k": listed("a", "b", "c")}
MINIMUM = "min_contributors_to_group"


def test_keys_are_filtered_before_a_clients_groups_are_bounded():
    uploads = [upload("wxaybz", [1] * 6)] * 30
    assert report(private(*DOMAIN), uploads, STATE | DOMAIN)["total"] == [30, 30, 0]


def test_only_linf_clamps_a_negative_sum():
    uploads, state = [upload("ab", [-3, 1])] * 10, STATE | DOMAIN | {"l1": 8}
    assert report(private(*DOMAIN), uploads, state)["total"] == [0, 10, 0]
    assert report(private(*DOMAIN), uploads, state | {"linf": -1})["total"] == [-30, 10, 0]


def test_a_minimum_with_a_domain_shows_the_listed_groups_that_reach_it():
    uploads = [upload("ax", [1, 1])] * 3 + [upload("b", [1])] * 2
    found = report(private(*DOMAIN, MINIMUM), uploads, STATE | DOMAIN | {MINIMUM: 3})
    assert found == {"k": [b"a"], "total": [3]}


def test_with_no_keys_the_noise_is_that_of_one_group():
    values = column("v", DOUBLE)
    inner = config(fedsql.PRIVATE_SUM, [values], [values], ["linf", "l1", "l2"])
    configs = [config(fedsql.PRIVATE_GROUP_BY, [], [], ["epsilon", "delta", "max_groups"], [inner])]
    (part,) = Aggregation(configs, STATE | {"epsilon": 1, "max_groups": 8, "linf": 1}, 0).intrinsics
    releases = part.statistic.release(part.total(None), map(part.draw, range(1500)))
    assert np.std([each.table["v"][0].as_py() for each in releases]) == pytest.approx(2.83, rel=0.1)


def test_only_a_private_group_by_rejects_a_key_of_over_256_bytes():
    longest, longer = upload(["é" * 128], [1]), upload(["é" * 128 + "x"], [1])
    assert report(private(), [longest], STATE)["total"] == [1]
    assert report([GROUP_BY], [longer])["total"] == [1]
    with pytest.raises(InputError, match="'k' has a key of over 256 bytes"):
        report(private(), [longer], STATE)


@pytest.mark.parametrize("prefix", ["", "visits/"])
@given(st.randoms())
@settings(max_examples=10)
def test_parameters_are_found_by_name_in_any_order(prefix, random):
    outer = {"epsilon": 1e20, "delta": 1e-6, "max_groups_contributed": 3, MINIMUM: 2}
    outer = {prefix + name: value for name, value in outer.items()}
    outer |= {prefix + "key_names": listed("time_delta"), "time_delta": listed("a", "b", "c")}
    bounds = {prefix + "L_inf": 6, prefix + "L_1": 4, prefix + "L_2": -1}
    inner = config(fedsql.PRIVATE_SUM, [VALUE], [TOTAL], random.sample(list(bounds), 3))
    names = random.sample(list(outer), len(outer))
    configs = [config(fedsql.PRIVATE_GROUP_BY, [KEY], [KEY], names, [inner])]
    uploads = [upload("abx", [50, 2, 9])] * 2 + [upload("c", [1])]
    found = report(configs, uploads, outer | bounds)
    assert dict(zip(found["k"], found["total"], strict=True)) == {b"a": 6, b"b": 2}


def test_calibration_by_hand():
    laplace = calibrate(Budget(0.5, 1e-6), Bounds(linf=3, l1=4), 2, selects=True)
    each = 1 - (1 - 1e-6) ** (1 / 4)
    assert laplace.stddev == pytest.approx(math.sqrt(2) * 16)
    assert laplace.threshold == pytest.approx(3 - 16 * math.log(2 * each))


def test_calibration_agrees_with_googles_library():
    # PyDP 1.1.5: create_partition_strategy(name, 1, 1e-6, 2 * max_groups).threshold
    laplace = calibrate(Budget(1, 1e-6), Bounds(linf=1), 1, selects=True)
    gaussian = calibrate(Budget(1, 1e-6), Bounds(linf=1), 50, selects=True)
    assert (laplace.name, laplace.threshold) == ("laplace", pytest.approx(28.63102, rel=1e-6))
    assert (gaussian.name, gaussian.threshold) == ("gaussian", pytest.approx(251.272, rel=1e-3))


@pytest.mark.parametrize("epsilon", [1e-9, 1e-3, 1e3, 1e9, 1e19])
def test_any_epsilon_gets_some_noise(epsilon):
    assert 0 < calibrate(Budget(epsilon, 1e-9), Bounds(l2=1), 1, selects=False).stddev < np.inf


def median(epsilon, numbers):
    inner = config(fedsql.QUANTILE, [spec("x", DOUBLE)], [spec("median", DOUBLE)], ["q"])
    bundle = config(fedsql.BUNDLE, [], [], ["epsilon", "delta"], [inner])
    state = {"epsilon": epsilon, "delta": 0.0, "q": 0.5}
    return report([bundle], [{"x": np.float64(number)} for number in numbers], state)["median"]


def test_a_private_quantile_is_the_top_of_a_bucket():
    assert median(1e6, [1, 2.34, 900]) == 2.4
    assert median(1e6, [1, 102, np.inf, np.nan]) == pytest.approx(100 * 1.01**2)
    assert median(1e20, [1, 2.34, 900]) == 2.34
    assert median(1.0, []) >= 0.1


@pytest.mark.parametrize(
    ("configs", "changes", "cause"),
    [
        (private(), {"delta": 0.0}, "delta between"),
        (private(), {"max_groups": 0}, "max_groups"),
        (private(), {"linf": -1}, "needs its linf"),
        (private("l1"), {}, "named min_contributors_to_group"),
        (private("key_names"), DOMAIN, "a domain for the key 'k'"),
        (private(*DOMAIN), DOMAIN | {"k": [1]}, "in the key's dtype"),
        (private(MINIMUM), {MINIMUM: 0}, "of 1 or more"),
        (private(total=column("total", FLOAT)), {}, "same dtype"),
        ([config(fedsql.GROUP_BY, [KEY], [], inner=[SUM])], {}, "an output for each key"),
        ([config(fedsql.GROUP_BY, [], [], inner=[GROUP_BY])], {}, "to be GoogleSQL:sum"),
        ([GROUP_BY, GROUP_BY], {}, "two aggregations give"),
    ],
)
def test_a_bad_config_is_refused(configs, changes, cause):
    with pytest.raises(InputError, match=cause):
        Aggregation(configs, STATE | changes)
