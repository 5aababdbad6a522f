"""What a model in memory has and Keras's file format drops, so that a copy can be given it."""

import collections
import dataclasses
import dis
import inspect
import zlib
from typing import Any, NamedTuple

import keras
import numpy as np

from fedbeam.core.errors import InputError
from fedbeam.core.internals import keras_api
from fedbeam.core.task import adapters

CONFIG_ADVICE = "a subclass whose `__init__` has arguments needs a `get_config` that gives them"
_SCORING = ("loss", "metrics", "weighted_metrics")


class _LayerState(NamedTuple):
    trainable: bool
    dtype_policy: str
    activity_regularizer: Any


class _WeightState(NamedTuple):
    path: str
    checksum: int
    trainable: bool
    regularizer: Any
    constraint: Any


@dataclasses.dataclass(frozen=True)
class Unsaved:
    """A configuration says how a layer was made, and not what was done to it afterwards."""

    settings: collections.Counter[str]
    """To tell whether the archive has lost an argument or an attribute of a subclass."""
    layers: list[_LayerState]
    weights: list[_WeightState]
    adapters: list[adapters.Adapter]
    adapter_values: list[np.ndarray]
    compile_arguments: dict[str, Any]
    """Empty unless they hold losses or metrics of the user's classes, which may have no config.
    The archive is then to be read uncompiled."""

    @classmethod
    def of(cls, model: keras.Model) -> "Unsaved":
        compiled = {}
        if _own_scorers(model):
            compiled = dict(keras_api.compile_arguments(model))
            compiled["optimizer"] = keras.saving.serialize_keras_object(compiled["optimizer"])
        return cls(
            _layer_settings(model),
            [
                _LayerState(each.trainable, each.dtype_policy.name, each.activity_regularizer)
                for each in keras_api.all_layers(model)
            ],
            [
                _WeightState(w.path, _checksum(w), w.trainable, w.regularizer, w.constraint)
                for w in model.weights
            ],
            adapters.find(model),
            [weight.numpy() for weight in adapters.weights_of(model)],
            compiled,
        )

    def give_to(self, copy: keras.Model, custom_objects: dict[str, Any]) -> None:
        """Raises InputError if the copy, which was read from an archive, still differs."""
        adapters.enable(copy, self.adapters)
        if lost := self.settings - _layer_settings(copy):
            raise InputError(
                f"model.keras: saving the model loses {next(iter(lost))}: {CONFIG_ADVICE}, and "
                "any attribute that is set later"
            )
        for weight, value in zip(adapters.weights_of(copy), self.adapter_values, strict=True):
            weight.assign(value)
        self._check_weights(copy)
        for layer, state in zip(keras_api.all_layers(copy), self.layers, strict=False):
            keras_api.set_trainable_flag(layer, state.trainable)
            layer.activity_regularizer = state.activity_regularizer
            if layer.dtype_policy.name != state.dtype_policy:
                layer.dtype_policy = state.dtype_policy
        for weight, kept in zip(copy.weights, self.weights, strict=True):
            weight.trainable = kept.trainable
            weight.regularizer, weight.constraint = kept.regularizer, kept.constraint
        if arguments := dict(self.compile_arguments):
            config = arguments["optimizer"]
            arguments["optimizer"] = keras.saving.deserialize_keras_object(config, custom_objects)
            copy.compile(**arguments)

    def _check_weights(self, copy: keras.Model) -> None:
        if len(copy.weights) != len(self.weights):
            raise InputError(
                f"model.keras: the model has {len(self.weights)} weights, and "
                f"{len(copy.weights)} after Keras has saved and loaded it; to tie weights, call "
                "one layer twice, and make every weight in `__init__` or `build`"
            )
        for weight, kept in zip(copy.weights, self.weights, strict=True):
            if _checksum(weight) != kept.checksum:
                raise InputError(f"model.keras: saving the model changes the weight {kept.path}")


def is_keras(code: Any) -> bool:
    """Whether a class or a function is Keras's own."""
    return (code.__module__ or "").startswith("keras.")


def can_save_compiled(model: keras.Model) -> bool:
    """Whether loading would give back the compiled losses and metrics of the user's classes."""
    try:
        pairs = ((each, each.from_config(each.get_config())) for each in _own_scorers(model))
        return all(_plain_attributes(each) == _plain_attributes(copy) for each, copy in pairs)
    except Exception:
        return False


def _own_scorers(model: keras.Model) -> list[keras.Loss | keras.Metric]:
    given = keras.tree.flatten([keras_api.compile_arguments(model).get(name) for name in _SCORING])
    return [x for x in given if isinstance(x, keras.Loss | keras.Metric) and not is_keras(type(x))]


def _plain_attributes(scorer: keras.Loss | keras.Metric) -> dict[str, Any]:
    return {name: x for name, x in vars(scorer).items() if isinstance(x, int | float | str)}


def _checksum(weight: keras.Variable) -> int:
    values = np.asarray(weight.numpy())
    return zlib.crc32(
        repr(values.tolist()).encode() if values.dtype.hasobject else values.tobytes()
    )


def _layer_settings(model: keras.Model) -> collections.Counter[str]:
    """Each of the user's own layers and those inside it, as text such as `Block(units=8)`."""
    subclassed = [layer for layer in keras_api.all_layers(model) if not is_keras(type(layer))]
    return collections.Counter(
        _describe(layer) for outer in subclassed for layer in keras_api.all_layers(outer)
    )


def _describe(layer: keras.Layer) -> str:
    """Its class, with those of its arguments and of its own settings that are plain attributes."""
    kind = type(layer)
    names = set(inspect.signature(kind.__init__).parameters)
    for own in (each for each in kind.__mro__ if not is_keras(each)):
        names |= _assigned_in(vars(own).get("__init__")) - _assigned_in(kind.call)
    arguments = []
    for name in sorted(names - {"name", "built", "lora_alpha"}):
        value = vars(layer).get(name)
        if inspect.isfunction(value):
            value = value.__name__
        if isinstance(value, int | float | str):
            arguments.append(f"{name}={value!r}")
    return f"{kind.__name__}({', '.join(arguments)})"


def _assigned_in(method: Any) -> set[str]:
    """The attributes that a method sets."""
    if not inspect.isfunction(method):
        return set()
    return {each.argval for each in dis.get_instructions(method) if each.opname == "STORE_ATTR"}
