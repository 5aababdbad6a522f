"""Converts a Keras model to a TFLite model of builtin ops, for a batch of one."""

import contextlib
import dataclasses
import io
import keyword
import re
import warnings
from collections.abc import Iterator, Mapping

import keras
import numpy as np
import tensorflow as tf

from fedbeam.core.contracts.computation import Tensors
from fedbeam.core.errors import InputError, summarize
from fedbeam.core.internals import keras_api
from fedbeam.core.lifting.flatbuffer import custom_ops, read_subgraphs
from fedbeam.core.lifting.graph import identifier
from fedbeam.core.models.features.encoder import Encoder
from fedbeam.core.models.signature import output_tensors
from fedbeam.core.quiet import absl_silenced, native_output_dropped

_NARROW_FLOATS = ("float16", "bfloat16")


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
        model_outputs, _ = output_tensors(model, encoder)
        arrays = [feed.name for feed in encoder.inputs]
        input_names = _signature_names([array.removeprefix("x/") for array in arrays])
        self.inputs = dict(zip(input_names, arrays, strict=True))
        """From each name in the TFLite signature to the encoder's array."""
        self.outputs = _signature_names([output.name for output in model_outputs])
        """The signature's outputs, in the model's flat order."""

        def serve(*tensors: tf.Tensor) -> dict[str, tf.Tensor]:
            inputs = encoder.model_inputs(dict(zip(arrays, tensors, strict=True)))
            frozen = [(variable, tf.constant(value)) for variable, value in weights]
            with _in_float32(model), keras.StatelessScope(state_mapping=frozen):
                outputs = model(inputs, training=False)
            return dict(zip(self.outputs, keras.tree.flatten(outputs), strict=True))

        weights = [(variable, variable.numpy()) for variable in model.variables]
        specs = [
            tf.TensorSpec((1, *encoder.specs[array].shape), encoder.specs[array].dtype, name)
            for name, array in self.inputs.items()
        ]
        self._narrow_policy = next((each.dtype_policy.name for each in _narrow_layers(model)), "")
        self._function = tf.function(serve, autograph=False).get_concrete_function(*specs)
        # The converter finds lookup tables only through an object that holds them.
        self._root = tf.Module()
        layers = keras_api.all_layers(model)
        self._root.tables = [each.lookup_table for each in layers if hasattr(each, "lookup_table")]

    def convert(self, precision: str, calibration: Mapping[str, np.ndarray]) -> Converted:
        """`calibration` holds the examples from which int8 takes the ranges of activations."""
        converter = tf.lite.TFLiteConverter.from_concrete_functions([self._function], self._root)
        converter.allow_custom_ops = True  # They are refused below, where they can be named.
        if precision != "float32":
            converter.optimizations = [tf.lite.Optimize.DEFAULT]
        if precision == "float16":
            converter.target_spec.supported_types = [tf.float16]
        calibrated = precision == "int8" and self.quantizes_activations
        if calibrated:
            converter.representative_dataset = lambda: self.examples(calibration)
        try:
            with _quiet():
                flatbuffer = converter.convert()
        except Exception as error:
            ops = re.findall(r"'tf\.(\w+)' op", str(error))
            ops += re.findall(r"unresolved custom op: (\w+)", str(error))
            raise self._export_error(sorted(set(ops)), summarize(error)) from error
        if ops := custom_ops(flatbuffer):
            raise self._export_error(ops)
        dtypes = {tensor.dtype for each in read_subgraphs(flatbuffer) for tensor in each.tensors}
        if precision == "float32" or precision not in dtypes:
            return Converted(flatbuffer, "none")
        return Converted(flatbuffer, "weights and activations" if calibrated else "weights")

    def examples(self, arrays: Mapping[str, np.ndarray]) -> Iterator[Tensors]:
        """Each example as the signature's inputs."""
        for rows in zip(*(arrays[array][:, None] for array in self.inputs.values()), strict=True):
            yield dict(zip(self.inputs, rows, strict=True))

    @property
    def quantizes_activations(self) -> bool:
        """Whether int8 rounds the activations too, and so needs examples for their ranges."""
        for op in self._function.graph.get_operations():
            if op.type in ("While", "StatelessWhile"):
                return False  # Rounding errors would pile up in the loop's state.
            if op.type == "Cast" and _is_float_to_integer(op):
                return False  # The floats are ids, which must stay exact.
        return True

    def _export_error(self, ops: list[str], cause: str = "") -> InputError:
        if ops:
            cause = f"it needs {', '.join(ops)}, which TFLite has no builtin for"
        operations = self._function.graph.get_operations()
        types = {y.dtype.name for op in operations if op.type in ops for y in op.outputs}
        if narrow := sorted(types & set(_NARROW_FLOATS)):
            policy = f" under the policy {self._narrow_policy}" if self._narrow_policy else ""
            cause = f"it computes {', '.join(ops)} in {narrow[0]}{policy}, and TFLite needs float32"
        return InputError(f"the model cannot be exported: {cause}")


def _narrow_layers(model: keras.Model) -> list[keras.Layer]:
    layers = (each for each in keras_api.all_layers(model) if not each.quantization_mode)
    return [each for each in layers if each.compute_dtype in _NARROW_FLOATS]


@contextlib.contextmanager
def _in_float32(model: keras.Model) -> Iterator[None]:
    """Layers that compute in 16 bits, as under mixed precision, do so in 32 within this.

    TFLite's kernels take no 16-bit floats. Its own float16 precision rounds only the weights.
    """
    policies = [(layer, layer.dtype_policy) for layer in _narrow_layers(model)]
    for layer, _ in policies:
        if all(weight.dtype not in _NARROW_FLOATS for weight in layer.weights):
            layer.dtype_policy = "float32"
    try:
        yield
    finally:
        for layer, policy in policies:
            layer.dtype_policy = policy


def _is_float_to_integer(cast: tf.Operation) -> bool:
    return cast.inputs[0].dtype.is_floating and cast.outputs[0].dtype.is_integer


def _signature_names(wanted: list[str]) -> list[str]:
    """A signature's names must be distinct, and fit to be Python's argument names."""
    names = [identifier(name) for name in wanted]
    names = [n if n.isidentifier() and not keyword.iskeyword(n) else f"x_{n}" for n in names]
    return [f"{name}_{i}" if names.count(name) > 1 else name for i, name in enumerate(names)]


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """The converter prints from C++ at any log level. What matters is in its exception."""
    with (
        native_output_dropped(),
        absl_silenced(),
        warnings.catch_warnings(action="ignore"),
        contextlib.redirect_stdout(io.StringIO()),
    ):
        yield
