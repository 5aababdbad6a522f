"""A client's turn as TensorFlow operations. Keras models and device plans both become this."""

import dataclasses
from typing import Any, Protocol

import tensorflow as tf

Values = dict[str, tf.Tensor]

Nest = Any
"""Tensors in lists, tuples and dicts."""

REAL = "real"
"""In a padded batch: a float32 for each row, which is 1, or 0 where the row only fills up."""


@dataclasses.dataclass(frozen=True)
class Turn:
    """What a client knows from start to finish."""

    download: Values
    """The same for every client."""
    own: Values
    """This client's row of each per-client input, such as its seed."""
    examples: Values
    """All that it will read, in order. Gathered only if the program uses it."""


class ClientProgram(Protocol):
    """Pure functions, each traced a few times and then run for every client with no Python.

    The state and the total keep their structure, dtypes and static shapes: give an unknown
    dimension to a tensor that grows. An operation that fails makes that one client fail.
    """

    def start(self, turn: Turn) -> Nest:
        """The client's state before its first batch."""

    def step(self, turn: Turn, state: Nest, batch: Values) -> Nest:
        """The state after one batch: some rows of each array. A partial batch has fewer."""

    def finish(self, turn: Turn, state: Nest) -> tuple[Nest, Values]:
        """The upload, and the client's row: tensors that have one shape for all clients."""

    def zero(self, download: Values) -> Nest:
        """The total of no uploads."""

    def fold(self, total: Nest, upload: Nest) -> Nest:
        """Adds one upload. Clients are folded in the block's order."""
