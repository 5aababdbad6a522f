"""How much noise a private sum gets, and how large it must be for its key to be shown.

Two data sets are neighbours if one client's data is replaced, by other data or by none.
Gaussian noise is calibrated by dp-accounting (Balle and Wang, 2018).
"""

import dataclasses
import functools
import math
from typing import Literal

import numpy as np

from fedbeam.core.aggregation.bounding import Bounds

NO_NOISE = 1e20
"""From this epsilon on there is no noise and no threshold, as on a real server."""


@dataclasses.dataclass(frozen=True)
class Budget:
    """A differential privacy budget."""

    epsilon: float
    delta: float

    def share(self, part: float) -> "Budget":
        """Returns a fraction of the budget. An epsilon of NO_NOISE stays as it is."""
        epsilon = self.epsilon if self.epsilon >= NO_NOISE else self.epsilon * part
        return Budget(epsilon, self.delta * part)

    def per_group(self, groups: int) -> "Budget":
        """What each of `groups` independent choices may spend, for all to spend this budget."""
        return Budget(self.epsilon / groups, -math.expm1(math.log1p(-self.delta) / groups))

    def scaled(self, factor: float) -> "Budget":
        return Budget(self.epsilon * factor, self.delta)


@dataclasses.dataclass(frozen=True)
class Mechanism:
    """The noise that is added to a sum."""

    name: Literal["laplace", "gaussian", "none"]
    stddev: float
    threshold: float | None = None
    """The least noisy magnitude of a group that is shown, where the keys are not known."""

    def draw(self, rng: np.random.Generator, size: int) -> np.ndarray:
        if self.name == "laplace":
            return rng.laplace(0, self.stddev / math.sqrt(2), size)
        return rng.normal(0, self.stddev, size)


def calibrate(budget: Budget, bounds: Bounds, max_groups: int, selects: bool) -> Mechanism:
    """Laplace or Gaussian noise, whichever has less variance.

    If it `selects` keys, the threshold is one that a client alone in its groups passes with
    probability delta at most.
    """
    if budget.epsilon >= NO_NOISE:
        return Mechanism("none", 0.0, 0.0 if selects else None)
    choices = (laplace, gaussian) if budget.delta > 0 else (laplace,)
    mechanisms = [each(budget, bounds, max_groups, selects) for each in choices]
    return min(mechanisms, key=lambda mechanism: mechanism.stddev)


def laplace(budget: Budget, bounds: Bounds, max_groups: int, selects: bool) -> Mechanism:
    """Laplace noise. A threshold gets all of delta."""
    scale = bounds.sensitivities(max_groups)[0] / budget.epsilon
    threshold = None
    if selects:
        chance = budget.per_group(2 * max_groups).delta
        tail = -math.log(2 * chance) if chance < 0.5 else math.log(2 - 2 * chance)
        threshold = bounds.linf + scale * tail
    return Mechanism("laplace", scale * math.sqrt(2), threshold)


@functools.cache
def gaussian(budget: Budget, bounds: Bounds, max_groups: int, selects: bool) -> Mechanism:
    """Gaussian noise. A threshold gets half of delta."""
    # These take a second to import, which an exact answer should not pay.
    from dp_accounting import get_sigma_gaussian
    from scipy import special

    budget = Budget(budget.epsilon, budget.delta / 2) if selects else budget
    with np.errstate(divide="ignore"):
        unit = get_sigma_gaussian(budget.epsilon, budget.delta)
    sigma = bounds.sensitivities(max_groups)[1] * unit
    if not selects:
        return Mechanism("gaussian", sigma)
    tail = -float(special.ndtri(budget.per_group(2 * max_groups).delta))
    return Mechanism("gaussian", sigma, bounds.linf + sigma * tail)
