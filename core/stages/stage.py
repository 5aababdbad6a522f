"""A stage of aggregation: a client half in TensorFlow and a server half in NumPy, in one class."""

import dataclasses
from collections.abc import Callable

import numpy as np
import tensorflow as tf

from fedbeam.core.contracts.computation import Tensors

_RUN = 256

Measurements = dict[str, tf.Tensor]
"""float32 values for a client's row. The server gets their sums over the contributors."""


@dataclasses.dataclass(frozen=True)
class Sender:
    """The client, inside the graph."""

    examples: tf.Tensor
    """float32: how many examples it holds."""
    seed: tf.Tensor
    """int32[2] for stateless random ops: this client's, in this round."""
    attacker: tf.Tensor
    """bool."""


@dataclasses.dataclass
class Tally:
    """A round on the server. Each server half changes it, from the last stage to the first."""

    round: int
    contributors: int
    update: np.ndarray | None
    """At first the uploads, summed or stacked; in the end the mean update. None where there is
    none, and the model then stays. Replace the array: do not write into it."""
    columns: dict[str, float]
    """For `rounds/`. At first, each measurement summed over the contributors."""
    state: Tensors
    """The state of all stages, which becomes the next round's. Replace its arrays, too."""


@dataclasses.dataclass(frozen=True)
class Payload:
    """The size of an upload on the wire."""

    values: int
    value_bits: int
    other_bits: int = 0

    @property
    def bytes(self) -> int:
        return -(-(self.values * self.value_bits + self.other_bits) // 8)


class Stage:
    """Does nothing. Override the halves that you need."""

    counts: tuple[str, ...] = ()
    """Measurements whose column is 0, rather than null, in a round with no contributor."""
    means: tuple[str, ...] = ()
    """Measurements whose column is their mean over the contributors, rather than their sum."""
    reports: tuple[str, ...] = ()
    """The columns that the server half adds."""
    stacks = False
    """For the last stage: its server half takes a row for each contributor, not their sum."""

    @property
    def name(self) -> str:
        """For messages."""
        return type(self).__name__

    def initial_state(self) -> Tensors:
        """Small numeric arrays. They are checkpointed, and both halves can read them."""
        return {}

    def client(
        self, update: tf.Tensor, sender: Sender, state: dict[str, tf.Tensor]
    ) -> tuple[tf.Tensor, Measurements]:
        """Changes one client's flat update. Traced once, so it must be pure TensorFlow."""
        return update, {}

    def server(self, tally: Tally) -> None:
        """Runs once a round, also when nobody contributed."""

    def payload(self, payload: Payload) -> Payload:
        """The size of what the client half returns, from the size of what it takes."""
        return payload


class Scaling(Stage):
    """A stage that only multiplies each update by a number.

    Where all stages are like this, a block need not build its clients' updates one by one.
    """

    needs_norm = True

    def factor(
        self, norm: tf.Tensor, sender: Sender, state: dict[str, tf.Tensor]
    ) -> tuple[tf.Tensor, Measurements]:
        """From the L2 norm of the update, which means nothing unless the stage `needs_norm`."""
        raise NotImplementedError

    def client(
        self, update: tf.Tensor, sender: Sender, state: dict[str, tf.Tensor]
    ) -> tuple[tf.Tensor, Measurements]:
        norm = l2_norm(update) if self.needs_norm else None
        factor, measurements = self.factor(norm, sender, state)
        return scale(update, factor), measurements


def l2_norm(update: tf.Tensor) -> tf.Tensor:
    """Of a flat vector, to 1e-6 at any length: short runs are added in float32, then in float64.

    A plain float32 sum errs by more than the clip's margin where many values are alike.
    """
    runs = update.shape[0] // _RUN
    sums = tf.reduce_sum(tf.square(tf.reshape(update[: runs * _RUN], [runs, _RUN])), 1)
    terms = tf.concat([sums, tf.square(update[runs * _RUN :])], 0)
    return tf.cast(tf.sqrt(tf.reduce_sum(tf.cast(terms, tf.float64))), update.dtype)


def fused(function: Callable) -> Callable:
    """Compiled by XLA, which runs a chain of element-wise operations as one pass."""
    return tf.function(function, jit_compile=True, autograph=False)


def count(marks: tf.Tensor) -> tf.Tensor:
    return tf.reduce_sum(tf.cast(marks, tf.int32))


def scale(values: tf.Tensor, factor: tf.Tensor) -> tf.Tensor:
    """The product; but a factor of 0 removes even a NaN."""
    return tf.math.multiply_no_nan(values, tf.cast(factor, values.dtype))
