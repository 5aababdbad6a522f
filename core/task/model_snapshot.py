"""A Keras model that a task holds as a Python object, in a form that any process can rebuild."""

import collections
import dataclasses
import hashlib
import inspect
import io
import re
import warnings
from typing import Any, NamedTuple

import keras

from fedbeam.core.errors import InputError, summarize
from fedbeam.core.internals import keras_api

CONFIG_ADVICE = "a subclass whose `__init__` has arguments needs a `get_config` that gives them"


class KerasDefaults(NamedTuple):
    """Keras's global settings. A layer or loss that is made later takes what they then are."""

    floatx: str
    dtype_policy: str
    image_data_format: str
    epsilon: float

    @classmethod
    def current(cls) -> "KerasDefaults":
        config = keras.config
        policy = config.dtype_policy().name
        return cls(config.floatx(), policy, config.image_data_format(), config.epsilon())

    def apply(self) -> None:
        keras.config.set_floatx(self.floatx)
        keras.config.set_dtype_policy(self.dtype_policy)
        keras.config.set_image_data_format(self.image_data_format)
        keras.config.set_epsilon(self.epsilon)


@dataclasses.dataclass(frozen=True)
class ModelSnapshot:
    archive: bytes
    """The model as a .keras file. Making it shows at once that the result can be saved."""
    custom_objects: dict[str, Any]
    """The classes and functions in it that are not Keras's, by name."""
    fingerprint: str
    """Changes when the layers or the weights do."""
    keras_defaults: KerasDefaults
    layer_settings: collections.Counter[str]
    """To tell whether the archive has lost an argument of a subclass."""
    trainable_layers: list[bool]
    trainable_weights: list[bool]
    """A subclass's configuration does not say which of its parts were frozen afterwards."""

    @classmethod
    def of(cls, model: object) -> "ModelSnapshot":
        """Raises InputError unless it is a model that Keras can save. A snapshot is its own."""
        if isinstance(model, ModelSnapshot):
            return model
        if not isinstance(model, keras.Model):
            raise InputError(
                f"model.keras must be a path or a Keras 3 model; found {type(model).__name__}"
            )
        _refuse_lambdas_with_globals(model)
        archive = io.BytesIO()
        try:
            with warnings.catch_warnings(action="ignore"):  # Of unbuilt models and lambdas.
                keras_api.write_model(model, archive)
                fingerprint = _fingerprint(model)
        except Exception as error:
            raise cannot_copy(error) from error
        return cls(
            archive.getvalue(),
            custom_objects_in(model),
            fingerprint,
            KerasDefaults.current(),
            _layer_settings(model),
            [layer.trainable for layer in keras_api.all_layers(model)],
            [weight.trainable for weight in model.weights],
        )

    def complete(self, copy: keras.Model) -> None:
        """Gives a model that was read from `archive` what the file format leaves out."""
        if lost := self.layer_settings - _layer_settings(copy):
            raise InputError(
                f"model.keras: saving the model loses {next(iter(lost))}: {CONFIG_ADVICE}"
            )
        layers = keras_api.all_layers(copy)
        for layer, trainable in zip(layers, self.trainable_layers, strict=False):
            keras_api.set_trainable_flag(layer, trainable)
        for weight, trainable in zip(copy.weights, self.trainable_weights, strict=True):
            weight.trainable = trainable


def cannot_copy(error: Exception) -> InputError:
    cause = CONFIG_ADVICE if isinstance(error, NotImplementedError) else summarize(error)
    return InputError(f"model.keras: Keras cannot save and load this model: {cause}")


def custom_objects_in(model: keras.Model) -> dict[str, Any]:
    """The classes and functions in a model that are not Keras's, by name."""
    layers = keras_api.all_layers(model)
    parts = [*layers, *keras.tree.flatten(keras_api.compile_arguments(model))]
    parts += [value for layer in layers for value in vars(layer).values()]
    code = [
        part if inspect.isfunction(part) else type(part)
        for part in parts
        if inspect.isfunction(part) or hasattr(type(part), "get_config")
    ]
    return {item.__name__: item for item in code if not _is_keras(item)}


def _is_keras(code: Any) -> bool:
    return code.__module__.startswith("keras.")


def _fingerprint(model: keras.Model) -> str:
    # Keras numbers layers, and marks shared objects, anew each time a model is made.
    layers = re.sub(r'_\d+"|"shared_object_id": \d+', '"', model.to_json())
    digest = hashlib.sha256(layers.encode())
    for weights in model.get_weights():
        digest.update(weights.tobytes())
    return digest.hexdigest()


def _refuse_lambdas_with_globals(model: keras.Model) -> None:
    for layer in keras_api.all_layers(model):
        if not isinstance(layer, keras.layers.Lambda):
            continue
        is_lambda = getattr(layer.function, "__name__", "") == "<lambda>"
        if is_lambda and (used := inspect.getclosurevars(layer.function).globals):
            raise InputError(
                f"model.keras: the lambda in layer {layer.name!r} uses {next(iter(used))!r}, which "
                "Keras loses on saving; give the layer a function made with `def`"
            )


def _layer_settings(model: keras.Model) -> collections.Counter[str]:
    """Each of the user's own layers and those inside it, as text such as `Block(units=8)`."""
    subclassed = [layer for layer in keras_api.all_layers(model) if not _is_keras(type(layer))]
    return collections.Counter(
        _describe(layer) for outer in subclassed for layer in keras_api.all_layers(outer)
    )


def _describe(layer: keras.Layer) -> str:
    """Its class, with those of the class's arguments that it keeps as plain attributes."""
    arguments = []
    for name in sorted(inspect.signature(type(layer).__init__).parameters.keys() - {"name"}):
        value = vars(layer).get(name)
        if inspect.isfunction(value):
            value = value.__name__
        if isinstance(value, int | float | str):
            arguments.append(f"{name}={value!r}")
    return f"{type(layer).__name__}({', '.join(arguments)})"
