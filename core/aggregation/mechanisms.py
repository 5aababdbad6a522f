"""How much noise a private sum gets, and how large it must be for its key to be shown.

Two data sets are neighbours if one client's data is replaced, by other data or by none.
Gaussian noise is calibrated by dp-accounting (Balle and Wang, 2018).
"""

import dataclasses
import functools
import math

import numpy as np

from fedbeam.core.aggregation.bounding import Bounds

NO_NOISE = 1e20
"""From this epsilon on there is no noise and no threshold, as on a real server."""


@dataclasses.dataclass(frozen=True)
class Budget:
    epsilon: float
    delta: float

    def share(self, part: float) -> "Budget":
        """Shares that add up to 1 compose to the whole. No share of NO_NOISE has noise."""
        epsilon = self.epsilon if self.epsilon >= NO_NOISE else self.epsilon * part
        return Budget(epsilon, self.delta * part)

    def scaled(self, factor: float) -> "Budget":
        return Budget(self.epsilon * factor, self.delta)


@dataclasses.dataclass(frozen=True)
class Mechanism:
    name: str
    """laplace, gaussian or none."""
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
    laplace = stats.laplace(scale=l1 / budget.epsilon)
    options = [(l1 / budget.epsilon * math.sqrt(2), "laplace", laplace, budget.delta)]
    if budget.delta > 0:
        delta = budget.delta / 2 if selects else budget.delta
        with np.errstate(divide="ignore"):
            sigma = l2 * get_sigma_gaussian(budget.epsilon, delta)
        options.append((sigma, "gaussian", stats.norm(scale=sigma), delta))
    stddev, name, distribution, delta = min(options, key=lambda option: option[0])
    if not selects:
        return Mechanism(name, stddev)
    each_group = -math.expm1(math.log1p(-delta) / (2 * max_groups))
    return Mechanism(name, stddev, bounds.linf + float(distribution.isf(each_group)))
