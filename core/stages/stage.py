"""A stage of aggregation: a client half in TensorFlow and a server half in NumPy, in one class."""

import dataclasses
import math
from collections.abc import Callable

import numpy as np
import tensorflow as tf

from fedbeam.core.contracts.computation import Tensors

_NORM_CHUNK = 256

Measurements = dict[str, tf.Tensor]
"""float32 values for a client's row. The server gets their sums over the contributors."""


@dataclasses.dataclass(frozen=True)
class Sender:
    """The client whose update a stage's client half is given. Each attribute is a tensor.

    Attributes:
        examples: How many examples the client holds, as float32.
        seed: An int32[2] seed for stateless random ops, for this client in this round.
        attacker: Whether `aggregation.attack` made the client an attacker.
    """

    examples: tf.Tensor
    seed: tf.Tensor
    attacker: tf.Tensor


@dataclasses.dataclass
class Tally:
    """A round's totals on the server. Each server half changes them, from last stage to first.

    Replace the arrays in `update` and `state`; do not write into them.

    Attributes:
        round: The round, counted from 1.
        contributors: How many clients' uploads were added up.
        update: The combined update, or None if there is none and the model stays as it is. The
            last stage, which does the combining, finds the uploads here, summed or stacked.
        columns: The round's values for `rounds/`. They start as each measurement's sum over the
            contributors, or its mean if the stage lists it in `means`.
        state: The state of all stages, which the next round starts from.
    """

    round: int
    contributors: int
    update: np.ndarray | None
    columns: dict[str, float]
    state: Tensors


@dataclasses.dataclass(frozen=True)
class Payload:
    """The size of one client's upload on the wire.

    Attributes:
        values: How many values are sent.
        value_bits: The bits in each value.
        other_bits: The bits in all else that is sent, such as indices and scales.
    """

    values: int
    value_bits: int
    other_bits: int = 0

    @property
    def bytes(self) -> int:
        """The whole size, rounded up to bytes."""
        return math.ceil((self.values * self.value_bits + self.other_bits) / 8)


class Stage:
    """One step between the clients' updates and the server optimizer.

    Subclass it, override the halves that you need, and list it in `aggregation.stages`:

        class ClipValues(Stage):
            means = ("peak",)

            def client(self, update, sender, state):
                return tf.clip_by_value(update, -1.0, 1.0), {"peak": tf.reduce_max(tf.abs(update))}

    Either half may run again or in another process, so keep what changes in the state, not on
    `self`, and draw random numbers from `sender.seed`.

    Attributes:
        counts: Measurements whose column is 0, rather than null, in a round with no contributor.
        means: Measurements whose column is their mean over the contributors, not their sum.
        reports: The columns that the server half adds.
        stacks: Whether the server half takes a row for each contributor, and not their sum. Only
            the stage given as `aggregation.aggregator` may set it.
    """

    counts: tuple[str, ...] = ()
    means: tuple[str, ...] = ()
    reports: tuple[str, ...] = ()
    stacks = False

    @property
    def name(self) -> str:
        """The stage's name in error messages."""
        return type(self).__name__

    def initial_state(self) -> Tensors:
        """Returns small numeric arrays by name. They are checkpointed, and both halves see them."""
        return {}

    def client(
        self, update: tf.Tensor, sender: Sender, state: dict[str, tf.Tensor]
    ) -> tuple[tf.Tensor, Measurements]:
        """Changes one client's update. It is traced once, so it must be pure TensorFlow.

        Args:
            update: The trained weights minus the initial ones, as one flat vector.
            sender: The client.
            state: The state of all stages, as tensors.

        Returns:
            The changed update, of the same shape, and scalar measurements by name. Each
            measurement becomes a column of `clients/`, and its sum one of `rounds/`.
        """
        return update, {}

    def server(self, tally: Tally) -> None:
        """Runs once a round, in NumPy, even if no client contributed.

        Args:
            tally: The round's update, columns and state, which this method may change.
        """

    def payload(self, payload: Payload) -> Payload:
        """Says how the client half changes the size of an upload.

        Args:
            payload: The size of what the client half takes.

        Returns:
            The size of what it returns, which decides `upload_bytes` and the upload's time.
        """
        return payload


class Scaling(Stage):
    """A stage that only multiplies each update by a number. Override `factor`:

        class Normalize(Scaling):
            def factor(self, norm, sender, state):
                return tf.math.divide_no_nan(1.0, norm), {}

    If all stages are like this, a block need not build each client's update, and runs faster.

    Attributes:
        needs_norm: Whether `factor` uses the norm. If not, the norm may not be computed.
    """

    needs_norm = True

    def factor(
        self, norm: tf.Tensor, sender: Sender, state: dict[str, tf.Tensor]
    ) -> tuple[tf.Tensor, Measurements]:
        """Returns the number to multiply one client's update by. It must be pure TensorFlow.

        Args:
            norm: The update's L2 norm. Use it only if the stage `needs_norm`.
            sender: The client.
            state: The state of all stages, as tensors.

        Returns:
            The factor, and measurements by name, as `Stage.client` gives them.
        """
        raise NotImplementedError

    def client(
        self, update: tf.Tensor, sender: Sender, state: dict[str, tf.Tensor]
    ) -> tuple[tf.Tensor, Measurements]:
        norm = l2_norm(update) if self.needs_norm else None
        factor, measurements = self.factor(norm, sender, state)
        return scale(update, factor), measurements


def l2_norm(update: tf.Tensor) -> tf.Tensor:
    """Returns a flat vector's L2 norm, to a relative 1e-6 at any length.

    Short chunks are summed in float32, and their sums in float64. A plain float32 sum errs by more
    than the clip's margin where many values are alike.
    """
    chunks = update.shape[0] // _NORM_CHUNK
    sums = tf.reduce_sum(
        tf.square(tf.reshape(update[: chunks * _NORM_CHUNK], [chunks, _NORM_CHUNK])), 1
    )
    terms = tf.concat([sums, tf.square(update[chunks * _NORM_CHUNK :])], 0)
    return tf.cast(tf.sqrt(tf.reduce_sum(tf.cast(terms, tf.float64))), update.dtype)


def xla_compiled(function: Callable) -> Callable:
    """Compiles a function with XLA, which runs a chain of element-wise operations in one pass."""
    return tf.function(function, jit_compile=True, autograph=False)


def count_true(mask: tf.Tensor) -> tf.Tensor:
    return tf.reduce_sum(tf.cast(mask, tf.int32))


def scale(values: tf.Tensor, factor: tf.Tensor) -> tf.Tensor:
    """Returns `values * factor`, except that a factor of 0 gives 0 even for NaN or infinity."""
    return tf.math.multiply_no_nan(values, tf.cast(factor, values.dtype))
