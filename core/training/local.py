"""Local training: what a client does with one batch, under each algorithm."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from fedbeam.core import user_code
from fedbeam.core.errors import FedbeamError, InputError
from fedbeam.core.programs.program import ClientInputs, Values
from fedbeam.core.training import embeddings, optimizers
from fedbeam.core.training.objective import Objective, Pass
from fedbeam.core.training.weights import Layout
from fedbeam.protos.task_training_pb2 import Training

RATE = "learning_rate"
"""In the download: the clients' rate in this round."""

_STEP_KEY = "training.client_step"

State = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Step:
    """What `training.client_step` is called with. It returns the next weights.

    The function is traced into a graph, not called at each step: write it with TensorFlow's
    operations. Each list follows `model.trainable_weights`.
    """

    weights: list[tf.Tensor]
    initial: list[tf.Tensor]
    """The weights that the client downloaded."""
    learning_rate: tf.Tensor
    number: tf.Tensor
    """Counts this client's steps in this round, from 0."""
    gradients: Callable[[Sequence[tf.Tensor]], list[tf.Tensor]]
    """Of this batch's loss at some weights, with the algorithm's own term. The metrics and
    BatchNorm's statistics come from the first call."""
    apply: Callable[[Sequence[tf.Tensor]], list[tf.Tensor]]
    """`weights` after a step of the task's client optimizer along some gradients."""


def step_seed(inputs: ClientInputs, step: tf.Tensor) -> tf.Tensor:
    """Keras adds 1 to the second number at each draw, so steps are set well apart."""
    return tf.cast(inputs.per_client["seed"], tf.int64) + tf.cast(step + 1, tf.int64) * [0, 4099]


