"""Builds a task's stages and joins them into one aggregator."""

from collections.abc import Sequence

import numpy as np
import tensorflow as tf
from numpy.typing import DTypeLike

from fedbeam.core.rounds.computation import Conclusion, Setting, Tensors
from fedbeam.core.stages.aggregator import Aggregator, Measurements, Sender, Totals
from fedbeam.core.stages.attacks import attackers, flip_labels
from fedbeam.core.stages.combining import Mean
from fedbeam.core.stages.stage import Payload, Scaling, Stage, Tally

__all__ = ["Pipeline", "attackers", "build_aggregator", "flip_labels"]


def build_aggregator(setting: Setting, size: int, dtype: DTypeLike) -> Aggregator:
    """For updates of `size` values. Refuses keys that conflict or void a guarantee."""
    return Pipeline([Mean(setting.task.training.weighting != "uniform")], size, dtype)


class Pipeline:
    """Runs the client halves in order, and the server halves in reverse."""

    def __init__(self, stages: Sequence[Stage], size: int, dtype: DTypeLike):
        self._stages = stages
        self._scalings = [stage for stage in stages if isinstance(stage, Scaling)]
        self._size = size
        self._dtype = np.dtype(dtype)
        self.stacks = stages[-1].stacks
        self.linear = len(self._scalings) == len(stages) and not self.stacks
        self.needs_norm = any(stage.needs_norm for stage in self._scalings)
        payload = Payload(size, 8 * self._dtype.itemsize)
        for stage in stages:
            payload = stage.payload(payload)
        self.upload_bytes = payload.bytes

    def initial_state(self) -> Tensors:
        return {
            name: np.asarray(value)
            for stage in self._stages
            for name, value in stage.initial_state().items()
        }

    def coefficient(
        self, norm: tf.Tensor | None, sender: Sender, state: dict[str, tf.Tensor]
    ) -> tuple[tf.Tensor, Measurements]:
        product = tf.ones_like(sender.examples, self._dtype)
        measurements: Measurements = {}
        for stage in self._scalings:
            scaled = None if norm is None else tf.cast(norm, self._dtype) * tf.abs(product)
            factor, measured = stage.factor(scaled, sender, state)
            product *= tf.cast(factor, self._dtype)
            measurements |= measured
        return product, _floats(measurements)

    def upload(
        self, update: tf.Tensor, sender: Sender, state: dict[str, tf.Tensor]
    ) -> tuple[tf.Tensor, Measurements]:
        measurements: Measurements = {}
        for stage in self._stages:
            update, measured = stage.client(update, sender, state)
            measurements |= measured
        return update, _floats(measurements)

    def conclude(self, state: Tensors, totals: Totals | None, round: int) -> Conclusion:
        counts = {name: 0.0 for stage in self._stages for name in stage.counts}
        tally = Tally(round, 0, None, counts, dict(state))
        if totals and totals.contributors:
            tally.contributors, tally.update = totals.contributors, totals.uploads
            tally.columns |= totals.measurements
        with np.errstate(all="ignore"):  # The round finds a state that is not finite.
            for stage in reversed(self._stages):
                stage.server(tally)
        aggregate = {}
        if tally.update is not None:
            aggregate["update"] = np.asarray(tally.update, self._dtype)
        return Conclusion(
            {name: np.asarray(value) for name, value in tally.state.items()},
            {name: float(value) for name, value in tally.columns.items()},
            aggregate,
        )


def _floats(measurements: Measurements) -> Measurements:
    return {name: tf.cast(value, tf.float32) for name, value in measurements.items()}
