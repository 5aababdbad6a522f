"""What Keras training asks of aggregation. An update is one flat vector: trained minus initial."""

import dataclasses
from typing import Protocol

import numpy as np
import tensorflow as tf

from fedbeam.core.rounds.computation import Conclusion, Tensors

Measurements = dict[str, tf.Tensor]
"""float32 values for a client's row. The server gets their sums over the contributors."""


@dataclasses.dataclass(frozen=True)
class Sender:
    """The client, inside the graph. In `coefficient` each field may have a leading client axis."""

    examples: tf.Tensor
    """float32: how many examples it holds."""
    seed: tf.Tensor
    """int32[2] for stateless random ops: this client's, in this round."""
    attacker: tf.Tensor
    """bool."""


@dataclasses.dataclass(frozen=True)
class Totals:
    """The contributors' uploads. A client that failed is in none of these."""

    uploads: np.ndarray
    """Their sum; or, where the aggregator `stacks`, one row each."""
    measurements: dict[str, float]
    contributors: int


class Aggregator(Protocol):
    """The client half is traced into the block's graph; the server half is NumPy."""

    linear: bool
    """Each upload is `coefficient * update`, so the runner need not build the updates."""
    needs_norm: bool
    """False where `coefficient` ignores the norm, which may then be None."""
    stacks: bool
    upload_bytes: int
    """What a client sends."""
    columns: list[str] | None
    """What it adds to `rounds/`. None where a user's stage may add more than it declares."""

    def initial_state(self) -> Tensors:
        """Numeric. All of it reaches the client half, and must be small."""

    def coefficient(
        self, norm: tf.Tensor | None, sender: Sender, state: dict[str, tf.Tensor]
    ) -> tuple[tf.Tensor, Measurements]:
        """Element-wise, from the update's L2 norm. Includes the client's weight. If `linear`."""

    def upload(
        self, update: tf.Tensor, sender: Sender, state: dict[str, tf.Tensor]
    ) -> tuple[tf.Tensor, Measurements]:
        """What one client adds to the totals: float, or int64 for a secure sum."""

    def conclude(self, state: Tensors, totals: Totals | None, round: int) -> Conclusion:
        """`aggregate["update"]` is the mean update; it is absent where the model must not move."""
