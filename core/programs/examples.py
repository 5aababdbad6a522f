"""Decoded examples, as the block runner takes them."""

import dataclasses

import numpy as np


@dataclasses.dataclass(frozen=True)
class Examples:
    """Client i of a block has rows `starts[i]` to `starts[i] + counts[i]` of every array.

    The arrays may hold other clients' rows too: a cache hands out its own, uncopied.
    """

    arrays: dict[str, np.ndarray]
    starts: np.ndarray
    counts: np.ndarray
    failures: dict[int, tuple[int, str]]
    """For client i, an FLRunnerResult.ErrorStatus and its cause. Its count is 0."""
