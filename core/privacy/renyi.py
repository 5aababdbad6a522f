"""Epsilon from Renyi divergences. It is quick and holds at any delta, but it is not tight."""

import contextlib
import dataclasses
import functools
import logging
from collections.abc import Iterator, Sequence

import dp_accounting
import numpy as np
from dp_accounting.rdp import RdpAccountant, compute_epsilon

from fedbeam.core.contracts.privacy_choices import Release

ORDERS = RdpAccountant().orders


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


def _curve(event: dp_accounting.DpEvent, accountant: RdpAccountant) -> np.ndarray:
    with _without_warnings():
        curve = accountant.compose(event).rdp
    # Rounding can leave an order at or below zero, which would read as perfect privacy.
    return np.where(curve > 0, curve, np.inf)


def _poisson_curve(release: Release, noise: float) -> np.ndarray:
    gaussian = dp_accounting.GaussianDpEvent(noise)
    return _curve(dp_accounting.PoissonSampledDpEvent(release.rate, gaussian), RdpAccountant())


@functools.lru_cache(maxsize=64)
def _divergences(release: Release) -> np.ndarray:
    """Those of a single release, at each of ORDERS."""
    worst, chance = release.worst_multiplier, release.displacement_chance
    if release.sampling == "fixed":
        event = dp_accounting.SampledWithoutReplacementDpEvent(
            release.population, release.selected, dp_accounting.GaussianDpEvent(worst)
        )
        return _curve(event, RdpAccountant(None, dp_accounting.NeighboringRelation.REPLACE_ONE))
    if release.sampling is None:
        return _curve(dp_accounting.GaussianDpEvent(worst), RdpAccountant())
    if chance in (0, 1):
        return _poisson_curve(release, worst)
    alone = _poisson_curve(release, release.noise_multiplier) * (ORDERS - 1)
    displacing = _poisson_curve(release, worst) * (ORDERS - 1)
    mixed = np.logaddexp(np.log1p(-chance) + alone, np.log(chance) + displacing)
    return np.maximum(mixed, alone) / (ORDERS - 1)


@functools.cache
def _overheads(delta: float) -> np.ndarray:
    """What the library's conversion to epsilon adds to the divergence, at each order."""
    return np.array([compute_epsilon([order], [100.0], delta)[0] - 100.0 for order in ORDERS])


def epsilon(releases: Sequence[Release], delta: float) -> float:
    """dp-accounting's loop over the orders is slow, so it gets only the two that can be best."""
    spent = np.zeros(len(ORDERS))
    for release in releases:
        spent += release.count * _divergences(dataclasses.replace(release, count=1))
    best = [spent.argmin(), (spent + _overheads(delta)).argmin()]
    return float(compute_epsilon(ORDERS[best].tolist(), spent[best].tolist(), delta)[0])
