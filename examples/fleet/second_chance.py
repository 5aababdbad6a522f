"""A sampler that favours clients whose last turn was wasted, so that slow devices are heard."""

import numpy as np

from fedbeam import Candidates


def sample(candidates: Candidates) -> np.ndarray:
    tokens = candidates.retry_tokens
    wasted = np.strings.endswith(tokens, ":late") | np.strings.endswith(tokens, ":dropped")
    weights = np.where(wasted, 50.0, 1.0) / (1 + candidates.participations)
    chances = weights / weights.sum()
    return candidates.rng.choice(len(candidates), candidates.size, replace=False, p=chances)
