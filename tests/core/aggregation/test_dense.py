import functools
import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedbeam.core.aggregation.dense import Term
from fedbeam.core.aggregation.intrinsics import Aggregation
from fedbeam.core.errors import InputError
from tests.core.aggregation.configs import DOUBLE, INT32, STRING, config, spec

X, W = spec("x", shape=[2]), spec("w", INT32)
ALL = Aggregation(
    [
        config("federated_sum", [X], [spec("sum", shape=[2])]),
        config("federated_mean", [X], [spec("mean", shape=[2])]),
        config("federated_weighted_mean", [X, W], [spec("weighted", shape=[2])]),
    ]
)


def upload(x, w):
    return {"x": np.float32(x), "w": np.int32(w), "extra": np.ones(3, bool)}


def total(uploads):
    return functools.reduce(ALL.merge, map(ALL.accumulate, uploads))


def listed(report):
    assert {values.dtype for values in report.values()} == {np.dtype(np.float32)}
    return {name: values.tolist() for name, values in report.items()}


def test_two_uploads_by_hand():
    report = ALL.report(total([upload([1, 2], 1), upload([5, 10], 3)]))
    assert listed(report) == {"sum": [6, 12], "mean": [3, 6], "weighted": [4, 8]}


def test_no_upload_gives_zeros_and_nan():
    report = ALL.report(None)
    assert report["sum"].tolist() == [0, 0]
    assert np.isnan([report["mean"], report["weighted"]]).all()


def test_a_non_finite_value_spreads_to_its_own_element_only():
    report = ALL.report(total([upload([np.inf, 1], 1), upload([-np.inf, 1], 1)]))
    assert np.isnan(report["sum"]).tolist() == [True, False]


def test_a_presummed_block_merges_with_single_uploads():
    assert ALL.terms == [Term("x"), Term("x", "w"), Term("w")]
    sums = {
        Term("x"): np.array([6, 12]),
        Term("x", "w"): np.array([16, 32]),
        Term("w"): np.int64(4),
    }
    report = ALL.report(ALL.merge(ALL.presummed(sums, 2), ALL.accumulate(upload([0, 0], 4))))
    assert listed(report) == {"sum": [6, 12], "mean": [2, 4], "weighted": [2, 4]}


@given(st.lists(st.tuples(st.integers(-99, 99), st.integers(1, 9)), min_size=2), st.data())
def test_any_split_merges_to_the_same_and_spares_the_right(pairs, data):
    uploads = [upload([x, -x], w) for x, w in pairs]
    cut = data.draw(st.integers(1, len(pairs) - 1))
    right = total(uploads[:cut])
    before = pickle.dumps(right)
    merged = ALL.report(ALL.merge(total(uploads[cut:]), right))
    assert pickle.dumps(right) == before
    assert listed(merged) == listed(ALL.report(total(uploads)))
    values, weights = np.array(pairs).T
    assert merged["weighted"][0] == pytest.approx(np.average(values, weights=weights), rel=1e-6)


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        (upload([1, 2], 0), "above 0"),
        (upload([1, 2, 3], 1), r"float32\[3\], but must be float32\[2\]"),
        ({"x": np.ones(2), "w": np.int32(1)}, "float64"),
        ({"x": np.float32([1, 2])}, "no tensor 'w'"),
    ],
)
def test_a_bad_upload_is_rejected(bad, cause):
    with pytest.raises(InputError, match=cause):
        ALL.accumulate(bad)


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        (config("federated_summ", [X], [X]), "did you mean 'federated_sum'"),
        (config("federated_mean", [W], [W]), "float or double"),
        (config("federated_sum", [spec("s", STRING)], [spec("s", STRING)]), "numeric"),
        (config("federated_sum", [spec("x", shape=[-1])], [X]), "fully known"),
        (config("federated_sum", [X], [spec("x", DOUBLE, [2])]), "dtype and shape"),
        (config("federated_weighted_mean", [X, X], [X]), "one number"),
        (config("federated_sum", [X], [X], ["p"]), "no parameter 'p'"),
    ],
)
def test_a_bad_config_is_refused(bad, cause):
    with pytest.raises(InputError, match=cause):
        Aggregation([bad])
