"""A model's weights in their three forms: the round's state, the download and one flat vector."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from fedbeam.core.contracts.computation import Tensors
from fedbeam.core.programs.program import Values
from fedbeam.core.programs.rewrites.products import NARROW
from fedbeam.core.stores.examples import aligned_empty

PREFIX = "model/"


def key(index: int) -> str:
    """What the download and the graph call `model.weights[index]`."""
    return f"{PREFIX}{index:03}"


def state_names(state: Tensors) -> dict[str, str]:
    """The state's name for each key. A path may differ between processes, so only keys match."""
    return {"/".join(name.split("/")[:2]): name for name in state if name.startswith(PREFIX)}


class Layout:
    """Knows what each weight is for.

    Trained weights go through both optimizers. Statistics, which are the other floats that a
    training step changes, are averaged. Any other weight stays as the server has it.
    """

    def __init__(self, model: keras.Model, changing: Sequence[str], transposes: bool) -> None:
        """`changing` are the keys of the weights that a forward pass assigns to."""
        self._variables = variables = {key(i): weight for i, weight in enumerate(model.weights)}
        floats = [name for name in variables if keras.backend.is_float_dtype(variables[name].dtype)]
        self.trained = [name for name in floats if variables[name].trainable]
        self.statistics = [name for name in floats if name in changing and name not in self.trained]
        self.uploaded = self.trained + self.statistics
        self.changing = list(dict.fromkeys([*self.uploaded, *changing]))
        self.variances = [name for name in self.statistics if "variance" in variables[name].name]
        self.shapes = {name: tuple(variable.shape) for name, variable in variables.items()}
        self.size, self.trained_size = self._size(self.uploaded), self._size(self.trained)
        double = any(variables[name].dtype == "float64" for name in self.uploaded)
        self.dtype = np.dtype(np.float64 if double else np.float32)
        self._transposed = {
            name
            for name, shape in self.shapes.items()
            if transposes and name in self.trained and variables[name].name == "kernel"
            if len(shape) == 2 and shape[1] < NARROW <= shape[0]
        }

    def _size(self, names: Sequence[str]) -> int:
        return sum(math.prod(self.shapes[name]) for name in names)

    def initial_state(self) -> Tensors:
        return {f"{name}/{v.path}": np.asarray(v.numpy()) for name, v in self._variables.items()}

    def download(self, state: Tensors) -> Tensors:
        """By key, where TensorFlow can read them in place, and with narrow kernels transposed."""
        download = {}
        for name, stored in state_names(state).items():
            value = self.turned(name, state[stored])
            download[name] = aligned_empty(value.shape, value.dtype)
            download[name][...] = value
        return download

    def turned(self, name: str, value: Any) -> Any:
        """An array or a tensor, from Keras's form to the download's, or back."""
        if name not in self._transposed:
            return value
        return value.T if isinstance(value, np.ndarray) else tf.transpose(value)

    def flatten(self, arrays: Mapping[str, np.ndarray], names: Sequence[str]) -> np.ndarray:
        """From Keras's form."""
        return np.concatenate([arrays[name].ravel() for name in names], dtype=self.dtype)

    def split(self, flat: Any, names: Sequence[str]) -> dict[str, Any]:
        """A flat array or tensor, to Keras's form."""
        edges = np.cumsum([0, *(math.prod(self.shapes[name]) for name in names)])
        reshape = np.reshape if isinstance(flat, np.ndarray) else tf.reshape
        return {
            name: reshape(flat[edges[i] : edges[i + 1]], self.shapes[name])
            for i, name in enumerate(names)
        }

    def flat_tensor(self, values: Values, names: Sequence[str]) -> tf.Tensor:
        """From the download's form."""
        parts = [tf.reshape(self.turned(name, values[name]), [-1]) for name in names]
        return tf.concat([tf.cast(part, self.dtype) for part in parts], 0)
