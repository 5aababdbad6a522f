"""Epsilon from dp-accounting's Renyi accountant. Slow to import: only private runs do."""

import contextlib
import functools
import logging
import math
from collections.abc import Iterator

import dp_accounting
import numpy as np
from dp_accounting.rdp import RdpAccountant, compute_epsilon
from scipy import optimize

from fedbeam.core.errors import InputError
from fedbeam.core.privacy.exposure import Exposure

ORDERS = RdpAccountant().orders
NOISE_RANGE = (0.01, 1e6)
"""The multipliers that are solved for, and that the sampled bounds are computed at."""


@contextlib.contextmanager
def _without_warnings() -> Iterator[None]:
    """Hides dp-accounting's warning for each order that it gives up on and counts as infinite."""
    logger = logging.getLogger("absl")
    disabled, logger.disabled = logger.disabled, True
    try:
        with np.errstate(all="ignore"):
            yield
    finally:
        logger.disabled = disabled


@functools.lru_cache(maxsize=64)
def _sampled_rdp(sampling: str, selected: int, population: int, noise: float) -> np.ndarray:
    """Returns the Renyi divergences of one sampled Gaussian release."""
    gaussian = dp_accounting.GaussianDpEvent(noise)
    if sampling == "poisson":
        accountant = RdpAccountant()
        event = dp_accounting.PoissonSampledDpEvent(selected / population, gaussian)
    else:
        accountant = RdpAccountant(None, dp_accounting.NeighboringRelation.REPLACE_ONE)
        event = dp_accounting.SampledWithoutReplacementDpEvent(population, selected, gaussian)
    with _without_warnings():
        curve = accountant.compose(event).rdp
    # Rounding can leave an order at or below zero, which would read as perfect privacy.
    return np.where(curve > 0, curve, np.inf)


def release_cost(exposure: Exposure, noise_multiplier: float) -> np.ndarray:
    """The Renyi divergence of one release, at each of ORDERS."""
    noise = noise_multiplier / exposure.sensitivity
    with _without_warnings():
        curve = RdpAccountant().compose(dp_accounting.GaussianDpEvent(noise)).rdp
    if not exposure.sampling or noise_multiplier < NOISE_RANGE[0]:
        return curve
    if exposure.sampling == "fixed":
        noise = noise_multiplier / 2  # A client that is drawn takes another's place.
    noise = min(noise, NOISE_RANGE[1])
    sampled = _sampled_rdp(exposure.sampling, exposure.selected, exposure.population, noise)
    return np.minimum(curve, sampled)


@functools.cache
def _overheads(delta: float) -> np.ndarray:
    """What the library's conversion to epsilon adds to the divergence, at each order."""
    return np.array([compute_epsilon([order], [100.0], delta)[0] - 100.0 for order in ORDERS])


def epsilon(cost: np.ndarray, releases: int, delta: float) -> float:
    """Returns epsilon after that many releases, each with the Renyi divergences `cost`.

    dp-accounting's loop over the orders is slow, so it is given only the two that can be best.
    """
    if not releases:
        return 0.0
    spent = cost * releases
    best = [spent.argmin(), (spent + _overheads(delta)).argmin()]
    return float(compute_epsilon(ORDERS[best].tolist(), spent[best].tolist(), delta)[0])


def solve_noise(exposure: Exposure, rounds: int, target: float, delta: float) -> float:
    """The least multiplier, to about a thousandth, whose epsilon after `rounds` is in budget."""
    releases = exposure.participation.releases(rounds)
    sufficient = []

    @functools.cache
    def excess(log_noise: float) -> float:
        spent = epsilon(release_cost(exposure, math.exp(log_noise)), releases, delta)
        if spent <= target:
            sufficient.append(math.exp(log_noise))
        return math.log(max(spent, 1e-12) / target)

    log_min, log_max = map(math.log, NOISE_RANGE)
    low = high = 0.0
    while excess(high) > 0 and high < log_max:
        low, high = high, min(high + 1, log_max)
    while excess(low) <= 0 and low > log_min:
        low, high = max(low - 1, log_min), low
    if not sufficient:
        raise InputError(
            f"privacy.target_epsilon: no noise multiplier up to {NOISE_RANGE[1]:g} reaches "
            f"{target:g} in {rounds} rounds at delta {delta:g}"
        )
    if excess(low) > 0:
        optimize.brentq(excess, low, high, xtol=2e-4)
    return min(sufficient)
