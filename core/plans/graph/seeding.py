"""Makes a plan's random ops follow from the run's seed.

TensorFlow's random kernels are Philox streams with a key and a counter. Each common op has a
stateless twin that takes those as inputs, so a stream can be restarted for every client and
round. An op that the plan seeds itself keeps its own stream, and gives what a device gives.
"""

import zlib
from typing import NamedTuple

import numpy as np

from fedbeam.protos.graph_pb2 import NodeDef

TWINS = {
    "RandomUniform": "StatelessRandomUniformV2",
    "RandomUniformInt": "StatelessRandomUniformIntV2",
    "RandomStandardNormal": "StatelessRandomNormalV2",
    "TruncatedNormal": "StatelessTruncatedNormalV2",
}
"""Each twin takes the shape, a key, a counter, PHILOX, and then the op's other inputs."""

PHILOX = 1
COUNTS_PER_VALUE = 256
"""How far a stateful kernel moves its counter for each value that it draws."""


class Stream(NamedTuple):
    key: int | None
    """None where the run's seed is the key."""
    lane: int
    """The counter's high half. Its low half counts what has been drawn."""


def lane(scope: str, node: NodeDef) -> int:
    """A number that tells a node from the graph's others, and is never 0."""
    name = f"{scope}/{node.name}".encode()
    return zlib.crc32(name) << 30 | zlib.adler32(name) >> 2 | 1


def stream(scope: str, node: NodeDef) -> Stream:
    seed, seed2 = (node.attr[name].i if name in node.attr else 0 for name in ("seed", "seed2"))
    return Stream(seed, seed2) if seed or seed2 else Stream(None, lane(scope, node))


def position(key: int, count: int, lane: int) -> list[np.ndarray]:
    """A twin's key and counter."""
    return [np.array(values, np.int64).view(np.uint64) for values in ([key], [count, lane])]
