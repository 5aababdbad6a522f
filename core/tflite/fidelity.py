"""Scores a TFLite model beside the Keras model that it came from, on the same examples."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from fedbeam.core.internals import keras_api
from fedbeam.core.models.features.encoder import Encoder
from fedbeam.core.tflite.conversion import Converter
from fedbeam.core.tflite.interpreter import Port, allocate, explaining, open_model, ports
from fedbeam.core.training.objective import Objective
from fedbeam.protos.task_model_pb2 import Model

Arrays = Mapping[str, np.ndarray]
Nodes = dict[str, tuple[Port, np.ndarray]]

_BATCH = 50


@dataclasses.dataclass(frozen=True)
class Comparison:
    columns: dict[str, float | None]
    inputs: Nodes
    """The first example, by the names of the TFLite model's inputs."""
    outputs: Nodes
    """What the Keras model gives for it."""


class Judge:
    """Uses the task's own loss and metrics. Both models' outputs get the Keras model's masks."""

    def __init__(
        self, config: Model, model: keras.Model, encoder: Encoder, converter: Converter
    ) -> None:
        self._model, self._encoder, self._converter = model, encoder, converter
        self._objective = Objective(config, model, encoder)
        self._score = tf.function(self._score_batch, autograph=False)

    def compare(self, flatbuffer: bytes, examples: Arrays) -> Comparison:
        with explaining(flatbuffer):
            interpreter = open_model(flatbuffer)
            inputs, outputs = ({n: p for p in side for n in p.names} for side in ports(interpreter))
            allocate(interpreter)
        tallies, error_sum, largest, size = [], 0.0, 0.0, 0
        first: list[np.ndarray] = []
        for batch in _batches(examples):
            rows = []
            with explaining(flatbuffer):
                for example in self._converter.examples(batch):
                    for name, tensor in example.items():
                        interpreter.set_tensor(inputs[name].index, tensor)
                    interpreter.invoke()
                    indices = (outputs[name].index for name in self._converter.outputs)
                    rows.append([interpreter.get_tensor(index) for index in indices])
            actual = [np.stack(column) for column in zip(*rows, strict=True)]
            expected, tally = self._score(batch, actual)
            tallies.append(tally)
            first = first or [each.numpy()[:1] for each in expected]
            for ours, theirs in zip(actual, expected, strict=True):
                errors = np.abs(np.subtract(ours.ravel(), theirs.numpy().ravel(), dtype=float))
                error_sum, size = error_sum + errors.sum(), size + errors.size
                largest = np.maximum(largest, errors.max(initial=0))
        columns = self._metrics(*tf.add_n(tallies))
        example = next(self._converter.examples(examples))
        return Comparison(
            columns | {"mean_error": float(error_sum / size), "max_error": float(largest)},
            {name: (inputs[name], tensor) for name, tensor in example.items()},
            {n: (outputs[n], y) for n, y in zip(self._converter.outputs, first, strict=True)},
        )

    def _score_batch(
        self, batch: Any, actual: list[tf.Tensor]
    ) -> tuple[list[tf.Tensor], tf.Tensor]:
        """The Keras model's outputs, and a tally for each of the two models."""
        expected = keras.tree.flatten(
            self._model(self._encoder.model_inputs(batch), training=False)
        )
        tallies = []
        for outputs in (expected, actual):
            # The reshape also hides the logits that Keras notes on a softmax, and TFLite cannot.
            shaped = [tf.reshape(y, like.shape) for y, like in zip(outputs, expected, strict=True)]
            for output, like in zip(shaped, expected, strict=True):
                keras_api.set_mask(output, keras_api.get_mask(like))
            tallies.append(self._objective.score(shaped, batch, penalties=[]).tally)
        return expected, tf.stack(tallies)

    def _metrics(self, *tallies: tf.Tensor) -> dict[str, float | None]:
        before, after = (
            {name: float(value) for name, value in self._objective.report(tally).items()}
            for tally in tallies
        )
        lost = [before[name] - after[name] for name in before if _is_accuracy(name, before)]
        columns: dict[str, float | None] = {"accuracy_lost": max(lost, default=None)}
        for name in before:
            columns |= {f"keras_{name}": before[name], f"tflite_{name}": after[name]}
        return columns


def _is_accuracy(name: str, columns: Mapping[str, float]) -> bool:
    """Where there are several outputs, each has its own loss and accuracy."""
    return name == "accuracy" or (
        name.endswith("_accuracy") and name.removesuffix("accuracy") + "loss" in columns
    )


def _batches(examples: Arrays) -> Iterator[Arrays]:
    for start in range(0, len(next(iter(examples.values()))), _BATCH):
        yield {name: array[start : start + _BATCH] for name, array in examples.items()}
