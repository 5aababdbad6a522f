"""The built-in ways to draw a cohort. Their cost grows with the cohort, not the population."""

from collections.abc import Callable

import numpy as np

from fedbeam.core.sampling.pool import Pool

Sampler = Callable[[Pool, np.random.Generator], np.ndarray]
"""Returns distinct clients, in ascending order."""

FULL_SCAN_RATIO = 8
"""Checking one random client costs about as much as checking this many in a scan of them all."""


def everyone(pool: Pool, rng: np.random.Generator) -> np.ndarray:
    return pool.admitted()


def _random_subset(clients: np.ndarray, size: int, rng: np.random.Generator) -> np.ndarray:
    if len(clients) <= size:
        return clients
    return clients.take(np.sort(rng.choice(len(clients), size, replace=False, shuffle=False)))


def fixed(size: int, pool: Pool, rng: np.random.Generator) -> np.ndarray:
    """A uniform draw from those who may be selected, or all of them if there are too few."""
    if pool.admits_everyone:
        return _random_subset(pool.clients, size, rng)
    # Draw ever larger samples until one has enough clients that may be selected. Each sample is
    # uniform among those clients, so the one that succeeds is too.
    sample_size = int(1.1 * (size + 16) / pool.estimate_admitted_share())
    while FULL_SCAN_RATIO * sample_size < len(pool.clients):
        found = _random_subset(pool.clients, sample_size, rng)
        found = found.compress(pool.admits(found))
        if len(found) >= size:
            return _random_subset(found, size, rng)
        sample_size = int(1.25 * sample_size * (size + 4) / (len(found) + 1))
    return _random_subset(pool.admitted(), size, rng)


def poisson(mean: int, pool: Pool, rng: np.random.Generator) -> np.ndarray:
    """Each client on its own, with a chance of `mean` over the population. May be empty.

    That is the same as a binomial size and then a uniform draw. Where some clients are held back
    the size is drawn in the same way, so that the mean stays.
    """
    population = len(pool.clients)
    return fixed(int(rng.binomial(population, mean / population)), pool, rng)
