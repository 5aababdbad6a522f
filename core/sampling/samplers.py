"""The built-in ways to draw a cohort. Their work follows the cohort, not the population."""

from collections.abc import Callable

import numpy as np

from fedbeam.core.sampling.pool import Pool

Sampler = Callable[[Pool, np.random.Generator], np.ndarray]
"""Returns distinct clients, in ascending order."""

FULL_SCAN_RATIO = 8
"""Asking a client that was drawn at random costs about this many steps of a scan of them all."""


def everyone(pool: Pool, rng: np.random.Generator) -> np.ndarray:
    return pool.admitted()


def _subset(clients: np.ndarray, size: int, rng: np.random.Generator) -> np.ndarray:
    if len(clients) <= size:
        return clients
    return clients.take(np.sort(rng.choice(len(clients), size, replace=False, shuffle=False)))


def fixed(size: int, pool: Pool, rng: np.random.Generator) -> np.ndarray:
    """A uniform draw from those who may be selected, or all of them if there are too few."""
    if pool.is_open:
        return _subset(pool.clients, size, rng)
    # Ask more and more clients until enough are free. No try favours one free client over
    # another, so neither does the one that succeeds.
    asked = int(1.1 * (size + 16) / pool.guess_share())
    while FULL_SCAN_RATIO * asked < len(pool.clients):
        found = _subset(pool.clients, asked, rng)
        found = found.compress(pool.admits(found))
        if len(found) >= size:
            return _subset(found, size, rng)
        asked = int(1.25 * asked * (size + 4) / (len(found) + 1))
    return _subset(pool.admitted(), size, rng)


def poisson(mean: int, pool: Pool, rng: np.random.Generator) -> np.ndarray:
    """Each client on its own, with a chance of `mean` over the population. May be empty.

    That is the same as a binomial size and then a uniform draw. Where some clients are held back
    the size is drawn in the same way, so that the mean stays.
    """
    population = len(pool.clients)
    return fixed(int(rng.binomial(population, mean / population)), pool, rng)
