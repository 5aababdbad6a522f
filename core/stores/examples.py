"""Decoded examples, as the block runner takes them."""

import dataclasses
import math
from typing import NamedTuple

import numpy as np

from fedbeam.core.contracts.computation import Tensors

ALIGNMENT = 64
"""TensorFlow reads a writeable, contiguous array in place if its address is a multiple of this."""


def aligned_empty(shape: tuple[int, ...], dtype: np.typing.DTypeLike) -> np.ndarray:
    """Like `np.empty`, for an array that the runner will not have to copy."""
    dtype = np.dtype(dtype)
    if dtype.hasobject:
        return np.empty(shape, dtype)
    size = math.prod(shape) * dtype.itemsize
    memory = np.empty(size + ALIGNMENT, np.uint8)
    skip = -memory.ctypes.data % ALIGNMENT
    return memory[skip : skip + size].view(dtype).reshape(shape)


class ReadFailure(NamedTuple):
    """Why a client's examples could not be read or decoded."""

    status: int
    """An FLRunnerResult.ErrorStatus."""
    cause: str


@dataclasses.dataclass(frozen=True)
class Examples:
    """Client i of a block has rows `starts[i]` to `starts[i] + counts[i]` of every array.

    The arrays may hold other clients' rows too: a cache hands out its own, uncopied.
    """

    arrays: Tensors
    starts: np.ndarray
    counts: np.ndarray
    failures: dict[int, ReadFailure]
    """The clients that failed, by position in the block. Their counts are 0."""
