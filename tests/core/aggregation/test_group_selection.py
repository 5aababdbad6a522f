"""The chance that a group is shown."""

import math

import numpy as np
import pytest

from fedbeam.core.aggregation.group_selection import GroupSelection, keep_probability
from fedbeam.core.aggregation.mechanisms import Budget


def recurrence(most, epsilon, delta):
    """The chances for 0 to `most` contributors, step by step as Desfontaines et al. define them."""
    chances = [0.0]
    for _ in range(most):
        last = chances[-1]
        rising = math.exp(epsilon) * last + delta
        chances.append(min(rising, 1 - math.exp(-epsilon) * (1 - last - delta), 1))
    return chances


def share_shown(selection, count, budget, max_groups):
    counts = np.full(100_000, count)
    return selection.choose(counts, budget, max_groups, np.random.default_rng(0)).mean()


@pytest.mark.parametrize("epsilon", [1e-6, 0.01, 0.125, 1, 8, 300])
@pytest.mark.parametrize("delta", [1e-12, 1e-5, 0.01, 0.7])
def test_the_closed_form_is_the_recurrence(epsilon, delta):
    found = keep_probability(np.arange(6001), Budget(epsilon, delta))
    np.testing.assert_allclose(found, recurrence(6000, epsilon, delta), rtol=1e-8)


def test_a_huge_epsilon_still_hides_a_lone_client():
    assert keep_probability(np.arange(3), Budget(1e19, 1e-9)).tolist() == [0, 1e-9, 1]


@pytest.mark.parametrize(("count", "expected"), [(150, 0.98), (250, 1.0)])
def test_the_servers_chances(count, expected):
    # Half of epsilon 1 and delta 1e-7, for four groups.
    shown = share_shown(GroupSelection.SERVER, count, Budget(0.5, 5e-8), 4)
    assert shown == pytest.approx(expected, abs=0.005)


@pytest.mark.parametrize("selection", [GroupSelection.CONTRIBUTORS, GroupSelection.NOISY_COUNT])
def test_moving_a_client_between_two_groups_costs_the_budget_at_most(selection):
    budget = Budget(1.0, 0.01)
    chances = np.array([0] + [share_shown(selection, n, budget, 1) for n in range(1, 25)])
    # For a group that is joined and one that is left: the chances of the four outcomes.
    outcomes = np.stack([chances, 1 - chances], 1)
    before = np.einsum("ia,jb->ijab", outcomes[:-1], outcomes[1:])
    after = np.einsum("ia,jb->ijab", outcomes[1:], outcomes[:-1])
    assert np.maximum(after - math.e * before, 0).sum((2, 3)).max() < 0.01 + 0.003


def test_a_client_in_many_groups_gets_gaussian_noise_on_the_count():
    budget = Budget(0.5, 1e-7)
    assert recurrence(1500, 0.5 / 200, 1e-7 / 200)[-1] < 1e-4
    assert share_shown(GroupSelection.CONTRIBUTORS, 1500, budget, 100) > 0.99
