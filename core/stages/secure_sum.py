"""The arithmetic of secure aggregation (Bonawitz et al., 2017), without the masks, which cancel."""

import numpy as np
import tensorflow as tf
from numpy.typing import DTypeLike

from fedbeam.core.errors import InputError, RunError
from fedbeam.core.stages.combining import Mean, client_weight
from fedbeam.core.stages.stage import (
    Measurements,
    Payload,
    Sender,
    Stage,
    Tally,
    count_true,
    xla_compiled,
)
from fedbeam.protos.task_aggregation_pb2 import SecureSum

_MAX_MODULUS_BITS = 62


class SecureMean(Stage):
    """A client rounds its values to a grid, multiplies by its weight, and reduces by the modulus.

    The server decodes the sum, and divides as `mean` does. `max_weight` bounds a round's total
    weight. With `towards_zero`, rounding cannot lengthen an update, so a clip still holds.
    """

    counts = ("weight", "saturated")

    def __init__(
        self, config: SecureSum, mean: Mean, max_weight: int, towards_zero: bool, dtype: DTypeLike
    ):
        self._range, self._mean, self._towards_zero = config.range, mean, towards_zero
        self._dtype = np.dtype(dtype)
        self._levels = 2 ** (config.bits - 1) - 1  # On each side of zero.
        self._fused = xla_compiled(self._encode)
        needed = self._bits_for(max_weight)
        self._modulus_bits = config.modulus_bits or min(needed, _MAX_MODULUS_BITS)
        if needed > self._modulus_bits:
            raise InputError(
                f"aggregation.secure_sum can overflow: values of {config.bits} bits, with a total "
                f"weight of up to {max_weight:,}, need a sum of {needed} bits, but it has "
                f"{self._modulus_bits}. Lower `bits`, raise `modulus_bits`, or weight uniformly"
            )

    def _bits_for(self, total_weight: int) -> int:
        """Returns the bits, with the sign, that a sum of that total weight can need."""
        return (self._levels * max(total_weight, 1)).bit_length() + 1

    def client(
        self, update: tf.Tensor, sender: Sender, state: dict[str, tf.Tensor]
    ) -> tuple[tf.Tensor, Measurements]:
        sender_weight = client_weight(sender, self._mean.by_examples)
        upload, saturated = self._fused(update, tf.cast(sender_weight, tf.int64))
        return upload, {"weight": sender_weight, "saturated": saturated}

    def _encode(self, update: tf.Tensor, sender_weight: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        in_range = tf.abs(update) <= self._range  # NaN counts as out of range, and becomes 0.
        values = tf.cast(update, tf.float64) * (self._levels / self._range)
        values = tf.where(tf.math.is_nan(values), tf.zeros((), tf.float64), values)
        values = tf.clip_by_value(values, -self._levels, self._levels)
        integers = tf.cast(values if self._towards_zero else tf.math.rint(values), tf.int64)
        return tf.bitwise.bitwise_and(
            integers * sender_weight, 2**self._modulus_bits - 1
        ), count_true(~in_range)

    def server(self, tally: Tally) -> None:
        if tally.update is None:
            return
        if self._bits_for(int(tally.columns["weight"])) > self._modulus_bits:
            raise RunError(
                f"round {tally.round}: a total weight of {tally.columns['weight']:,.0f} can "
                "overflow the secure sum: raise aggregation.secure_sum.modulus_bits"
            )
        # int64 wraps at a multiple of the modulus. The shifts reduce the sum and extend its sign.
        unused_bits = 64 - self._modulus_bits
        integers = tally.update << unused_bits
        integers >>= unused_bits
        tally.update = np.multiply(integers, self._range / self._levels, dtype=self._dtype)
        self._mean.server(tally)

    def payload(self, payload: Payload) -> Payload:
        return Payload(payload.values, self._modulus_bits)
