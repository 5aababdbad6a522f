"""Joins a task's stages into one aggregator. An update is a flat vector: trained minus initial."""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence

import numpy as np
import tensorflow as tf
from numpy.typing import DTypeLike

from fedbeam.core.contracts.computation import Conclusion, RunContext, Tensors
from fedbeam.core.errors import FedbeamError, InputError
from fedbeam.core.stages.assembly import assemble
from fedbeam.core.stages.stage import Measurements, Payload, Scaling, Sender, Stage, Tally, scale


@dataclasses.dataclass(frozen=True)
class Totals:
    """The contributors' uploads. A client that failed is in none of these."""

    uploads: np.ndarray
    """Their sum; or, where the aggregator `stacks`, one row each."""
    measurements: dict[str, float]
    contributors: int


def build_aggregator(context: RunContext, size: int, dtype: DTypeLike) -> "Aggregator":
    """For updates of `size` values. Refuses keys that conflict or void a guarantee."""
    return Aggregator(assemble(context, size, dtype), size, dtype)


class Aggregator:
    """Runs the client halves in order, in the block's graph, and the server halves in reverse."""

    def __init__(self, stages: Sequence[Stage], size: int, dtype: DTypeLike):
        self._stages = stages
        self._scalings = [stage for stage in stages if isinstance(stage, Scaling)]
        self._size = size
        self._dtype = np.dtype(dtype)
        self._counts = {name: 0.0 for stage in stages for name in stage.counts}
        self._means = {name for stage in stages for name in stage.means}
        reports = {name for stage in stages for name in stage.reports}
        built_in = all(type(stage).__module__.startswith("fedbeam.") for stage in stages)
        self.columns = sorted({*self._counts, *self._means, *reports}) if built_in else None
        """What it adds to `rounds/`. None where a user's stage may add more than it declares."""
        self.stacks = stages[-1].stacks
        self.linear = len(self._scalings) == len(stages) and not self.stacks
        """Each upload is `coefficient * update`, so a block need not build the updates."""
        self.needs_norm = any(stage.needs_norm for stage in self._scalings)
        payload = Payload(size, 8 * self._dtype.itemsize)
        for stage in stages:
            with _blaming(stage):
                payload = stage.payload(payload)
        self.upload_bytes = payload.bytes

    def initial_state(self) -> Tensors:
        state: Tensors = {}
        for stage in self._stages:
            with _blaming(stage):
                for name, value in stage.initial_state().items():
                    _check_new(name, state, "state")
                    state[name] = np.asarray(value)
                    if state[name].dtype.kind not in "biuf":
                        raise ValueError(f"the state {name!r} must be numeric")
        return state

    def coefficient(
        self, norm: tf.Tensor, sender: Sender, state: dict[str, tf.Tensor]
    ) -> tuple[tf.Tensor, Measurements]:
        """If `linear`: what the update is multiplied by, from its L2 norm."""
        product = tf.ones_like(sender.examples, self._dtype)
        measurements: Measurements = {}
        for stage in self._scalings:
            scaled = scale(tf.cast(norm, self._dtype), tf.abs(product))
            with _blaming(stage):
                factor, measured = stage.factor(scaled, sender, state)
                product = scale(product, factor)
                _record(measured, measurements, sender)
        return product, measurements

    def upload(
        self, update: tf.Tensor, sender: Sender, state: dict[str, tf.Tensor]
    ) -> tuple[tf.Tensor, Measurements]:
        """What one client adds to the totals: float, or int64 for a secure sum."""
        measurements: Measurements = {}
        for stage in self._stages:
            with _blaming(stage):
                result = stage.client(update, sender, state)
                if not isinstance(result, tuple):
                    raise TypeError("`client` must return the update and a dict of measurements")
                if stage is not self._stages[-1]:
                    self._check_shape(result[0].shape)
                update = result[0]
                _record(result[1], measurements, sender)
        return update, measurements

    def conclude(self, state: Tensors, totals: Totals | None, round: int) -> Conclusion:
        """`aggregate["update"]` is the mean update; it is absent where the model must not move."""
        tally = Tally(round, 0, None, dict(self._counts), dict(state))
        if totals and totals.contributors:
            tally.contributors, tally.update = totals.contributors, totals.uploads.view()
            tally.update.flags.writeable = False  # The same totals may be concluded again.
            for name, total in totals.measurements.items():
                tally.columns[name] = total / totals.contributors if name in self._means else total
        with np.errstate(all="ignore"):  # The round finds a state that is not finite.
            for stage in reversed(self._stages):
                with _blaming(stage):
                    stage.server(tally)
                    tally.state = _like(state, tally.state)
                    tally.columns = {name: float(v) for name, v in tally.columns.items()}
                    if tally.update is not None:
                        tally.update = np.asarray(tally.update, self._dtype)
                        self._check_shape(tally.update.shape)
        aggregate = {} if tally.update is None else {"update": tally.update}
        return Conclusion(tally.state, tally.columns, aggregate)

    def _check_shape(self, shape: Sequence[int]) -> None:
        if list(shape) != [self._size]:
            raise ValueError(f"it gave an update of shape {list(shape)}, not [{self._size}]")


def _like(before: Tensors, after: Tensors) -> Tensors:
    """The client half is traced once, so the state keeps its names, shapes and dtypes."""
    for name in before.keys() | after.keys():
        if name not in before or name not in after or np.shape(after[name]) != before[name].shape:
            raise ValueError(f"the state {name!r} must stay as `initial_state` has shaped it")
    return {
        name: np.asarray(after[name]).astype(value.dtype, casting="same_kind", copy=False)
        for name, value in before.items()
    }


def _check_new(name: str, known: dict, kind: str) -> None:
    if name in known:
        raise ValueError(f"another stage has a {kind} named {name!r}")


def _record(measured: Measurements, measurements: Measurements, sender: Sender) -> None:
    for name, value in measured.items():
        if name == "update_norm" and name in measurements:
            continue  # The first stage to measure it has seen it least changed.
        _check_new(name, measurements, "measurement")
        measurements[name] = tf.cast(value, tf.float32)
        if measurements[name].shape.rank != sender.examples.shape.rank:
            raise ValueError(f"the measurement {name!r} must be one number for each client")


@contextlib.contextmanager
def _blaming(stage: Stage) -> Iterator[None]:
    """Turns a mistake in a user's stage into a message that names it."""
    try:
        yield
    except (FedbeamError, MemoryError):
        raise
    except Exception as error:
        raise InputError(f"aggregation: {stage.name}: {type(error).__name__}: {error}") from error