class LocalTraining:
    """FedAvg (McMahan et al., 2017), FedSGD, FedProx (Li et al., 2020) and SCAFFOLD.

    SCAFFOLD's new control variate is the mean of the client's gradients. Under SGD that is option
    II of Karimireddy et al. (2020), and it stays right under other optimizers and at a rate of 0.
    """

    def __init__(
        self,
        config: Training,
        objective: Objective,
        layout: Layout,
        sparse: embeddings.Tables,
        flips_labels: bool = False,
    ) -> None:
        self.objective, self.layout, self.sparse = objective, layout, sparse
        self._config = config
        self._optimizer = config.client_optimizer
        self._flips_labels = flips_labels
        self._own_step = config.client_step and user_code.load(config.client_step, _STEP_KEY)

    def start(self, inputs: ClientInputs) -> State:
        layout = self.layout
        state: State = {"steps": tf.constant(0)}
        state["rows"] = embeddings.rows_used(
            self.sparse,
            lambda: self.objective(
                self._whole(inputs, {}), inputs.examples, step_seed(inputs, 0), False
            ),
        )
        state["weights"] = weights = self.initial(inputs, state)
        state["slots"] = {n: optimizers.slots(self._optimizer, weights[n]) for n in layout.trained}
        state["tally"] = tf.zeros([self.objective.tally_size], tf.float64)
        if self._config.algorithm in ("fedsgd", "scaffold"):
            state["gradients"] = {name: tf.zeros_like(weights[name]) for name in layout.trained}
            state["gradient_weight"] = tf.zeros([])
        if self._config.algorithm == "scaffold":
            parts = layout.split(inputs.per_client["correction"], layout.trained).items()
            state["correction"] = {
                n: tf.cast(layout.turned(n, c), weights[n].dtype) for n, c in parts
            }
        return state

    def initial(self, inputs: ClientInputs, state: State) -> Values:
        """The downloaded values of the weights that the client changes."""
        weights = {name: inputs.download[name] for name in self.layout.changing}
        return weights | {
            name: tf.gather(weights[name], ids) for name, ids in state["rows"].items()
        }

    def forward(self, inputs: ClientInputs, state: State, batch: Values, training: bool) -> Pass:
        attacker = inputs.per_client["attacker"] if training and self._flips_labels else None
        weights, seed = state["weights"], step_seed(inputs, state["steps"])
        with embeddings.narrowed(self.sparse, state["rows"], weights):
            return self.objective(self._whole(inputs, weights), batch, seed, training, attacker)

    def _whole(self, inputs: ClientInputs, own: Values) -> Values:
        """Every weight, in Keras's form."""
        own = {name: value for name, value in own.items() if name not in self.sparse}
        layout = self.layout
        return {
            name: layout.turned(name, own.get(name, inputs.download[name]))
            for name in layout.shapes
        }

    def step(self, inputs: ClientInputs, state: State, batch: Values) -> State:
        names, weights = self.layout.trained, state["weights"]
        initial = self.initial(inputs, state)
        after: State = {"steps": state["steps"] + 1}
        assigned: Values = {}

        def gradients(at: Sequence[tf.Tensor]) -> list[tf.Tensor]:
            trial = dict(zip(names, map(tf.identity, at), strict=True))
            result = self.forward(inputs, state | {"weights": weights | trial}, batch, True)
            found = tf.gradients(result.loss, list(trial.values()), unconnected_gradients="zero")
            raw = dict(zip(names, map(tf.convert_to_tensor, found), strict=True))
            if "tally" not in after:
                after.update(self._sums(state, result, raw))
                assigned.update(result.assigned)
            if mu := self._config.mu:
                return [raw[name] + mu * (trial[name] - initial[name]) for name in names]
            if "correction" in state:
                return [raw[name] + state["correction"][name] for name in names]
            return list(raw.values())

        def apply(along: Sequence[tf.Tensor]) -> list[tf.Tensor]:
            moved, after["slots"] = self._descend(inputs, state, along, state["steps"])
            return list(moved.values())

        current = [weights[name] for name in names]
        if self._config.algorithm == "fedsgd":
            gradients(current)
        elif self._own_step:
            downloaded, rate = [initial[name] for name in names], inputs.download[RATE]
            rate = tf.cast(rate, self.layout.dtype)
            current = self._users(Step(current, downloaded, rate, state["steps"], gradients, apply))
            if "tally" not in after:
                raise InputError(f"{_STEP_KEY} must call `step.gradients`")
        else:
            current = apply(gradients(current))
        return (
            state | after | {"weights": weights | assigned | dict(zip(names, current, strict=True))}
        )

    def finish(self, inputs: ClientInputs, state: State) -> Values:
        """The trained weights. FedSGD takes its one step here."""
        if self._config.algorithm != "fedsgd":
            return state["weights"]
        along = list(self.mean_gradient(state).values())
        return state["weights"] | self._descend(inputs, state, along, tf.constant(0))[0]

    def mean_gradient(self, state: State) -> Values:
        """Over the client's labels under FedSGD, and over its steps under SCAFFOLD."""
        share, sums = tf.math.reciprocal_no_nan(state["gradient_weight"]), state["gradients"]
        return {name: sums[name] * tf.cast(share, sums[name].dtype) for name in self.layout.trained}

    def _sums(self, state: State, result: Pass, gradients: Values) -> State:
        sums: State = {"tally": state["tally"] + result.tally}
        if "gradients" in state:
            weight = tf.cast(result.weight if self._config.algorithm == "fedsgd" else 1, tf.float32)
            sums["gradient_weight"] = state["gradient_weight"] + weight
            sums["gradients"] = {
                name: state["gradients"][name] + gradient * tf.cast(weight, gradient.dtype)
                for name, gradient in gradients.items()
            }
        return sums

    def _descend(
        self, inputs: ClientInputs, state: State, along: Sequence[tf.Tensor], step: tf.Tensor
    ) -> tuple[Values, State]:
        moved, slots = {}, {}
        for name, gradient in zip(self.layout.trained, along, strict=True):
            weight, kept = state["weights"][name], state["slots"][name]
            moved[name], slots[name] = optimizers.apply(
                self._optimizer, weight, gradient, kept, inputs.download[RATE], step
            )
        return moved, slots

    def _users(self, step: Step) -> list[tf.Tensor]:
        try:
            moved = list(self._own_step(step))  # type: ignore[operator]
            if [(w.shape, w.dtype) for w in moved] != [(w.shape, w.dtype) for w in step.weights]:
                raise ValueError("it must return tensors like those of `step.weights`")
        except FedbeamError:
            raise
        except Exception as error:
            raise InputError(f"{_STEP_KEY}: {type(error).__name__}: {error}") from error
        return moved
