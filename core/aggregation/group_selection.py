"""Which groups a private group-by shows."""

import enum
import math

import numpy as np

from fedbeam.core.aggregation.bounding import Bounds
from fedbeam.core.aggregation.mechanisms import NO_NOISE, Budget, calibrate, gaussian


class GroupSelection(enum.Enum):
    """A rule for choosing groups. The last three go by the number of contributors."""

    ALL = enum.auto()
    """Every group of the domain, or the one group where there are no keys."""
    SUMS = enum.auto()
    """The groups in which every noisy sum passes its threshold."""
    NOISY_COUNT = enum.auto()
    """The groups whose noisy number of contributors passes a threshold, in runs of 0.2.0."""
    CONTRIBUTORS = enum.auto()
    """`keep_probability` or a threshold on the count with Gaussian noise, whichever needs fewer
    contributors. The first is the best for one group a client, and the second for several."""
    SERVER = enum.auto()
    """`keep_probability` as a real server sets it: for adding or removing a client. Replacing one
    changes twice as many groups, and so costs twice the budget."""

    @property
    def counts_contributors(self) -> bool:
        return self not in (GroupSelection.ALL, GroupSelection.SUMS)

    def choose(
        self, counts: np.ndarray, budget: Budget, max_groups: int, rng: np.random.Generator
    ) -> np.ndarray:
        """Returns a mask of the groups to show, from their numbers of contributors, all above 0."""
        if budget.epsilon >= NO_NOISE:
            return np.ones(len(counts), bool)
        each = budget.per_group(max_groups if self is GroupSelection.SERVER else 2 * max_groups)
        if self is not GroupSelection.SERVER:
            mechanism = calibrate if self is GroupSelection.NOISY_COUNT else gaussian
            noise = mechanism(budget, Bounds(linf=1), max_groups, True)
            assert noise.threshold is not None
            if self is GroupSelection.NOISY_COUNT or noise.threshold < _crossover(each):
                return counts + noise.draw(rng, len(counts)) >= noise.threshold
        return rng.random(len(counts)) < keep_probability(counts, each)


def keep_probability(counts: np.ndarray, budget: Budget) -> np.ndarray:
    """The highest chance of showing a group that is private if its count can change by 1.

    This is the closed form of p(0) = 0, p(n + 1) = min(e^ε p(n) + δ, 1 - e^-ε (1 - p(n) - δ), 1)
    (Desfontaines et al., 2022, "Differentially private partition selection").
    """
    epsilon, delta = budget.epsilon, budget.delta
    rising = np.minimum(counts, _crossover(budget))
    # No exponent here is large and positive, so that no epsilon overflows.
    step = -math.expm1(-epsilon)
    chance = delta * np.exp((rising - 1) * epsilon) * -np.expm1(-rising * epsilon) / step
    gap = 1 - chance + delta * math.exp(-epsilon) / step
    return np.minimum(chance - gap * np.expm1((rising - counts) * epsilon), 1.0)


def _crossover(budget: Budget) -> float:
    """The count up to which the chance grows by a factor of e^ε. It is near one half there."""
    growth = math.log1p(math.tanh(budget.epsilon / 2) * (1 / budget.delta - 1))
    return 1 + growth // budget.epsilon
