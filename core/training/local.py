"""Local training: what a client does with one batch, under each algorithm."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from fedbeam.core import user_code
from fedbeam.core.errors import FedbeamError, InputError
from fedbeam.core.programs.calling import Traced
from fedbeam.core.programs.program import ClientInputs, Values
from fedbeam.core.training import embeddings, optimizers
from fedbeam.core.training.local_state import LocalState, PerClient
from fedbeam.core.training.objective import BatchResult, Objective
from fedbeam.core.training.weights import Layout
from fedbeam.protos.task_training_pb2 import Training

LEARNING_RATE = "learning_rate"
"""The key, in the download, of the clients' rate in this round."""

STEP_KEY = "training.client_step"


@dataclasses.dataclass(frozen=True)
class Step:
    """One local step of a client, as the function that `training.client_step` names is given it.

    That function returns the next trainable weights. It is traced into a graph, and not called at
    each step, so write it with TensorFlow's operations. Every list here is in the order of
    `model.trainable_weights`.

    Example:
        def clipped(step):
            gradients, _ = tf.clip_by_global_norm(step.gradients(step.weights), 1.0)
            return step.apply(gradients)

    Attributes:
        weights: The trainable weights before this step.
        initial: The trainable weights that the client downloaded.
        learning_rate: The client optimizer's rate in this round.
        number: Counts this client's steps in this round, from 0.
        gradients: Takes any weights, and gives the gradients of this batch's loss there, with
            FedProx's or SCAFFOLD's term. It must be called at least once: the metrics and
            BatchNorm's statistics come from the first call.
        apply: Takes gradients, and gives `weights` after a step of the task's client optimizer.
    """

    weights: list[tf.Tensor]
    initial: list[tf.Tensor]
    learning_rate: tf.Tensor
    number: tf.Tensor
    gradients: Callable[[Sequence[tf.Tensor]], list[tf.Tensor]]
    apply: Callable[[Sequence[tf.Tensor]], list[tf.Tensor]]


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
        sparse_tables: embeddings.EmbeddingTables,
        flips_labels: bool = False,
    ) -> None:
        """Of each of `sparse_tables`, a client trains only the rows that it looks up."""
        self.objective, self.layout, self.sparse_tables = objective, layout, sparse_tables
        self._config = config
        self._flips_labels = flips_labels
        self._report = Traced(lambda tally, _: objective.report(tally), optimize=False)
        self._clipper = optimizers.clipper(config.client_optimizer)
        self._unused: set[str] = set()
        """The trainable weights that the loss does not depend on. Keras leaves them as they are."""
        self._custom_step: Callable[[Step], Sequence[tf.Tensor]] | None = None
        if config.client_step:
            self._custom_step = user_code.load(config.client_step, STEP_KEY)

    @property
    def tally_size(self) -> int:
        return self.objective.tally_size

    def scores(self, state: LocalState) -> Values:
        """A client's loss and metrics."""
        return self.objective.report(state["tally"])

    def pooled(self, tally: np.ndarray, updates: Sequence[object]) -> dict[str, float]:
        """The loss and the metrics of several clients together, from the sum of their tallies."""
        return self._report(tally, ())

    def start(self, inputs: ClientInputs) -> LocalState:
        layout, optimizer = self.layout, self._config.client_optimizer

        def run_on_all_examples() -> None:
            weights, seed = self._keras_weights(inputs, {}), step_seed(PerClient.of(inputs).seed, 0)
            self.objective(weights, inputs.examples, seed, training=False)

        steps = tf.constant(0)
        rows = embeddings.rows_used(self.sparse_tables, run_on_all_examples)
        weights = self.downloaded(inputs, rows)
        state = LocalState(
            steps=steps,
            rows=rows,
            weights=weights,
            slots={name: optimizers.slots(optimizer, weights[name]) for name in layout.trained},
            tally=tf.zeros([self.objective.tally_size], tf.float64),
        )
        if self._config.algorithm in ("fedsgd", "scaffold"):
            state["gradients"] = {name: tf.zeros_like(weights[name]) for name in layout.trained}
            state["gradient_weight"] = tf.zeros([])
        if self._config.algorithm == "scaffold":
            corrections = layout.split(PerClient.of(inputs).correction, layout.trained)
            state["correction"] = {
                name: tf.cast(layout.transpose_if_narrow(name, value), weights[name].dtype)
                for name, value in corrections.items()
            }
        return state

    def downloaded(self, inputs: ClientInputs, rows: Values) -> Values:
        """The server's values of the weights that a client changes; of a sparse table, `rows`."""
        weights = {name: inputs.download[name] for name in self.layout.changing}
        return weights | {name: tf.gather(weights[name], ids) for name, ids in rows.items()}

    def forward(
        self, inputs: ClientInputs, state: LocalState, batch: Values, training: bool
    ) -> BatchResult:
        attacker = PerClient.of(inputs).attacker if training and self._flips_labels else None
        seed = step_seed(PerClient.of(inputs).seed, state["steps"])
        with embeddings.using_rows(self.sparse_tables, state["rows"], state["weights"]):
            weights = self._keras_weights(inputs, state["weights"])
            return self.objective(weights, batch, seed, training, attacker)

    def step(self, inputs: ClientInputs, state: LocalState, batch: Values) -> LocalState:
        names, weights = self.layout.trained, state["weights"]
        initial = self.downloaded(inputs, state["rows"])
        # The two functions below, which a custom step may call in any way, fill this in.
        next_state = state.copy()
        next_state["steps"] = state["steps"] + 1
        first_pass: BatchResult | None = None

        def gradients(at: Sequence[tf.Tensor]) -> list[tf.Tensor]:
            nonlocal first_pass
            point = dict(zip(names, map(tf.identity, at), strict=True))
            result = self.forward(inputs, state | {"weights": weights | point}, batch, True)
            found = dict(zip(names, tf.gradients(result.loss, list(point.values())), strict=True))
            self._unused = {name for name in names if found[name] is None}
            found |= {name: tf.zeros_like(point[name]) for name in names if name in self._unused}
            of_loss = {name: tf.convert_to_tensor(gradient) for name, gradient in found.items()}
            if first_pass is None:
                first_pass = result
                self._add_to_sums(next_state, result, of_loss)
            if mu := self._config.mu:  # FedProx's proximal term.
                return [of_loss[name] + mu * (point[name] - initial[name]) for name in names]
            if "correction" in state:
                return [of_loss[name] + state["correction"][name] for name in names]
            # Keras clips an embedding's gradient as the rows that it comes in.
            return list((of_loss if self._custom_step else found).values())

        def apply(along: Sequence[tf.Tensor]) -> list[tf.Tensor]:
            moved, next_state["slots"] = self._optimizer_step(inputs, state, along, state["steps"])
            return list(moved.values())

        trained = [weights[name] for name in names]
        if self._config.algorithm == "fedsgd":
            gradients(trained)  # Only adds to the sums: the weights move in `finish`.
        elif self._custom_step:
            rate = tf.cast(inputs.download[LEARNING_RATE], self.layout.dtype)
            downloaded = [initial[name] for name in names]
            step = Step(trained, downloaded, rate, state["steps"], gradients, apply)
            trained = call_custom_step(self._custom_step, step)
        else:
            trained = apply(gradients(trained))
        if first_pass is None:
            raise InputError(f"{STEP_KEY} must call `step.gradients`")
        next_state["weights"] = weights | first_pass.assigned
        next_state["weights"].update(zip(names, trained, strict=True))
        return next_state

    def finish(self, inputs: ClientInputs, state: LocalState) -> Values:
        """The trained weights. FedSGD takes its one step here."""
        if self._config.algorithm != "fedsgd":
            return state["weights"]
        gradients = list(self.mean_gradient(state).values())
        moved, _ = self._optimizer_step(inputs, state, gradients, tf.constant(0))
        return state["weights"] | moved

    def mean_gradient(self, state: LocalState) -> Values:
        """The mean over the client's labels under FedSGD, and over its steps under SCAFFOLD."""
        share, sums = tf.math.reciprocal_no_nan(state["gradient_weight"]), state["gradients"]
        return {name: sums[name] * tf.cast(share, sums[name].dtype) for name in self.layout.trained}

    def _keras_weights(self, inputs: ClientInputs, local: Values) -> Values:
        """Every weight in Keras's form: the client's `local` value, or else the download's.

        A sparse table's local rows reach the model through `embeddings.using_rows` instead.
        """
        weights = {}
        for name in self.layout.shapes:
            is_local = name in local and name not in self.sparse_tables
            value = local[name] if is_local else inputs.download[name]
            weights[name] = self.layout.transpose_if_narrow(name, value)
        return weights

    def _add_to_sums(self, state: LocalState, result: BatchResult, gradients: Values) -> None:
        state["tally"] = state["tally"] + result.tally
        if "gradients" in state:
            is_fedsgd = self._config.algorithm == "fedsgd"
            weight = tf.cast(result.label_count if is_fedsgd else 1, tf.float32)
            state["gradient_weight"] = state["gradient_weight"] + weight
            state["gradients"] = {
                name: state["gradients"][name] + gradient * tf.cast(weight, gradient.dtype)
                for name, gradient in gradients.items()
            }

    def _optimizer_step(
        self,
        inputs: ClientInputs,
        state: LocalState,
        gradients: Sequence[tf.Tensor],
        step: tf.Tensor,
    ) -> tuple[Values, dict[str, list[tf.Tensor]]]:
        """The next trained weights, and their slots."""
        optimizer, rate = self._config.client_optimizer, inputs.download[LEARNING_RATE]
        layout = self.layout
        weights = {name: state["weights"][name] for name in layout.trained}
        by_name: dict[str, Any] = dict(zip(layout.trained, gradients, strict=True))
        used = {name: by_name[name] for name in by_name if name not in self._unused}
        slots = dict(state["slots"])
        for name, gradient in optimizers.prepare(optimizer, self._clipper, weights, used).items():
            moved, slots[name] = optimizers.apply(
                optimizer, weights[name], gradient, slots[name], rate, step
            )
            weights[name] = layout.constrain(name, moved)
        return weights, slots


def step_seed(client_seed: tf.Tensor, step: tf.Tensor | int) -> tf.Tensor:
    """Keras adds 1 to a seed's second number at each draw, so steps are set well apart in it."""
    return tf.cast(client_seed, tf.int64) + tf.cast(step + 1, tf.int64) * [0, 4099]


def call_custom_step(
    function: Callable[[Step], Sequence[tf.Tensor]], step: Step
) -> list[tf.Tensor]:
    """Turns a mistake in the user's function into a message that names it."""
    try:
        weights = list(function(step))
        if [(w.shape, w.dtype) for w in weights] != [(w.shape, w.dtype) for w in step.weights]:
            raise ValueError("it must return tensors like those of `step.weights`")
    except FedbeamError:
        raise
    except Exception as error:
        raise InputError(f"{STEP_KEY}: {type(error).__name__}: {error}") from error
    return weights
