"""Converts a Keras model to a TFLite model of builtin ops, for a batch of one."""

import contextlib
import dataclasses
import io
import keyword
import logging
import re
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from fedbeam.core.errors import InputError
from fedbeam.core.internals import keras_api
from fedbeam.core.lifting.flatbuffer import custom_ops, read_subgraphs
from fedbeam.core.lifting.graph import identifier
from fedbeam.core.models.features.encoder import Encoder
from fedbeam.core.models.loading import summarize
from fedbeam.core.models.signature import output_slots
from fedbeam.core.quiet import native_output_dropped


@dataclasses.dataclass(frozen=True)
class Converted:
    flatbuffer: bytes
    quantization: str
    """What has the lower precision: "none", "weights" or "weights and activations"."""


class Converter:
    """Traces the model once, with its weights as constants and its batch size known.

    Only then does the converter turn a recurrent layer's tensor lists into builtins.
    """

    def __init__(self, model: keras.Model, encoder: Encoder) -> None:
        slots, _ = output_slots(model, encoder)
        arrays = [feed.name for feed in encoder.inputs]
        self.inputs = dict(zip(_names([a.removeprefix("x/") for a in arrays]), arrays, strict=True))
        """From each name in the TFLite signature to the encoder's array."""
        self.outputs = _names([slot.name for slot in slots])
        """The signature's outputs, in the model's flat order."""

        def serve(*tensors: tf.Tensor) -> dict[str, tf.Tensor]:
            inputs = encoder.model_inputs(dict(zip(arrays, tensors, strict=True)))
            frozen = [(v, tf.constant(value)) for v, value in weights]
            with keras.StatelessScope(state_mapping=frozen):
                outputs = model(inputs, training=False)
            return dict(zip(self.outputs, keras.tree.flatten(outputs), strict=True))

        weights = [(variable, variable.numpy()) for variable in model.variables]
        specs = [
            tf.TensorSpec((1, *encoder.specs[array].shape), encoder.specs[array].dtype, name)
            for name, array in self.inputs.items()
        ]
        self._function = tf.function(serve, autograph=False).get_concrete_function(*specs)
        self._root = tf.Module()
        layers = keras_api.all_layers(model)
        self._root.tables = [each.lookup_table for each in layers if hasattr(each, "lookup_table")]

    def convert(self, precision: str, calibration: Mapping[str, np.ndarray]) -> Converted:
        """`calibration` holds the examples from which int8 takes the ranges of activations."""
        converter = tf.lite.TFLiteConverter.from_concrete_functions([self._function], self._root)
        converter.allow_custom_ops = True  # So that the ops that are no builtins can be named.
        if precision != "float32":
            converter.optimizations = [tf.lite.Optimize.DEFAULT]
        if precision == "float16":
            converter.target_spec.supported_types = [tf.float16]
        if calibrated := precision == "int8" and self._activations_can_be_rounded():
            converter.representative_dataset = lambda: self.examples(calibration)
        try:
            with _quiet():
                flatbuffer = converter.convert()
        except Exception as error:
            named = re.findall(r"'tf\.(\w+)' op|unresolved custom op: (\w+)", str(error))
            raise _refusal(sorted({a or b for a, b in named}), summarize(error)) from error
        if ops := custom_ops(flatbuffer):
            raise _refusal(ops)
        dtypes = {tensor.dtype for each in read_subgraphs(flatbuffer) for tensor in each.tensors}
        if precision == "float32" or precision not in dtypes:
            return Converted(flatbuffer, "none")
        return Converted(flatbuffer, "weights and activations" if calibrated else "weights")

    def examples(self, arrays: Mapping[str, np.ndarray]) -> Iterator[dict[str, np.ndarray]]:
        """Each example as the signature's inputs."""
        for rows in zip(*(arrays[array][:, None] for array in self.inputs.values()), strict=True):
            yield dict(zip(self.inputs, rows, strict=True))

    def _activations_can_be_rounded(self) -> bool:
        """Not ids that travel as floats, nor a loop's state, where rounding errors pile up."""
        return not any(
            op.type in ("While", "StatelessWhile")
            or (op.type == "Cast" and _is_index(op.inputs[0], op.outputs[0]))
            for op in self._function.graph.get_operations()
        )


def _is_index(source: Any, target: Any) -> bool:
    return source.dtype.is_floating and target.dtype.is_integer


def _names(wanted: list[str]) -> list[str]:
    """A signature's names must be distinct, and fit to be Python's argument names."""
    names = [identifier(name) for name in wanted]
    names = [n if n.isidentifier() and not keyword.iskeyword(n) else f"x_{n}" for n in names]
    return [f"{name}_{i}" if names.count(name) > 1 else name for i, name in enumerate(names)]


def _refusal(ops: list[str], cause: str = "") -> InputError:
    if ops:
        cause = f"it needs {', '.join(ops)}, which TFLite has no builtin for"
    return InputError(f"the model cannot be exported: {cause}")


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """The converter prints from C++ at any log level. What matters is in its exception."""
    absl = logging.getLogger("absl")
    with (
        native_output_dropped(),
        warnings.catch_warnings(action="ignore"),
        contextlib.redirect_stdout(io.StringIO()),
    ):
        absl.disabled, was_disabled = True, absl.disabled
        try:
            yield
        finally:
            absl.disabled = was_disabled
