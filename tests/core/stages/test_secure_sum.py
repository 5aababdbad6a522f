import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from fedbeam.core.errors import InputError, RunError
from tests.core.stages.harness import Server


def secure(size=1, counts=(1,) * 10, training=None, **keys):
    return Server(size, counts, training=training, aggregation={"secure_sum": keys})


def test_three_rounds_by_hand():
    server = secure(2, counts=[3, 1], range=3.5, bits=4)  # A grid of halves; a sum of 6 bits.
    assert [list(u) for u, _ in server.uploads([[1.1, -0.8]], examples=[3])] == [[6, 64 - 6]]
    assert_allclose(server.round([[1.1, -0.8], [0.3, -3]], examples=[3, 1]), [0.875, -1.5])
    assert_allclose(server.round([[-9, 9], [-3.5, 3.5]], examples=[3, 1]), [-3.5, 3.5])
    assert server.columns == {"saturated": 2, "weight": 4}
    assert_allclose(server.round([[math.nan, math.inf]]), [0, 3.5])
    assert server.columns["saturated"] == 2


def test_values_beyond_the_range_are_counted():
    server = secure(range=8)
    assert_allclose(3 * server.round([[4], [8], [16]]), [20], rtol=1e-4)
    assert server.columns["saturated"] == 1


@pytest.mark.parametrize("value", [0, -1])
def test_the_range_must_be_positive(value):
    with pytest.raises(InputError, match=r"secure_sum\.range must be above 0"):
        secure(range=value)


def test_values_weights_and_cohort_together_must_fit():
    keys = {"counts": [60_000] * 10, "range": 1, "bits": 13}
    with pytest.raises(InputError, match="need a sum of 33 bits, but it has 32"):
        secure(modulus_bits=32, **keys)
    assert_allclose(secure(modulus_bits=33, **keys).round([[1]] * 10, [60_000] * 10), [1], 1e-6)
    smaller = secure(modulus_bits=32, training={"clients_per_round": 8}, **keys)
    assert_allclose(smaller.round([[-1]] * 8, [60_000] * 8), [-1], 1e-6)


def test_a_poisson_cohort_may_exceed_its_mean():
    training = {"clients_per_round": 3, "sampling": "poisson"}
    with pytest.raises(InputError, match="can overflow"):
        secure(training=training, range=1, bits=2, modulus_bits=3)


def test_an_overflow_is_never_silent():
    with pytest.raises(RunError, match=r"round 1: .* can overflow"):
        secure(counts=[1], range=1).round([[1], [1]])


@settings(max_examples=10)
@given(st.integers(2, 32), st.sampled_from([None, 62]), st.lists(st.integers(1, 999), min_size=1))
def test_the_mean_is_within_half_a_step(bits, modulus_bits, counts):
    rows = np.random.default_rng(bits).uniform(-2, 2, (len(counts), 6)).astype(np.float32)
    rows[:, :2] = -2, 2
    mean = secure(6, counts, range=2, bits=bits, modulus_bits=modulus_bits).round(rows, counts)
    assert_allclose(mean, np.average(rows, 0, counts), atol=1 / (2 ** (bits - 1) - 1) + 1e-6)
