"""tf.data's shuffle, element for element, so that both paths train in the same order."""

import itertools
from collections.abc import Iterator
from typing import TypeVar

import numpy as np
import tensorflow as tf

from fedbeam.core.plans.graph import seeding

Shuffled = TypeVar("Shuffled")
Seeds = tuple[int, int]

_WORDS_AT_ONCE = 512


def random_words(seeds: Seeds) -> Iterator[int]:
    """Yields the 32-bit words of a Philox stream. Each step of the counter gives four."""
    for count in itertools.count(0, _WORDS_AT_ONCE // 4):
        key, counter = seeding.key_and_counter(seeds[0], count, seeds[1])
        yield from (
            tf.raw_ops.StatelessRandomUniformFullIntV2(
                shape=[_WORDS_AT_ONCE],
                key=key,
                counter=counter,
                alg=seeding.PHILOX,
                dtype=np.uint32,
            )
            .numpy()
            .tolist()
        )


def pass_seeds(seeds: Seeds, reshuffles: bool) -> Iterator[Seeds]:
    """Yields the seeds of each pass over a shuffled dataset, as tf.data derives them."""
    stream = random_words(seeds)
    return zip(stream, stream, strict=True) if reshuffles else itertools.repeat(seeds)


def shuffled(source: Iterator[Shuffled], size: int, stream: Iterator[int]) -> Iterator[Shuffled]:
    """Yields the elements of `source` in the order of tf.data's shuffle with a buffer of `size`.

    Like tf.data, it refills the buffer before each draw, and moves the buffer's first element into
    the gap that the draw leaves.
    """
    buffer, first = list(itertools.islice(source, size)), 0
    while first < len(buffer):
        chosen = first + next(stream) % (len(buffer) - first)
        buffer[first], buffer[chosen] = buffer[chosen], buffer[first]
        yield buffer[first]
        first += 1
        buffer.extend(itertools.islice(source, 1))
