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


@functools.cache
def calibrate(budget: Budget, bounds: Bounds, max_groups: int, selects: bool) -> Mechanism:
    """Laplace or Gaussian noise, whichever has less variance.

    If it `selects` keys, the threshold is one that a client alone in its groups passes with
    probability delta at most. Gaussian noise spends half of delta on that.
    """
    if budget.epsilon >= NO_NOISE:
        return Mechanism("none", 0.0, 0.0 if selects else None)
    # These take a second to import, which an exact answer should not pay.
    from dp_accounting import get_sigma_gaussian
    from scipy import stats

    l1, l2 = bounds.sensitivities(max_groups)
    mechanism = Mechanism("laplace", l1 / budget.epsilon * math.sqrt(2))
    distribution, delta = stats.laplace(scale=l1 / budget.epsilon), budget.delta
    if budget.delta > 0:
        gaussian_delta = budget.delta / 2 if selects else budget.delta
        with np.errstate(divide="ignore"):
            sigma = l2 * get_sigma_gaussian(budget.epsilon, gaussian_delta)
        if sigma < mechanism.stddev:
            mechanism = Mechanism("gaussian", sigma)
            distribution, delta = stats.norm(scale=sigma), gaussian_delta
    if not selects:
        return mechanism
    delta_per_group = -math.expm1(math.log1p(-delta) / (2 * max_groups))
    threshold = bounds.linf + float(distribution.isf(delta_per_group))
    return dataclasses.replace(mechanism, threshold=threshold)
