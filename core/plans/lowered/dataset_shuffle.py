"""tf.data's shuffle, element for element, so that both paths train in the same order."""

import itertools
from collections.abc import Iterator
from typing import TypeVar

import numpy as np
import tensorflow as tf

from fedbeam.core.plans.graph import seeding

Element = TypeVar("Element")
Seeds = tuple[int, int]

_WORDS_AT_ONCE = 512


def words(seeds: Seeds) -> Iterator[int]:
    """The 32-bit words of a Philox stream, which gives four for each count."""
    for count in itertools.count(0, _WORDS_AT_ONCE // 4):
        key, counter = seeding.position(seeds[0], count, seeds[1])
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


def passes(seeds: Seeds, reshuffles: bool) -> Iterator[Seeds]:
    """The seeds of each pass over a shuffled dataset."""
    stream = words(seeds)
    return zip(stream, stream, strict=True) if reshuffles else itertools.repeat(seeds)


def shuffled(source: Iterator[Element], size: int, stream: Iterator[int]) -> Iterator[Element]:
    """Refills the buffer before each draw, and moves its first element into the gap."""
    buffer, first = list(itertools.islice(source, size)), 0
    while first < len(buffer):
        chosen = first + next(stream) % (len(buffer) - first)
        buffer[first], buffer[chosen] = buffer[chosen], buffer[first]
        yield buffer[first]
        first += 1
        buffer.extend(itertools.islice(source, 1))
