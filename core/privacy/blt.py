"""The sensitivity and the fit of buffered linear Toeplitz noise (McMahan et al., 2024).

The noise on the rounds' sums is the inverse of a matrix C times independent noise. C is lower
triangular and Toeplitz, so its first column says all. That column is 1, and then
`sum(scales * decays ** i)` for i = 0, 1, 2, ...
"""

import functools
import math

import numpy as np
from numpy.polynomial import polynomial

from fedbeam.core.contracts.privacy_choices import Blt

BUFFERS = 3
"""Each is the size of the model. A fourth gains next to nothing."""
_FIT_ROUNDS = 20_000
"""A longer run is fitted as if it had this many. A poor fit is only noisier, not less private."""


def first_column(blt: Blt, rounds: int) -> np.ndarray:
    powers = np.array(blt.decays)[:, None] ** np.arange(rounds - 1)
    return np.r_[1.0, (np.array(blt.scales)[:, None] * powers).sum(0)]


def inverse_first_column(blt: Blt, rounds: int) -> np.ndarray:
    """As a power series, C's column is a ratio of two polynomials. Its inverse swaps them."""
    from scipy import signal

    numerator = denominator = np.ones(1)
    for decay, scale in zip(blt.decays, blt.scales, strict=True):  # Adds scale x / (1 - decay x).
        numerator = polynomial.polyadd(
            np.convolve(numerator, [1, -decay]), np.convolve(denominator, [0, scale])
        )
        denominator = np.convolve(denominator, [1, -decay])
    return signal.lfilter(denominator, numerator, np.eye(1, rounds)[0])


def _squared_sensitivities(blt: Blt, rounds: int, most: int, gap: int) -> np.ndarray:
    """After 0, 1, ... `rounds` rounds.

    As C's column never rises, the worst client takes part as early and as often as it can
    (Kalinin and Lampert, 2024, theorem 2).
    """
    gap = min(gap, rounds)
    by_turn = first_column(blt, math.ceil(rounds / gap) * gap).reshape(-1, gap).cumsum(0)
    if most < len(by_turn):
        by_turn[most:] = by_turn[most:] - by_turn[:-most]
    return np.r_[0.0, np.cumsum(by_turn.ravel()[:rounds] ** 2)]


_cached_sensitivities = functools.lru_cache(maxsize=8)(_squared_sensitivities)


def squared_sensitivity(blt: Blt, rounds: int, most: int, gap: int) -> float:
    """For a client that takes part `most` times, in rounds that are `gap` or more apart."""
    return float(_cached_sensitivities(blt, 1 << rounds.bit_length(), most, gap)[rounds])


def noise_variances(blt: Blt, rounds: int, most: int, gap: int) -> np.ndarray:
    """The variance of the noise in the model after each round, at a fixed privacy cost."""
    per_draw = np.cumsum(inverse_first_column(blt, rounds))
    return _squared_sensitivities(blt, rounds, most, gap)[-1] * np.cumsum(per_draw**2)


def _from_free(free: np.ndarray) -> Blt:
    """Any numbers give decays within (0, 1), and positive scales whose sum is below 1."""
    decay_logits, weights = free[:BUFFERS], np.exp(free[BUFFERS:])
    decays, scales = 1 / (1 + np.exp(-decay_logits)), weights / (1 + weights.sum())
    return Blt(tuple(decays.tolist()), tuple(scales.tolist()))


@functools.lru_cache(maxsize=64)
def fit(rounds: int, most: int, gap: int) -> Blt:
    """What leaves the least noise in the last model: no buffers, where independent noise does."""
    from scipy import optimize

    rounds = min(rounds, _FIT_ROUNDS)

    def loss(blt: Blt) -> float:
        return math.log(noise_variances(blt, rounds, most, gap)[-1])

    # The buffers start with memories from one round up to the time between a client's turns.
    memory = math.log(1 + min(gap, rounds) if most > 1 else 1 + rounds)
    decay_logits = np.linspace(0, memory, BUFFERS)
    start = np.r_[decay_logits, -1 - decay_logits / 2]
    bounds = [(-5, 12)] * BUFFERS + [(-15, 3)] * BUFFERS
    found = optimize.minimize(
        lambda x: loss(_from_free(x)), start, method="L-BFGS-B", bounds=bounds
    )
    fitted = _from_free(found.x.round(2))  # Rounded, so that other machines find the same.
    return fitted if loss(fitted) < loss(Blt()) - 1e-3 else Blt()
