"""Epsilon from privacy-loss distributions. It is tight, and takes a convolution."""

import dataclasses
import functools
import math
from collections.abc import Sequence

import numpy as np
from dp_accounting.pld import pld_pmf, privacy_loss_distribution, privacy_loss_mechanism
from dp_accounting.pld.privacy_loss_distribution import PrivacyLossDistribution

from fedbeam.core.contracts.privacy_choices import Release

_STEPS_PER_DEVIATION = 10
"""The grid's steps within one standard deviation of a release's loss."""
_MAX_STEPS = 1 << 14
"""The most steps up to a release's largest loss. A coarser grid can only overstate epsilon."""
_ROUNDING = 1e-15
"""What the FFT's rounding may take from delta, for each release."""


def epsilon(releases: Sequence[Release], delta: float) -> float:
    """Infinite where delta is too small for floating point."""
    delta -= _ROUNDING * (10 + sum(release.count for release in releases))
    if delta <= 0:
        return math.inf
    singles = [_as_repeats(release) for release in releases]
    step = max(
        min(_deviation(single) for single, _ in singles) / _STEPS_PER_DEVIATION,
        max(_largest_loss(single) for single, _ in singles) / _MAX_STEPS,
    )
    parts = [_distribution(single, step).self_compose(count) for single, count in singles]
    composed = functools.reduce(PrivacyLossDistribution.compose, parts)
    return float(composed.get_epsilon_for_delta(delta))


def _as_repeats(release: Release) -> tuple[Release, int]:
    """A single release, and how often it repeats. Gaussians without sampling add up to one."""
    if release.sampling:
        return dataclasses.replace(release, count=1), math.ceil(release.count)
    return Release(release.worst_multiplier / math.sqrt(release.count), 1), 1


def _deviation(release: Release) -> float:
    """About the standard deviation of the loss."""
    precision = release.noise_multiplier**-2
    return min(release.rate * math.sqrt(math.expm1(min(precision, 50))), math.sqrt(precision))


def _largest_loss(release: Release) -> float:
    """The loss ten standard deviations out."""
    noise = release.worst_multiplier
    return float(np.logaddexp(0, math.log(release.rate) + 10 / noise + 0.5 / noise**2))


@functools.lru_cache(maxsize=16)
def _distribution(release: Release, step: float) -> PrivacyLossDistribution:
    if release.sampling == "fixed":
        return _fixed_size(release, step)

    def at(noise: float) -> PrivacyLossDistribution:
        return privacy_loss_distribution.from_gaussian_mechanism(
            noise, value_discretization_interval=step, sampling_prob=release.rate
        )

    chance = release.displacement_chance
    if chance in (0, 1):
        return at(release.worst_multiplier)
    # Whether the others fill the round does not depend on the client, so take it as known.
    return at(release.worst_multiplier).compute_mixture(at(release.noise_multiplier), chance)


def _fixed_size(release: Release, step: float) -> PrivacyLossDistribution:
    """Poisson sampling's deltas for epsilon above 0, mirrored below it (Zhu et al., 2022)."""
    steps = math.ceil(_largest_loss(release) / step)
    epsilons = np.arange(steps + 1) * step
    loss = privacy_loss_mechanism.GaussianPrivacyLoss(
        release.worst_multiplier, sampling_prob=release.rate
    )
    above = np.asarray(loss.get_delta_for_epsilon(epsilons))
    below = -np.expm1(-epsilons) + np.exp(-epsilons) * above
    deltas = np.concatenate([below[:0:-1], above])
    return PrivacyLossDistribution(
        pld_pmf.create_pmf_pessimistic_connect_dots_fixed_gap(step, -steps, steps, deltas)
    )
