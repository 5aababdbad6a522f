"""Training and scoring as client programs.

Both give each client a row with one float64 vector, `columns`, which starts with 1 for a client
that counts and 0 for one whose numbers are not finite. Their total has the sum of the tallies.
"""

import math
from typing import Any

import tensorflow as tf

from fedbeam.core.errors import InputError
from fedbeam.core.programs.program import ClientInputs, Nest, Values
from fedbeam.core.stages.aggregator import Aggregator
from fedbeam.core.stages.stage import Sender, l2_norm
from fedbeam.core.training.local import LocalTraining, State

AGGREGATOR = "aggregator/"


def within(prefix: str, tensors: dict[str, Any]) -> dict[str, Any]:
    """Those whose names have the prefix, without it."""
    return {name.removeprefix(prefix): v for name, v in tensors.items() if name.startswith(prefix)}


def _columns(finite: tf.Tensor, values: Values) -> tf.Tensor:
    return tf.stack([tf.cast(value, tf.float64) for value in (finite, *values.values())])


def _unless_failed(finite: tf.Tensor, value: tf.Tensor) -> tf.Tensor:
    return tf.where(finite, value, tf.zeros([], value.dtype))


class TrainingProgram:
    """An upload is the client's update, trained minus downloaded, after the aggregator's stages.

    Where the stages only scale it, the total keeps one tensor for each weight and no flat update
    is ever built. Uploads that the aggregator stacks leave in the rows.
    """

    def __init__(self, local: LocalTraining, aggregator: Aggregator) -> None:
        self._local, self._layout, self._aggregator = local, local.layout, aggregator
        self.start, self.step = local.start, local.step
        self.measurements: list[str] = []
        """The columns after the metrics. Known once the program is traced."""

    def finish(self, inputs: ClientInputs, state: State) -> tuple[Nest, Values]:
        local, layout, aggregator = self._local, self._layout, self._aggregator
        initial, trained = local.initial(inputs, state), local.finish(inputs, state)
        update = {n: tf.cast(trained[n] - initial[n], layout.dtype) for n in layout.uploaded}
        sender, shared = self._sender(inputs.per_client), within(AGGREGATOR, inputs.download)
        norm = self._norm(update, trained)
        finite = tf.math.is_finite(tf.cast(norm, tf.float64) + tf.reduce_sum(state["tally"]))
        row: Values = {}
        uploads: Values = {}
        if aggregator.linear:
            coefficient, measured = aggregator.coefficient(norm, sender, shared)
            uploads = {name: value * coefficient for name, value in update.items()}
        else:
            flat = layout.flat_tensor(update, layout.uploaded)
            upload, measured = aggregator.upload(_unless_failed(finite, flat), sender, shared)
            (row if aggregator.stacks else uploads)["flat"] = upload
        if "correction" in state:
            row["control"] = layout.flat_tensor(local.mean_gradient(state), layout.trained)
        self.measurements = list(measured)
        metrics = local.objective.report(state["tally"])
        if name := min(metrics.keys() & measured.keys(), default=None):
            raise InputError(f"aggregation: the measurement {name!r} has the name of a metric")
        row["columns"] = _columns(finite, metrics | measured)
        uploads["tally"] = state["tally"]
        return (
            {name: _unless_failed(finite, v) for name, v in uploads.items()},
            state["rows"],
        ), row

    def _norm(self, update: Values, trained: Values) -> tf.Tensor:
        """The update's, where a stage needs it. Otherwise it only has to show what is not finite.

        A trained weight shows that as well as its update, which then need not be written out.
        """
        if not (self._aggregator.linear and self._aggregator.needs_norm):
            parts = update | {n: tf.cast(trained[n], update[n].dtype) for n in self._layout.trained}
            return tf.sqrt(tf.add_n([tf.reduce_sum(tf.square(v)) for v in parts.values()]))
        squares = [
            tf.square(tf.cast(l2_norm(tf.reshape(value, [-1])), tf.float64))
            if value.shape.is_fully_defined()
            else tf.reduce_sum(tf.square(tf.cast(value, tf.float64)))
            for value in update.values()
        ]
        return tf.cast(tf.sqrt(tf.add_n(squares)), self._layout.dtype)

    def _sender(self, own: Values) -> Sender:
        return Sender(own["examples"], own["seed"], own["attacker"])

    def zero(self, download: Values) -> Nest:
        layout, aggregator = self._layout, self._aggregator
        total = {"tally": tf.zeros([self._local.objective.tally_size], tf.float64)}
        if aggregator.linear:
            total |= {
                name: tf.zeros(download[name].shape, layout.dtype) for name in layout.uploaded
            }
            # `fold` writes into these, so they must not be constants, which calls share.
            for name in self._local.sparse:
                shape = layout.shapes[name]
                total[name] = tf.raw_ops.Empty(shape=shape, dtype=layout.dtype, init=True)
        elif not aggregator.stacks:
            nobody = Sender(tf.ones([]), tf.zeros([2], tf.int32), tf.constant(False))
            flat = tf.zeros([layout.size], layout.dtype)
            like, _ = aggregator.upload(flat, nobody, within(AGGREGATOR, download))
            total["flat"] = tf.zeros(like.shape, like.dtype)
        return total

    def fold(self, total: Nest, upload: Nest) -> Nest:
        values, rows = upload
        return {
            name: tf.raw_ops.InplaceAdd(x=total[name], i=rows[name], v=value)
            if name in rows
            else total[name] + value
            for name, value in values.items()
        }


class ScoringProgram:
    """Scores the downloaded model; with `tunes`, after a client's first `tuning_steps` train it."""

    measurements: list[str] = []  # noqa: RUF012

    def __init__(self, local: LocalTraining, tunes: bool) -> None:
        self._local, self._tunes = local, tunes

    def start(self, inputs: ClientInputs) -> State:
        if self._tunes:
            return self._local.start(inputs)
        return {"weights": {}, "rows": {}, "steps": tf.constant(0)} | self.zero(inputs.download)

    def step(self, inputs: ClientInputs, state: State, batch: Values) -> State:
        def score() -> State:
            tally = self._local.forward(inputs, state, batch, False).tally
            return state | {"tally": state["tally"] + tally, "steps": state["steps"] + 1}

        def tune() -> State:
            return self._local.step(inputs, state, batch) | {"tally": state["tally"]}

        if not self._tunes:
            return score()
        return tf.cond(state["steps"] < inputs.per_client["tuning_steps"], tune, score)

    def finish(self, inputs: ClientInputs, state: State) -> tuple[Nest, Values]:
        tally = state["tally"]
        finite = tf.abs(tf.reduce_sum(tally)) < math.inf
        row = {"columns": _columns(finite, self._local.objective.report(tally))}
        return _unless_failed(finite, tally), row

    def zero(self, download: Values) -> Nest:
        return {"tally": tf.zeros([self._local.objective.tally_size], tf.float64)}

    def fold(self, total: Nest, upload: Nest) -> Nest:
        return {"tally": total["tally"] + upload}
