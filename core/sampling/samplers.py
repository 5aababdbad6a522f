"""The built-in ways to draw a cohort. Their work follows the cohort, not the population."""

from collections.abc import Callable

import numpy as np

from fedbeam.core.sampling.pool import Pool

Sampler = Callable[[Pool, np.random.Generator], np.ndarray]
"""Returns distinct clients, in ascending order."""


def everyone(pool: Pool, rng: np.random.Generator) -> np.ndarray:
    return pool.admitted()


def fixed(size: int, pool: Pool, rng: np.random.Generator) -> np.ndarray:
    """A uniform draw from those who may be selected, or all of them if there are too few."""
    population = len(pool.clients)
    if pool.is_open:
        return pool.clients[np.sort(rng.choice(population, size, replace=False, shuffle=False))]
    # Ask more and more clients until enough are free. No try favours one free client over
    # another, so neither does the one that succeeds.
    asked = 4 * size + 16
    while 2 * asked < population:
        found = pool.clients[np.sort(rng.choice(population, asked, replace=False, shuffle=False))]
        found = found[pool.admits(found)]
        if len(found) >= size:
            break
        asked = int(1.25 * asked * (size + 4) / (len(found) + 1))
    else:
        found = pool.admitted()
    if len(found) <= size:
        return found
    return found[np.sort(rng.choice(len(found), size, replace=False, shuffle=False))]


def poisson(mean: int, pool: Pool, rng: np.random.Generator) -> np.ndarray:
    """Each client on its own, with a chance of `mean` over the population. May be empty.

    That is the same as a binomial size and then a uniform draw. Where some clients are held back
    the size is drawn in the same way, so that the mean stays.
    """
    population = len(pool.clients)
    return fixed(int(rng.binomial(population, mean / population)), pool, rng)
